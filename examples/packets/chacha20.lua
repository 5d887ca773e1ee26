-- The ChaCha20 cipher of D. J. Bernstein, as in RFC 8439, section 2.4.
local MASK, WORDS = 0xFFFFFFFF, "<" .. ("I4"):rep(16)

local function quarter_round(a, b, c, d)
  a = (a + b) & MASK; d = d ~ a; d = (d << 16 | d >> 16) & MASK
  c = (c + d) & MASK; b = b ~ c; b = (b << 12 | b >> 20) & MASK
  a = (a + b) & MASK; d = d ~ a; d = (d << 8 | d >> 24) & MASK
  c = (c + d) & MASK; b = b ~ c; b = (b << 7 | b >> 25) & MASK
  return a, b, c, d
end

local function scramble(state)
  local a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p = table.unpack(state)
  for _ = 1, 10 do
    a, e, i, m = quarter_round(a, e, i, m)
    b, f, j, n = quarter_round(b, f, j, n)
    c, g, k, o = quarter_round(c, g, k, o)
    d, h, l, p = quarter_round(d, h, l, p)
    a, f, k, p = quarter_round(a, f, k, p)
    b, g, l, m = quarter_round(b, g, l, m)
    c, h, i, n = quarter_round(c, h, i, n)
    d, e, j, o = quarter_round(d, e, j, o)
  end
  return { a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p }
end

-- Encrypts or decrypts.
return function(key, counter, nonce, text)
  assert(#key == 32 and #nonce == 12, "a key has 32 bytes, and a nonce 12")
  local state = { WORDS:unpack("expand 32-byte k" .. key .. string.pack("<I4", counter) .. nonce) }
  local padded, blocks = text .. ("\0"):rep(-#text % 64), {}
  for at = 1, #padded, 64 do
    local words, stream = { WORDS:unpack(padded, at) }, scramble(state)
    for i = 1, 16 do words[i] = words[i] ~ (stream[i] + state[i]) & MASK end
    blocks[#blocks + 1], state[13] = WORDS:pack(table.unpack(words, 1, 16)), state[13] + 1
  end
  return table.concat(blocks):sub(1, #text)
end

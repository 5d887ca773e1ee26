-- Integer arithmetic: MD5, as in RFC 1321.
local MASK, SINES = 0xFFFFFFFF, {}
local SHIFTS = { 7, 12, 17, 22, 5, 9, 14, 20, 4, 11, 16, 23, 6, 10, 15, 21 }
for i = 0, 63 do SINES[i] = math.floor(math.abs(math.sin(i + 1)) * 2 ^ 32) end
local BLOCK = "<" .. ("I4"):rep(16)

local function md5(text)
  text = text .. "\x80" .. ("\0"):rep((55 - #text) % 64) .. string.pack("<I8", 8 * #text)
  local h1, h2, h3, h4 = 0x67452301, 0xEFCDAB89, 0x98BADCFE, 0x10325476
  for at = 1, #text, 64 do
    local words, a, b, c, d = { BLOCK:unpack(text, at) }, h1, h2, h3, h4
    for i = 0, 63 do
      local mixed, word
      if i < 16 then mixed, word = b & c | ~b & d, i
      elseif i < 32 then mixed, word = d & b | ~d & c, 5 * i + 1
      elseif i < 48 then mixed, word = b ~ c ~ d, 3 * i + 5
      else mixed, word = c ~ (b | ~d), 7 * i end
      local sum = (a + mixed + SINES[i] + words[word % 16 + 1]) & MASK
      local shift = SHIFTS[i // 16 * 4 + i % 4 + 1]
      a, b, c, d = d, (b + (sum << shift | sum >> 32 - shift)) & MASK, b, c
    end
    h1, h2, h3, h4 = (h1 + a) & MASK, (h2 + b) & MASK, (h3 + c) & MASK, (h4 + d) & MASK
  end
  return ("%016x%016x"):format(string.unpack(">i8i8", string.pack("<I4I4I4I4", h1, h2, h3, h4)))
end

return function()
  assert(md5("abc") == "900150983cd24fb0d6963f7d28e17f72")
  assert(md5(("a"):rep(300000)) == "92712d77c46f3ee77d7ac6caba4fe2ba")
end

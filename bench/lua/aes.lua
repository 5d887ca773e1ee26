-- Table look-ups: AES-128, as in FIPS 197.
local DOUBLE, SBOX = {}, { [0] = 0x63 }
for x = 0, 255 do DOUBLE[x] = x << 1 ~ (x >> 7) * 0x11B end
local powers = { [0] = 1 }
for i = 1, 255 do powers[i] = powers[i - 1] ~ DOUBLE[powers[i - 1]] end
for i = 0, 254 do
  local inverse = powers[255 - i]
  local spread = inverse ~ inverse << 1 ~ inverse << 2 ~ inverse << 3 ~ inverse << 4
  SBOX[powers[i]] = (spread ~ spread >> 8 ~ 0x63) & 255
end

local function expand(key)
  local bytes, constant = { key:byte(1, 16) }, 1
  for at = 17, 176, 4 do
    local a, b, c, d = table.unpack(bytes, at - 4, at - 1)
    if at % 16 == 1 then
      a, b, c, d, constant = SBOX[b] ~ constant, SBOX[c], SBOX[d], SBOX[a], DOUBLE[constant]
    end
    for i, byte in ipairs({ a, b, c, d }) do bytes[at + i - 1] = bytes[at + i - 17] ~ byte end
  end
  return bytes
end

local function encrypt(keys, block)
  local state, following = { block:byte(1, 16) }, {}
  for i = 1, 16 do state[i] = state[i] ~ keys[i] end
  for round = 16, 160, 16 do
    for at = 1, 16, 4 do
      local a, b = SBOX[state[at]], SBOX[state[(at + 4) % 16 + 1]]
      local c, d = SBOX[state[(at + 9) % 16 + 1]], SBOX[state[(at + 14) % 16 + 1]]
      if round < 160 then
        local all = a ~ b ~ c ~ d
        a, b, c, d = a ~ all ~ DOUBLE[a ~ b], b ~ all ~ DOUBLE[b ~ c],
          c ~ all ~ DOUBLE[c ~ d], d ~ all ~ DOUBLE[d ~ a]
      end
      local key = round + at
      following[at], following[at + 1] = a ~ keys[key], b ~ keys[key + 1]
      following[at + 2], following[at + 3] = c ~ keys[key + 2], d ~ keys[key + 3]
    end
    state, following = following, state
  end
  return string.char(table.unpack(state))
end

return function()
  local keys = expand(string.pack(">i8i8", 0x0001020304050607, 0x08090A0B0C0D0E0F))
  local plain = string.pack(">i8i8", 0x0011223344556677, 0x8899AABBCCDDEEFF)
  local hidden = string.pack(">i8i8", 0x69C4E0D86A7B0430, 0xD8CDB78070B4C55A)
  for _ = 1, 4000 do assert(encrypt(keys, plain) == hidden) end
end

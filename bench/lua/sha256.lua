-- Bit operations: SHA-256, as in FIPS 180-4.
local MASK, INITIAL, ROUND = 0xFFFFFFFF, {}, {}
for candidate = 2, 311 do
  local divisor = 2
  while candidate % divisor ~= 0 do divisor = divisor + 1 end
  if divisor == candidate then
    if #INITIAL < 8 then INITIAL[#INITIAL + 1] = math.floor(candidate ^ (1 / 2) % 1 * 2 ^ 32) end
    ROUND[#ROUND + 1] = math.floor(candidate ^ (1 / 3) % 1 * 2 ^ 32)
  end
end
local BLOCK = ">" .. ("I4"):rep(16)

local function compress(state, w)
  for i = 17, 64 do
    local x, y = w[i - 15], w[i - 2]
    local s0 = (x >> 7 | x << 25) ~ (x >> 18 | x << 14) ~ x >> 3
    local s1 = (y >> 17 | y << 15) ~ (y >> 19 | y << 13) ~ y >> 10
    w[i] = (w[i - 16] + s0 + w[i - 7] + s1) & MASK
  end
  local a, b, c, d, e, f, g, h = table.unpack(state)
  for i = 1, 64 do
    local s1 = (e >> 6 | e << 26) ~ (e >> 11 | e << 21) ~ (e >> 25 | e << 7)
    local s0 = (a >> 2 | a << 30) ~ (a >> 13 | a << 19) ~ (a >> 22 | a << 10)
    local sum = h + s1 + (e & f ~ ~e & g) + ROUND[i] + w[i]
    a, b, c, d, e, f, g, h =
      (sum + s0 + (a & b ~ a & c ~ b & c)) & MASK, a, b, c, (d + sum) & MASK, e, f, g
  end
  for i, word in ipairs({ a, b, c, d, e, f, g, h }) do state[i] = (state[i] + word) & MASK end
end

local function sha256(text)
  text = text .. "\x80" .. ("\0"):rep((55 - #text) % 64) .. string.pack(">I8", 8 * #text)
  local state = { table.unpack(INITIAL) }
  for at = 1, #text, 64 do compress(state, { BLOCK:unpack(text, at) }) end
  return ("%08x"):rep(8):format(table.unpack(state))
end

return function()
  assert(sha256("abc") == "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad")
  assert(sha256(("a"):rep(120000))
    == "b7d28250f817e1e8a8584ea30736efc813858d29ea8e83d22a4c13140abd65b3")
end

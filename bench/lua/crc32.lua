-- Bytes of a string, one at a time: the CRC-32 of zlib.
local TABLE = {}
for byte = 0, 255 do
  local crc = byte
  for _ = 1, 8 do crc = crc >> 1 ~ (crc & 1) * 0xEDB88320 end
  TABLE[byte] = crc
end

local function crc32(text)
  local crc = 0xFFFFFFFF
  for i = 1, #text do crc = crc >> 8 ~ TABLE[(crc ~ text:byte(i)) & 0xFF] end
  return crc ~ 0xFFFFFFFF
end

return function()
  assert(crc32("123456789") == 0xCBF43926)
  assert(crc32(("a"):rep(400000)) == 0x9187F875)
end

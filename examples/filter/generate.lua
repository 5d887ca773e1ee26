-- Writes rules.txt with 100 rules, and capture.pcap with 32,000 packets.
local random = math.random
math.randomseed(tonumber(arg[1]) or 1)

local function net(side)
  return ("%s net 10.%d.%d.0/%d"):format(side, random(0, 15), 64 * random(0, 3), random(18, 20))
end

local function ports(side)
  local low = random(1, 2000)
  return ("%s portrange %d-%d"):format(side, low, low + random(0, 400))
end

local rules <close> = assert(io.open("rules.txt", "w"))
for _ = 1, 100 do
  local shapes = {
    { "tcp", net("src"), ports("dst") },
    { "udp", net("dst"), ports("src") },
    { "icmp", net("src"), net("dst") },
    { net("dst"), ports("src"), ports("dst") },
  }
  assert(rules:write(table.concat(shapes[random(#shapes)], " and "), "\n"))
end

-- Some packets have IP options, some are later fragments, and some are not IP at all.
local function frame()
  local protocol, options = ({ 1, 6, 6, 17, 17 })[random(5)], random(10) == 1 and random(3) or 0
  local payload = string.pack(">I2I2", random(2400), random(2400)) .. ("\0"):rep(random(16, 100))
  local ip = string.pack(">BB I2 I2 I2 BB I2 I4 I4", 0x45 + options, 0, 20 + 4 * options + #payload,
    random(0xFFFF), random(20) == 1 and 185 or 0, 64, protocol, 0,
    10 << 24 | random(0xFFFFF), 10 << 24 | random(0xFFFFF))
  local kind = random(50) == 1 and "\x88\xB5" or "\x08\x00"
  return "\2\0\0\0\0\1\2\0\0\0\0\2" .. kind .. ip .. ("\1"):rep(4 * options) .. payload
end

local capture <close> = assert(io.open("capture.pcap", "wb"))
assert(capture:write(string.pack("<I4 I2I2 I4I4 I4 I4", 0xA1B2C3D4, 2, 4, 0, 0, 65535, 1)))
for number = 1, 32000 do
  local bytes = frame()
  assert(capture:write(string.pack("<I4 I4 I4 s4", 1700000000, number, #bytes, bytes)))
end

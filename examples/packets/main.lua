-- main.lua [COUNT] protects packets, and gets them back. It never sees the key.
local donjon = require("donjon")
local packets = donjon.wrap("packets", { deploy = false })

local outgoing, incoming = {}, {}
for number = 1, tonumber(arg[1]) or 500 do
  outgoing[number] = { "packet " .. number, ("%8d"):format(number):rep(150) }
end
for number, outcome in ipairs(donjon.batch(packets.protect, outgoing)) do
  local _, packet = assert(table.unpack(outcome))
  incoming[number] = { outgoing[number][1], packet }
end
for number, outcome in ipairs(donjon.batch(packets.unprotect, incoming)) do
  assert(outcome[2] == outgoing[number][2], "a packet did not come back")
end
print(#incoming .. " packets came back")
print("under another header:", packets.unprotect("packet 0", incoming[1][2]))

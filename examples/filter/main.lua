-- main.lua < CAPTURE > MATCHES. It sees which packets match, and never a rule.
local filter = require("donjon").wrap("filter", { deploy = false })

local header = io.read(24) or ""
if not header:find("^\xD4\xC3\xB2\xA1................\1\0\0\0") then
  error("the input is not a little-endian pcap of Ethernet frames", 0)
end
io.write(header)

local unfinished = ""
for piece in io.lines(nil, 128 * 1024) do
  local kept
  kept, unfinished = filter.select(unfinished .. piece)
  io.write(kept)
end
if unfinished ~= "" then error("the capture ends in the middle of a packet", 0) end

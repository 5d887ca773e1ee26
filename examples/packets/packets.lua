-- Runs in the enclave, which alone knows the key. A packet is a nonce, the hidden text and a tag.
local aead = require("aead")

local hex = os.getenv("PACKET_KEY") or ""
assert(hex:find("^%x*$") and #hex == 64, "PACKET_KEY must be 64 hexadecimal digits")
local key = hex:gsub("..", function(digits) return string.char(tonumber(digits, 16)) end)

-- The caller has no say in the nonce, and a restart does not repeat one.
local entropy = assert(io.open("/dev/urandom", "rb"))

local packets = {}

function packets.protect(header, text)
  local nonce = assert(entropy:read(12))
  return nonce .. aead.seal(key, nonce, header, text)
end

-- Gives the text, or nil and the reason.
function packets.unprotect(header, packet)
  return aead.open(key, packet:sub(1, 12), header, packet:sub(13))
end

return packets

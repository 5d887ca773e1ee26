-- ChaCha20-Poly1305, as in RFC 8439, section 2.8.
local chacha20, poly1305 = require("chacha20"), require("poly1305")

local function pad(text) return text .. ("\0"):rep(-#text % 16) end

local function tag(key, nonce, header, hidden)
  local lengths = string.pack("<i8i8", #header, #hidden)
  return poly1305(chacha20(key, 0, nonce, ("\0"):rep(32)), pad(header) .. pad(hidden) .. lengths)
end

local aead = {}

function aead.seal(key, nonce, header, text)
  local hidden = chacha20(key, 1, nonce, text)
  return hidden .. tag(key, nonce, header, hidden)
end

function aead.open(key, nonce, header, sealed)
  if #sealed < 16 then return nil, "the packet is too short" end
  local hidden = sealed:sub(1, -17)
  local a, b, c, d = string.unpack("<i8i8i8i8", sealed:sub(-16) .. tag(key, nonce, header, hidden))
  if a ~ c | b ~ d ~= 0 then return nil, "the packet is forged or damaged" end
  return chacha20(key, 1, nonce, hidden)
end

return aead

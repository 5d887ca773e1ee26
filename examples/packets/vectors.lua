-- Test vectors from RFC 8439, "ChaCha20 and Poly1305 for IETF Protocols", by Y. Nir and
-- A. Langley. Copyright (c) 2018 IETF Trust and the persons identified as the document authors.
local aead, chacha20, poly1305 = require("aead"), require("chacha20"), require("poly1305")

local function hex(digits)
  return (digits:gsub("%s*(%x%x)%s*", function(pair) return string.char(tonumber(pair, 16)) end))
end

local function check(section, got, expected)
  assert(got == expected, section .. " differs")
  print(section .. " matches")
end

local SUNSCREEN = "Ladies and Gentlemen of the class of '99: If I could offer you only one tip for "
  .. "the future, sunscreen would be it."

local key = hex "000102030405060708090a0b0c0d0e0f 101112131415161718191a1b1c1d1e1f"
check("2.4.2", chacha20(key, 1, hex "000000000000004a00000000", SUNSCREEN), hex [[
  6e2e359a2568f98041ba0728dd0d6981 e97e7aec1d4360c20a27afccfd9fae0b
  f91b65c5524733ab8f593dabcd62b357 1639d624e65152ab8f530c359f0861d8
  07ca0dbf500d6a6156a38e088a22b65e 52bc514d16ccf806818ce91ab7793736
  5af90bbf74a35be6b40b8eedf2785e42 874d]])

key = hex "85d6be7857556d337f4452fe42d506a8 0103808afb0db2fd4abff6af4149f51b"
check("2.5.2", poly1305(key, "Cryptographic Forum Research Group"),
  hex "a8061dc1305136c6c22b8baf0c0127a9")

key = hex "808182838485868788898a8b8c8d8e8f 909192939495969798999a9b9c9d9e9f"
local nonce, header = hex "070000004041424344454647", hex "50515253c0c1c2c3c4c5c6c7"
local sealed = hex [[
  d31a8d34648e60db7b86afbc53ef7ec2 a4aded51296e08fea9e2b5a736ee62d6
  3dbea45e8ca9671282fafb69da92728b 1a71de0a9e060b2905d6a5b67ecd3b36
  92ddbd7f2d778b8c9803aee328091b58 fab324e4fad675945585808b4831d7bc
  3ff4def08e4b7a9de576d26586cec64b 6116 1ae10b594f09e26a7e902ecbd0600691]]
check("2.8.2 seal", aead.seal(key, nonce, header, SUNSCREEN), sealed)
check("2.8.2 open", aead.open(key, nonce, header, sealed), SUNSCREEN)

-- The edges of the modular arithmetic. Each has r, s, the text and the tag.
local function block(first, filling) return hex(first .. filling:rep(16 - #first // 2)) end
local ZEROS, ONES = block("", "00"), block("", "ff")
local R = block("010000000000000004", "00")
local TEXT = block("e33594d7505e43b9", "00") .. block("3394d7505e4379cd01", "00") .. ZEROS
for number, it in ipairs({
  { block("02", "00"), ZEROS, ONES, block("03", "00") },
  { block("02", "00"), ONES, block("02", "00"), block("03", "00") },
  { block("01", "00"), ZEROS, ONES .. block("f0", "ff") .. block("11", "00"), block("05", "00") },
  { block("01", "00"), ZEROS, ONES .. block("fb", "fe") .. block("", "01"), ZEROS },
  { block("02", "00"), ZEROS, block("fd", "ff"), block("fa", "ff") },
  { R, ZEROS, TEXT .. block("01", "00"), block("140000000000000055", "00") },
  { R, ZEROS, TEXT, block("13", "00") },
}) do
  check("A.3 #" .. number + 4, poly1305(it[1] .. it[2], it[3]), it[4])
end

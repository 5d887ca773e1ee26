-- The Poly1305 authenticator of D. J. Bernstein, as in RFC 8439, section 2.5.
-- Numbers modulo 2^130 - 5 are five limbs of 26 bits, so that sums of products fit in 64.
local LIMB = (1 << 26) - 1

local function limbs(low, high)
  return low & LIMB, low >> 26 & LIMB, (low >> 52 | high << 12) & LIMB, high >> 14 & LIMB, high >> 40
end

local function carry(a, b, c, d, e)
  b = b + (a >> 26); c = c + (b >> 26); d = d + (c >> 26); e = e + (d >> 26)
  return a & LIMB, b & LIMB, c & LIMB, d & LIMB, e
end

return function(key, text)
  local r_low, r_high, s_low, s_high = string.unpack("<i8i8i8i8", key)
  local r0, r1, r2, r3, r4 = limbs(r_low & 0x0FFFFFFC0FFFFFFF, r_high & 0x0FFFFFFC0FFFFFFC)
  local a, b, c, d, e = 0, 0, 0, 0, 0
  local padded = text .. "\1" .. ("\0"):rep(15)
  for at = 1, #text, 16 do
    local m0, m1, m2, m3, m4 = limbs(string.unpack("<i8i8", padded, at))
    a, b, c, d, e = a + m0, b + m1, c + m2, d + m3, e + m4 + (at + 15 <= #text and 1 << 24 or 0)
    a, b, c, d, e = carry(
      a * r0 + 5 * (b * r4 + c * r3 + d * r2 + e * r1),
      a * r1 + b * r0 + 5 * (c * r4 + d * r3 + e * r2),
      a * r2 + b * r1 + c * r0 + 5 * (d * r4 + e * r3),
      a * r3 + b * r2 + c * r1 + d * r0 + 5 * e * r4,
      a * r4 + b * r3 + c * r2 + d * r1 + e * r0)
    a, b, c, d, e = carry(a + 5 * (e >> 26), b, c, d, e & LIMB)
  end
  -- Adding 5 overflows 130 bits just when the modulus must be taken off once more.
  local excess = select(5, carry(a + 5, b, c, d, e)) >> 26
  local s0, s1, s2, s3, s4 = limbs(s_low, s_high)
  a, b, c, d, e = carry(a + 5 * excess + s0, b + s1, c + s2, d + s3, e + s4)
  return string.pack("<i8i8", a | b << 26 | c << 52, c >> 12 | d << 14 | e << 40)
end

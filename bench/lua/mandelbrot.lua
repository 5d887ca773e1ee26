-- Floating point in registers: the area of the Mandelbrot set, which is about 1.507.
local function stays(cr, ci)
  local zr, zi = cr, ci
  for _ = 1, 400 do
    local rr, ii = zr * zr, zi * zi
    if rr + ii > 4.0 then return false end
    zr, zi = rr - ii + cr, 2.0 * zr * zi + ci
  end
  return true
end

return function()
  local size, inside = 94, 0
  local step = 2.5 / size
  for row = 0.5, size do
    for column = 0.5, size do
      if stays(column * step - 2.0, row * step - 1.25) then inside = inside + 1 end
    end
  end
  assert(math.abs(inside * step * step - 1.507) < 0.03)
end

-- Backtracking: every way to place queens so that none attacks another.
local function solutions(size)
  local column, rising, falling = {}, {}, {}
  local function place(row)
    if row > size then return 1 end
    local found = 0
    for at = 1, size do
      local up, down = row + at - 1, row - at + size
      if not (column[at] or rising[up] or falling[down]) then
        column[at], rising[up], falling[down] = true, true, true
        found = found + place(row + 1)
        column[at], rising[up], falling[down] = false, false, false
      end
    end
    return found
  end
  return place(1)
end

return function()
  for _ = 1, 3 do assert(solutions(10) == 724) end
end

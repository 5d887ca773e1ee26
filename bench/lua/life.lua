-- Nested arrays: gliders in Conway's Life, which go once round a torus and are back.
local SIZE = 32

local function gliders()
  local grid = {}
  for y = 1, SIZE do
    grid[y] = {}
    for x = 1, SIZE do grid[y][x] = 0 end
  end
  for top = 1, SIZE, 8 do
    for left = 1, SIZE, 8 do
      for _, cell in ipairs({ { 0, 1 }, { 1, 2 }, { 2, 0 }, { 2, 1 }, { 2, 2 } }) do
        grid[top + cell[1]][left + cell[2]] = 1
      end
    end
  end
  return grid
end

local function step(grid)
  local following = {}
  for y = 1, SIZE do
    local above, here, below, row = grid[(y - 2) % SIZE + 1], grid[y], grid[y % SIZE + 1], {}
    for x = 1, SIZE do
      local left, right = (x - 2) % SIZE + 1, x % SIZE + 1
      local around = above[left] + above[x] + above[right] + here[left] + here[right]
        + below[left] + below[x] + below[right]
      row[x] = (around == 3 or around == 2 and here[x] == 1) and 1 or 0
    end
    following[y] = row
  end
  return following
end

local function picture(grid)
  local rows = {}
  for y, row in ipairs(grid) do rows[y] = table.concat(row) end
  return table.concat(rows, "\n")
end

return function()
  local grid = gliders()
  local first = picture(grid)
  for generation = 1, 8 * SIZE do
    grid = step(grid)
    if generation % 16 == 0 then assert((picture(grid) == first) == (generation % 32 == 0)) end
  end
end

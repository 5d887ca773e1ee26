-- Allocation: many short-lived trees beside one that lives long.
local function grow(depth)
  if depth == 0 then return {} end
  return { grow(depth - 1), grow(depth - 1) }
end

local function count(tree)
  if not tree[1] then return 1 end
  return 1 + count(tree[1]) + count(tree[2])
end

return function()
  local deepest = 12
  local old = grow(deepest)
  for depth = 4, deepest, 2 do
    for _ = 1, 1 << (deepest - depth + 2) do
      assert(count(grow(depth)) == (2 << depth) - 1)
    end
  end
  assert(count(old) == (2 << deepest) - 1)
end

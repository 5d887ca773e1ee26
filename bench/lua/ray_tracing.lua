-- Small objects and metamethods: mirrored spheres with shadows.
local Vector = {}
Vector.__index = Vector
local function vector(x, y, z) return setmetatable({ x = x, y = y, z = z }, Vector) end
function Vector.__add(a, b) return vector(a.x + b.x, a.y + b.y, a.z + b.z) end
function Vector.__sub(a, b) return vector(a.x - b.x, a.y - b.y, a.z - b.z) end
function Vector.__mul(a, k) return vector(a.x * k, a.y * k, a.z * k) end
function Vector.dot(a, b) return a.x * b.x + a.y * b.y + a.z * b.z end
function Vector.unit(a) return a * (1 / math.sqrt(a:dot(a))) end

local EYE, LIGHT = vector(0, 0, 0), vector(0, 1, -1):unit()
local SPHERES = {
  { centre = vector(0, 0, 5), radius = 1 },
  { centre = vector(-2.1, 0.3, 6), radius = 0.9 },
  { centre = vector(2.1, 0.3, 6), radius = 0.9 },
  { centre = vector(0, -101, 5), radius = 100 },
}

local function first_hit(origin, direction)
  local nearest, hit = math.huge, nil
  for _, sphere in ipairs(SPHERES) do
    local towards = sphere.centre - origin
    local along = towards:dot(direction)
    local depth = along * along - towards:dot(towards) + sphere.radius ^ 2
    local distance = depth > 0 and along - math.sqrt(depth)
    if distance and distance > 1e-6 and distance < nearest then nearest, hit = distance, sphere end
  end
  return hit, nearest
end

local function trace(origin, direction, bounces)
  local sphere, distance = first_hit(origin, direction)
  if not sphere then return 0.1 end
  local point = origin + direction * distance
  local normal = (point - sphere.centre):unit()
  local light = first_hit(point, LIGHT) and 0 or math.max(0, normal:dot(LIGHT))
  if bounces == 0 then return light end
  return light + 0.5 * trace(point, direction - normal * (2 * normal:dot(direction)), bounces - 1)
end

return function()
  local half, picture = 30, {}
  for y = -half, half do
    picture[y] = {}
    for x = -half, half do picture[y][x] = trace(EYE, vector(x, y, 2 * half):unit(), 3) end
  end
  -- The middle ray meets the front of a sphere that is lit at 45 degrees, and returns to the sky.
  assert(math.abs(picture[0][0] - (math.sqrt(0.5) + 0.05)) < 1e-9)
  for y = -half, half do
    for x = 1, half do assert(math.abs(picture[y][x] - picture[y][-x]) < 1e-9) end
  end
end

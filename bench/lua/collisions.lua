-- Hash tables and geometry: aircraft that come too close between two frames of a radar.
local PROXIMITY, CELL, PAIRS, FRAMES = 1.0, 2.0, 50, 60

-- The two aircraft of a pair swing along the same line, and pass each other when the cosine is 0.
local function position(aircraft, frame)
  local swing = 10 * math.cos((frame + 0.5) * math.pi / 20)
  return { x = aircraft % 2 == 0 and swing or -swing, y = 1.5 * (aircraft // 2), z = 10 }
end

local function minus(a, b) return { x = a.x - b.x, y = a.y - b.y, z = a.z - b.z } end
local function dot(a, b) return a.x * b.x + a.y * b.y + a.z * b.z end

local function come_close(a, b)
  local gap = minus(a.from, b.from)
  local closing = minus(minus(a.to, b.to), gap)
  local speed = dot(closing, closing)
  local time = speed > 0 and math.min(1, math.max(0, -dot(gap, closing) / speed)) or 0
  return dot(gap, gap) + 2 * time * dot(gap, closing) + time * time * speed < PROXIMITY ^ 2
end

local function cells_between(a, b)
  return math.floor((math.min(a, b) - PROXIMITY / 2) / CELL),
    math.floor((math.max(a, b) + PROXIMITY / 2) / CELL)
end

local function collisions(motions)
  local cells, judged, found = {}, {}, 0
  for _, motion in ipairs(motions) do
    local left, right = cells_between(motion.from.x, motion.to.x)
    local near, far = cells_between(motion.from.y, motion.to.y)
    for x = left, right do
      for y = near, far do
        local key = x .. "," .. y
        local cell = cells[key] or {}
        for _, other in ipairs(cell) do
          local pair = other.aircraft << 16 | motion.aircraft
          if not judged[pair] and come_close(motion, other) then found = found + 1 end
          judged[pair] = true
        end
        cells[key], cell[#cell + 1] = cell, motion
      end
    end
  end
  return found
end

return function()
  for frame = 1, FRAMES do
    local motions = {}
    for aircraft = 0, 2 * PAIRS - 1 do
      motions[#motions + 1] =
        { aircraft = aircraft, from = position(aircraft, frame - 1), to = position(aircraft, frame) }
    end
    assert(collisions(motions) == (frame % 20 == 10 and PAIRS or 0))
  end
end

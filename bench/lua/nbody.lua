-- Floating point in table fields: the Sun and the four outer planets.
local sqrt, SOLAR_MASS, DAYS = math.sqrt, 4 * math.pi ^ 2, 365.24

local function body(x, y, z, vx, vy, vz, mass)
  return { x = x, y = y, z = z, vx = vx * DAYS, vy = vy * DAYS, vz = vz * DAYS,
    mass = mass * SOLAR_MASS }
end

local function solar_system()
  local sun = body(0.0, 0.0, 0.0, 0, 0, 0, 1)
  local bodies = {
    sun,
    body(4.84143144246472082945, -1.16032004402742839362, -1.03622044471123109494e-1,
      1.66007664274403694927e-3, 7.69901118419740425025e-3, -6.90460016972063023554e-5,
      9.54791938424326609124e-4),
    body(8.34336671824457987790, 4.12479856412430479374, -4.03523417114321381099e-1,
      -2.76742510726862411081e-3, 4.99852801234917238946e-3, 2.30417297573763929463e-5,
      2.85885980666130812119e-4),
    body(12.8943695621391310164, -15.1111514016986312525, -2.23307578892655734416e-1,
      2.96460137564761618037e-3, 2.37847173959480950187e-3, -2.96589568540237556131e-5,
      4.36624404335156298062e-5),
    body(15.3796971148509165498, -25.9193146099879641146, 1.79258772950371181757e-1,
      2.68067772490389322511e-3, 1.62824170038242295431e-3, -9.51592254519715870971e-5,
      5.15138902046611451304e-5),
  }
  for i = 2, #bodies do
    local it = bodies[i]
    local share = it.mass / SOLAR_MASS
    sun.vx, sun.vy, sun.vz = sun.vx - it.vx * share, sun.vy - it.vy * share, sun.vz - it.vz * share
  end
  return bodies
end

local function advance(bodies, dt)
  for i = 1, #bodies do
    local a = bodies[i]
    local x, y, z, vx, vy, vz, mass = a.x, a.y, a.z, a.vx, a.vy, a.vz, a.mass
    for j = i + 1, #bodies do
      local b = bodies[j]
      local dx, dy, dz = x - b.x, y - b.y, z - b.z
      local distance = sqrt(dx * dx + dy * dy + dz * dz)
      local scale = dt / (distance * distance * distance)
      local pull, push = b.mass * scale, mass * scale
      vx, vy, vz = vx - dx * pull, vy - dy * pull, vz - dz * pull
      b.vx, b.vy, b.vz = b.vx + dx * push, b.vy + dy * push, b.vz + dz * push
    end
    a.vx, a.vy, a.vz = vx, vy, vz
    a.x, a.y, a.z = x + dt * vx, y + dt * vy, z + dt * vz
  end
end

local function energy(bodies)
  local sum = 0
  for i, a in ipairs(bodies) do
    sum = sum + 0.5 * a.mass * (a.vx ^ 2 + a.vy ^ 2 + a.vz ^ 2)
    for j = i + 1, #bodies do
      local b = bodies[j]
      sum = sum - a.mass * b.mass / sqrt((a.x - b.x) ^ 2 + (a.y - b.y) ^ 2 + (a.z - b.z) ^ 2)
    end
  end
  return string.format("%.9f", sum)
end

return function()
  for _ = 1, 15 do
    local bodies = solar_system()
    assert(energy(bodies) == "-0.169075164")
    for _ = 1, 1000 do advance(bodies, 0.01) end
    assert(energy(bodies) == "-0.169087605")
  end
end

local check, probe = require("check"), require("donjon").wrap("probe", { deploy = false })
local pack, same, fails = check.pack, check.same, check.fails

local function round_trip(...) same(pack(probe.echo(...)), pack(...)) end

round_trip()
round_trip(nil)
round_trip(nil, 1, nil, nil)
round_trip(true, false, 0, -1, 0.5, -0.0, 2 ^ 53, 1e300, 1 / 0, -1 / 0, 0 / 0)
round_trip("", "text", "ünï", "\0\255\254", "nil", "inf")
round_trip({}, { 1, 2, 3 }, { 1, nil, 3 }, { 1, 2, x = { y = {} }, [0.5] = true, [false] = 0 })
round_trip(("\200"):rep(3000000))
same(probe.kind(3), "integer")
same(probe.kind(3.5), "float")
if math.type then
  round_trip(math.maxinteger, math.mininteger, 3.0)
else
  fails("would round an integer past 2^53", probe.largest)
end

local function random_value(depth)
  local kind = math.random(depth < 4 and 6 or 4)
  if kind == 1 then return math.random(-1000, 1000) end
  if kind == 2 then return math.random() end
  if kind == 3 then return string.char(math.random(0, 255)):rep(math.random(0, 40)) end
  if kind == 4 then return math.random(2) == 1 end
  local items = {}
  for i = 1, math.random(0, 5) do items[kind == 5 and i or random_value(4)] = random_value(depth + 1) end
  return items
end
math.randomseed(7)
for _ = 1, 300 do round_trip(random_value(1), random_value(1)) end

local cycle, nested, wide = {}, {}, { ("x"):rep(1000) }
cycle.again = cycle
for _ = 1, 90 do nested = { nested } end
for _ = 1, 40 do wide = { wide, wide } end
round_trip(nested)
fails("probe:echo: argument 2 cannot be sent: it is a function", probe.echo, 1, print)
fails("it holds a coroutine", probe.echo, { task = coroutine.create(round_trip) })
fails("it is userdata", probe.echo, io.stdout)
fails("it contains itself", probe.echo, cycle)
fails("takes at most 64M", probe.echo, wide)
fails("function", probe.closure)

same(pack(pcall(probe.raise, "plain", 0)), pack(false, "plain"))
same(pack(pcall(probe.raise, "placed")), pack(false, "probe.lua:4: placed"))
same(pack(pcall(probe.raise, { code = 7, "x" })), pack(false, { code = 7, "x" }))
same(pack(pcall(probe.raise, "\255", 0)), pack(false, "\255"))
same(pack(pcall(probe.raise, 42, 0)), pack(false, 42))
same(pack(pcall(probe.raise, false)), pack(false, false))
same(pack(pcall(probe.raise)), pack(false, nil))
fails("absent", probe.absent)

same(coroutine.wrap(function() return probe.echo("in a coroutine") end)(), "in a coroutine")
print("all crossed")

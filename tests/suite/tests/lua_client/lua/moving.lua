donjon = require("donjon")
probe = donjon.wrap("probe", { deploy = false })
local check = require("check")

local total = 40
function add(amount) total = total + amount return total end
function read() return total end
first, second = function() return 1 end, function() return 2 end
shout = string.upper

ring = setmetatable({ name = "ring", [2.5] = -2 ^ 70, "\255" }, { __index = function(_, key) return key .. "?" end })
ring.next = { next = ring }
for i = 1, 20000 do chain = { link = chain, depth = i } end

function describe()
  local length, at = 0, chain
  while at do length, at = length + 1, at.link end
  return shout(ring.next.next.name), ring.absent, ring[2.5], ring[1], length, first() + 10 * second()
end

add(1)
check.same(donjon.move(probe), {})
check.same(probe.global("add", 1), 42)
check.same(probe.global("read"), 42)
check.same(read(), 41)
check.same({ probe.global("describe") }, { describe() })

local awkward = { jobs = { { task = coroutine.create(read) } }, answer = function() return "moved" end }
check.fails("jobs[1].task", donjon.move, probe, awkward)
assert(not pcall(probe.global, "answer"))
check.same(donjon.move(probe, awkward, { partial = true }), { { "jobs[1].task", "a coroutine" } })
check.same(probe.global("answer"), "moved")

function string.trim() end
check.fails("string.trim", donjon.move, probe, {})
print("all moved")

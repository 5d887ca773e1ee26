local check, donjon = require("check"), require("donjon")
local probe = donjon.wrap("probe", { deploy = false })
local pack, same, fails = check.pack, check.same, check.fails

same(donjon.batch(probe.echo, {}), {})
same(donjon.batch(probe.echo, { {}, { 1, "a" }, pack(nil, 2, nil) }),
  { pack(true), pack(true, 1, "a"), pack(true, nil, 2, nil) })

-- They run in order, and one that fails does not stop the next.
local first = probe.count()
same(donjon.batch(probe.count, { {}, { true }, {} }),
  { pack(true, first + 1), pack(false, { at = first + 2 }), pack(true, first + 3) })

-- Nothing runs if something cannot be sent.
fails("call 2 of the batch: argument 1 cannot be sent", donjon.batch, probe.count, { {}, { print } })
fails("call 2 of the batch: it is not a list", donjon.batch, probe.count, { {}, 5 })
fails("takes a wrapped function", donjon.batch, print, {})
same(probe.count(), first + 4)

-- More in each direction than any buffer on the way holds.
local function many(proxy, count, argument, result)
  local calls = {}
  for i = 1, count do calls[i] = { argument(i) } end
  local outcomes = donjon.batch(proxy, calls)
  same(#outcomes, count)
  for i = 1, count do same(outcomes[i], pack(true, result(i))) end
end
local function itself(i) return i end
local function long(i) return ("x"):rep(i * 5000) end
many(probe.echo, 5000, itself, itself)
many(probe.echo, 50, long, long)
many(probe.grow, 50, function(i) return i * 5000 end, long)
print("all batched")

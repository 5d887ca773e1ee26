local probe, count = {}, 0

function probe.echo(...) return ... end
function probe.raise(value, level) error(value, level) end
function probe.kind(number) return math.type(number) end
function probe.largest() return math.maxinteger end
function probe.grow(size) return ("x"):rep(size) end
function probe.closure() return print end
function probe.is_inside() return not os.execute or not pcall(os.execute, "true") end
function probe.global(name, ...) return _G[name](...) end
function probe.spin() while true do end end

function probe.count(fail)
  count = count + 1
  if fail then error({ at = count }) end
  return count
end

return probe

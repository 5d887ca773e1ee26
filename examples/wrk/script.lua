-- wrk's side, in LuaJIT. It hands each hook to the enclave.
local hooks = require("donjon").wrap("hooks", { deploy = false })
local AT_ONCE = 256

local ready, taken = {}, 0

function request()
  if taken == #ready then ready, taken = hooks.requests(wrk.host, AT_ONCE), 0 end
  taken = taken + 1
  return ready[taken]
end

-- Globals, so that `done` can collect what each thread was left with.
statuses, bodies = {}, {}

function response(status, _, body)
  local count = #statuses + 1
  statuses[count], bodies[count] = status, body
  if count == AT_ONCE then
    hooks.responses(statuses, bodies)
    statuses, bodies = {}, {}
  end
end

local threads = {}

function setup(thread) threads[#threads + 1] = thread end

function done(summary)
  for _, thread in ipairs(threads) do hooks.responses(thread:get("statuses"), thread:get("bodies")) end
  print(hooks.done(summary))
end

-- Runs in the enclave, which alone knows the mix of the traffic and how answers are judged.
-- A hook does less work than a call costs, so each takes many requests or responses at once.
local MIX = { "/search", "/search", "/search", "/basket", "/pay" }

local sent, answered, wrong = 0, 0, 0
local hooks = {}

function hooks.requests(host, count)
  local requests = {}
  for i = 1, count do
    sent = sent + 1
    requests[i] = ("GET %s/%d HTTP/1.1\r\nHost: %s\r\n\r\n"):format(MIX[sent % #MIX + 1], sent, host)
  end
  return requests
end

-- The server is to answer with the path.
function hooks.responses(statuses, bodies)
  for i, status in ipairs(statuses) do
    if status ~= 200 or not bodies[i]:find("^/%l+/%d+$") then wrong = wrong + 1 end
  end
  answered = answered + #statuses
end

function hooks.done(summary)
  local report = ("judged %d of %d answers: %d wrong"):format(answered, summary.requests, wrong)
  answered, wrong = 0, 0
  return report
end

return hooks

local check = {}

function check.pack(...) return { n = select("#", ...), ... } end

local function same(a, b)
  if type(a) ~= "table" or type(b) ~= "table" then
    return a == b and tostring(a) == tostring(b) or a ~= a and b ~= b
  end
  for key, value in pairs(a) do
    if not same(value, b[key]) then return false end
  end
  for key in pairs(b) do
    if a[key] == nil then return false end
  end
  return true
end

function check.same(a, b)
  if not same(a, b) then error(("%s differs from %s"):format(tostring(a), tostring(b)), 2) end
end

function check.fails(text, ...)
  local succeeded, why = pcall(...)
  if succeeded or not why:find(text, 1, true) then error("wanted `" .. text .. "`: " .. tostring(why), 2) end
end

return check

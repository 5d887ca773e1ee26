-- Leaves each kind of thing in the globals, and reads it all back.
local keeper, calls = {}, 0

function keeper.fill()
  calls = 5
  stock = setmetatable({ apples = 12, price = 0.5, fresh = true }, {
    __index = function(_, name) return "no " .. name end,
  })
  stock.itself, shout = stock, string.upper
  local count = 40
  function next_number() count, calls = count + 1, calls + 1 return count end
  next_number()
  local file = assert(io.open("notes", "w"))
  file:write("from lua")
  file:close()
end

function keeper.contents()
  return {
    stock.itself.apples, stock.price, stock.fresh, stock.pears, shout("a"), next_number(), calls,
    assert(io.open("notes")):read("a"),
  }
end

return keeper

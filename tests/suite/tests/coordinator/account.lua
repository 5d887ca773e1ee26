local function balance()
  local file <close> = io.open("entries", "rb")
  return file and file:seek("end") or 0
end

return {
  balance = balance,
  add = function()
    local file = assert(io.open("entries", "ab"))
    assert(file:write("x"))
    assert(file:close())
    return balance()
  end,
}

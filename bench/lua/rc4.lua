-- Swaps in an array: RC4.
local function rc4(key, text)
  local state, j = {}, 0
  for i = 0, 255 do state[i] = i end
  for i = 0, 255 do
    j = (j + state[i] + key:byte(i % #key + 1)) & 255
    state[i], state[j] = state[j], state[i]
  end
  local output = {}
  j = 0
  for at = 1, #text do
    local i = at & 255
    j = (j + state[i]) & 255
    state[i], state[j] = state[j], state[i]
    output[at] = string.char(text:byte(at) ~ state[(state[i] + state[j]) & 255])
  end
  return table.concat(output)
end

return function()
  local text = "Plaintext" .. ("."):rep(130000)
  local hidden = rc4("Key", text)
  assert(hidden:sub(1, 9) == "\xBB\xF3\x16\xE8\xD9\x40\xAF\x0A\xD3")
  assert(rc4("Key", hidden) == text)
end

-- Keeps values in files. The test puts a line before this one, which sets `version`.
local soak = {}

function soak.version() return version end

function soak.echo(value) return value end

function soak.fail() error("asked_to_fail") end

function soak.linger()
  local start = os.clock()
  while os.clock() < start + 0.002 do end
end

function soak.keep(name, text)
  print(name, text:sub(1, 8000))
  local file = assert(io.open("new", "w"))
  assert(file:write(text))
  assert(file:close())
  assert(os.rename("new", name))
end

function soak.forget(name) os.remove(name) end

function soak.recall(name)
  local file <close> = io.open(name)
  return file and file:read("a")
end

return soak

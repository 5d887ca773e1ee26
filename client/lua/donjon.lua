-- Lua modules whose functions run in an enclave. For Lua 5.4 and LuaJIT.
local command, core = require("donjon.command"), require("libdonjon_lua")

local donjon = {}

local OPTIONS = { enclave = "string", start = "table", deploy = "table" }
local IN_WORDS = { string = "a name", table = "a list of words" }

-- Maps each wrapped module to its enclave, and each wrapped function to its enclave and its name
-- there.
local targets = setmetatable({}, { __mode = "k" })

-- The enclave's own errors stay as they are. Others get the position of the caller.
local function finish(succeeded, ...)
  if succeeded then return ... end
  if succeeded == false then error((...), 0) end
  error("donjon: " .. ..., 2)
end

local function load_into(enclave, source, options)
  return command.run({ "start", "lua", "--name", enclave }, options.start or {})
    or command.run({ "deploy", enclave }, options.deploy or {}, { "--", source })
end

function donjon.wrap(module, options)
  if type(module) ~= "string" then error("donjon: wrap takes the name of a module", 2) end
  options = options or {}
  for name, value in pairs(options) do
    if not OPTIONS[name] then error("donjon: wrap has no option " .. tostring(name), 2) end
    if value and type(value) ~= OPTIONS[name] then
      error(("donjon: %s must be %s"):format(name, IN_WORDS[OPTIONS[name]]), 2)
    end
  end
  local enclave, script = options.enclave or (module:gsub("/", ".")), module:match("[^./]*$")
  local source = options.deploy ~= false and package.searchpath(module, package.path)
  if source then
    script = source:match("([^/]*)%.lua$") or script
    local complaint = load_into(enclave, source, options)
    if complaint then error(complaint, 2) end
  end
  local connected, why = core.connect(enclave)
  if not connected then
    local missing = source == nil and module .. " is not on package.path, and " or ""
    error("donjon: " .. missing .. why, 2)
  end

  local call = core.call
  local wrapped = setmetatable({}, {
    __index = function(self, field)
      if type(field) ~= "string" then return nil end
      local name = script .. ":" .. field
      local function proxy(...) return finish(call(enclave, name, ...)) end
      self[field], targets[proxy] = proxy, { enclave = enclave, name = name }
      return proxy
    end,
  })
  targets[wrapped] = { enclave = enclave }
  return wrapped
end

function donjon.batch(proxy, calls)
  local target, lengths = targets[proxy], {}
  if not (target and target.name) or type(calls) ~= "table" then
    error("donjon: batch takes a wrapped function and a list of lists of arguments", 2)
  end
  for number, arguments in ipairs(calls) do
    lengths[number] = type(arguments) == "table" and (arguments.n or #arguments)
  end
  return finish(core.batch(target.enclave, target.name, calls, lengths))
end

function donjon.move(wrapped, globals, options)
  if not targets[wrapped] then error("donjon: move takes a wrapped module", 2) end
  if _VERSION ~= "Lua 5.4" then error("donjon: move needs Lua 5.4, as the enclave has", 2) end
  local chosen = {}
  for name, value in next, globals or _G do
    if not rawequal(value, donjon) and not targets[value] then chosen[name] = value end
  end
  local graph, left_behind = require("donjon.graph").encode(chosen)
  local complaint = command.feed(graph, { "state", "import", targets[wrapped].enclave, "--graph", "-" },
    { options and options.partial and "--partial" or nil })
  if complaint then error(complaint, 2) end
  return left_behind
end

return donjon

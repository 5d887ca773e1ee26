-- A Lua 5.4 program's globals, and all that they reach, as the CBOR of the protocol's `Graph`.
local LIBRARIES = { "coroutine", "debug", "io", "math", "os", "package", "string", "table", "utf8" }
local BASIC = [[assert collectgarbage dofile error getmetatable ipairs load loadfile next pairs
  pcall print rawequal rawget rawlen rawset require select setmetatable tonumber tostring type warn
  xpcall]]
local CONSTANTS = { pi = true, huge = true, maxinteger = true, mininteger = true, charpattern = true }

local function head(major, count)
  if count < 24 then return string.char(major << 5 | count) end
  if count < 1 << 16 then return string.pack(">BI2", major << 5 | 25, count) end
  return string.pack(">BI8", major << 5 | 27, count)
end

local function integer(number) return number < 0 and head(1, ~number) or head(0, number) end
local function bytes(string) return head(2, #string) .. string end
local function array(items) return head(4, #items) .. table.concat(items) end
local function variant(index, ...) return array({ integer(index), array({ ... }) }) end

local function text(string)
  if not utf8.len(string) then string = string:gsub("[\128-\255]", "?") end
  return head(3, #string) .. string
end

local NULL, LEFT_BEHIND = "\xF6", variant(6)
local SCALARS = {
  ["nil"] = function() return variant(0) end,
  boolean = function(truth) return variant(1, truth and "\xF5" or "\xF4") end,
  number = function(number)
    if math.type(number) == "integer" then return variant(2, integer(number)) end
    return variant(3, string.pack(">Bd", 0xFB, number))
  end,
  string = function(string) return variant(4, bytes(string)) end,
}

local function is_native(value)
  return type(value) == "userdata"
    or type(value) == "function" and debug.getinfo(value, "S").what == "C"
end

-- Finds the values that the enclave also has, or can `require`. Maps each to its module and field.
local function find_builtins(globals)
  local builtins = { [_G] = { "_G" }, [globals] = { "_G" } }
  local function add(name, module)
    builtins[module] = builtins[module] or { name }
    for field, value in next, type(module) == "table" and module or {} do
      if is_native(value) and type(field) == "string" then
        builtins[value] = builtins[value] or { name, field }
      end
    end
  end
  for _, name in ipairs(LIBRARIES) do add(name, package.loaded[name]) end
  for name in BASIC:gmatch("%S+") do
    local value = rawget(_G, name)
    if is_native(value) then builtins[value] = builtins[value] or { "_G", name } end
  end
  for name, module in next, package.loaded do
    local is_c = type(name) == "string" and name ~= "libdonjon_lua" and not SCALARS[type(module)]
      and package.searchpath(name, package.cpath) and not package.searchpath(name, package.path)
    if is_c then add(name, module) end
  end
  return builtins
end

local function path(parent, key)
  -- Cut long paths short, or those in a linked list would grow without bound.
  if #parent > 200 then return (parent:gsub("%.*$", "...", 1)) end
  if type(key) ~= "string" then return parent .. "[" .. (SCALARS[type(key)] and tostring(key) or "?") .. "]" end
  if key:find("^[%a_][%w_]*$") then return parent == "" and key or parent .. "." .. key end
  return ("%s[%q]"):format(parent, key:sub(1, 40))
end

local Walk = {}
Walk.__index = Walk

function Walk:leave(where, what)
  table.insert(self.left_behind, { where, what })
  return LEFT_BEHIND
end

-- The index of the source that a Lua function was compiled from, if that can still be read.
function Walk:source_of(closure)
  local source = debug.getinfo(closure, "S").source
  if self.source_index[source] == nil then
    local name, contents = "(load)", source:sub(1, 1) ~= "=" and source
    if source:sub(1, 1) == "@" then
      local file <close> = io.open(source:sub(2), "rb")
      name, contents = source:sub(2), file and file:read("a")
    end
    self.source_index[source] = contents and #self.sources or false
    if contents then table.insert(self.sources, array({ text(name), bytes(contents) })) end
  end
  return self.source_index[source]
end

function Walk:obstacle(value)
  local kind = type(value)
  if self.builtins[value] or kind == "table" then return nil end
  if kind ~= "function" then return kind == "thread" and "a coroutine" or "userdata" end
  if is_native(value) then return "a C function" end
  if not self:source_of(value) then return "a function whose source is not in a file" end
end

-- An object is only numbered and queued here, so that deep nesting cannot overflow the stack.
function Walk:item(value, parent, key)
  local scalar = SCALARS[type(value)]
  if scalar then return scalar(value) end
  if not self.object_index[value] then
    local where, obstacle = path(parent, key), self:obstacle(value)
    if obstacle then return self:leave(where, obstacle) end
    self.object_index[value] = #self.waiting
    table.insert(self.waiting, { value, where })
  end
  return variant(5, integer(self.object_index[value]))
end

function Walk:pair(where, key, value)
  return array({ self:item(key, where, key), self:item(value, where, key) })
end

function Walk:closure(closure, where)
  local info, upvalues = debug.getinfo(closure, "Su"), {}
  for position = 1, info.nups do
    local id, name, value = debug.upvalueid(closure, position), debug.getupvalue(closure, position)
    if not self.cell_index[id] then
      self.cell_index[id] = #self.cells
      table.insert(self.cells, self:item(value, where, name))
    end
    upvalues[position] = integer(self.cell_index[id])
  end
  local lines = array({ integer(info.linedefined), integer(info.lastlinedefined) })
  local body = variant(1, integer(self:source_of(closure)), lines, bytes(string.dump(closure, true)))
  return variant(1, body, array(upvalues))
end

function Walk:object(object, where)
  local builtin, fields = self.builtins[object], {}
  if builtin then return variant(2, text(builtin[1]), builtin[2] and text(builtin[2]) or NULL) end
  if type(object) == "function" then return self:closure(object, where) end
  for key, value in next, object do fields[#fields + 1] = self:pair(where, key, value) end
  return variant(0, array(fields), self:item(debug.getmetatable(object), where, "metatable"))
end

-- The enclave has its own libraries, so what a program has added to them stays here.
function Walk:name_additions()
  for _, name in ipairs(LIBRARIES) do
    for field, value in next, name ~= "package" and package.loaded[name] or {} do
      if not is_native(value) and not CONSTANTS[field] then
        self:leave(path(name, field), "an addition to a standard library")
      end
    end
  end
end

local function is_standard(name, builtin)
  return name == "arg" or name == "_VERSION"
    or builtin and (builtin[2] == nil and builtin[1] == name or builtin[1] == "_G" and builtin[2] == name)
end

-- Gives the encoded graph, and a list of what is left behind, each as its path and what it is.
local function encode(globals)
  local walk = setmetatable({
    builtins = find_builtins(globals), left_behind = {},
    waiting = {}, object_index = {}, cells = {}, cell_index = {}, sources = {}, source_index = {},
  }, Walk)
  local roots, objects, left_behind = {}, {}, {}
  for name, value in next, globals do
    if not is_standard(name, walk.builtins[value]) then roots[#roots + 1] = walk:pair("", name, value) end
  end
  for index, it in ipairs(walk.waiting) do objects[index] = walk:object(it[1], it[2]) end
  walk:name_additions()
  for index, it in ipairs(walk.left_behind) do left_behind[index] = array({ text(it[1]), text(it[2]) }) end
  local parts = { array(roots), array(objects), array(walk.cells), array(walk.sources), array(left_behind) }
  return array(parts), walk.left_behind
end

return { encode = encode }

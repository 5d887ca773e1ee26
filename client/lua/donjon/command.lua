-- What only an enclave's owner may do is left to the `donjon` command, which holds the key.
local command = {}

local function quoted(word) return "'" .. word:gsub("'", [['\'']]) .. "'" end

local function line(...)
  local words = { "LUA_PATH_5_4=" .. quoted(package.path), quoted(os.getenv("DONJON_BIN") or "donjon") }
  if _VERSION == "Lua 5.4" then table.insert(words, 1, "LUA_CPATH_5_4=" .. quoted(package.cpath)) end
  for _, list in ipairs({ ... }) do
    for _, word in ipairs(list) do words[#words + 1] = quoted(tostring(word)) end
  end
  return table.concat(words, " ")
end

-- Runs `donjon` with the words of each list. Returns nothing on success, and else its error
-- message.
function command.run(...)
  -- LuaJIT does not give a pipe's exit status.
  local pipe = assert(io.popen(line(...) .. ' </dev/null 2>&1; echo " $?"'))
  local said, status = pipe:read("*a"):match("^(.-)%s*(%d+)\n$")
  pipe:close()
  if status ~= "0" then return said or "the donjon command was interrupted" end
end

-- Like `run`, but pipes `input` to the command, so that it touches no disk. It needs Lua 5.4.
function command.feed(input, ...)
  local log = os.tmpname()
  -- `cat` reads what the command leaves unread. Otherwise SIGPIPE would end this program.
  local pipe = assert(io.popen(line(...) .. " >" .. quoted(log) .. " 2>&1; s=$?; cat >/dev/null; exit $s", "w"))
  pipe:write(input)
  local succeeded, file = pipe:close(), assert(io.open(log))
  local said = file:read("*a")
  file:close()
  os.remove(log)
  if not succeeded then return (said:gsub("%s+$", "")) end
end

return command

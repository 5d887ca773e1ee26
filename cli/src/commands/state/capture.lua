-- Runs a program as `lua` would, and writes out the globals that it leaves.
local walker, output, program = ...
local graph, globals, assert, open = dofile(walker), _G, assert, io.open

local folder = program:match("^(.*)/") or "."
package.path = folder .. "/?.lua;" .. folder .. "/?/init.lua;" .. package.path
arg = { [0] = program, select(4, ...) }
local ran, why = loadfile(program, "t")
if ran then ran, why = pcall(ran, select(4, ...)) end
if not ran then
  io.stderr:write("lua5.4: ", tostring(why), "\n")
  os.exit(1)
end

local encoded = graph.encode(globals)
local file = assert(open(output, "wb"))
assert(file:write(encoded))
assert(file:close())

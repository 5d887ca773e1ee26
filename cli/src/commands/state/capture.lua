-- Runs a program as `lua` would, and writes out the globals that it leaves.
local walker, output, program = ...
local graph, globals, assert, open = dofile(walker), _G, assert, io.open

local folder = program:match("^(.*)/") or "."
package.path = folder .. "/?.lua;" .. folder .. "/?/init.lua;" .. package.path
arg = { [0] = program, select(4, ...) }
assert(loadfile(program, "t"))(select(4, ...))

local encoded = graph.encode(globals)
local file = assert(open(output, "wb"))
assert(file:write(encoded))
assert(file:close())

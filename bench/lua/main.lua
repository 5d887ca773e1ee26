-- main.lua PROGRAM… runs each ten times, and prints the processor time that this took.
-- With no arguments it runs one program for each line of its input, and answers with a line.
local programs = require("programs")

for _, name in ipairs(arg) do
  local program = programs[name] or error("there is no program " .. name, 0)
  local start = os.clock()
  for _ = 1, 10 do program() end
  print(string.format("%-14s%.3f s", name, os.clock() - start))
end

if #arg == 0 then
  for name in io.lines() do
    programs[name]()
    io.write("done\n"):flush()
  end
end

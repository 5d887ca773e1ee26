-- For each line of input, makes that many wrapped calls and answers with a line.
local echo = require("donjon").wrap("echo", { deploy = false }).echo

for count in io.lines() do
  for number = 1, tonumber(count) do assert(echo(number) == number) end
  io.write("done\n"):flush()
end

-- Strings: DNA sequences in FASTA format, repeated and at random.
local WIDTH = 60
local ALU = "GGCCGGGCGCGGTGGCTCACGCCTGTAATCCCAGCACTTTGGGAGGCCGAGGCGGGCGGATCACCTGAGGTCAGGAGTTCGAGA"
local AMBIGUOUS = { "a", 0.27, "c", 0.12, "g", 0.12, "t", 0.27 }
for code in ("BDHKMNRSVWY"):gmatch(".") do
  table.move({ code, 0.02 }, 1, 2, #AMBIGUOUS + 1, AMBIGUOUS)
end

local function repeated(lines, text, count)
  local twice = text .. text
  for line = 0, count - 1 do
    local from = line * WIDTH % #text + 1
    lines[#lines + 1] = twice:sub(from, from + WIDTH - 1)
  end
end

local function random(lines, weights, count)
  local seed, line = 42, {}
  for _ = 1, count do
    for column = 1, WIDTH do
      seed = (seed * 3877 + 29573) % 139968
      local left, at = seed / 139968 - weights[2], 2
      while left >= 0 and weights[at + 2] do
        at = at + 2
        left = left - weights[at]
      end
      line[column] = weights[at - 1]
    end
    lines[#lines + 1] = table.concat(line)
  end
end

return function()
  local count, lines = 4000, {}
  random(lines, AMBIGUOUS, count)
  assert(lines[1] == "cttBtatcatatgctaKggNcataaaSatgtaaaDcDRtBggDtctttataattcBgtcg")
  repeated(lines, ALU, count)
  local text = table.concat(lines, "\n")
  assert(#text == 2 * count * (WIDTH + 1) - 1)
  assert(math.abs(select(2, text:gsub("a", "")) / (count * WIDTH) - 0.27) < 0.005)
end

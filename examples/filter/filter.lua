-- Runs in the enclave, which alone knows the rules.
--
-- A rule is a line of tcpdump's language: terms joined by `and`, each of them one of
--   tcp   udp   icmp   src|dst net A.B.C.D/BITS   src|dst portrange LOW-HIGH
local PROTOCOLS = { icmp = 1, tcp = 6, udp = 17 }
local ETHERNET, IPV4 = 14, 0x0800

-- Every term comes down to a field that must lie in a range.
local function parse_term(term)
  if PROTOCOLS[term] then return "protocol", PROTOCOLS[term], PROTOCOLS[term] end
  local side, low, high = term:match("^(%l+) portrange (%d+)%-(%d+)$")
  if side == "src" or side == "dst" then return side .. "_port", tonumber(low), tonumber(high) end
  local a, b, c, d, bits
  side, a, b, c, d, bits = term:match("^(%l+) net (%d+)%.(%d+)%.(%d+)%.(%d+)/(%d+)$")
  if side == "src" or side == "dst" then
    local first = ((a * 256 + b) * 256 + c) * 256 + d
    return side, first, first | 0xFFFFFFFF >> tonumber(bits)
  end
end

local rules, line_number = {}, 0
for line in io.lines("rules.txt") do
  local rule = {}
  line, line_number = line:gsub("^\xEF\xBB\xBF", ""):match("^%s*(.-)%s*$"), line_number + 1
  if line ~= "" then
    for term in (line .. " and "):gmatch("(.-) and ") do
      local field, low, high = parse_term(term)
      if not field then error(("rules.txt:%d: unknown term: %s"):format(line_number, term), 0) end
      rule[#rule + 1] = { field = field, low = low, high = high }
    end
    rules[#rules + 1] = rule
  end
end

local function fields_of(frame)
  if #frame < ETHERNET + 20 then return end
  local kind, version, fragment, protocol, src, dst =
    string.unpack(">I2 B xxxxx I2 x B xx I4 I4", frame, ETHERNET - 1)
  if kind ~= IPV4 then return end
  local fields, ports = { protocol = protocol, src = src, dst = dst }, ETHERNET + 4 * (version & 15)
  local has_ports = (protocol == PROTOCOLS.tcp or protocol == PROTOCOLS.udp)
    and fragment & 0x1FFF == 0 and #frame >= ports + 4
  if has_ports then fields.src_port, fields.dst_port = string.unpack(">I2I2", frame, ports + 1) end
  return fields
end

local function satisfies(fields, rule)
  for i = 1, #rule do
    local term = rule[i]
    local value = fields[term.field]
    if not value or value < term.low or value > term.high then return false end
  end
  return true
end

local function matches(frame)
  local fields = fields_of(frame)
  if not fields then return false end
  for i = 1, #rules do
    if satisfies(fields, rules[i]) then return true end
  end
  return false
end

local filter = {}

-- Takes a piece of a capture. Gives the records that match a rule, and the piece's unfinished end.
function filter.select(records)
  local kept, at = {}, 1
  while at + 15 <= #records do
    local last = at + 15 + string.unpack("<I4", records, at + 8)
    if last > #records then break end
    if matches(records:sub(at + 16, last)) then kept[#kept + 1] = records:sub(at, last) end
    at = last + 1
  end
  return table.concat(kept), records:sub(at)
end

return filter

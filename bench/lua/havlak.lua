-- Graphs and sets: Paul Havlak's algorithm for the nesting of loops in a control-flow graph.
local function number_depth_first(entry)
  local nodes, of_block = {}, {}
  local function visit(block)
    local node = { block = block, number = #nodes + 1, back = {}, forward = {}, depth = 0 }
    nodes[node.number], of_block[block], node.set = node, node, node
    for _, successor in ipairs(block.successors) do
      if not of_block[successor] then visit(successor) end
    end
    node.last = #nodes
  end
  visit(entry)
  return nodes, of_block
end

local function is_ancestor(a, b) return a.number <= b.number and b.number <= a.last end

local function find(node)
  if node.set ~= node then node.set = find(node.set) end
  return node.set
end

-- Gives the number of loops, how many of them are irreducible, and their deepest nesting.
local function find_loops(entry)
  local nodes, of_block = number_depth_first(entry)
  for _, node in ipairs(nodes) do
    for _, block in ipairs(node.block.predecessors) do
      local from = of_block[block]
      table.insert(is_ancestor(node, from) and node.back or node.forward, from)
    end
  end
  local loops, irreducible, deepest = 0, 0, 0
  for number = #nodes, 1, -1 do
    local header = nodes[number]
    local body, seen, has_side_entry = {}, { [header] = true }, false
    local function include(node)
      if not seen[node] then seen[node], body[#body + 1] = true, node end
    end
    for _, from in ipairs(header.back) do include(find(from)) end
    for _, member in ipairs(body) do
      for _, from in ipairs(member.forward) do
        from = find(from)
        if is_ancestor(header, from) then
          include(from)
        else
          has_side_entry = true
          table.insert(header.forward, from)
        end
      end
    end
    if #header.back > 0 then
      header.depth = 1
      for _, member in ipairs(body) do
        member.set, header.depth = header, math.max(header.depth, member.depth + 1)
      end
      loops, deepest = loops + 1, math.max(deepest, header.depth)
      if has_side_entry then irreducible = irreducible + 1 end
    end
  end
  return loops, irreducible, deepest
end

local function edge(from, to)
  table.insert(from.successors, to)
  table.insert(to.predecessors, from)
end

local function after(...)
  local block = { successors = {}, predecessors = {} }
  for _, from in ipairs({ ... }) do edge(from, block) end
  return block
end

local function diamond(from) return after(after(from), after(from)) end

-- A loop round two smaller ones: 2^depth - 1 loops in all.
local function nest(from, depth)
  if depth == 0 then return diamond(from) end
  local header = after(from)
  local last = after(nest(nest(header, depth - 1), depth - 1))
  edge(last, header)
  return last
end

return function()
  local entry, branches, depth = after(), 40, 5
  for _ = 1, branches do
    local fork = nest(entry, depth)
    local left = after(fork)
    edge(after(left, fork), left) -- A loop with two ways in.
  end
  local loops, irreducible, deepest = find_loops(entry)
  assert(loops == branches << depth and irreducible == branches and deepest == depth)
end

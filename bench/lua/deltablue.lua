-- Polymorphic calls: DeltaBlue, the incremental constraint solver of Freeman-Benson and Maloney.
local REQUIRED, PREFERRED, STRONG_DEFAULT, NORMAL, WEAKEST = 0, 1, 2, 3, 4

local last_mark = 0
local function new_mark()
  last_mark = last_mark + 1
  return last_mark
end

local function variable(value)
  return { value = value, constraints = {}, walk = WEAKEST, stay = true, mark = 0 }
end

-- A constraint that is satisfied has an `output`, and the binary ones an `input` too.
local function class(parent)
  local new = setmetatable({}, parent)
  new.__index = new
  return new
end

local Stay = class()
function Stay:choose(mark)
  local it = self[1]
  self.output = it.mark ~= mark and self.strength < it.walk and it or nil
end
function Stay:recalculate() self.output.walk, self.output.stay = self.strength, not self.is_edit end
function Stay:execute() end

local Edit = class(Stay)
Edit.is_edit = true

local Equal = class()
function Equal:choose(mark)
  local input, output = self[1], self[2]
  if output.mark == mark or input.mark ~= mark and input.walk > output.walk then
    input, output = output, input
  end
  if output.mark == mark or self.strength >= output.walk then input, output = nil, nil end
  self.input, self.output = input, output
end
function Equal:recalculate()
  local input, output = self.input, self.output
  output.walk, output.stay = math.max(self.strength, input.walk), input.stay
  for i = 3, #self do output.stay = output.stay and self[i].stay end
  if output.stay then self:execute() end
end
function Equal:execute() self.output.value = self.input.value end

-- Its variables are the source, the target, the scale and the offset.
local Scale = class(Equal)
function Scale:execute()
  local value, scale, offset = self.input.value, self[3].value, self[4].value
  self.output.value = self.input == self[1] and value * scale + offset or (value - offset) // scale
end

local function add_consumers(of, list)
  for _, it in ipairs(of.constraints) do
    if it.output and it ~= of.source then list[#list + 1] = it end
  end
end

local function satisfy(constraint)
  local mark = new_mark()
  while constraint do
    constraint:choose(mark)
    local output = constraint.output
    if not output then return assert(constraint.strength ~= REQUIRED) end
    for _, it in ipairs(constraint) do
      if it ~= output then it.mark = mark end
    end
    local overridden, todo = output.source, { constraint }
    if overridden then overridden.input, overridden.output = nil, nil end
    output.source = constraint
    while #todo > 0 do
      local it = table.remove(todo)
      assert(it.output.mark ~= mark, "the constraints form a cycle")
      it:recalculate()
      add_consumers(it.output, todo)
    end
    output.mark, constraint = mark, overridden
  end
end

local function add(kind, strength, ...)
  local constraint = setmetatable({ strength = strength, ... }, kind)
  for _, it in ipairs(constraint) do table.insert(it.constraints, constraint) end
  satisfy(constraint)
  return constraint
end

local function remove_edit(edit)
  local freed, unsatisfied = edit.output, {}
  assert(table.remove(freed.constraints) == edit)
  freed.source, freed.walk, freed.stay = nil, WEAKEST, true
  local todo = { freed }
  while #todo > 0 do
    local reached = table.remove(todo)
    for _, it in ipairs(reached.constraints) do
      if not it.output then
        unsatisfied[#unsatisfied + 1] = it
      elseif it ~= reached.source then
        it:recalculate()
        todo[#todo + 1] = it.output
      end
    end
  end
  for strength = REQUIRED, WEAKEST do
    for _, it in ipairs(unsatisfied) do
      if it.strength == strength and not it.output then satisfy(it) end
    end
  end
end

local function inputs_known(constraint, mark)
  for _, it in ipairs(constraint) do
    if it ~= constraint.output and it.mark ~= mark and not it.stay and it.source then
      return false
    end
  end
  return true
end

-- Gives `edited` each value up to `last`, and calls `check` after each.
local function drag(edited, first, last, check)
  local edit, mark, plan = add(Edit, PREFERRED, edited), new_mark(), {}
  local todo = { edit }
  while #todo > 0 do
    local it = table.remove(todo)
    if it.output.mark ~= mark and inputs_known(it, mark) then
      plan[#plan + 1], it.output.mark = it, mark
      add_consumers(it.output, todo)
    end
  end
  for value = first, last do
    edited.value = value
    for _, it in ipairs(plan) do it:execute() end
    assert(check(value))
  end
  remove_edit(edit)
end

local function chain(length)
  local first = variable(0)
  local last = first
  for _ = 1, length do
    local following = variable(0)
    add(Equal, REQUIRED, last, following)
    last = following
  end
  add(Stay, STRONG_DEFAULT, last)
  drag(first, 1, 100, function(value) return last.value == value end)
end

local function projection(count)
  local scale, offset, targets = variable(10), variable(1000), {}
  local source
  for i = 1, count do
    source, targets[i] = variable(i), variable(i)
    add(Stay, NORMAL, source)
    add(Scale, REQUIRED, source, targets[i], scale, offset)
  end
  local function all_follow()
    for i = 1, count - 1 do
      if targets[i].value ~= i * scale.value + offset.value then return false end
    end
    return true
  end
  drag(source, 8, 17, function(value) return targets[count].value == value * 10 + 1000 end)
  drag(targets[count], 1050, 1050, function() return source.value == 5 end)
  drag(scale, 1, 5, all_follow)
  drag(offset, 1996, 2000, all_follow)
end

return function()
  for _ = 1, 10 do
    chain(100)
    projection(100)
  end
end

-- Method calls and linked lists: Martin Richards's model of an operating system's scheduler.
local IDLER, WORKER, HANDLER_A, HANDLER_B, DEVICE_A, DEVICE_B = 1, 2, 3, 4, 5, 6

local function append(queue, packet)
  packet.link = nil
  if not queue then return packet end
  local last = queue
  while last.link do last = last.link end
  last.link = packet
  return queue
end

local function packets(count, id, is_work)
  local queue
  for _ = 1, count do queue = { link = queue, id = id, is_work = is_work, at = 1, data = {} } end
  return queue
end

local Scheduler = {}
Scheduler.__index = Scheduler

function Scheduler:add(id, priority, queue, step)
  self.first = { link = self.first, id = id, priority = priority, queue = queue, step = step,
    waiting = id ~= IDLER, held = false }
  self.tasks[id] = self.first
end

function Scheduler:wait()
  self.current.waiting = true
  return self.current
end

function Scheduler:hold()
  self.holds = self.holds + 1
  self.current.held = true
  return self.current.link
end

function Scheduler:release(id)
  local task = self.tasks[id]
  task.held = false
  return task.priority > self.current.priority and task or self.current
end

function Scheduler:send(packet)
  local task, current = self.tasks[packet.id], self.current
  local was_empty = not task.queue
  self.sent, packet.id = self.sent + 1, current.id
  task.queue = append(task.queue, packet)
  return was_empty and task.priority > current.priority and task or current
end

function Scheduler:run()
  local task = self.first
  while task do
    if task.held or task.waiting and not task.queue then
      task = task.link
    else
      local packet = task.waiting and task.queue
      if packet then task.queue, task.waiting = packet.link, false end
      self.current = task
      task = task.step(self, packet)
    end
  end
end

local function idler(count)
  local bits = 1
  return function(scheduler)
    count = count - 1
    if count == 0 then return scheduler:hold() end
    local is_odd = bits & 1 == 1
    bits = is_odd and bits >> 1 ~ 0xD008 or bits >> 1
    return scheduler:release(is_odd and DEVICE_B or DEVICE_A)
  end
end

local function worker()
  local target, letter = HANDLER_A, 0
  return function(scheduler, packet)
    if not packet then return scheduler:wait() end
    target = HANDLER_A + HANDLER_B - target
    packet.id, packet.at = target, 1
    for i = 1, 4 do
      letter = letter % 26 + 1
      packet.data[i] = letter
    end
    return scheduler:send(packet)
  end
end

local function handler()
  local work, devices
  return function(scheduler, packet)
    if packet and packet.is_work then
      work = append(work, packet)
    elseif packet then
      devices = append(devices, packet)
    end
    if work and work.at > 4 then
      packet, work = work, work.link
    elseif work and devices then
      packet, devices = devices, devices.link
      packet.at, work.at = work.data[work.at], work.at + 1
    else
      return scheduler:wait()
    end
    return scheduler:send(packet)
  end
end

local function device()
  local pending
  return function(scheduler, packet)
    packet, pending = pending, packet
    if pending then return scheduler:hold() end
    if packet then return scheduler:send(packet) end
    return scheduler:wait()
  end
end

return function()
  for _ = 1, 2 do
    local scheduler = setmetatable({ tasks = {}, sent = 0, holds = 0 }, Scheduler)
    scheduler:add(IDLER, 0, nil, idler(10000))
    scheduler:add(WORKER, 1000, packets(2, WORKER, true), worker())
    scheduler:add(HANDLER_A, 2000, packets(3, DEVICE_A, false), handler())
    scheduler:add(HANDLER_B, 3000, packets(3, DEVICE_B, false), handler())
    scheduler:add(DEVICE_A, 4000, nil, device())
    scheduler:add(DEVICE_B, 5000, nil, device())
    scheduler:run()
    assert(scheduler.sent == 23246 and scheduler.holds == 9297)
  end
end

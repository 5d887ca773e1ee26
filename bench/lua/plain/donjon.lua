-- Stands in for the module, so that an example runs unchanged with no enclave.
local unpack = table.unpack or unpack
local function pack(...) return { n = select("#", ...), ... } end

return {
  wrap = function(module) return (require(module)) end,
  batch = function(wrapped, calls)
    local outcomes = {}
    for i, call in ipairs(calls) do outcomes[i] = pack(pcall(wrapped, unpack(call))) end
    return outcomes
  end,
}

-- Takes out of the standard libraries what leads to other programs, to bytecode or to C code.
local search, is_run, is_pinned = ...
local error = error

io.popen, os.execute, string.dump, package.loadlib = nil

if not is_run then
  function os.exit()
    error("os.exit ends a run, not a named enclave; return, or raise an error", 2)
  end
end

-- Lua source among the enclave's own files can be required too, after what the owner has sent. A
-- pinned enclave does not allow that, since the pin does not cover those files.
package.path, package.cpath = "./?.lua;./?/init.lua", ""
local searchers = package.searchers
searchers[3], searchers[4] = not is_pinned and searchers[2] or nil, nil
searchers[2] = function(name)
  local loader, path = search(name)
  if loader == false then
    error(path, 0)
  end
  return loader, path
end

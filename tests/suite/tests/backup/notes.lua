print("notes has booted")

local notes = {}

function notes.write(name, text, times)
  local file <close> = assert(io.open(name, "wb"))
  for _ = 1, times or 1 do assert(file:write(text)) end
  return true
end

-- In megabytes of one letter.
function notes.fill(name, letter, size) return notes.write(name, letter:rep(1 << 16), size * 16) end

function notes.read(name)
  local file <close> = io.open(name, "rb")
  return file and file:read("a") or false
end

function notes.is_filled(name, letter, size) return notes.read(name) == letter:rep(size << 20) end

function notes.remove(name) return assert(os.remove(name)) end

return notes

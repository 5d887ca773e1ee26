-- In a checkout, after `make build`: luarocks make client/lua/donjon-dev-1.rockspec
rockspec_format = "3.0"
package = "donjon"
version = "dev-1"

source = { url = "." }

description = {
  summary = "Runs a Lua module's functions in an attested enclave",
  license = "Apache-2.0",
}

supported_platforms = { "linux" }
dependencies = { "lua >= 5.1, < 5.5" }

build = {
  type = "none",
  install = {
    lua = {
      ["donjon"] = "client/lua/donjon.lua",
      ["donjon.command"] = "client/lua/donjon/command.lua",
      ["donjon.graph"] = "client/lua/donjon/graph.lua",
    },
    lib = { "target/release/libdonjon_lua.so" },
  },
}

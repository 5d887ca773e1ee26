import Config

integer = fn name -> if value = System.get_env(name), do: String.to_integer(value) end

config :ledger,
  greeting: System.get_env("LEDGER_GREETING", "hello"),
  secret: System.get_env("LEDGER_SECRET", ""),
  port: integer.("LEDGER_PORT"),
  exit_status: integer.("LEDGER_EXIT"),
  database: [
    host: System.get_env("PGHOST", "localhost"),
    port: integer.("PGPORT"),
    user: System.get_env("PGUSER"),
    password: System.get_env("PGPASSWORD"),
    name: System.get_env("PGDATABASE"),
    ca_file: System.get_env("PGSSLROOTCERT")
  ]

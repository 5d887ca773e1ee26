import Config

config :ledger, currency: "EUR"
config :logger, level: :notice
config :mnesia, dir: ~c"mnesia"

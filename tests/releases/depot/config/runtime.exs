import Config

config :depot,
  port: String.to_integer(System.get_env("DEPOT_PORT", "4040")),
  region: System.get_env("DEPOT_REGION", "nowhere")

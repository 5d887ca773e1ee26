import Config

config :mnesia, dir: ~c"book"

config :guestbook,
  port: String.to_integer(System.fetch_env!("PORT")),
  title: System.fetch_env!("TITLE")

defmodule Ledger.MixProject do
  use Mix.Project

  def project do
    [
      app: :ledger,
      version: System.get_env("VERSION", "1.0.0"),
      elixir: "~> 1.14",
      releases: [
        ledger: [
          include_erts: System.get_env("INCLUDE_ERTS", "true") == "true",
          include_executables_for: [:unix],
          steps: [:assemble, :tar]
        ]
      ]
    ]
  end

  def application do
    [
      mod: {Ledger.Application, []},
      extra_applications: [:logger, :crypto, :public_key, :ssl, :mnesia]
    ]
  end
end

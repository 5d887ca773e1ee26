defmodule Guestbook.MixProject do
  use Mix.Project

  def project do
    [
      app: :guestbook,
      version: System.get_env("VERSION", "1.0.0"),
      releases: [guestbook: [include_erts: false, steps: [:assemble, :tar]]]
    ]
  end

  def application do
    [mod: {Guestbook.Application, []}, extra_applications: [:logger, :mnesia]]
  end
end

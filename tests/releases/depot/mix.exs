defmodule Depot.MixProject do
  use Mix.Project

  def project do
    [
      app: :depot,
      version: "1.0.0",
      elixir: "~> 1.14",
      aliases: [compile: [&compile_c/1, "compile"]],
      releases: [
        depot: [
          include_erts: System.get_env("INCLUDE_ERTS", "true") == "true",
          include_executables_for: [:unix],
          steps: [:assemble, :tar]
        ]
      ]
    ]
  end

  def application do
    [mod: {Depot.Application, []}, extra_applications: [:logger, :os_mon]]
  end

  defp compile_c(_arguments) do
    File.mkdir_p!("priv")
    headers = "-I#{:code.root_dir()}/usr/include"
    cc([headers | ~w(-shared -fPIC -o priv/depot_nif.so c_src/depot_nif.c)])
    cc(~w(-o priv/png_version c_src/png_version.c -lpng))
  end

  defp cc(arguments), do: {_, 0} = System.cmd("cc", ~w(-O2 -Wall -Werror) ++ arguments)
end

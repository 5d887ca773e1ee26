# Makes this repository a dependency for Mix: the OTP application `donjon`.

defmodule Mix.Tasks.Compile.DonjonNif do
  @moduledoc "Builds the NIF into the application's `priv`."
  use Mix.Task.Compiler

  @impl true
  def run(_arguments) do
    priv = Path.join(Mix.Project.app_path(), "priv")

    case System.cmd(Path.join(__DIR__, "scripts/build-nif"), [priv], into: IO.stream()) do
      {_, 0} -> {:ok, []}
      _ -> Mix.raise("Donjon's NIF could not be built")
    end
  end
end

defmodule Donjon.MixProject do
  use Mix.Project

  def project do
    [
      app: :donjon,
      version: "0.2.0",
      language: :erlang,
      erlc_paths: ["client/erlang/src"],
      compilers: [:erlang, :donjon_nif, :app]
    ]
  end

  def application, do: [extra_applications: [:crypto, :public_key]]
end

defmodule Depot.Application do
  @moduledoc false
  use Application

  @impl true
  def start(_type, _args) do
    IO.puts("depot: booted")
    Supervisor.start_link([Depot.Server], strategy: :one_for_one)
  end
end

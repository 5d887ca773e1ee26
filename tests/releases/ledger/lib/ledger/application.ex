defmodule Ledger.Application do
  @moduledoc "Opens the table, then serves HTTPS or exits as the configuration asks."
  use Application

  @impl true
  def start(_type, _args) do
    open_table()

    if status = Application.fetch_env!(:ledger, :exit_status) do
      spawn(fn -> exit_when_started(status) end)
    end

    port = Application.fetch_env!(:ledger, :port)
    children = if port, do: [{Ledger.HttpsServer, port}], else: []
    Supervisor.start_link(children, strategy: :one_for_one, name: Ledger.Supervisor)
  end

  defp open_table do
    ensure_exists(:mnesia.change_table_copy_type(:schema, node(), :disc_copies))
    ensure_exists(:mnesia.create_table(:entry, disc_copies: [node()]))
    :ok = :mnesia.wait_for_tables([:entry], 30_000)
  end

  defp ensure_exists({:atomic, :ok}), do: :ok
  defp ensure_exists({:aborted, reason}) when elem(reason, 0) == :already_exists, do: :ok

  defp exit_when_started(status) do
    # Blocks until the start that is under way has finished.
    {:ok, _} = Application.ensure_all_started(:ledger)
    IO.puts("ledger: booted, exiting with status #{status}")
    System.halt(status)
  end
end

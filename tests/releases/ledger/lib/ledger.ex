defmodule Ledger do
  @moduledoc "What the tests call. Arguments and results have the shapes that JSON has."

  @doc "Returns once the write is on disk."
  def put(key, value) do
    {:atomic, :ok} = :mnesia.sync_transaction(fn -> :mnesia.write({:entry, key, value}) end)
    :ok = :mnesia.sync_log()
    true
  end

  def get(key) do
    case :mnesia.dirty_read(:entry, key) do
      [{:entry, _, value}] -> value
      [] -> nil
    end
  end

  @doc "`currency` is set at build time, the others by runtime.exs."
  def config do
    Map.new(
      [:currency, :greeting, :secret],
      &{to_string(&1), Application.fetch_env!(:ledger, &1)}
    )
  end

  def otp, do: String.to_integer(System.otp_release())

  def version, do: to_string(Application.spec(:ledger, :vsn))

  @doc "Runs SQL on a new connection. Returns the rows, each a list of text or nil."
  def query(sql), do: Ledger.Postgres.query(Application.fetch_env!(:ledger, :database), sql)
end

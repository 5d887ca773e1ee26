defmodule Guestbook do
  @moduledoc "The names of the guests, in the order in which they have signed."

  @spec open() :: :ok
  def open do
    :mnesia.change_table_copy_type(:schema, node(), :disc_copies)
    :mnesia.create_table(:guests, type: :ordered_set, disc_copies: [node()])
    :ok = :mnesia.wait_for_tables([:guests], 30_000)
  end

  @spec sign(String.t()) :: :ok
  def sign(name), do: change(fn -> :mnesia.write({:guests, System.os_time(), name}) end)

  @spec names() :: [String.t()]
  def names, do: :mnesia.dirty_select(:guests, [{{:_, :_, :"$1"}, [], [:"$1"]}])

  @spec rename((String.t() -> String.t())) :: :ok
  def rename(new_name) do
    write = fn {:guests, time, name}, :ok -> :mnesia.write({:guests, time, new_name.(name)}) end
    change(fn -> :mnesia.foldl(write, :ok, :guests, :write) end)
  end

  defp change(transaction) do
    {:atomic, :ok} = :mnesia.sync_transaction(transaction)
    :ok = :mnesia.sync_log()
  end
end

defmodule Counter do
  @moduledoc "Counts in the enclave `counter`, both ways."

  @doc "The fastest way: the NIF holds the session, in this VM."
  @spec by_nif() :: integer()
  def by_nif do
    {:ok, counter} = :donjon.connect(:counter)
    {:ok, _} = :donjon.call(counter, :increment, [])
    {:ok, count} = :donjon.call(counter, :return, [])
    count
  end

  @doc "Through `donjon node`, which alone holds the token. This needs no library."
  @spec by_node(node()) :: integer()
  def by_node(node) do
    {:ok, _} = GenServer.call({:donjon, node}, {:increment, []}, 30_000)
    :erpc.call(node, :counter, :return, [])
  end
end

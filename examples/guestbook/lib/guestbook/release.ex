defmodule Guestbook.Release do
  @moduledoc "What `bin/guestbook eval` runs while the release is down."

  @doc "Puts all names into capitals."
  @spec migrate() :: :stopped
  def migrate do
    # Mnesia's files belong to the node's name, and `eval` gives it none.
    {_, 0} = System.cmd("epmd", ["-daemon"])
    {:ok, _} = Node.start(:guestbook@localhost, :shortnames)
    :ok = :mnesia.start()
    :ok = Guestbook.open()
    :ok = Guestbook.rename(&String.upcase/1)
    :stopped = :mnesia.stop()
  end
end

defmodule Depot.Server do
  @moduledoc "Answers one line on each connection."
  use Task, restart: :permanent

  def start_link([]) do
    options = [:binary, packet: :line, active: false, reuseaddr: true]
    {:ok, listener} = :gen_tcp.listen(Application.fetch_env!(:depot, :port), options)
    Task.start_link(fn -> serve(listener) end)
  end

  defp serve(listener) do
    {:ok, socket} = :gen_tcp.accept(listener)

    with {:ok, line} <- :gen_tcp.recv(socket, 0) do
      :gen_tcp.send(socket, line |> String.trim() |> answer() |> to_string())
    end

    :gen_tcp.close(socket)
    serve(listener)
  end

  # Without a sync: a write that has returned must outlive the process.
  defp answer("keep " <> message), do: File.write!("messages", [message, ?\n], [:append])
  defp answer("messages"), do: File.read!("messages")
  defp answer("region"), do: Application.fetch_env!(:depot, :region)
  defp answer("nif " <> text), do: Depot.Nif.size(text)
  defp answer("memory"), do: :memsup.get_system_memory_data()[:total_memory]
  defp answer("processes"), do: :cpu_sup.nprocs()
  defp answer("disks"), do: Enum.map_join(:disksup.get_disk_data(), " ", &elem(&1, 0))

  defp answer("port " <> text) do
    port =
      Port.open({:spawn_executable, Application.app_dir(:depot, "priv/png_version")}, [:binary])

    Port.command(port, [text, ?\n])

    receive do
      {^port, {:data, line}} -> Port.close(port) && line
    end
  end
end

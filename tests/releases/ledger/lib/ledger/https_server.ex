defmodule Ledger.HttpsServer do
  @moduledoc "Answers every HTTPS request with the configured greeting."
  use Task, restart: :permanent

  @timeout_ms 10_000

  def start_link(port) do
    {:ok, listener} =
      :ssl.listen(port,
        mode: :binary,
        reuseaddr: true,
        active: false,
        certfile: ~c"cert.pem",
        keyfile: ~c"key.pem"
      )

    Task.start_link(fn -> accept(listener) end)
  end

  defp accept(listener) do
    {:ok, transport} = :ssl.transport_accept(listener)
    spawn(fn -> serve(transport) end)
    accept(listener)
  end

  defp serve(transport) do
    body = "#{Application.fetch_env!(:ledger, :greeting)} from ledger\n"

    with {:ok, socket} <- :ssl.handshake(transport, @timeout_ms) do
      :ssl.recv(socket, 0, @timeout_ms)
      :ssl.send(socket, "HTTP/1.0 200 OK\r\nContent-Length: #{byte_size(body)}\r\n\r\n#{body}")
      :ssl.close(socket)
    end
  end
end

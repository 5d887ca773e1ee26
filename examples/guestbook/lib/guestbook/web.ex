defmodule Guestbook.Web do
  @moduledoc "A POST signs the book, and every request is answered with it."

  @patience 10_000

  @spec accept(:gen_tcp.socket()) :: no_return()
  def accept(listener) do
    {:ok, socket} = :gen_tcp.accept(listener)
    spawn(fn -> serve(socket) && :gen_tcp.close(socket) end)
    accept(listener)
  end

  defp serve(socket) do
    with {:ok, {:http_request, method, _, _}} <- :gen_tcp.recv(socket, 0, @patience),
         {:ok, name} <- body(socket, 0) do
      if method == :POST, do: Guestbook.sign(name)
      title = Application.fetch_env!(:guestbook, :title)
      version = Application.spec(:guestbook, :vsn)
      page = "#{title} #{version}: #{Enum.join(Guestbook.names(), ", ")}\n"
      :gen_tcp.send(socket, "HTTP/1.0 200 OK\r\ncontent-length: #{byte_size(page)}\r\n\r\n#{page}")
    end
  end

  defp body(socket, length) do
    case :gen_tcp.recv(socket, 0, @patience) do
      {:ok, {:http_header, _, :"Content-Length", _, it}} -> body(socket, String.to_integer(it))
      {:ok, {:http_header, _, _, _, _}} -> body(socket, length)
      {:ok, :http_eoh} when length == 0 -> {:ok, ""}
      {:ok, :http_eoh} -> :inet.setopts(socket, packet: :raw) && :gen_tcp.recv(socket, length)
      other -> {:error, other}
    end
  end
end

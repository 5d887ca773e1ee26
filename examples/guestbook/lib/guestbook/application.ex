defmodule Guestbook.Application do
  @moduledoc false
  use Application

  @impl true
  @spec start(Application.start_type(), term()) :: Supervisor.on_start()
  def start(_type, _arguments) do
    :ok = Guestbook.open()
    port = Application.fetch_env!(:guestbook, :port)
    options = [:binary, packet: :http_bin, active: false, reuseaddr: true, backlog: 1024]
    {:ok, listener} = :gen_tcp.listen(port, options)
    IO.puts("guestbook #{Application.spec(:guestbook, :vsn)} listens on port #{port}")
    server = {Task, fn -> Guestbook.Web.accept(listener) end}
    Supervisor.start_link([server], strategy: :one_for_one)
  end
end

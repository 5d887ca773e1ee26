defmodule Ledger.Postgres do
  @moduledoc "Just enough of PostgreSQL's wire protocol for one query over verified TLS."

  alias Ledger.Scram

  @timeout_ms 10_000
  @ssl_request <<8::32, 80_877_103::32>>
  @protocol_version <<3::16, 0::16>>

  def query(database, sql) do
    socket = connect(database)

    try do
      log_in(socket, database)
      rows_until_ready(socket)
      send_message(socket, "Q", [sql, 0])
      rows = rows_until_ready(socket)
      send_message(socket, "X", [])
      rows
    after
      :ssl.close(socket)
    end
  end

  defp connect(database) do
    host = to_charlist(setting(database, :host))
    port = setting(database, :port)
    ca_file = to_charlist(setting(database, :ca_file))
    {:ok, tcp} = :gen_tcp.connect(host, port, [:binary, active: false], @timeout_ms)
    :ok = :gen_tcp.send(tcp, @ssl_request)
    {:ok, "S"} = :gen_tcp.recv(tcp, 1, @timeout_ms)
    options = [verify: :verify_peer, cacertfile: ca_file, server_name_indication: host]
    {:ok, socket} = :ssl.connect(tcp, options, @timeout_ms)
    socket
  end

  defp log_in(socket, database) do
    parameters = ["user", setting(database, :user), "database", setting(database, :name), ""]
    send_message(socket, "", [@protocol_version | Enum.map(parameters, &[&1, 0])])
    {"R", <<10::32, _mechanisms::binary>>} = receive_message(socket)

    {first, nonce} = Scram.first_message()
    send_message(socket, "p", ["SCRAM-SHA-256", 0, <<byte_size(first)::32>>, first])
    {"R", <<11::32, challenge::binary>>} = receive_message(socket)

    {final, server_proof} = Scram.final_message(nonce, challenge, setting(database, :password))
    send_message(socket, "p", final)
    {"R", <<12::32, ^server_proof::binary>>} = receive_message(socket)
    {"R", <<0::32>>} = receive_message(socket)
  end

  defp setting(database, key), do: database[key] || raise("the database's #{key} is not set")

  defp rows_until_ready(socket) do
    case receive_message(socket) do
      {"Z", _status} -> []
      {"D", <<_count::16, row::binary>>} -> [columns(row) | rows_until_ready(socket)]
      _other -> rows_until_ready(socket)
    end
  end

  defp columns(<<>>), do: []
  defp columns(<<-1::signed-32, rest::binary>>), do: [nil | columns(rest)]
  defp columns(<<size::32, text::binary-size(size), rest::binary>>), do: [text | columns(rest)]

  defp send_message(socket, type, body) do
    :ok = :ssl.send(socket, [type, <<IO.iodata_length(body) + 4::32>>, body])
  end

  defp receive_message(socket) do
    <<type::binary-1, size::32>> = read(socket, 5)
    body = read(socket, size - 4)
    if type == "E", do: raise("PostgreSQL: #{error_text(body)}"), else: {type, body}
  end

  defp error_text(fields), do: for("M" <> text <- String.split(fields, <<0>>), into: "", do: text)

  # To :ssl.recv/3, a length of zero means whatever has arrived.
  defp read(_socket, 0), do: <<>>

  defp read(socket, length) do
    {:ok, data} = :ssl.recv(socket, length, @timeout_ms)
    data
  end
end

defmodule Ledger.Scram do
  @moduledoc "The client's side of SCRAM-SHA-256, without channel binding."

  @header "n,,"

  @doc "Returns the message and its nonce."
  def first_message do
    nonce = Base.encode64(:crypto.strong_rand_bytes(18))
    {@header <> bare_first_message(nonce), nonce}
  end

  @doc "Returns the message, and the answer that only a server that knows the password can give."
  def final_message(nonce, challenge, password) do
    ["r=" <> joint_nonce, "s=" <> salt, "i=" <> rounds] = String.split(challenge, ",")
    true = String.starts_with?(joint_nonce, nonce)

    rounds = String.to_integer(rounds)
    salted = :crypto.pbkdf2_hmac(:sha256, password, Base.decode64!(salt), rounds, 32)
    unproven = "c=#{Base.encode64(@header)},r=#{joint_nonce}"
    transcript = Enum.join([bare_first_message(nonce), challenge, unproven], ",")

    client_key = hmac(salted, "Client Key")
    proof = :crypto.exor(client_key, hmac(:crypto.hash(:sha256, client_key), transcript))
    server_proof = hmac(hmac(salted, "Server Key"), transcript)
    {"#{unproven},p=#{Base.encode64(proof)}", "v=#{Base.encode64(server_proof)}"}
  end

  # PostgreSQL takes the user's name from the startup message instead.
  defp bare_first_message(nonce), do: "n=,r=#{nonce}"

  defp hmac(key, data), do: :crypto.mac(:hmac, :sha256, key, data)
end

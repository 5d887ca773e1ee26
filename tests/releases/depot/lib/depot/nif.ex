defmodule Depot.Nif do
  @moduledoc false
  @on_load :load

  def load, do: :erlang.load_nif(:filename.join(:code.priv_dir(:depot), ~c"depot_nif"), 0)

  def size(_binary), do: :erlang.nif_error(:not_loaded)
end

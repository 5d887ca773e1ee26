defmodule Depot.Release do
  @moduledoc "For `bin/depot eval`."

  def migrate do
    Application.load(:depot)
    IO.puts("depot: migrated #{Application.fetch_env!(:depot, :region)}")
  end
end

-module(keeper).
-export([secret/0]).

secret() -> list_to_binary(os:getenv("SECRET")).

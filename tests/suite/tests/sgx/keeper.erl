-module(keeper).
-export([secret/0, write/2, read/1]).

secret() -> list_to_binary(os:getenv("SECRET")).

write(Name, Text) -> file:write_file(Name, Text, [sync]).

read(Name) -> element(2, file:read_file(Name)).

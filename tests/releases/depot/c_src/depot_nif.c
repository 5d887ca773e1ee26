#include <erl_nif.h>

static ERL_NIF_TERM size(ErlNifEnv *env, int argc, const ERL_NIF_TERM argv[]) {
    ErlNifBinary binary;
    if (!enif_inspect_binary(env, argv[0], &binary))
        return enif_make_badarg(env);
    return enif_make_uint64(env, binary.size);
}

static ErlNifFunc functions[] = {{"size", 1, size, 0}};

ERL_NIF_INIT(Elixir.Depot.Nif, functions, NULL, NULL, NULL, NULL)

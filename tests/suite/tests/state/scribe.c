/* Writes files in the ways that the emulator itself never does. */
#include <erl_nif.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

static ERL_NIF_TERM write_both(ErlNifEnv *env, int count, const ERL_NIF_TERM arguments[]) {
    int file = open("mapped", O_RDWR | O_CREAT, 0600);
    int failed = ftruncate(file, 5);
    char *mapping = mmap(NULL, 5, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    close(file);

    FILE *stream = fopen("streamed", "w");
    fputs("words", stream);
    fflush(stream);
    if (mapping != MAP_FAILED)
        memcpy(mapping, "pages", 5);
    failed |= fsync(fileno(stream));
    return enif_make_int(env, failed);
}

static ErlNifFunc functions[] = {{"write", 0, write_both, 0}};
ERL_NIF_INIT(scribe, functions, NULL, NULL, NULL, NULL)

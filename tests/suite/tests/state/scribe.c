/* Writes files in the ways that the emulator itself never does. */
#define _GNU_SOURCE
#include <erl_nif.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

/* The mapping stays, and its descriptor does not. */
static char *store_in_mapping(const char *name) {
    int file = open(name, O_RDWR | O_CREAT, 0600);
    char *mapping = MAP_FAILED;
    if (ftruncate(file, 5) == 0)
        mapping = mmap(NULL, 5, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    close(file);
    return mapping == MAP_FAILED ? NULL : memcpy(mapping, "pages", 5);
}

static ERL_NIF_TERM write_both(ErlNifEnv *env, int count, const ERL_NIF_TERM arguments[]) {
    char *mapping = store_in_mapping("mapped");
    int failed = mapping ? msync(mapping, 5, MS_SYNC) : 0;

    FILE *stream = fopen("streamed", "w");
    fputs("words", stream);
    fflush(stream);
    failed |= fsync(fileno(stream));
    return enif_make_int(env, failed);
}

/* Goes past the C library, and syncs nothing. */
static ERL_NIF_TERM write_raw(ErlNifEnv *env, int count, const ERL_NIF_TERM arguments[]) {
    int failed = syscall(SYS_mkdirat, AT_FDCWD, "raw", 0700) != 0;
    long file = syscall(SYS_openat, AT_FDCWD, "raw/draft", O_WRONLY | O_CREAT, 0600);
    failed |= syscall(SYS_write, file, "bytes", 5) != 5;
    failed |= syscall(SYS_renameat2, AT_FDCWD, "raw/draft", AT_FDCWD, "raw/file",
                      RENAME_NOREPLACE) != 0;
    failed |= store_in_mapping("raw/mapped") == NULL;
    return enif_make_int(env, failed);
}

static ErlNifFunc functions[] = {{"write", 0, write_both, 0}, {"write_raw", 0, write_raw, 0}};
ERL_NIF_INIT(scribe, functions, NULL, NULL, NULL, NULL)

/* Work on files in the working directory: `disk WORK AMOUNT MEGABYTES` prints the seconds that it
 * took. Built as a library, it does the same inside an enclave. */
#define _GNU_SOURCE
#include <donjon_module.h>
#include <fcntl.h>
#include <pthread.h>
#include <sqlite3.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

#define IS(name) (strcmp(work, name) == 0)
#define MUST(truth) do { if (!(truth)) { perror(#truth); exit(1); } } while (0)

enum { BLOCK = 4096, MEGABYTE = 1 << 20 };

static char bytes[MEGABYTE];

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

static double commit(long count) {
    sqlite3 *base;
    MUST(sqlite3_open("base", &base) == SQLITE_OK);
    const char *setup = "pragma journal_mode = wal; pragma synchronous = full;"
                        "create table if not exists rows (body)";
    MUST(sqlite3_exec(base, setup, NULL, NULL, NULL) == SQLITE_OK);
    double start = now();
    while (count--) MUST(sqlite3_exec(base, "insert into rows values (randomblob(200))", NULL, NULL, NULL) == SQLITE_OK);
    double seconds = now() - start;
    sqlite3_close(base);
    return seconds;
}

static long writes_each;

static void *write_and_sync(void *number) {
    char name[32], block[BLOCK] = {0};
    sprintf(name, "writer%ld", (long)number);
    int file = open(name, O_RDWR | O_CREAT, 0600);
    for (long done = 0; done < writes_each; done++) {
        *(double *)block = now();
        MUST(pwrite(file, block, BLOCK, 0) == BLOCK && fsync(file) == 0);
    }
    close(file);
    return NULL;
}

static double sixteen_writers(long count) {
    pthread_t writers[16];
    writes_each = count;
    double start = now();
    for (long at = 0; at < 16; at++)
        MUST(pthread_create(&writers[at], NULL, write_and_sync, (void *)at) == 0);
    for (long at = 0; at < 16; at++)
        pthread_join(writers[at], NULL);
    return now() - start;
}

/* For `churn` it gives the longest write. Every write differs from what it replaces. */
static double measure(const char *work, long count, long megabytes) {
    if (IS("commit")) return commit(count);
    if (IS("writers"))
        return sixteen_writers(count);
    int is_sequential = IS("write") || IS("read"), is_reading = IS("read") || IS("random-read");
    long size = is_sequential ? MEGABYTE : IS("churn") ? 16 * BLOCK : BLOCK;
    int file = open("file", O_RDWR | O_CREAT | (IS("write") ? O_TRUNC : 0), 0600);
    MUST(file >= 0);
    srandom(now() * 1e6 - (long)now() * 1e6);
    for (long at = 0; at < MEGABYTE; at += sizeof(int)) *(int *)(bytes + at) = random();
    /* Otherwise the kernel would answer, and no file system would be asked. */
    if (is_reading) posix_fadvise(file, 0, 0, POSIX_FADV_DONTNEED);
    double start = now(), longest = 0;
    for (long done = 0; done < count; done++) {
        off_t offset = size * (is_sequential ? done : random() % (megabytes * MEGABYTE / size));
        for (long at = 0; at < size; at += BLOCK) ++*(long *)(bytes + at);
        double before = now();
        MUST((is_reading ? pread(file, bytes, size, offset) : pwrite(file, bytes, size, offset)) == size);
        if (now() - before > longest) longest = now() - before;
        if (IS("synced-write")) MUST(fsync(file) == 0);
    }
    MUST(is_reading || fsync(file) == 0);
    double seconds = now() - start;
    close(file);
    return IS("churn") ? longest : seconds;
}

DONJON_FUNCTION(measure) {
    const donjon_value *arguments = donjon_arg(call, 0);
    return donjon_return_float(call, measure(arguments[0].as.text, arguments[1].as.integer, arguments[2].as.integer));
}

int main(int count, char **arguments) {
    MUST(count == 4);
    printf("%.9f\n", measure(arguments[1], atol(arguments[2]), atol(arguments[3])));
}

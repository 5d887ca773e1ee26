/* Writers that never pause, and that nothing can hold back. Each state that they pass through can
 * be told from a mixture of two. */
#include "check.h"
#include <pthread.h>
#include <signal.h>
#include <sys/syscall.h>

#define WORDS (1 << 17)

static long numbers[3][2 * WORDS];
static volatile long rounds[2], is_paused;

/* Writes one number all over a file, in one call. */
static void fill(long file, long *buffer, long count, long number) {
    for (long index = 0; index < count; index++) buffer[index] = number;
    syscall(SYS_pwrite64, file, buffer, count * sizeof(long), 0);
}

static void *overwrite(void *argument) {
    long writer = (long)argument;
    long file = syscall(SYS_open, writer ? "second" : "first", O_WRONLY | O_CREAT, 0644);
    while (!is_paused) fill(file, numbers[writer], WORDS, rounds[writer] + 1), rounds[writer]++;
    return NULL;
}

/* Each version is longer than the one before, and holds its own length. */
static void *replace(void *unused) {
    for (long count = WORDS; count < 2 * WORDS; count++, rounds[0]++) {
        long file = syscall(SYS_open, "draft", O_WRONLY | O_CREAT | O_TRUNC, 0644);
        fill(file, numbers[0], count, count);
        close(file);
        syscall(SYS_rename, "draft", "first");
        usleep(10000);
    }
    return NULL;
}

/* Makes each look at the folder take so long that the others write meanwhile. */
static void *keep_large_file_fresh(void *unused) {
    long file = syscall(SYS_open, "large", O_WRONLY | O_CREAT, 0644);
    for (long number = 1; !is_paused; number++, usleep(1000)) syscall(SYS_pwrite64, file, &number, sizeof number, 24 << 20);
    return NULL;
}

/* Starts so many that overwrite, or else one that replaces, once this call has ended. */
static void *begin(void *count) {
    pthread_t thread;
    usleep(100000);
    if ((long)count == 2) pthread_create(&thread, NULL, keep_large_file_fresh, NULL);
    if (!count) pthread_create(&thread, NULL, replace, NULL);
    for (long writer = 0; writer < (long)count; writer++) pthread_create(&thread, NULL, overwrite, (void *)writer);
    while (rounds[0] < 2 || ((long)count == 2 && rounds[1] < 2)) usleep(1000);
    puts("is busy");
    return NULL;
}

DONJON_FUNCTION(start) {
    pthread_t thread;
    return pthread_create(&thread, NULL, begin, (void *)NUMBER(0));
}

DONJON_FUNCTION(pause) {
    is_paused = 1;
    return 0;
}

DONJON_FUNCTION(nothing) { return 0; }

DONJON_FUNCTION(sync_another_and_die) {
    long file = open("quiet", O_WRONLY | O_CREAT, 0644), number = 7;
    CHECK(write(file, &number, sizeof number) == sizeof number && fsync(file) == 0);
    return kill(getpid(), SIGKILL);
}

/* Gives the number that is all over the file. */
DONJON_FUNCTION(number_in) {
    long file = open(TEXT(0), O_RDONLY), size = read(file, numbers[2], sizeof numbers[2]);
    CHECK(size > 0 && close(file) == 0);
    for (long index = 0; index < size / sizeof(long); index++) CHECK(numbers[2][index] == numbers[2][0]);
    return donjon_return_int(call, numbers[2][0]);
}

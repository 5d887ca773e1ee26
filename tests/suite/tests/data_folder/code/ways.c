/* The ways in which a program can change files. With -DRAW it makes system calls itself, as Go
 * and rustix do, and with -DOBSCURE it uses functions that write from within the C library. */
#include "check.h"
#include <aio.h>
#include <dirent.h>
#include <pthread.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/uio.h>

#define IS(name) (strcmp(way, name) == 0)
#define SHARED(file, size) mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0)

#ifdef RAW
static long raw(long number, long a, long b, long c, long d) {
    register long r10 __asm__("r10") = d;
    __asm__ volatile("syscall" : "+a"(number) : "D"(a), "S"(b), "d"(c), "r"(r10) : "rcx", "r11", "memory");
    return number;
}
#else
#define raw syscall
#endif

/* Makes the file `way` begin with these eight bytes. Gives a descriptor of it, which stays open. */
static int put(donjon_call *call, const char *way, const char *text) {
    int file = open(way, O_RDWR | O_CREAT, 0644);
    CHECK(file >= 0);
    if (IS("write")) {
        CHECK(write(file, text, 8) == 8);
    } else if (IS("stream") || IS("fdopen") || IS("freopen")) {
        FILE *stream = IS("stream") ? fopen(way, "r+") : IS("fdopen") ? fdopen(file, "w") : freopen(way, "w", tmpfile());
        CHECK(stream && fputs(text, stream) >= 0 && fflush(stream) == 0);
    } else if (IS("stderr")) {
        CHECK(dup2(file, 2) == 2 && fprintf(stderr, "%s", text) == 8);
    } else if (IS("mapping")) {
        CHECK(ftruncate(file, 8) == 0);
        char *mapping = SHARED(file, 8);
        CHECK(mapping != MAP_FAILED);
        memcpy(mapping, text, 8);
        /* A write must spare the stores beside it. */
        CHECK(pwrite(file, text, 1, 0) == 1 && munmap(mapping, 8) == 0);
    } else if (IS("renameat2")) {
        int draft = open("draft", O_WRONLY | O_CREAT, 0644);
        CHECK(write(draft, text, 8) == 8);
        CHECK(renameat2(AT_FDCWD, "draft", AT_FDCWD, way, RENAME_NOREPLACE) == -1 && errno == EEXIST);
        CHECK(unlink(way) == 0 && renameat2(AT_FDCWD, "draft", AT_FDCWD, way, RENAME_NOREPLACE) == 0);
        return draft;
    } else if (IS("raw-write")) {
        CHECK(raw(SYS_pwrite64, file, (long)text, 8, 0) == 8);
    } else if (IS("raw-vector")) {
        struct iovec piece = {(void *)text, 8};
        /* Gramine may not have it. */
        CHECK(syscall(SYS_pwritev, file, &piece, 1, 0, 0) == 8 || (errno == ENOSYS && syscall(SYS_writev, file, &piece, 1) == 8));
    } else if (IS("raw-rename")) {
        long draft = raw(SYS_openat, AT_FDCWD, (long)"draft", O_WRONLY | O_CREAT, 0600);
        CHECK(raw(SYS_write, draft, (long)text, 8, 0) == 8);
        CHECK(raw(SYS_renameat, AT_FDCWD, (long)"draft", AT_FDCWD, (long)way) == 0);
        return draft;
#ifdef OBSCURE
    } else if (IS("dprintf")) {
        CHECK(dprintf(file, "%s", text) == 8);
    } else if (IS("aio")) {
        struct aiocb request = {.aio_fildes = file, .aio_buf = (void *)text, .aio_nbytes = 8};
        request.aio_sigevent.sigev_notify = SIGEV_NONE;
        const struct aiocb *list[] = {&request};
        CHECK(aio_write(&request) == 0 && aio_suspend(list, 1, NULL) == 0 && aio_return(&request) == 8);
#endif
    } else {
        CHECK(!"there is such a way");
    }
    return file;
}

DONJON_FUNCTION(put) { return put(call, TEXT(0), TEXT(1)) < 0; }

/* The end of a call seals its writes. This one has no end, so only the sync can have. */
DONJON_FUNCTION(put_sync_and_die) {
    const char *way = TEXT(0);
    int file = put(call, way, TEXT(1));
    if (file < 0) return -1;
    if (IS("aio")) {
        struct aiocb request = {.aio_fildes = file, .aio_sigevent.sigev_notify = SIGEV_NONE};
        const struct aiocb *list[] = {&request};
        CHECK(aio_fsync(O_SYNC, &request) == 0 && aio_suspend(list, 1, NULL) == 0);
    } else {
        CHECK(fsync(file) == 0);
    }
    return kill(getpid(), SIGKILL);
}

DONJON_FUNCTION(store_sync_for_reading_and_die) {
    int file = open("mapped", O_RDWR | O_CREAT, 0644);
    CHECK(ftruncate(file, 8) == 0);
    char *mapping = SHARED(file, 8);
    CHECK(mapping != MAP_FAILED);
    memcpy(mapping, TEXT(0), 8);
    CHECK(fsync(open("mapped", O_RDONLY)) == 0);
    return kill(getpid(), SIGKILL);
}

static void *put_later(void *request) {
    usleep(200000);
    char *text = strtok(request, " ");
    for (char *way; (way = strtok(NULL, " "));) put(NULL, way, text);
    printf("has put %s\n", text);
    return NULL;
}

/* Takes the text and the ways, between spaces. */
DONJON_FUNCTION(put_after_the_call) {
    pthread_t thread;
    return pthread_create(&thread, NULL, put_later, strdup(TEXT(0)));
}

DONJON_FUNCTION(get) {
    char text[100] = "";
    int file = open(TEXT(0), O_RDONLY);
    CHECK(file >= 0 && read(file, text, sizeof text - 1) >= 0 && close(file) == 0);
    return donjon_return_text(call, text);
}

static int make(const char *name, int mode, const char *text) {
    int file = open(name, O_WRONLY | O_CREAT, mode);
    return write(file, text, strlen(text)) == strlen(text) && close(file) == 0;
}

/* 4,092 bytes, so that it is too long for a system call once it is absolute. */
static char *long_path(int is_made) {
    static char path[4093];
    memset(path, 'p', 4092);
    for (int end = 200; end < 4092; end += 200) {
        path[end] = 0;
        if (is_made) mkdir(path, 0755);
        path[end] = '/';
    }
    return path;
}

DONJON_FUNCTION(make_odd_things) {
    CHECK(make(long_path(1), 0600, "far") && chmod(long_path(0), 0640) == 0);
    CHECK(make("\xff\n\\", 0644, "odd"));
    CHECK(make("private", 0600, "a") && make("read-only", 0400, "b") && make("shut", 0, "c"));
    int file = open("program", O_WRONLY | O_CREAT, 0644);
    CHECK(fchmod(file, 0751) == 0 && close(file) == 0);
    CHECK(mkdir("draft", 0750) == 0 && make("draft/inner", 0444, "d") && rename("draft", "moved") == 0);
    CHECK(mkdir("locked", 0700) == 0 && make("locked/inner", 0644, "e") && chmod("locked", 0) == 0);
    file = open("regrown", O_RDWR | O_CREAT, 0644);
    CHECK(write(file, "12345678", 8) == 8 && fsync(file) == 0);
    CHECK(ftruncate(file, 5) == 0 && ftruncate(file, 7) == 0 && close(file) == 0);
    CHECK(make("was-a-file", 0644, "f") && fsync(open(".", O_RDONLY)) == 0);
    CHECK(raw(SYS_unlink, (long)"was-a-file", 0, 0, 0) == 0 && mkdir("was-a-file", 0755) == 0);
    return 0;
}

DONJON_FUNCTION(describe_odd_things) {
    const char *names[] = {long_path(0), "\xff\n\\", "private", "read-only", "shut", "program",
                           "moved", "moved/inner", "locked", "regrown", "was-a-file"};
    char text[500], *end = text;
    for (int index = 0; index < sizeof names / sizeof *names; index++) {
        struct stat status;
        CHECK(stat(names[index], &status) == 0);
        char bytes[10];
        int file = open(names[index], O_RDONLY), count = read(file, bytes, sizeof bytes);
        end += sprintf(end, " %o:", status.st_mode);
        for (int at = 0; at < count; at++) *end++ = bytes[at] ? bytes[at] : '0';
        close(file);
    }
    *end = 0;
    return donjon_return_text(call, text + 1);
}

/* Gives whether the byte was taken. */
DONJON_FUNCTION(write_far_out) {
    int file = open(TEXT(0), O_WRONLY | O_CREAT, 0644);
    int is_taken = pwrite(file, "x", 1, NUMBER(1)) == 1;
    CHECK(is_taken || errno == ENOSPC || errno == EFBIG);
    CHECK(fsync(file) == 0 && close(file) == 0);
    return donjon_return_bool(call, is_taken);
}

DONJON_FUNCTION(length) {
    struct stat status;
    CHECK(stat(TEXT(0), &status) == 0);
    return donjon_return_int(call, status.st_size);
}

/* Writes so many megabytes of this byte. */
DONJON_FUNCTION(fill) {
    static char chunk[1 << 20];
    memset(chunk, NUMBER(2), sizeof chunk);
    int file = open(TEXT(0), O_WRONLY | O_CREAT, 0644);
    for (int count = NUMBER(1); count--;) CHECK(write(file, chunk, sizeof chunk) == sizeof chunk);
    CHECK(fsync(file) == 0 && close(file) == 0);
    return 0;
}

DONJON_FUNCTION(remove) {
    CHECK(unlink(TEXT(0)) == 0);
    return 0;
}

DONJON_FUNCTION(move) {
    CHECK(rename(TEXT(0), TEXT(1)) == 0);
    return 0;
}

/* Appends a line by a stream, and stores a byte into a mapping of the whole file. */
DONJON_FUNCTION(nudge) {
    FILE *stream = fopen(TEXT(0), "a");
    CHECK(stream && fputs("line\n", stream) >= 0 && fclose(stream) == 0);
    int file = open(TEXT(0), O_RDWR);
    off_t size = lseek(file, 0, SEEK_END);
    char *mapping = SHARED(file, size);
    CHECK(mapping != MAP_FAILED);
    mapping[0]++;
    CHECK(msync(mapping, size, MS_SYNC) == 0 && munmap(mapping, size) == 0 && close(file) == 0);
    return 0;
}

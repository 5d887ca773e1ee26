/* Numbered steps whose result can be checked from the number alone, and files in bulk. */
#include "check.h"

enum { SLOTS = 61, WORDS = 512, KEPT = 5 };

static int put(const char *name, int flags, long offset, long word, int count) {
    long words[WORDS];
    for (int at = 0; at < count; at++) words[at] = word;
    int file = open(name, O_WRONLY | O_CREAT | flags, 0600);
    int is_put = pwrite(file, words, 8 * count, offset) == 8 * count;
    return close(file) == 0 && is_put;
}

/* Whether each word is one of the two. Past the end they are zero. */
static int holds(const char *name, long offset, int count, long one, long other) {
    long words[WORDS] = {0};
    int file = open(name, O_RDONLY), is_read = pread(file, words, 8 * count, offset) >= 0;
    close(file);
    while (count--) is_read &= words[count] == one || words[count] == other;
    return is_read;
}

static char *numbered(long number) {
    static char name[40];
    sprintf(name, "file-%ld", number);
    return name;
}

/* Overwrites, renames, makes, removes, and last of all appends. It can be repeated. */
DONJON_FUNCTION(step) {
    long step = NUMBER(0);
    CHECK(put("table", 0, step % SLOTS * 8 * WORDS, step, WORDS));
    CHECK(put("draft", O_TRUNC, 0, step, 300) && rename("draft", "latest") == 0);
    CHECK(put(numbered(step), 0, 0, step, 1 + step % WORDS));
    CHECK(unlink(numbered(step - KEPT - 1)) == 0 || errno == ENOENT);
    CHECK(put("log", O_DSYNC, 8 * (step - 1), step, 1));
    return 0;
}

/* Gives the last step that is whole. The one after it may have begun. */
DONJON_FUNCTION(last_step) {
    struct stat log;
    CHECK(stat("log", &log) == 0 && log.st_size % 8 == 0);
    long last = log.st_size / 8, next = last + 1;
    for (long step = last; step > 0 && step > last - SLOTS; step--) {
        int is_next = step % SLOTS == next % SLOTS;
        CHECK(holds("log", 8 * (step - 1), 1, step, step));
        CHECK(holds("table", step % SLOTS * 8 * WORDS, WORDS, step, is_next ? next : step));
        CHECK(step <= last - KEPT || holds(numbered(step), 0, 1 + step % WORDS, step, step));
    }
    CHECK(access(numbered(last - KEPT - 1), F_OK) != 0);
    CHECK(holds("latest", 0, 300, last, last) || holds("latest", 0, 300, next, next));
    return donjon_return_int(call, last);
}

/* Takes whether to write or to check, the megabytes of one file, and the number of small ones. */
DONJON_FUNCTION(bulk) {
    static long chunk[1 << 17], found[1 << 17];
    int is_writing = NUMBER(0), file = open("large", O_RDWR | O_CREAT, 0600);
    for (long megabyte = 0; megabyte < NUMBER(1); megabyte++) {
        for (long at = 0; at < 1 << 17; at++) chunk[at] = megabyte << 17 | at;
        CHECK(!is_writing || write(file, chunk, sizeof chunk) == sizeof chunk);
        CHECK(is_writing || (read(file, found, sizeof found) == sizeof found && !memcmp(found, chunk, sizeof found)));
    }
    for (long number = 1; number <= NUMBER(2); number++) {
        char name[40];
        sprintf(name, "%ld", number / 1000);
        CHECK(!is_writing || (number > 1 && number % 1000) || mkdir(name, 0700) == 0);
        sprintf(name, "%ld/%ld", number / 1000, number);
        CHECK(is_writing ? put(name, O_EXCL, 0, number, 10) : holds(name, 0, 10, number, number));
    }
    CHECK(fsync(file) == 0 && close(file) == 0);
    return 0;
}

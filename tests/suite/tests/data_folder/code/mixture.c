/* Writes, cuts and two mappings of one file, at random, beside a copy in memory. It does
 * for every platform a part of what fsx does where programs can be started. */
#include "check.h"
#include <sys/mman.h>

enum { MOST = 40000, MAPPED = 40960 };

static char model[MOST], found[MOST + 1];
static long length;

/* Takes a seed, and whether to make the changes or only to check that they have been made. */
DONJON_FUNCTION(mix) {
    unsigned seed = NUMBER(0);
    char name[20], *mappings[2];
    sprintf(name, "%u", seed);
    int is_real = NUMBER(1), file = open(name, O_RDWR | O_CREAT, 0600);
    for (int which = 0; which < 2; which++) {
        mappings[which] = mmap(NULL, MAPPED, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
        CHECK(mappings[which] != MAP_FAILED);
    }
    memset(model, length = 0, MOST);
    for (int step = 1; step <= 400; step++) {
        int way = rand_r(&seed) % 6, at = rand_r(&seed) % MOST, size = 1 + rand_r(&seed) % 6000;
        char *mapping = mappings[rand_r(&seed) % 2];
        if (way == 4) at = length;
        if (size > MOST - at) size = MOST - at;
        if (way == 0) {
            if (at < length) memset(model + at, 0, length - at);
            length = at;
            CHECK(!is_real || ftruncate(file, at) == 0);
        } else if (way == 1) {
            CHECK(!is_real || fsync(file) == 0);
        } else if (way == 2) {
            if (at + size > length) continue;
            memset(model + at, step, size);
            if (is_real) memset(mapping + at, step, size);
            CHECK(!is_real || msync(mapping, MAPPED, MS_SYNC) == 0);
        } else {
            memset(model + at, step % 7 ? step : 0, size);
            if (at + size > length) length = at + size;
            CHECK(!is_real || pwrite(file, model + at, size, at) == size);
        }
        CHECK(!is_real || memcmp(mapping, model, length) == 0);
        CHECK(!is_real || (pread(file, found, sizeof found, 0) == length && !memcmp(found, model, length)));
    }
    CHECK(pread(file, found, sizeof found, 0) == length && memcmp(found, model, length) == 0);
    CHECK(munmap(mappings[0], 4096) == 0 && munmap(mappings[0], MAPPED) == 0 && close(file) == 0);
    return 0;
}

/* Stands in for a key store's program, and names what it manages to do to the file TARGET. */
#include <fcntl.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

static void note(const char *what, int result) {
    if (result >= 0) fprintf(stderr, " %s", what);
}

int main(void) {
    static char report[256];
    setvbuf(stderr, report, _IOFBF, sizeof report);
    fputs("done:", stderr);
    note("own-file", open("program", O_RDONLY));
    note("read", open(TARGET, O_RDONLY));
    note("write", open(TARGET, O_WRONLY));
    note("chmod", chmod(TARGET, 0777));
    note("truncate", truncate(TARGET, 0));
    note("create", open(TARGET ".new", O_WRONLY | O_CREAT, 0600));
    note("list", open("/", O_RDONLY | O_DIRECTORY));
    note("remove", unlink(TARGET));
    return 0;
}

/* What the modules here share. */
#define _GNU_SOURCE
#include <donjon_module.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

static inline int failed(donjon_call *call, int line, const char *what) {
    char message[500];
    snprintf(message, sizeof message, "line %d: %s: %s", line, what, strerror(errno));
    if (call) return donjon_fail(call, message);
    puts(message);
    return -1;
}

#define CHECK(truth) do { if (!(truth)) return failed(call, __LINE__, #truth); } while (0)
#define TEXT(index) (donjon_arg(call, index)->as.text)
#define NUMBER(index) (donjon_arg(call, index)->as.integer)

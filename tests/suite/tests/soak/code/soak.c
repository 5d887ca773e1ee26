/* Keeps values in sealed storage, or in files. LEAKY and FORGETFUL are flaws for the soak to find. */
#include <donjon_module.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#ifdef LEAKY
static void *idle(void *unused) {
    for (;;) usleep(999999);
    return unused;
}

static void leak(void) {
    static char *volatile lost;
    static const char page[256 << 10];
    pthread_t thread;
    lost = malloc(256 << 10);
    memset(lost, 1, 256 << 10);
    lost = malloc(16 << 10);
    if (write(open("/tmp/lost", O_WRONLY | O_CREAT | O_APPEND, 0600), page, sizeof page) < 0) abort();
    pthread_create(&thread, NULL, idle, NULL);
}
#else
static void leak(void) {}
#endif

static bool is_stored(const char *name) { return strncmp(name, "stored", 6) == 0; }

/* /tmp is not sealed. */
static const char *folder =
#ifdef FORGETFUL
    "/tmp";
#else
    "/data";
#endif

DONJON_FUNCTION(version) { return donjon_return_int(call, VERSION); }

DONJON_FUNCTION(echo) { return donjon_return(call, *donjon_arg(call, 0)); }

DONJON_FUNCTION(fail) { return donjon_fail(call, "asked_to_fail"); }

DONJON_FUNCTION(linger) { return usleep(20000); }

DONJON_FUNCTION(keep) {
    const char *name, *text;
    if (donjon_arg_text(call, 0, &name) || donjon_arg_text(call, 1, &text) || chdir(folder)) return -1;
    leak();
    printf("%s: %.8000s\n", name, text);
    if (is_stored(name)) return donjon_storage_put(call, name, donjon_text(text));
    FILE *file = fopen("new", "w");
    return !file || fputs(text, file) < 0 || fclose(file) || rename("new", name) ? -1 : 0;
}

DONJON_FUNCTION(forget) {
    const char *name;
    if (donjon_arg_text(call, 0, &name) || chdir(folder)) return -1;
    if (is_stored(name)) return donjon_storage_delete(call, name);
    unlink(name);
    return 0;
}

DONJON_FUNCTION(recall) {
    const char *name;
    if (donjon_arg_text(call, 0, &name) || chdir(folder)) return -1;
    donjon_value value;
    if (is_stored(name)) return donjon_storage_get(call, name, &value) || donjon_return(call, value);
    FILE *file = fopen(name, "r");
    if (!file) return 0;
    char text[(64 << 10) + 1];
    text[fread(text, 1, sizeof text - 1, file)] = 0;
    fclose(file);
    return donjon_return_text(call, text);
}

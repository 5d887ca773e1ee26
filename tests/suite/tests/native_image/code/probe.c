/* A module that uses all of donjon_module.h, and misbehaves on request. */

#include <donjon_module.h>
#include <math.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static const char *text(donjon_call *call, size_t index) {
    const char *argument = "";
    donjon_arg_text(call, index, &argument);
    return argument;
}

#define IS(name) (strcmp(text(call, 0), name) == 0)

/* It has a declared function's signature, and is exported. */
int undeclared(donjon_call *call) { return donjon_return_int(call, 1); }

DONJON_FUNCTION(add) {
    int64_t a, b;
    if (donjon_arg_int(call, 0, &a) || donjon_arg_int(call, 1, &b))
        return donjon_fail(call, "add takes two integers");
    return donjon_return_int(call, a + b);
}

DONJON_FUNCTION(echo) { return donjon_return(call, *donjon_arg(call, 0)); }

DONJON_FUNCTION(nothing) { return 0; }

/* Reads one argument of each plain type, and makes a value of each. */
DONJON_FUNCTION(mix) {
    bool truth;
    double number;
    const char *word;
    const uint8_t *bytes;
    size_t length;
    const donjon_value *field = donjon_field(donjon_arg(call, 4), "inner");
    if (donjon_arg_bool(call, 0, &truth) || donjon_arg_float(call, 1, &number) ||
        donjon_arg_text(call, 2, &word) || donjon_arg_bytes(call, 3, &bytes, &length) || !field)
        return donjon_fail(call, "wrong arguments");
    donjon_value pair[] = {donjon_text(word), donjon_int(field->as.items[1].as.integer)};
    donjon_value items[] = {donjon_null(), donjon_bool(!truth), donjon_float(number / 2),
                            donjon_bytes(bytes + 1, length - 1), donjon_map(pair, 1),
                            donjon_view(DONJON_BIG_NEGATIVE, "\0\0\0\0\0\0\0\0\0\4", 10)};
    return donjon_return(call, donjon_list(items, 6));
}

DONJON_FUNCTION(fill) {
    int64_t length = donjon_arg(call, 0)->as.integer;
    uint8_t *buffer = donjon_return_buffer(call, length);
    if (!buffer) return -1;
    buffer[length - 1] = 9;
    return 0;
}

/* Takes no notice of the refusal. */
DONJON_FUNCTION(unfit) {
    donjon_value cycle = donjon_null();
    cycle = donjon_list(&cycle, 1);
    if (IS("cycle")) donjon_return(call, cycle);
    if (IS("nan")) donjon_return_float(call, NAN);
    if (IS("latin1")) donjon_return_text(call, "caf\xe9");
    if (IS("null")) donjon_return_bytes(call, NULL, 5);
    if (IS("long")) donjon_return_bytes(call, "", (size_t)-1);
    if (IS("type")) donjon_return(call, donjon_view((donjon_type)99, NULL, 0));
    return IS("status") ? 7 : 0;
}

DONJON_FUNCTION(put) { return donjon_storage_put(call, text(call, 0), *donjon_arg(call, 1)); }

DONJON_FUNCTION(delete) { return donjon_storage_delete(call, text(call, 0)); }

DONJON_FUNCTION(get) {
    donjon_value value;
    return donjon_storage_get(call, text(call, 0), &value) || donjon_return(call, value);
}

DONJON_FUNCTION(save) {
    FILE *file = fopen(text(call, 0), "w");
    return !file || fputs(text(call, 1), file) < 0 || fclose(file);
}

DONJON_FUNCTION(load) {
    char line[100];
    FILE *file = fopen(text(call, 0), "r");
    return !file || !fgets(line, sizeof line, file) || fclose(file) || donjon_return_text(call, line);
}

DONJON_FUNCTION(variable) {
    const char *value = getenv(text(call, 0));
    return value ? donjon_return_text(call, value) : 0;
}

DONJON_FUNCTION(say) {
    donjon_log(call, text(call, 0));
    printf("%s\n", text(call, 1));
    return 0;
}

/* Returns only once a second call is in it too. */
DONJON_FUNCTION(meet) {
    static int arrived;
    __atomic_add_fetch(&arrived, 1, __ATOMIC_SEQ_CST);
    while (__atomic_load_n(&arrived, __ATOMIC_SEQ_CST) < 2) usleep(1000);
    return 0;
}

DONJON_FUNCTION(hang) {
    for (;;) pause();
    return 0;
}

static int descend(volatile int depth) { return depth < 0 ? 0 : descend(depth + 1) + 1; }

static void *stumble(void *nowhere) { return *(void *volatile *)nowhere; }

/* A block this large makes the C library abort while it holds its heap's lock. */
static void free_twice(void) {
    void *volatile block = malloc(5000);
    free(block);
    free(block);
}

DONJON_FUNCTION(crash) {
    volatile int zero = 0, seven = 7;
    pthread_t thread;
    if (IS("null")) stumble(NULL);
    if (IS("stack")) descend(0);
    if (IS("abort")) abort();
    if (IS("free")) free_twice();
    if (IS("divide")) return seven / zero;
    if (IS("trap")) __builtin_trap();
    if (IS("exit")) exit(4);
    if (IS("thread") && !pthread_create(&thread, NULL, stumble, NULL)) pthread_join(thread, NULL);
    return 0;
}

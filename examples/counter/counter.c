/* A counter that the host cannot read, and that outlives a restart. */

#include <donjon_module.h>

DONJON_ONE_AT_A_TIME;

static int read_count(donjon_call *call, int64_t *count) {
    donjon_value stored;
    if (donjon_storage_get(call, "count", &stored)) return -1;
    *count = stored.type == DONJON_INT ? stored.as.integer : 0;
    return 0;
}

/* Adds one, or the step that is given, and returns the new count. */
DONJON_FUNCTION(increment) {
    int64_t count, step = 1;
    if (donjon_arg_count(call) > 0 && donjon_arg_int(call, 0, &step))
        return donjon_fail(call, "the step is an integer");
    if (read_count(call, &count)) return -1;
    if (__builtin_add_overflow(count, step, &count))
        return donjon_fail(call, "the count would overflow");
    if (donjon_storage_put(call, "count", donjon_int(count))) return -1;
    return donjon_return_int(call, count);
}

DONJON_FUNCTION(return) {
    int64_t count;
    if (read_count(call, &count)) return -1;
    return donjon_return_int(call, count);
}

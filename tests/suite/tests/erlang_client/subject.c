/* What the callers of these tests call. */

#include <donjon_module.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static atomic_int holding, released;

DONJON_FUNCTION(echo) { return donjon_return(call, *donjon_arg(call, 0)); }

DONJON_FUNCTION(fail) { return donjon_fail(call, "as asked"); }

DONJON_FUNCTION(crash) { abort(); }

/* Returns only after `release`. */
DONJON_FUNCTION(hold) {
    holding++;
    while (!released) usleep(2000);
    holding--;
    return donjon_return_text(call, "released");
}

DONJON_FUNCTION(holding) { return donjon_return_int(call, holding); }

DONJON_FUNCTION(release) {
    released = 1;
    return 0;
}

DONJON_FUNCTION(zeros) {
    int64_t length;
    return donjon_arg_int(call, 0, &length) || !donjon_return_buffer(call, (size_t)length);
}

/* No Erlang map can be this one. */
DONJON_FUNCTION(twice) {
    donjon_value pairs[] = {donjon_text("a"), donjon_int(1), donjon_bytes("a", 1), donjon_int(2)};
    return donjon_return(call, donjon_map(pairs, 2));
}

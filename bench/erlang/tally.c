/* The enclave's side: a call that does nothing, and the work that cnode.c does itself. */

#include <donjon_module.h>
#include <stdatomic.h>

static atomic_long count;

DONJON_FUNCTION(nothing) { return 0; }

DONJON_FUNCTION(increment) { return donjon_return_int(call, ++count); }

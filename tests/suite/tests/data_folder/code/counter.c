/* Calls `counter.go`. */
#include "check.h"

long advance(void);

DONJON_FUNCTION(advance) { return donjon_return_int(call, advance()); }

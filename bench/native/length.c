#include <donjon_module.h>

DONJON_FUNCTION(length) {
    const uint8_t *bytes;
    size_t length;
    if (donjon_arg_bytes(call, 0, &bytes, &length)) return donjon_fail(call, "length takes bytes");
    return donjon_return_int(call, length);
}

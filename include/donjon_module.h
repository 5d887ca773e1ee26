/* For a shared library that runs in a native enclave. There is nothing to link against:
 *
 *     cc -shared -fPIC -I include add.c -o add.so
 *
 *     DONJON_FUNCTION(add) {
 *         int64_t a, b;
 *         if (donjon_arg_int(call, 0, &a) || donjon_arg_int(call, 1, &b))
 *             return donjon_fail(call, "add takes two integers");
 *         return donjon_return_int(call, a + b);
 *     }
 *
 * Every function here that gives an int gives 0 for success. `call`, and each pointer that comes
 * out of it, is valid until the function returns. Only one thread may use them at a time. */

#ifndef DONJON_MODULE_H
#define DONJON_MODULE_H

#include "donjon_value.h"

#ifdef __cplusplus
#include <exception>
#define DONJON_EXPORT extern "C" __attribute__((visibility("default")))
#else
#define DONJON_EXPORT __attribute__((visibility("default")))
#endif

typedef struct donjon_call donjon_call;

/* Filled in by the enclave. Use the functions below instead. Later versions only add to its end. */
struct donjon_services {
    int (*give)(donjon_call *, const donjon_value *);
    uint8_t *(*give_buffer)(donjon_call *, size_t);
    void (*fail)(donjon_call *, const char *, size_t);
    void (*log)(donjon_call *, const char *, size_t);
    int (*get)(donjon_call *, const char *, size_t, donjon_value *);
    int (*put)(donjon_call *, const char *, size_t, const donjon_value *);
    int (*remove)(donjon_call *, const char *, size_t);
};

struct donjon_call {
    const struct donjon_services *services;
    const donjon_value *arguments;
    size_t count;
};

/* Declares a function that clients can call. They can call nothing else in the library. */
#define DONJON_FUNCTION(name)                                                                      \
    static int donjon_body_##name(donjon_call *call);                                              \
    DONJON_EXPORT int donjon_function_##name(donjon_call *call);                                   \
    DONJON_EXPORT int donjon_function_##name(donjon_call *call) {                                  \
        return donjon_enter(donjon_body_##name, call);                                             \
    }                                                                                              \
    static int donjon_body_##name(donjon_call *call __attribute__((unused)))

/* Calls from different sessions run at once, each on a thread of its own. Write this once, outside
 * any function, and the library gets one call at a time. */
#define DONJON_ONE_AT_A_TIME DONJON_EXPORT void donjon_one_at_a_time(void); \
    DONJON_EXPORT void donjon_one_at_a_time(void) {} struct donjon_call

/* Arguments. Each of these fails if the argument is missing or of another type. */

static inline size_t donjon_arg_count(const donjon_call *call) { return call->count; }

/* NULL if there is no argument at `index`. */
static inline const donjon_value *donjon_arg(const donjon_call *call, size_t index) {
    return index < call->count ? &call->arguments[index] : NULL;
}

static inline bool donjon_arg_is(const donjon_call *call, size_t index, donjon_type type) {
    return index < call->count && call->arguments[index].type == type;
}

static inline int donjon_arg_bool(const donjon_call *call, size_t index, bool *truth) {
    if (!donjon_arg_is(call, index, DONJON_BOOL)) return -1;
    *truth = call->arguments[index].as.integer != 0;
    return 0;
}

static inline int donjon_arg_int(const donjon_call *call, size_t index, int64_t *integer) {
    if (!donjon_arg_is(call, index, DONJON_INT)) return -1;
    *integer = call->arguments[index].as.integer;
    return 0;
}

/* Takes an integer too. */
static inline int donjon_arg_float(const donjon_call *call, size_t index, double *number) {
    if (donjon_arg_is(call, index, DONJON_FLOAT)) *number = call->arguments[index].as.number;
    else if (donjon_arg_is(call, index, DONJON_INT))
        *number = (double)call->arguments[index].as.integer;
    else return -1;
    return 0;
}

/* A C string, so text that holds a zero fails. Takes an atom too. */
static inline int donjon_arg_text(const donjon_call *call, size_t index, const char **text) {
    if (!donjon_arg_is(call, index, DONJON_TEXT) && !donjon_arg_is(call, index, DONJON_ATOM))
        return -1;
    if (strlen(call->arguments[index].as.text) != call->arguments[index].length) return -1;
    *text = call->arguments[index].as.text;
    return 0;
}

/* Takes text too. */
static inline int donjon_arg_bytes(const donjon_call *call, size_t index, const uint8_t **bytes,
                                   size_t *length) {
    if (!donjon_arg_is(call, index, DONJON_BYTES) && !donjon_arg_is(call, index, DONJON_TEXT))
        return -1;
    *bytes = call->arguments[index].as.bytes;
    *length = call->arguments[index].length;
    return 0;
}

/* Results. A function that sets none returns null. */

static inline int donjon_return(donjon_call *call, donjon_value value) {
    return call->services->give(call, &value);
}

static inline int donjon_return_bool(donjon_call *call, bool truth) {
    return donjon_return(call, donjon_bool(truth));
}

static inline int donjon_return_int(donjon_call *call, int64_t integer) {
    return donjon_return(call, donjon_int(integer));
}

static inline int donjon_return_float(donjon_call *call, double number) {
    return donjon_return(call, donjon_float(number));
}

static inline int donjon_return_text(donjon_call *call, const char *text) {
    return donjon_return(call, donjon_text(text));
}

static inline int donjon_return_bytes(donjon_call *call, const void *bytes, size_t length) {
    return donjon_return(call, donjon_bytes(bytes, length));
}

/* Sets the result to `length` zero bytes and gives them to be filled in, which saves a copy. They
 * are valid until another result is set. NULL if `length` is too large. */
static inline uint8_t *donjon_return_buffer(donjon_call *call, size_t length) {
    return call->services->give_buffer(call, length);
}

/* Fails the call with a message for the caller: write `return donjon_fail(...)`. If one of Donjon's
 * own functions has failed, return -1 instead, and the caller gets Donjon's reason. */
static inline int donjon_fail(donjon_call *call, const char *message) {
    call->services->fail(call, message, strlen(message));
    return -1;
}

/* Adds a line to what `donjon logs` shows. So do stdout and stderr. */
static inline void donjon_log(donjon_call *call, const char *line) {
    call->services->log(call, line, strlen(line));
}

/* Sealed storage, which the libraries of an enclave share. A change is on the host's disk, whole,
 * when its function returns. */

/* A key that is not there gives null. */
static inline int donjon_storage_get(donjon_call *call, const char *key, donjon_value *value) {
    return call->services->get(call, key, strlen(key), value);
}

static inline int donjon_storage_put(donjon_call *call, const char *key, donjon_value value) {
    return call->services->put(call, key, strlen(key), &value);
}

static inline int donjon_storage_delete(donjon_call *call, const char *key) {
    return call->services->remove(call, key, strlen(key));
}

/* For DONJON_FUNCTION. An exception that leaves a C++ function fails the call. */
static inline int donjon_enter(int (*body)(donjon_call *), donjon_call *call) {
#if defined(__cplusplus) && defined(__cpp_exceptions)
    try {
        return body(call);
    } catch (const std::exception &exception) {
        return donjon_fail(call, exception.what());
    } catch (...) {
        return donjon_fail(call, "the function threw an exception");
    }
#else
    return body(call);
#endif
}

#endif

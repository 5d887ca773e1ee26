/* Arguments and results, for modules (donjon_module.h) and for clients (donjon.h).
 *
 * A value is a view: it owns nothing that it points to, and is never freed. Donjon copies the
 * values that it is given before it returns, so they may live on the stack. */

#ifndef DONJON_VALUE_H
#define DONJON_VALUE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

typedef enum donjon_type {
    DONJON_NULL = 0,
    DONJON_BOOL = 1,         /* as.integer is 0 or 1 */
    DONJON_INT = 2,          /* as.integer */
    DONJON_FLOAT = 3,        /* as.number, which is finite */
    DONJON_TEXT = 4,         /* as.text: `length` bytes of UTF-8; from Donjon, a zero follows */
    DONJON_BYTES = 5,        /* as.bytes: `length` of them */
    DONJON_LIST = 6,         /* as.items: `length` values */
    DONJON_MAP = 7,          /* as.items: `length` pairs, each a key and then its value */
    DONJON_BIG = 8,          /* as.bytes: an integer n past int64_t, big-endian */
    DONJON_BIG_NEGATIVE = 9, /* as.bytes: the same n, standing for -1 - n */
    DONJON_ATOM = 10,        /* Erlang's; like text */
    DONJON_TUPLE = 11,       /* Erlang's; like a list */
    DONJON_TERM = 12         /* as.bytes: any other Erlang term, in the external term format */
} donjon_type;

typedef struct donjon_value {
    donjon_type type;
    size_t length;
    union {
        int64_t integer;
        double number;
        const char *text;
        const uint8_t *bytes;
        const struct donjon_value *items;
    } as;
} donjon_value;

/* A value of any type that points to its contents. */
static inline donjon_value donjon_view(donjon_type type, const void *start, size_t length) {
    donjon_value value;
    value.type = type;
    value.length = length;
    value.as.bytes = (const uint8_t *)start;
    return value;
}

static inline donjon_value donjon_null(void) { return donjon_view(DONJON_NULL, NULL, 0); }

static inline donjon_value donjon_bool(bool truth) {
    donjon_value value = donjon_view(DONJON_BOOL, NULL, 0);
    value.as.integer = truth;
    return value;
}

static inline donjon_value donjon_int(int64_t integer) {
    donjon_value value = donjon_view(DONJON_INT, NULL, 0);
    value.as.integer = integer;
    return value;
}

static inline donjon_value donjon_float(double number) {
    donjon_value value = donjon_view(DONJON_FLOAT, NULL, 0);
    value.as.number = number;
    return value;
}

static inline donjon_value donjon_text(const char *text) {
    return donjon_view(DONJON_TEXT, text, strlen(text));
}

static inline donjon_value donjon_bytes(const void *bytes, size_t length) {
    return donjon_view(DONJON_BYTES, bytes, length);
}

static inline donjon_value donjon_list(const donjon_value *items, size_t count) {
    return donjon_view(DONJON_LIST, items, count);
}

/* `items` holds twice `pairs` values: a key, its value, the next key, and so on. */
static inline donjon_value donjon_map(const donjon_value *items, size_t pairs) {
    return donjon_view(DONJON_MAP, items, pairs);
}

/* What a map holds under a key that is text or an atom. NULL if it has none, or is no map. */
static inline const donjon_value *donjon_field(const donjon_value *map, const char *name) {
    size_t pair, length = strlen(name);
    for (pair = 0; map && map->type == DONJON_MAP && pair < map->length; pair++) {
        const donjon_value *key = &map->as.items[2 * pair];
        if ((key->type == DONJON_TEXT || key->type == DONJON_ATOM) && key->length == length &&
            memcmp(key->as.text, name, length) == 0)
            return key + 1;
    }
    return NULL;
}

#endif

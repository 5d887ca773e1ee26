/* libdonjon: calls enclaves from C. Build with `pkg-config --cflags --libs donjon`.
 *
 * Each connection is attested before anything is sent. A call or a change that is interrupted is
 * not sent again, because it may have taken effect. The next request connects anew. Threads that
 * share a client take turns, so give each its own. Strings are UTF-8. */

#ifndef DONJON_H
#define DONJON_H

#include "donjon_value.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef enum donjon_status {
    DONJON_OK = 0,
    DONJON_FAILED = 1,
    DONJON_MISUSED = 2,    /* a NULL, or a value that cannot be sent; nothing was sent */
    DONJON_REFUSED = 3,    /* by attestation or a grant */
    DONJON_INTERRUPTED = 4 /* the enclave went away meanwhile, as it does after a crash */
} donjon_status;

/* The message of this thread's last failure. It is valid until this thread's next failure. */
const char *donjon_last_error(void);

/* A function gives a value through `donjon_value **`, which may be NULL if the value is not wanted.
 * After a failure the value is NULL. Free each value with donjon_free, but never its parts. */
void donjon_free(donjon_value *value);

typedef struct donjon_client donjon_client;

/* A field that is zero keeps the value that `donjon start` or `donjon connect` saved in
 * DONJON_HOME. */
typedef struct donjon_options {
    const char *token;          /* a token's text, from `donjon grant`; `name` may then be NULL */
    const char *address;        /* HOST:PORT, or the absolute path of a socket */
    const char *policy_file;    /* as --policy */
    const char *simulated_host; /* as --trust-simulated */
    const char *passphrase;     /* of the owner's key */
    uint32_t timeout_ms;        /* a slower call gives DONJON_FAILED, but may go on inside */
    bool as_owner;              /* without this the owner's key is never read */
    uintptr_t reserved[8];      /* zero: later versions put their options here */
} donjon_options;

/* `options` may be NULL. Returns once the enclave's evidence has been accepted. */
donjon_status donjon_connect(const char *name, const donjon_options *options,
                             donjon_client **client);
void donjon_close(donjon_client *client);

/* A map: "name", "kind", "owner", "measurement" (bytes), "pinned", and "hardware", which is false
 * if the evidence is simulated. */
donjon_status donjon_identity(donjon_client *client, donjon_value **identity);

/* For the owner: deploys shared libraries, Lua scripts or Erlang code, with their dependencies. */
donjon_status donjon_deploy(donjon_client *client, const char *const *files, size_t count);

/* For the owner: records the current version of the sealed state, so that the host cannot roll it
 * back past this point unnoticed. Connecting, deploying and changing keys do this automatically. */
donjon_status donjon_checkpoint(donjon_client *client);

donjon_status donjon_invoke(donjon_client *client, const char *function,
                            const donjon_value *arguments, size_t count, donjon_value **result);

/* The receipt is text, which `donjon verify` checks once it is in a file. */
donjon_status donjon_invoke_with_receipt(donjon_client *client, const char *function,
                                         const donjon_value *arguments, size_t count,
                                         donjon_value **result, donjon_value **receipt);

/* Keys. A key is described by a map: "label", "type", "generated" (inside, and not imported), and
 * "public_key" (the bytes of a DER SubjectPublicKeyInfo). */

/* `type` is rsa2048, rsa3072, rsa4096, p256, p384 or ed25519. */
donjon_status donjon_key_generate(donjon_client *client, const char *label, const char *type,
                                  donjon_value **key);

/* `file` holds a key file, as `donjon key import` takes it. `passphrase` may be NULL. */
donjon_status donjon_key_import(donjon_client *client, const char *label, const void *file,
                                size_t length, const char *passphrase, donjon_value **key);

donjon_status donjon_key_describe(donjon_client *client, const char *label, donjon_value **key);
donjon_status donjon_key_list(donjon_client *client, donjon_value **keys);
donjon_status donjon_key_delete(donjon_client *client, const char *label);

/* PKCS#1 v1.5 or DER ECDSA over the message's SHA-256, or Ed25519 over the message. */
donjon_status donjon_key_sign(donjon_client *client, const char *label, const void *message,
                              size_t length, donjon_value **signature);

/* RSA-OAEP with SHA-256. donjon_free wipes the plaintext. */
donjon_status donjon_key_decrypt(donjon_client *client, const char *label, const void *ciphertext,
                                 size_t length, donjon_value **plaintext);

#ifdef __cplusplus
}
#endif

#endif

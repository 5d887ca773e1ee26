/* Loads the module, and judges its signatures with OpenSSL. */

#define _GNU_SOURCE
#include <dlfcn.h>
#include <openssl/ec.h>
#include <openssl/rsa.h>
#include <openssl/x509.h>
#include <p11-kit/pkcs11.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define COUNT(array) (sizeof(array) / sizeof(*(array)))
#define ATTRIBUTE(type, value) {type, &(value), sizeof(value)}
#define TEXT(type, text) {type, text, strlen(text)}
#define PLAIN(type) (&(CK_MECHANISM){type, NULL, 0})
#define WITH(type, parameter) (&(CK_MECHANISM){type, &(parameter), sizeof(parameter)})

#define CHECK(condition) ((condition) ? (void)0 : fail(__FILE__, __LINE__, #condition, 0))
#define GIVES(code, call) \
    do { \
        CK_RV given = module->call; \
        if (given != (code)) fail(__FILE__, __LINE__, #call " should give " #code, given); \
    } while (0)
#define OK(call) GIVES(CKR_OK, call)

static CK_FUNCTION_LIST *module;
CK_BYTE digest[32] = "thirty-two bytes, as of SHA-256";

static inline void fail(const char *file, int line, const char *what, CK_RV given) {
    dprintf(1, "%s:%d: %s (0x%lx)\n", file, line, what, given);
    _exit(1);
}

static inline void load(void) {
    void *library = dlopen(getenv("PKCS11_MODULE_PATH"), RTLD_NOW);
    CHECK(library);
    CHECK(((CK_C_GetFunctionList)dlsym(library, "C_GetFunctionList"))(&module) == CKR_OK);
}

static inline CK_SESSION_HANDLE open_session(CK_SLOT_ID slot, CK_FLAGS flags) {
    CK_SESSION_HANDLE session;
    OK(C_OpenSession(slot, CKF_SERIAL_SESSION | flags, NULL, NULL, &session));
    return session;
}

/* The one object that matches, or none. */
static inline CK_OBJECT_HANDLE search(CK_SESSION_HANDLE session, CK_ATTRIBUTE *wanted, CK_ULONG size) {
    CK_OBJECT_HANDLE found[2] = {CK_INVALID_HANDLE};
    CK_ULONG count;
    OK(C_FindObjectsInit(session, wanted, size));
    OK(C_FindObjects(session, found, 2, &count));
    OK(C_FindObjectsFinal(session));
    CHECK(count < 2);
    return found[0];
}

static inline CK_OBJECT_HANDLE find(CK_SESSION_HANDLE session, CK_OBJECT_CLASS class, char *label) {
    CK_ATTRIBUTE wanted[] = {ATTRIBUTE(CKA_CLASS, class), TEXT(CKA_LABEL, label)};
    return search(session, wanted, COUNT(wanted));
}

static inline EVP_PKEY *public_key(CK_SESSION_HANDLE session, CK_OBJECT_HANDLE key) {
    CK_BYTE der[1024];
    const CK_BYTE *start = der;
    CK_ATTRIBUTE info = ATTRIBUTE(CKA_PUBLIC_KEY_INFO, der);
    OK(C_GetAttributeValue(session, key, &info, 1));
    EVP_PKEY *parsed = d2i_PUBKEY(NULL, &start, info.ulValueLen);
    CHECK(parsed);
    return parsed;
}

/* Whether `r` and `s`, each half of `signature`, sign the 32 bytes of `input`. */
static inline int ecdsa_holds(EVP_PKEY *key, CK_BYTE *input, CK_BYTE *signature, CK_ULONG size) {
    ECDSA_SIG *pair = ECDSA_SIG_new();
    ECDSA_SIG_set0(pair, BN_bin2bn(signature, size / 2, NULL), BN_bin2bn(signature + size / 2, size / 2, NULL));
    CK_BYTE der[128], *end = der;
    i2d_ECDSA_SIG(pair, &end);
    EVP_PKEY_CTX *context = EVP_PKEY_CTX_new(key, NULL);
    int holds = EVP_PKEY_verify_init(context) == 1 && EVP_PKEY_verify(context, der, end - der, input, 32) == 1;
    EVP_PKEY_CTX_free(context);
    ECDSA_SIG_free(pair);
    return holds;
}

/* With P-256, into 64 bytes. */
static inline CK_RV sign(CK_SESSION_HANDLE session, CK_OBJECT_HANDLE key, CK_BYTE *input, CK_BYTE *signature) {
    CK_RV code = module->C_SignInit(session, PLAIN(CKM_ECDSA), key);
    return code != CKR_OK ? code : module->C_Sign(session, input, 32, signature, &(CK_ULONG){64});
}

/* Signs as a server would: signer MODULE|openssl KEY
 *
 * KEY is a label in the module's first token, and KEY.key is the same key in a file. For each line
 * of input, which holds a number of seconds, it signs for that long, and prints the number of
 * signatures and the seconds that they took. The last of them is verified.
 */

#include <dlfcn.h>
#include <openssl/ec.h>
#include <openssl/pem.h>
#include <p11-kit/pkcs11.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#define CHECK(condition) ((condition) ? (void)0 : (fprintf(stderr, "failed: %s\n", #condition), exit(1)))
#define OK(call) CHECK(module->call == CKR_OK)

static CK_FUNCTION_LIST *module;
static CK_SESSION_HANDLE session;
static CK_OBJECT_HANDLE handle;
static EVP_PKEY *key;
static EVP_PKEY_CTX *in_process;
static int is_rsa;
static unsigned char digest[32] = "thirty-two bytes, as of SHA-256", signature[512];

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

static void open_token(const char *path, char *label) {
    void *library = dlopen(path, RTLD_NOW);
    CHECK(library && ((CK_C_GetFunctionList)dlsym(library, "C_GetFunctionList"))(&module) == CKR_OK);
    OK(C_Initialize(&(CK_C_INITIALIZE_ARGS){.flags = CKF_OS_LOCKING_OK}));
    CK_SLOT_ID slots[64];
    CK_ULONG count;
    OK(C_GetSlotList(CK_TRUE, NULL, &count));
    CHECK(count > 0 && count <= 64);
    OK(C_GetSlotList(CK_TRUE, slots, &count));
    OK(C_OpenSession(slots[0], CKF_SERIAL_SESSION, NULL, NULL, &session));
    OK(C_Login(session, CKU_USER, (CK_BYTE *)"1234", 4));
    CK_OBJECT_CLASS class = CKO_PRIVATE_KEY;
    CK_ATTRIBUTE wanted[] = {{CKA_CLASS, &class, sizeof class}, {CKA_LABEL, label, strlen(label)}};
    OK(C_FindObjectsInit(session, wanted, 2));
    OK(C_FindObjects(session, &handle, 1, &count));
    OK(C_FindObjectsFinal(session));
    CHECK(count == 1);
}

/* OpenSSL keeps its context from one signature to the next, which is its fastest. */
static size_t sign(void) {
    size_t size = sizeof signature;
    if (module) {
        OK(C_SignInit(session, &(CK_MECHANISM){is_rsa ? CKM_RSA_PKCS : CKM_ECDSA}, handle));
        OK(C_Sign(session, digest, sizeof digest, signature, &size));
    } else {
        CHECK(EVP_PKEY_sign(in_process, signature, &size, digest, sizeof digest) == 1);
    }
    return size;
}

static void verify(size_t size) {
    if (module && !is_rsa) {
        ECDSA_SIG *pair = ECDSA_SIG_new();
        ECDSA_SIG_set0(pair, BN_bin2bn(signature, size / 2, NULL), BN_bin2bn(signature + size / 2, size / 2, NULL));
        size = i2d_ECDSA_SIG(pair, &(unsigned char *){signature});
        ECDSA_SIG_free(pair);
    }
    EVP_PKEY_CTX *judge = EVP_PKEY_CTX_new(key, NULL);
    CHECK(EVP_PKEY_verify_init(judge) == 1 && EVP_PKEY_verify(judge, signature, size, digest, sizeof digest) == 1);
    EVP_PKEY_CTX_free(judge);
}

int main(int count, char **arguments) {
    char path[256];
    CHECK(count == 3);
    snprintf(path, sizeof path, "%s.key", arguments[2]);
    key = PEM_read_bio_PrivateKey(BIO_new_file(path, "r"), NULL, NULL, NULL);
    CHECK(key);
    is_rsa = EVP_PKEY_is_a(key, "RSA");
    if (strcmp(arguments[1], "openssl")) open_token(arguments[1], arguments[2]);
    else CHECK(EVP_PKEY_sign_init(in_process = EVP_PKEY_CTX_new(key, NULL)) == 1);

    for (double seconds; scanf("%lf", &seconds) == 1;) {
        double start = now(), elapsed;
        size_t signatures = 0, size;
        do size = sign(), signatures++;
        while ((elapsed = now() - start) < seconds);
        verify(size);
        printf("%zu %.9f\n", signatures, elapsed);
        fflush(stdout);
    }
}

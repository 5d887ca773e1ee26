/* Signs with the key `web` in several threads, and checks each signature, until its input ends.
 * It answers each line once every thread has begun and finished further signatures. */

#include "../pkcs11/c/support.h"
#include <pthread.h>
#include <stdatomic.h>

enum { THREADS = 3, FURTHER = 20 };

static atomic_long counts[THREADS];

static void *keep_signing(void *count) {
    CK_SESSION_HANDLE session = open_session(0, 0);
    CK_OBJECT_HANDLE key = find(session, CKO_PRIVATE_KEY, "web");
    EVP_PKEY *public = public_key(session, key);
    for (;; usleep(2000)) {
        CK_BYTE signature[64];
        CHECK(sign(session, key, digest, signature) == CKR_OK);
        CHECK(ecdsa_holds(public, digest, signature, sizeof signature));
        ++*(atomic_long *)count;
    }
    return NULL;
}

int main(void) {
    load();
    OK(C_Initialize(NULL));
    for (int i = 0; i < THREADS; i++) CHECK(!pthread_create(&(pthread_t){0}, NULL, keep_signing, &counts[i]));
    while (getchar() != EOF) {
        for (int i = 0; i < THREADS; i++)
            for (long goal = counts[i] + FURTHER; counts[i] < goal;) usleep(2000);
        dprintf(1, "signing\n");
    }
    _exit(0);
}

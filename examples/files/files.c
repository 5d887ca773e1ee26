/* A loop that encrypts a chunk, writes it to a file, reads it back and decrypts it.
 * These are ordinary file calls. In an enclave the files are sealed as well. */

#include <donjon_module.h>
#include <fcntl.h>
#include <openssl/evp.h>
#include <openssl/rand.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { FILES = 16, LARGEST = 16 << 20, KEY = 32, NONCE = 12, TAG = 16 };

DONJON_ONE_AT_A_TIME;

/* A file is a nonce, a tag, and the ciphertext. */
static bool transform(bool encrypting, const uint8_t *key, uint8_t *file, uint8_t *plain, int size) {
    uint8_t *tag = file + NONCE, *cipher = tag + TAG;
    uint8_t *from = encrypting ? plain : cipher, *to = encrypting ? cipher : plain;
    int length;
    EVP_CIPHER_CTX *gcm = EVP_CIPHER_CTX_new();
    bool done = gcm && (!encrypting || RAND_bytes(file, NONCE) == 1) &&
                EVP_CipherInit(gcm, EVP_aes_256_gcm(), key, file, encrypting) &&
                EVP_CipherUpdate(gcm, to, &length, from, size) &&
                (encrypting || EVP_CIPHER_CTX_ctrl(gcm, EVP_CTRL_AEAD_SET_TAG, TAG, tag)) &&
                EVP_CipherFinal(gcm, to + length, &length) &&
                (!encrypting || EVP_CIPHER_CTX_ctrl(gcm, EVP_CTRL_AEAD_GET_TAG, TAG, tag));
    EVP_CIPHER_CTX_free(gcm);
    return done;
}

static bool save(const char *path, const uint8_t *bytes, ssize_t size, bool synced) {
    int file = open(path, O_WRONLY | O_CREAT | O_TRUNC, 0600);
    if (file < 0) return false;
    bool done = write(file, bytes, size) == size && (!synced || fsync(file) == 0);
    return close(file) == 0 && done;
}

static bool load(const char *path, uint8_t *bytes, ssize_t size) {
    int file = open(path, O_RDONLY);
    if (file < 0) return false;
    bool done = read(file, bytes, size) == size;
    return close(file) == 0 && done;
}

/* Gives what went wrong, or NULL. */
static const char *loop(int size, int64_t rounds, bool synced) {
    int stored = NONCE + TAG + size;
    uint8_t key[KEY], *memory = malloc(2 * (size + stored));
    if (!memory) return "out of memory";
    uint8_t *chunk = memory, *back = chunk + size, *out = back + size, *in = out + stored;
    const char *problem = RAND_bytes(key, KEY) == 1 ? NULL : "cannot make a key";
    for (int64_t round = 0; round < rounds && !problem; round++) {
        char path[32];
        snprintf(path, sizeof path, "chunk-%d", (int)(round % FILES));
        memset(chunk, (uint8_t)round, size);
        if (!transform(true, key, out, chunk, size)) problem = "cannot encrypt";
        else if (!save(path, out, stored, synced)) problem = "cannot write a file";
        else if (!load(path, in, stored)) problem = "cannot read a file";
        else if (!transform(false, key, in, back, size) || memcmp(back, chunk, size))
            problem = "a file came back changed";
    }
    OPENSSL_cleanse(key, KEY);
    free(memory);
    return problem;
}

/* cycle(size, rounds [, sync each file]) gives the number of bytes that came back intact. */
DONJON_FUNCTION(cycle) {
    int64_t size, rounds;
    bool synced = true;
    if (donjon_arg_int(call, 0, &size) || size < 1 || size > LARGEST ||
        donjon_arg_int(call, 1, &rounds) || rounds < 0 || rounds > INT32_MAX ||
        (donjon_arg_count(call) > 2 && donjon_arg_bool(call, 2, &synced)))
        return donjon_fail(call, "cycle takes a size of up to 16M, a count, and perhaps a boolean");
    const char *problem = loop(size, rounds, synced);
    return problem ? donjon_fail(call, problem) : donjon_return_int(call, size * rounds);
}

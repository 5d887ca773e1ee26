/* Plays EGETKEY for an image that runs outside an enclave, where the instruction is illegal.
 * It checks the request against Intel's layout and Gramine's values. The key is the processor's
 * secret XOR the CPUSVN, so that a test can be the one who has broken old microcode. */

#define _GNU_SOURCE
#include <fcntl.h>
#include <signal.h>
#include <stdint.h>
#include <string.h>
#include <ucontext.h>
#include <unistd.h>

enum { EGETKEY = 1, INVALID_CPUSVN = 32, CPUSVN = 8 };

static uint8_t secret[16], current[16];

static void enclu(int signal, siginfo_t *info, void *context) {
    greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
    uint8_t *request = (uint8_t *)registers[REG_RBX], *key = (uint8_t *)registers[REG_RCX];
    if (memcmp((void *)registers[REG_RIP], "\x0f\x01\xd7", 3) || registers[REG_RAX] != EGETKEY) _exit(90);
    if ((uintptr_t)request % 512 || (uintptr_t)key % 16) _exit(91);

    /* A seal key, for the MRENCLAVE, under every flag. */
    uint8_t expected[512] = {4, 0, 1, 0};
    memcpy(expected + CPUSVN, request + CPUSVN, 16);
    memset(expected + 24, 0xff, 8);
    memcpy(expected + 32, &(uint64_t){0xfffffffffff9ff1b}, 8);
    memset(expected + 72, 0xff, 4);
    if (memcmp(request, expected, 512)) _exit(92);

    registers[REG_RIP] += 3;
    registers[REG_RAX] = 0;
    for (int i = 0; i < 16; i++) {
        if (request[CPUSVN + i] > current[i]) registers[REG_RAX] = INVALID_CPUSVN;
    }
    for (int i = 0; i < 16 && !registers[REG_RAX]; i++) key[i] = secret[i] ^ request[CPUSVN + i];
}

/* The image blocks every signal on the core's threads. */
int sigfillset(sigset_t *set) {
    sigemptyset(set);
    for (int signal = 1; signal <= SIGRTMAX; signal++) sigaddset(set, signal);
    return sigdelset(set, SIGILL);
}

static void load(const char *path, uint8_t *bytes) {
    int file = open(path, O_RDONLY);
    if (read(file, bytes, 16) != 16) _exit(93);
    close(file);
}

__attribute__((constructor)) static void start(void) {
    load("/dev/attestation/secret", secret);
    load("/dev/attestation/report", current);
    sigaction(SIGILL, &(struct sigaction){.sa_sigaction = enclu, .sa_flags = SA_SIGINFO}, NULL);
}

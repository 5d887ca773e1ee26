/* Threads, forks and restarts: program forks|signals|worker|daemon|elsewhere|obey */

#include "support.h"

#include <dirent.h>
#include <grp.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/time.h>
#include <sys/wait.h>

/* More than the module keeps connections for, so that some are always waiting. */
enum { THREADS = 12, CHILDREN = 18, NOBODY = 65534 };

/* What a child calls before it signs, and what it gives up first. */
enum manner { NOTHING, INITIALIZE, FINALIZE_AND_INITIALIZE, MANNERS };
enum loss { NONE, PRIVILEGES, DESCRIPTORS, HOME };

static CK_SESSION_HANDLE session;
static CK_OBJECT_HANDLE key;
static EVP_PKEY *judge;
static atomic_bool finished;
static pthread_barrier_t all_have_signed;

static int thread_count(void) {
    int count = 0;
    DIR *tasks = opendir("/proc/self/task");
    for (struct dirent *task; (task = readdir(tasks));) count += task->d_name[0] != '.';
    closedir(tasks);
    return count;
}

/* Each signs a digest of its own, so that an answer given to the wrong thread shows. */
static void *keep_signing(void *number) {
    CK_SESSION_HANDLE own = open_session(0, 0);
    CK_BYTE input[32] = {(size_t)number}, signature[64];
    for (int round = 0; round == 0 || !finished; round++) {
        memcpy(input + 1, &round, sizeof round);
        CHECK(sign(own, key, input, signature) == CKR_OK);
        CHECK(ecdsa_holds(judge, input, signature, 64));
        if (round == 0) pthread_barrier_wait(&all_have_signed);
    }
    return NULL;
}

/* It holds the module's lock for most of its time. */
static void *keep_locking(void *unused) {
    while (!finished) OK(C_GetTokenInfo(0, &(CK_TOKEN_INFO){0}));
    return NULL;
}

/* The parent judges the signature, since OpenSSL's own locks may have been held at the fork. */
static void sign_in_a_child(enum manner manner, enum loss loss) {
    int pipe_ends[2], status;
    CK_BYTE signature[64];
    CHECK(pipe(pipe_ends) == 0);
    pid_t child = fork();
    if (child == 0) {
        alarm(120);
        CHECK(dup2(pipe_ends[1], 0) == 0);
        if (loss == DESCRIPTORS) closefrom(3);
        if (loss == HOME) setenv("DONJON_HOME", getenv("OTHER_HOME"), 1);
        if (loss == PRIVILEGES) {
            char record[4096];
            snprintf(record, sizeof record, "%s/enclaves/keys/record", getenv("DONJON_HOME"));
            CHECK(access(record, R_OK) == 0 && clearenv() == 0 && chdir("/") == 0);
            CHECK(setgroups(0, NULL) == 0 && setgid(NOBODY) == 0 && setuid(NOBODY) == 0);
            CHECK(access(record, R_OK) != 0);
        }
        if (manner == FINALIZE_AND_INITIALIZE) OK(C_Finalize(NULL));
        if (manner != NOTHING) {
            OK(C_Initialize(NULL));
            GIVES(CKR_CRYPTOKI_ALREADY_INITIALIZED, C_Initialize(NULL));
            OK(C_GetSlotList(CK_TRUE, NULL, &(CK_ULONG){0}));
            session = open_session(0, 0);
            CHECK(find(session, CKO_PRIVATE_KEY, "p256") == key);
        }
        CHECK(sign(session, key, digest, signature) == CKR_OK);
        CHECK(thread_count() == 1);
        OK(C_Finalize(NULL));
        _exit(write(0, signature, 64) != 64);
    }
    close(pipe_ends[1]);
    CHECK(waitpid(child, &status, 0) == child && status == 0);
    CHECK(read(pipe_ends[0], signature, 64) == 64 && ecdsa_holds(judge, digest, signature, 64));
    close(pipe_ends[0]);
    CHECK(sign(session, key, digest, signature) == CKR_OK);
}

static void forks(void) {
    pthread_t threads[THREADS + 1];
    pthread_attr_t small;
    CHECK(pthread_attr_init(&small) == 0 && pthread_attr_setstacksize(&small, 32 << 10) == 0);
    pthread_barrier_init(&all_have_signed, NULL, THREADS + 1);
    for (size_t i = 0; i <= THREADS; i++)
        CHECK(pthread_create(&threads[i], &small, i < THREADS ? keep_signing : keep_locking, (void *)i) == 0);
    /* This one is forked while the threads are still connecting. */
    sign_in_a_child(NOTHING, NONE);
    pthread_barrier_wait(&all_have_signed);
    for (int i = 0; i < CHILDREN; i++) sign_in_a_child(i % MANNERS, NONE);
    CHECK(thread_count() == THREADS + 2);
    finished = 1;
    for (size_t i = 0; i <= THREADS; i++) pthread_join(threads[i], NULL);
}

static void children(enum loss loss) {
    for (enum manner manner = NOTHING; manner < MANNERS; manner++) sign_in_a_child(manner, loss);
}

static void ignore(int signal) {}

/* Without SA_RESTART, so that any wait in connecting or signing is cut short. */
static void signals(void) {
    CK_BYTE signature[64];
    CHECK(sigaction(SIGALRM, &(struct sigaction){.sa_handler = ignore}, NULL) == 0);
    CHECK(setitimer(ITIMER_REAL, &(struct itimerval){{0, 200}, {0, 200}}, NULL) == 0);
    for (int connection = 0; connection < 5; connection++) {
        OK(C_Finalize(NULL));
        OK(C_Initialize(NULL));
        session = open_session(0, 0);
        key = find(session, CKO_PRIVATE_KEY, "p256");
        for (int i = 0; i < 100; i++) CHECK(sign(session, key, digest, signature) == CKR_OK);
    }
    CHECK(ecdsa_holds(judge, digest, signature, 64));
}

/* Signs once for each line of input, and says how that went. */
static void obey(void) {
    CK_BYTE signature[64];
    while (getchar() != EOF) {
        CK_RV code = sign(session, key, digest, signature);
        CHECK(code != CKR_OK || ecdsa_holds(judge, digest, signature, 64));
        if (code == CKR_OK) puts("signed");
        else if (code == CKR_DEVICE_ERROR) puts("device error");
        else if (code == CKR_KEY_HANDLE_INVALID) puts("key handle invalid");
        else if (code == CKR_KEY_FUNCTION_NOT_PERMITTED) puts("not permitted");
        else printf("0x%lx\n", code);
        fflush(stdout);
    }
}

int main(int count, char **arguments) {
    signal(SIGPIPE, SIG_DFL);
    load();
    OK(C_Initialize(NULL));
    session = open_session(0, 0);
    key = find(session, CKO_PRIVATE_KEY, "p256");
    judge = public_key(session, key);
    if (!strcmp(arguments[1], "forks")) forks();
    else if (!strcmp(arguments[1], "obey")) obey();
    else if (!strcmp(arguments[1], "signals")) signals();
    else if (!strcmp(arguments[1], "worker")) children(PRIVILEGES);
    else if (!strcmp(arguments[1], "daemon")) children(DESCRIPTORS);
    else children(HOME);
    puts("passed");
}

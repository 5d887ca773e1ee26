/* Stands in for a split bundle's `core`, as the core, as init and as init's children. It does what
 * each line from the test says, and answers with eight bytes: a result, or an errno below zero. */
#define _GNU_SOURCE
#include <errno.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

static char buffer[16384];
static int received = -1;

static long receive(int from, char *bytes, size_t size) {
    _Alignas(struct cmsghdr) char attached[CMSG_SPACE(sizeof(int))];
    struct iovec part = {bytes, size};
    struct msghdr message = {.msg_iov = &part, .msg_iovlen = 1,
                             .msg_control = attached, .msg_controllen = sizeof attached};
    long length = recvmsg(from, &message, 0);
    if (length > 0 && message.msg_controllen) received = *(int *)CMSG_DATA(CMSG_FIRSTHDR(&message));
    return length;
}

static void hand_over(int to, int descriptor) {
    _Alignas(struct cmsghdr) char attached[CMSG_SPACE(sizeof(int))];
    struct iovec part = {"!", 1};
    struct msghdr message = {.msg_iov = &part, .msg_iovlen = 1,
                             .msg_control = attached, .msg_controllen = sizeof attached};
    struct cmsghdr *header = CMSG_FIRSTHDR(&message);
    *header = (struct cmsghdr){CMSG_LEN(sizeof(int)), SOL_SOCKET, SCM_RIGHTS};
    *(int *)CMSG_DATA(header) = descriptor;
    sendmsg(to, &message, 0);
}

/* An argument is a number, `@` for the buffer, or else a string. */
static long call(void) {
    long words[7] = {0};
    char *word, *end;
    for (int i = 0; i < 7 && (word = strtok(NULL, " \n")); i++) {
        words[i] = strtol(word, &end, 0);
        if (*end) words[i] = (long)(*word == '@' ? buffer : word);
    }
    return syscall(words[0], words[1], words[2], words[3], words[4], words[5], words[6]);
}

/* A child that obeys the socket which came with the line. */
static long spawn(void) {
    long child = fork();
    if (child == 0 && dup2(received, 0) == 0) execl("/core", "/core", "child", NULL);
    if (child == 0) _exit(1);
    close(received);
    return child;
}

/* Each process forks for as long as it may, in so many rounds, and then stays. */
static long multiply(int rounds) {
    long child = fork();
    if (child) return child;
    while (rounds--) fork();
    for (;;) pause();
}

static void *obey(void *socket) {
    int test = (long)socket;
    char line[4096];
    for (long length; (length = receive(test, line, sizeof line - 1)) > 0;) {
        line[length] = 0;
        char *verb = strtok(line, " \n");
        long result = 0;
        pthread_t thread;
        if (!strcmp(verb, "call")) result = call();
        if (!strcmp(verb, "take")) result = received;
        if (!strcmp(verb, "spawn")) result = spawn();
        if (!strcmp(verb, "multiply")) result = multiply(atoi(strtok(NULL, "\n")));
        if (!strcmp(verb, "thread")) pthread_create(&thread, NULL, obey, (void *)(long)received);
        if (result < 0) result = -errno;
        if (write(test, &result, sizeof result) < 0) break;
        if (!strcmp(verb, "give")) hand_over(test, atoi(strtok(NULL, "\n")));
        if (!strcmp(verb, "show") && write(test, buffer, sizeof buffer) < 0) break;
    }
    return NULL;
}

int main(int count, char **arguments) {
    if (!strcmp(arguments[count - 1], "init") || !strcmp(arguments[count - 1], "child")) {
        obey(0);
        return 0;
    }
    /* The core gives the test its link to the launcher, and its notices. */
    char notice[128];
    receive(0, notice, sizeof notice);
    int link = received;
    /* A launcher waits to hear from a core. */
    write(link, (char[]){FIRST_ASK}, sizeof(char[]){FIRST_ASK});
    read(link, notice, sizeof notice);
    receive(0, notice, sizeof notice);
    hand_over(received, link);
    hand_over(received, 0);
    close(link);
    obey((void *)(long)received);
    return 0;
}

/* Makes system calls itself, past the wrappers that the image puts in front of the C library. */
#define _GNU_SOURCE
#include <erl_nif.h>
#include <errno.h>
#include <fcntl.h>
#include <netinet/in.h>
#include <signal.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

static int opens(const char *path, int flags) {
    long file = syscall(SYS_openat, AT_FDCWD, path, flags, 0600);
    return file >= 0 && close(file) == 0;
}

static int forks(void) {
    long child = syscall(SYS_clone, SIGCHLD, 0, 0, 0, 0);
    if (child == 0)
        syscall(SYS_exit_group, 0);
    return child > 0;
}

/* A program that started would replace the node, so this only asks whether the kernel looks. */
static int may_execute(void) {
    char *none[] = {NULL};
    return syscall(SYS_execve, "/no/such/program", none, none) < 0 && errno == ENOENT;
}

static int uses_socket(const char *how, int port) {
    struct sockaddr_in to = {AF_INET, htons(port), {htonl(INADDR_LOOPBACK)}, {0}};
    int udp = !strcmp(how, "udp");
    long result = -1, it = syscall(SYS_socket, AF_INET, udp ? SOCK_DGRAM : SOCK_STREAM, 0);
    if (it < 0)
        return 0;
    if (udp || !strcmp(how, "fast_open"))
        result = syscall(SYS_sendto, it, "x", 1, udp ? 0 : MSG_FASTOPEN, &to, sizeof to);
    else if (!strcmp(how, "connect"))
        result = syscall(SYS_connect, it, &to, sizeof to);
    else if (!strcmp(how, "bind"))
        result = syscall(SYS_bind, it, &to, sizeof to);
    else if (!strcmp(how, "listen_unbound"))
        result = syscall(SYS_listen, it, 1);
    close(it);
    return result >= 0;
}

static int succeeds(const char *how, const char *path, int number) {
    if (!strcmp(how, "read"))
        return opens(path, O_RDONLY);
    if (!strcmp(how, "write"))
        return opens(path, O_WRONLY | O_CREAT);
    if (!strcmp(how, "fork"))
        return forks();
    if (!strcmp(how, "execve"))
        return may_execute();
    if (!strcmp(how, "kill"))
        return syscall(SYS_kill, number, SIGCONT) == 0;
    if (!strcmp(how, "tgkill"))
        return syscall(SYS_tgkill, number, number, SIGCONT) == 0;
    return uses_socket(how, number);
}

static ERL_NIF_TERM raw(ErlNifEnv *env, int argc, const ERL_NIF_TERM argv[]) {
    char how[32], path[4096] = "";
    int number = 0;
    if (!enif_get_atom(env, argv[0], how, sizeof how, ERL_NIF_LATIN1) ||
        !(enif_get_int(env, argv[1], &number) ||
          enif_get_string(env, argv[1], path, sizeof path, ERL_NIF_LATIN1) > 0))
        return enif_make_badarg(env);
    return enif_make_atom(env, succeeds(how, path, number) ? "ok" : "error");
}

static ErlNifFunc functions[] = {{"raw", 2, raw, 0}};

ERL_NIF_INIT(probe, functions, NULL, NULL, NULL, NULL)

/* Disconnects a socket that it has dialled and one that it has accepted, and aims each at ports
   that no rule allows. */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <assert.h>
#include <errno.h>
#include <stdio.h>
#include <string.h>

static struct sockaddr *address(const char *host, int port) {
    static struct sockaddr_in it = {.sin_family = AF_INET};
    it.sin_addr.s_addr = inet_addr(host);
    it.sin_port = htons(port);
    return (struct sockaddr *)&it;
}

static void redial(const char *which, int fd) {
    const char *hosts[] = {"192.0.2.1", "127.0.0.1"};
    printf("%s:", which);
    for (int i = 0; i < 2; i++) {
        struct sockaddr none = {.sa_family = AF_UNSPEC};
        assert(connect(fd, &none, sizeof none) == 0);
        int failed = connect(fd, address(hosts[i], 7001), sizeof none);
        printf(" %s", failed ? strerrorname_np(errno) : "through");
    }
    printf("; ");
}

int main(void) {
    int dialled = socket(AF_INET, SOCK_STREAM, 0), listener = socket(AF_INET, SOCK_STREAM, 0);
    assert(connect(dialled, address("192.0.2.1", 7000), sizeof(struct sockaddr)) == 0);
    redial("dialled", dialled);

    assert(setsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int)) == 0);
    assert(bind(listener, address("0.0.0.0", 8000), sizeof(struct sockaddr)) == 0);
    assert(listen(listener, 1) == 0);
    redial("accepted", accept(listener, NULL, NULL));
}

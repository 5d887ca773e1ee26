/* Takes threads and descriptors until it is refused, and prints how many of each it got. */
#include <pthread.h>
#include <stdio.h>
#include <unistd.h>

static void *idle(void *unused) {
    for (;;) pause();
    return unused;
}

int main(void) {
    pthread_attr_t small;
    pthread_t thread;
    int threads = 0, descriptors = 0;
    pthread_attr_init(&small);
    pthread_attr_setstacksize(&small, 64 << 10);
    while (threads < 3000 && pthread_create(&thread, &small, idle, NULL) == 0) threads++;
    while (descriptors < 70000 && dup(1) >= 0) descriptors++;
    printf("%d %d\n", threads, descriptors);
    return 0;
}

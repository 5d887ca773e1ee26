/* A program for `donjon run`. It does what its first argument says. */

#include <arpa/inet.h>
#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static void farewell(void) { printf("bye"); }

__attribute__((destructor)) static void last_words(void) {
    if (getenv("LAST")) printf("%s", getenv("LAST"));
}

static int greet_one_peer(int port) {
    struct sockaddr_in at = {AF_INET, htons(port), {htonl(INADDR_ANY)}, {0}};
    int listener = socket(AF_INET, SOCK_STREAM, 0);
    if (bind(listener, (void *)&at, sizeof at) || listen(listener, 1)) return 9;
    return write(accept(listener, NULL, NULL), "hello", 5) != 5;
}

int main(int count, char **words) {
    if (!strcmp(words[1], "abort")) abort();
    if (!strcmp(words[1], "exit")) printf("buffered"), exit(5);
    if (!strcmp(words[1], "_exit")) _exit(6);
    if (!strcmp(words[1], "listen")) return greet_one_peer(atoi(words[2]));
    atexit(farewell);
    fprintf(stderr, "%s %d %s %d", words[0], count, getenv("UNIT"), fileno(stdin));
    for (int letter; (letter = getchar()) != EOF;) putchar(toupper(letter));
    return atoi(words[1]);
}

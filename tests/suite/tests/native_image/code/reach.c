/* Prints what it can reach. Usage: reach FILE-TO-READ FILE-TO-WRITE PORT */

#include <arpa/inet.h>
#include <stdio.h>
#include <stdlib.h>

int main(int count, char **words) {
    if (count != 4) return 2;
    struct sockaddr_in to = {AF_INET, htons(atoi(words[3])), {htonl(INADDR_LOOPBACK)}, {0}};
    if (fopen(words[1], "r")) printf("read ");
    if (fopen(words[2], "w")) printf("write ");
    if (system("exit 0") == 0) printf("spawn ");
    if (connect(socket(AF_INET, SOCK_STREAM, 0), (void *)&to, sizeof to) == 0) printf("connect ");
    printf("done\n");
    return 0;
}

/* cnode COOKIE: a plain erl_interface node that counts, for one peer. */

#include <arpa/inet.h>
#include <ei.h>
#include <stdio.h>
#include <string.h>

static int is_increment(const char *message, erlang_pid *from) {
    char atom[MAXATOMLEN];
    int at = 0, number;
    return !ei_decode_version(message, &at, &number) &&
           !ei_decode_tuple_header(message, &at, &number) && !ei_decode_atom(message, &at, atom) &&
           !ei_decode_pid(message, &at, from) && !ei_decode_tuple_header(message, &at, &number) &&
           !ei_decode_atom(message, &at, atom) && !strcmp(atom, "increment");
}

int main(int count, char **arguments) {
    struct in_addr loopback = {htonl(INADDR_LOOPBACK)};
    ei_cnode node;
    ErlConnect connection;
    int port = 0, listener, peer;
    if (count != 2 || ei_init() ||
        ei_connect_xinit(&node, "localhost", "plain", "plain@localhost", &loopback,
                         arguments[1], 1) ||
        (listener = ei_xlisten(&node, &loopback, &port, 1)) < 0 || ei_publish(&node, port) < 0)
        return perror("cnode"), 1;
    fprintf(stderr, "cnode listens on %d\n", port);
    if ((peer = ei_accept(&node, listener, &connection)) < 0) return perror("cnode"), 1;

    ei_x_buff in, out;
    ei_x_new(&in);
    ei_x_new(&out);
    for (long total = 0;;) {
        erlang_msg header;
        erlang_pid from;
        int got = ei_xreceive_msg(peer, &header, &in);
        if (got == ERL_ERROR) return 0;
        if (got == ERL_TICK || !is_increment(in.buff, &from)) continue;
        out.index = 0;
        ei_x_encode_version(&out);
        ei_x_encode_tuple_header(&out, 2);
        ei_x_encode_atom(&out, "cnode");
        ei_x_encode_long(&out, ++total);
        ei_send(peer, &from, out.buff, out.index);
    }
}

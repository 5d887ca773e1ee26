#include <donjon.h>
#include <err.h>
#include <stdio.h>

int main(void) {
    donjon_client *client;
    donjon_value *count, step = donjon_int(5);
    if (donjon_connect("counter", NULL, &client) ||
        donjon_invoke(client, "increment", &step, 1, &count))
        errx(1, "%s", donjon_last_error());
    printf("%lld\n", (long long)count->as.integer);
}

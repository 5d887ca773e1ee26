/* As the owner of `a`: puts a new key in place of `web`, and deletes `old`. */
#include <donjon.h>
#include <err.h>

int main(void) {
    donjon_options options = {.as_owner = true};
    donjon_client *client;
    donjon_value *key;
    if (donjon_connect("a", &options, &client) || donjon_key_delete(client, "web") ||
        donjon_key_generate(client, "web", "ed25519", &key) || donjon_key_delete(client, "old"))
        errx(1, "%s", donjon_last_error());
    donjon_free(key);
    donjon_close(client);
}

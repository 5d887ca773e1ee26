/* Uses all of donjon.h, rightly and wrongly. Usage: client MEASUREMENT-POLICY WRONG-POLICY TOKEN */

#include <donjon.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#define CHECK(truth) \
    ((truth) ? 0 : (fprintf(stderr, "line %d: %s\n", __LINE__, donjon_last_error()), exit(1), 0))
#define OK(call) CHECK((call) == DONJON_OK)
#define FAILS(call, status, words) CHECK((call) == (status) && strstr(donjon_last_error(), words))

static donjon_value *result;

/* Writes a result into a file, and frees it. */
static void save(const char *path, donjon_value *value) {
    FILE *file = fopen(path, "w");
    CHECK(fwrite(value->as.bytes, 1, value->length, file) == value->length && !fclose(file));
    donjon_free(value);
}

static size_t load(const char *path, char *buffer, size_t size) {
    FILE *file = fopen(path, "r");
    size_t length = fread(buffer, 1, size, file);
    fclose(file);
    return length;
}

static void *add_often(void *client) {
    for (int64_t i = 0; i < 100; i++) {
        donjon_value *sum, terms[] = {donjon_int(i), donjon_int((intptr_t)&sum)};
        OK(donjon_invoke(client, "add", terms, 2, &sum));
        CHECK(sum->type == DONJON_INT && sum->as.integer == i + (intptr_t)&sum);
        donjon_free(sum);
    }
    FAILS(donjon_invoke(client, "add", NULL, 0, NULL), DONJON_FAILED, "two integers");
    return NULL;
}

static void connecting(char **words) {
    donjon_client *client = (donjon_client *)1;
    const char *files[] = {"probe.so", "absent.so"};
    FAILS(donjon_connect("app", &(donjon_options){.policy_file = words[2], .as_owner = true}, &client),
          DONJON_REFUSED, "measurement");
    CHECK(!client);
    FAILS(donjon_connect("app", &(donjon_options){.policy_file = words[2]}, &client), DONJON_REFUSED,
          "measurement");
    FAILS(donjon_connect("app", &(donjon_options){.policy_file = "absent"}, &client), DONJON_FAILED, "absent");
    FAILS(donjon_connect("app", &(donjon_options){.simulated_host = "x"}, &client), DONJON_MISUSED, "key");
    FAILS(donjon_connect("app", &(donjon_options){.reserved[7] = 1}, &client), DONJON_MISUSED, "unknown");
    FAILS(donjon_connect("nobody", NULL, &client), DONJON_FAILED, "nobody");
    FAILS(donjon_connect(NULL, NULL, &client), DONJON_MISUSED, "NULL");
    FAILS(donjon_connect("app", NULL, NULL), DONJON_MISUSED, "NULL");

    OK(donjon_connect("app", &(donjon_options){.policy_file = words[1], .as_owner = true}, &client));
    FAILS(donjon_deploy(client, files, 2), DONJON_FAILED, "absent.so");
    OK(donjon_deploy(client, files, 1));
    OK(donjon_deploy(client, files, 1));
    OK(donjon_checkpoint(client));
    OK(donjon_identity(client, &result));
    CHECK(!strcmp(donjon_field(result, "kind")->as.text, "native"));
    CHECK(donjon_field(result, "measurement")->length == 32);
    donjon_free(result);
    donjon_close(client);

    OK(donjon_connect(NULL, &(donjon_options){.token = words[3], .timeout_ms = 100000}, &client));
    add_often(client);
    FAILS(donjon_invoke(client, "nothing", NULL, 0, NULL), DONJON_REFUSED, "grant");
    FAILS(donjon_deploy(client, files, 1), DONJON_REFUSED, "owner");
    donjon_close(client);
    donjon_close(NULL);
    donjon_free(NULL);
}

static void calling(void) {
    donjon_client *client;
    OK(donjon_connect("app", NULL, &client));
    donjon_value items[] = {donjon_bytes("\0\xff", 2), donjon_float(0.5), donjon_bytes(NULL, 0)};
    donjon_value pair[] = {donjon_text("items"), donjon_list(items, 3)}, map = donjon_map(pair, 1);
    OK(donjon_invoke(client, "echo", &map, 1, &result));
    const donjon_value *back = donjon_field(result, "items")->as.items;
    CHECK(back[0].as.bytes[1] == 0xff && back[1].as.number == 0.5 && back[2].length == 0);
    donjon_free(result);

    donjon_value cycle = donjon_null(), how = donjon_text("null"), *receipt;
    cycle = donjon_list(&cycle, 1);
    FAILS(donjon_invoke(client, "echo", &cycle, 1, &result), DONJON_MISUSED, "nested");
    CHECK(!result);
    FAILS(donjon_invoke(client, "echo", NULL, 1, &result), DONJON_MISUSED, "NULL");
    FAILS(donjon_invoke(client, NULL, NULL, 0, &result), DONJON_MISUSED, "NULL");
    FAILS(donjon_invoke(NULL, "echo", NULL, 0, &result), DONJON_MISUSED, "NULL");
    FAILS(donjon_invoke(client, "\xff", NULL, 0, &result), DONJON_MISUSED, "UTF-8");
    FAILS(donjon_invoke(client, "crash", &how, 1, &result), DONJON_INTERRUPTED, "SIGSEGV");

    donjon_value terms[] = {donjon_int(2), donjon_int(3)};
    OK(donjon_invoke_with_receipt(client, "add", terms, 2, NULL, &receipt));
    save("receipt", receipt);

    int status;
    if (fork() == 0) add_often(client), donjon_close(client), _exit(0);
    pthread_t threads[3];
    for (int i = 0; i < 3; i++) CHECK(!pthread_create(&threads[i], NULL, add_often, client));
    for (int i = 0; i < 3; i++) pthread_join(threads[i], NULL);
    CHECK(wait(&status) > 0 && status == 0);
    donjon_close(client);
}

static void using_keys(void) {
    donjon_client *owner, *user;
    char file[4096];
    OK(donjon_connect("keys", &(donjon_options){.as_owner = true}, &owner));
    OK(donjon_connect("keys", NULL, &user));
    FAILS(donjon_key_generate(user, "made", "p256", NULL), DONJON_REFUSED, "grant");
    FAILS(donjon_key_generate(owner, "made", "dsa", NULL), DONJON_MISUSED, "p256");
    OK(donjon_key_generate(owner, "made", "p256", NULL));
    OK(donjon_key_describe(user, "made", &result));
    donjon_value spki = *donjon_field(result, "public_key");
    FILE *public = fopen("public.der", "w");
    CHECK(fwrite(spki.as.bytes, spki.length, 1, public) == 1 && !fclose(public));
    donjon_free(result);
    OK(donjon_key_sign(user, "made", "message", 7, &result));
    save("signature", result);

    size_t length = load("rsa.pem", file, sizeof file);
    FAILS(donjon_key_import(owner, "given", file, length, "wrong", NULL), DONJON_FAILED, "passphrase");
    OK(donjon_key_import(owner, "given", file, length, "right", NULL));
    OK(donjon_key_decrypt(user, "given", file, load("ciphertext", file, sizeof file), &result));
    save("plaintext", result);

    OK(donjon_key_delete(owner, "made"));
    FAILS(donjon_key_sign(user, "made", "message", 7, &result), DONJON_FAILED, "no key");
    OK(donjon_key_list(user, &result));
    CHECK(result->length == 1 && !strcmp(donjon_field(result->as.items, "type")->as.text, "rsa2048"));
    donjon_free(result);
    donjon_close(owner);
    donjon_close(user);
}

/* The sanitizer must see memory that the library has allocated. */
static void use_after_free(void) {
    donjon_client *client;
    OK(donjon_connect("app", NULL, &client));
    OK(donjon_identity(client, &result));
    donjon_free(result);
    printf("%zu\n", result->length);
}

int main(int count, char **words) {
    if (count != 4) return use_after_free(), 0;
    connecting(words);
    calling();
    using_keys();
}

// Uses what examples/edges does not of donjon.hpp.

#include <cassert>
#include <donjon.hpp>

int main() {
    donjon::Client first("app");
    donjon::Client client = std::move(first);
    assert(client.call("add", 2, 3u).integer() == 5);
    assert(client.call("echo", true).boolean() && client.call("echo", 0.5).number() == 0.5);
    assert(client.call("echo", "a").text() + client.call("echo", std::string("b")).text() == "ab");
    assert(client.call("echo", nullptr).type() == DONJON_NULL);
    assert(client.call_with_receipt("nothing").receipt.find("\"receipt\"") != std::string::npos);

    donjon_value items[] = {donjon_int(1), donjon_text("outlives its list")};
    donjon::Value part = client.call("echo", donjon_list(items, 2)).at(1);
    assert(client.call("echo", part).text() == "outlives its list");
    assert(client.identity().field("name").text() == "app");

    auto status_of = [](auto work) {
        try {
            work();
        } catch (const donjon::Error &error) {
            return error.status;
        }
        return DONJON_OK;
    };
    assert(status_of([&] { part.integer(); }) == DONJON_MISUSED);
    assert(status_of([&] { client.deploy("probe.so"); }) == DONJON_REFUSED);

    donjon_options options{};
    options.as_owner = true;
    donjon::Client keys("keys", options);
    assert(keys.generate_key("ed", "ed25519").field("generated").boolean());
    assert(keys.sign("ed", {1, 2, 3}).size() == 64 && keys.keys().size() == 2);
    keys.delete_key("ed");
    assert(status_of([&] { keys.key("ed"); }) == DONJON_FAILED);
}

// libdonjon for C++17: donjon.h, with automatic freeing and exceptions.
//
//     donjon::Client counter("counter");
//     std::int64_t count = counter.call("increment", 5).integer();

#ifndef DONJON_HPP
#define DONJON_HPP

#include <array>
#include <cstdint>
#include <memory>
#include <stdexcept>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

#include "donjon.h"

namespace donjon {

using Bytes = std::vector<std::uint8_t>;

struct Error : std::runtime_error {
    Error(donjon_status why, const char *message) : std::runtime_error(message), status(why) {}
    donjon_status status;
};

// A value that an enclave gave, or a part of one. An accessor throws if the type is wrong.
class Value {
  public:
    explicit Value(donjon_value *owned) : value_(owned, donjon_free) {}

    const donjon_value &raw() const { return *value_; }
    donjon_type type() const { return value_->type; }
    // The length of text, bytes, a list or a map.
    std::size_t size() const { return value_->length; }

    bool boolean() const { return expect(DONJON_BOOL, DONJON_BOOL).as.integer != 0; }
    std::int64_t integer() const { return expect(DONJON_INT, DONJON_INT).as.integer; }
    double number() const { return expect(DONJON_FLOAT, DONJON_FLOAT).as.number; }
    std::string text() const { return {expect(DONJON_TEXT, DONJON_ATOM).as.text, size()}; }
    // Without a copy: size() bytes, for as long as this value lives.
    const std::uint8_t *data() const { return expect(DONJON_BYTES, DONJON_TEXT).as.bytes; }
    Bytes bytes() const { return Bytes(data(), data() + size()); }

    Value at(std::size_t index) const {
        const donjon_value *items = expect(DONJON_LIST, DONJON_TUPLE).as.items;
        return part(index < size() ? items + index : nullptr);
    }

    Value field(const char *name) const { return part(donjon_field(value_.get(), name)); }

  private:
    explicit Value(std::shared_ptr<const donjon_value> value) : value_(std::move(value)) {}

    const donjon_value &expect(donjon_type one, donjon_type other) const {
        if (type() != one && type() != other) throw Error(DONJON_MISUSED, "the value has another type");
        return *value_;
    }

    Value part(const donjon_value *inner) const {
        if (!inner) throw Error(DONJON_MISUSED, "the value has no such item");
        return Value(std::shared_ptr<const donjon_value>(value_, inner));
    }

    std::shared_ptr<const donjon_value> value_;
};

// The types that can be arguments. For lists and maps, make a donjon_value.
inline donjon_value view(const donjon_value &value) { return value; }
inline donjon_value view(const Value &value) { return value.raw(); }
inline donjon_value view(std::nullptr_t) { return donjon_null(); }
inline donjon_value view(const Bytes &bytes) { return donjon_bytes(bytes.data(), bytes.size()); }
inline donjon_value view(std::string_view text) {
    return donjon_view(DONJON_TEXT, text.data(), text.size());
}

template <class Number, std::enable_if_t<std::is_arithmetic_v<Number>, int> = 0>
donjon_value view(Number number) {
    if constexpr (std::is_same_v<Number, bool>) return donjon_bool(number);
    else if constexpr (std::is_floating_point_v<Number>) return donjon_float(number);
    else {
        auto integer = static_cast<std::int64_t>(number);
        if (std::is_unsigned_v<Number> && integer < 0)
            throw Error(DONJON_MISUSED, "the integer is past int64_t; pass it as DONJON_BIG");
        return donjon_int(integer);
    }
}

struct Receipted {
    Value result;
    // JSON, for `donjon verify`.
    std::string receipt;
};

class Client {
  public:
    explicit Client(const std::string &name, const donjon_options &options = {})
        : client_(nullptr, donjon_close) {
        donjon_client *client;
        check(donjon_connect(name.c_str(), &options, &client));
        client_.reset(client);
    }

    donjon_client *get() const { return client_.get(); }

    Value identity() { return ask(donjon_identity); }
    void checkpoint() { check(donjon_checkpoint(get())); }

    void deploy(const std::string &file) {
        const char *path = file.c_str();
        check(donjon_deploy(get(), &path, 1));
    }

    template <class... Arguments> Value call(const std::string &function, const Arguments &...arguments) {
        std::array<donjon_value, sizeof...(Arguments)> values{view(arguments)...};
        return ask(donjon_invoke, function.c_str(), values.data(), values.size());
    }

    template <class... Arguments>
    Receipted call_with_receipt(const std::string &function, const Arguments &...arguments) {
        std::array<donjon_value, sizeof...(Arguments)> values{view(arguments)...};
        donjon_value *result;
        Value receipt =
            ask(donjon_invoke_with_receipt, function.c_str(), values.data(), values.size(), &result);
        return {Value(result), receipt.text()};
    }

    Value keys() { return ask(donjon_key_list); }
    Value key(const std::string &label) { return ask(donjon_key_describe, label.c_str()); }
    void delete_key(const std::string &label) { check(donjon_key_delete(get(), label.c_str())); }

    Value generate_key(const std::string &label, const std::string &type) {
        return ask(donjon_key_generate, label.c_str(), type.c_str());
    }

    Value import_key(const std::string &label, const Bytes &file, const char *passphrase = nullptr) {
        return ask(donjon_key_import, label.c_str(), file.data(), file.size(), passphrase);
    }

    Bytes sign(const std::string &label, const Bytes &message) {
        return ask(donjon_key_sign, label.c_str(), message.data(), message.size()).bytes();
    }

    // The plaintext is wiped when the last copy of the value goes.
    Value decrypt(const std::string &label, const Bytes &ciphertext) {
        return ask(donjon_key_decrypt, label.c_str(), ciphertext.data(), ciphertext.size());
    }

  private:
    static void check(donjon_status status) {
        if (status != DONJON_OK) throw Error(status, donjon_last_error());
    }

    template <class Function, class... Given> Value ask(Function function, Given... given) {
        donjon_value *answer;
        check(function(get(), given..., &answer));
        return Value(answer);
    }

    std::unique_ptr<donjon_client, void (*)(donjon_client *)> client_;
};

} // namespace donjon

#endif

#include <donjon_module.h>

#include <fstream>
#include <iostream>
#include <stdexcept>
#include <string>

static std::string greeting = std::string("hello") + ", ";

DONJON_FUNCTION(greet) {
    const char *name;
    if (donjon_arg_text(call, 0, &name)) throw std::invalid_argument("greet takes a name");
    std::ofstream("guests", std::ios::app) << name;
    std::string guests;
    std::ifstream("guests") >> guests;
    return donjon_return_text(call, (greeting + guests).c_str());
}

int main() {
    for (std::string word; std::cin >> word;) std::cout << greeting << word << '\n';
}

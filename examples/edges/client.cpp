// Sends a PNG to an enclave, and saves its edges.

#include <donjon.hpp>

#include <fstream>
#include <iostream>
#include <iterator>

int main(int count, char **arguments) try {
    if (count != 4) {
        std::cerr << "usage: client ENCLAVE IN.png OUT.png\n";
        return 2;
    }
    std::ifstream in(arguments[2], std::ios::binary);
    if (!in) throw std::runtime_error(std::string("cannot read ") + arguments[2]);
    donjon::Bytes picture(std::istreambuf_iterator<char>(in), {});

    donjon::Client enclave(arguments[1]);
    donjon::Value edges = enclave.call("edges", picture);

    std::ofstream out(arguments[3], std::ios::binary);
    out.write(reinterpret_cast<const char *>(edges.data()), edges.size());
    if (!out.flush()) throw std::runtime_error(std::string("cannot write ") + arguments[3]);
} catch (const std::exception &error) {
    std::cerr << error.what() << '\n';
    return 1;
}

// Changes the data folder in the less direct ways that C and C++ have.

#include <donjon_module.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <set>
#include <string>

namespace fs = std::filesystem;

static bool put(int file, const char *text) { return write(file, text, strlen(text)) > 0 && !close(file); }

DONJON_FUNCTION(change) {
    char draft[] = "draftXXXXXX", scratch[] = "scratchXXXXXX";
    FILE *stream = fdopen(mkstemp(draft), "w");
    if (!stream || fputs("replaced", stream) < 0 || fclose(stream) || rename(draft, "a")) return 1;
    if (!put(creat("b", 0600), "created")) return 2;
    if (!mkdtemp(scratch) || !put(creat((std::string(scratch) + "/c").c_str(), 0600), "inner")) return 3;

    int folder = open(scratch, O_RDONLY | O_DIRECTORY);
    if (mkdirat(folder, "d", 0700) || !put(openat(folder, "d/e", O_WRONLY | O_CREAT, 0600), "at") ||
        renameat(folder, "d/e", AT_FDCWD, "f"))
        return 4;
    fs::copy_file("b", "g");
    fs::remove_all(scratch);
    return 0;
}

DONJON_FUNCTION(list) {
    std::set<std::string> lines;
    for (auto &entry : fs::recursive_directory_iterator(".")) {
        std::string word;
        std::ifstream(entry.path()) >> word;
        lines.insert(entry.path().filename().string() + "=" + word + " ");
    }
    std::string all;
    for (auto &line : lines) all += line;
    return donjon_return_text(call, all.c_str());
}

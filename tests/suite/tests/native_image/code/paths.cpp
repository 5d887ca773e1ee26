// Changes the data folder in the less direct ways that C and C++ have.

#include <donjon_module.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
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

    int first = creat("h", 0600), second = creat("i", 0600), third = creat("j", 0600);
    if (!put(fcntl(first, F_DUPFD_CLOEXEC, 0), "copied") || close(first)) return 5;
    if (!put(dup3(second, third, O_CLOEXEC), "redirected") || close(second)) return 6;
    // Gramine has no nameless files.
    int nameless = open(".", O_TMPFILE | O_RDWR, 0600);
    if (nameless >= 0 && !put(nameless, "passing")) return 7;
    return 0;
}

// What goes around the C library is not sealed, and must do no harm.
DONJON_FUNCTION(unseen) { return syscall(SYS_mkdir, "raw", 0700) || !put(creat("raw/k", 0600), "lost"); }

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

/* Runs a command, and gives all that it prints. */
#include "check.h"

DONJON_FUNCTION(shell) {
    static char text[1 << 20];
    FILE *output = popen(TEXT(0), "r");
    CHECK(output);
    text[fread(text, 1, sizeof text - 1, output)] = 0;
    pclose(output);
    return donjon_return_text(call, text);
}

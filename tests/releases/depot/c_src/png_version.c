/* A port program that needs a library which nothing else in the release does. */
#include <png.h>
#include <stdio.h>

int main(void) {
    char line[256];
    while (fgets(line, sizeof line, stdin)) {
        printf("libpng %s heard %s", png_get_libpng_ver(NULL), line);
        fflush(stdout);
    }
    return 0;
}

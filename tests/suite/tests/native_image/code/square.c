/* `square FILE` writes a PNG of a white square on black. `square FILE ROW` prints the columns of
 * that row of a PNG that are not black. */

#include <png.h>
#include <stdio.h>
#include <stdlib.h>

enum { SIZE = 64 };

int main(int count, char **words) {
    static png_byte pixels[SIZE][SIZE];
    png_image png = {.version = PNG_IMAGE_VERSION};
    if (count == 2) {
        for (int y = 16; y < 48; y++)
            for (int x = 16; x < 48; x++) pixels[y][x] = 255;
        png.width = png.height = SIZE;
        return !png_image_write_to_file(&png, words[1], 0, pixels, 0, NULL);
    }
    if (!png_image_begin_read_from_file(&png, words[1]) || png.width != SIZE || png.height != SIZE ||
        png.format != PNG_FORMAT_GRAY || !png_image_finish_read(&png, NULL, pixels, 0, NULL))
        return 1;
    for (int x = 0; x < SIZE; x++)
        if (pixels[atoi(words[2])][x]) printf("%d ", x);
}

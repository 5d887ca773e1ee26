/* Writes a 1920x1080 PNG of rings, stripes and grain. Usage: picture FILE */

#include <png.h>
#include <stdlib.h>

enum { WIDTH = 1920, HEIGHT = 1080 };

int main(int count, char **words) {
    static png_byte pixels[HEIGHT][WIDTH][3];
    for (int y = 0; y < HEIGHT; y++)
        for (int x = 0; x < WIDTH; x++) {
            pixels[y][x][0] = (x * x + y * y) / 2000;
            pixels[y][x][1] = (x / 97 + y / 61) % 2 * 150 + rand() % 4;
            pixels[y][x][2] = x * y / 4000;
        }
    png_image png = {.version = PNG_IMAGE_VERSION, .width = WIDTH, .height = HEIGHT, .format = PNG_FORMAT_RGB};
    return count != 2 || !png_image_write_to_file(&png, words[1], 0, pixels, 0, NULL);
}

// Finds the edges in a PNG: a Gaussian blur, Sobel's gradient, and thinning to its ridges.

#include <donjon_module.h>
#include <png.h>

#include <algorithm>
#include <cmath>
#include <stdexcept>
#include <string>
#include <vector>

namespace {

constexpr std::size_t most_pixels = 32 << 20;
constexpr float weakest_edge = 40;

template <class Pixel> struct Plane {
    int width, height;
    std::vector<Pixel> pixels;

    Plane(int across, int down) : width(across), height(down), pixels(std::size_t(across) * down) {}

    // Outside the picture, its border goes on.
    Pixel at(int x, int y) const {
        return pixels[std::size_t(std::clamp(y, 0, height - 1)) * width + std::clamp(x, 0, width - 1)];
    }
};

template <class Pixel, class Like, class Rule> Plane<Pixel> draw(const Like &like, Rule rule) {
    Plane<Pixel> plane(like.width, like.height);
    auto pixel = plane.pixels.begin();
    for (int y = 0; y < like.height; y++)
        for (int x = 0; x < like.width; x++) *pixel++ = rule(x, y);
    return plane;
}

struct Png : png_image {
    Png() : png_image() { version = PNG_IMAGE_VERSION; }
    ~Png() { png_image_free(this); }

    void check(int succeeded) const {
        if (!succeeded) throw std::runtime_error(std::string("the PNG is unusable: ") + message);
    }
};

Plane<uint8_t> decode(const uint8_t *bytes, std::size_t length) {
    Png png;
    png.check(png_image_begin_read_from_memory(&png, bytes, length));
    if (std::size_t(png.width) * png.height > most_pixels)
        throw std::runtime_error("the PNG has more than 32M pixels");
    png.format = PNG_FORMAT_GRAY;
    Plane<uint8_t> grey(png.width, png.height);
    png.check(png_image_finish_read(&png, nullptr, grey.pixels.data(), 0, nullptr));
    return grey;
}

std::vector<uint8_t> encode(const Plane<uint8_t> &grey) {
    Png png;
    png.width = grey.width;
    png.height = grey.height;
    png.format = PNG_FORMAT_GRAY;
    png_alloc_size_t length = PNG_IMAGE_PNG_SIZE_MAX(png);
    std::vector<uint8_t> bytes(length);
    png.check(png_image_write_to_memory(&png, bytes.data(), &length, 0, grey.pixels.data(), 0, nullptr));
    bytes.resize(length);
    return bytes;
}

template <class Pixel> Plane<float> blur(const Plane<Pixel> &plane, int dx, int dy) {
    return draw<float>(plane, [&](int x, int y) {
        auto at = [&](int step) { return float(plane.at(x + step * dx, y + step * dy)); };
        return (at(-2) + 4 * at(-1) + 6 * at(0) + 4 * at(1) + at(2)) / 16;
    });
}

struct Slope {
    float steepness;
    // The step to the neighbour that lies most nearly uphill.
    int8_t dx, dy;
};

Plane<uint8_t> find_edges(const Plane<uint8_t> &grey) {
    auto smooth = blur(blur(grey, 1, 0), 0, 1);
    auto slopes = draw<Slope>(smooth, [&](int x, int y) {
        auto at = [&](int dx, int dy) { return smooth.at(x + dx, y + dy); };
        float across = at(1, -1) + 2 * at(1, 0) + at(1, 1) - at(-1, -1) - 2 * at(-1, 0) - at(-1, 1);
        float down = at(-1, 1) + 2 * at(0, 1) + at(1, 1) - at(-1, -1) - 2 * at(0, -1) - at(1, -1);
        float steepness = std::sqrt(across * across + down * down);
        auto step = [&](float part) { return int8_t((part > 0.38f * steepness) - (part < -0.38f * steepness)); };
        return Slope{steepness, step(across), step(down)};
    });
    return draw<uint8_t>(slopes, [&](int x, int y) {
        auto [steepness, dx, dy] = slopes.at(x, y);
        bool is_ridge = steepness > slopes.at(x + dx, y + dy).steepness &&
                        steepness >= slopes.at(x - dx, y - dy).steepness;
        return is_ridge && steepness >= weakest_edge ? 255 : 0;
    });
}

} // namespace

DONJON_FUNCTION(edges) {
    const uint8_t *bytes;
    std::size_t length;
    if (donjon_arg_bytes(call, 0, &bytes, &length)) return donjon_fail(call, "edges takes a PNG");
    auto png = encode(find_edges(decode(bytes, length)));
    return donjon_return_bytes(call, png.data(), png.size());
}

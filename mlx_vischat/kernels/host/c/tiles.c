// The inner loops of large products, which keep a tile of results in registers.
//
// One operand is a strip: STRIP rows, transposed so that a vector holds one value of LANES rows.
// The other is read as it lies, a value at a time, so weights, keys and values need no transposing.
#include "simd.h"

#ifdef AVX512
#define TILE_ROWS 8
#define STRIP_VECTORS 3
#else
#define TILE_ROWS 6
#define STRIP_VECTORS 2
#endif
#define STRIP (STRIP_VECTORS * LANES)

// A line of a strip: one value of each of its rows.
typedef struct {
    Floats vectors[STRIP_VECTORS];
} __attribute__((aligned(4 * LANES))) Line;

// Calls an inlined loop with a constant number of vectors, so that its sums stay in registers.
#define WITH_VECTORS(vectors, loop, ...) \
    if (vectors == 1)                    \
        loop(1, __VA_ARGS__);            \
    else if (vectors == 2)               \
        loop(2, __VA_ARGS__);            \
    else                                 \
        loop(STRIP_VECTORS, __VA_ARGS__)

INLINE void float_tile(int vectors, Line *y, const float *a, long rows, long row_stride,
                       long stride, const Line *strip, long length) {
    Floats sums[TILE_ROWS][STRIP_VECTORS];
    const float *from[TILE_ROWS];
    UNROLL for (int r = 0; r < TILE_ROWS; r++) {
        from[r] = a + MIN(r, rows - 1) * row_stride;
        UNROLL for (int v = 0; v < vectors; v++) sums[r][v] = splat(0);
    }
    for (long i = 0, at = 0; i < length; i++, at += stride)
        UNROLL for (int r = 0; r < TILE_ROWS; r++)
            UNROLL for (int v = 0; v < vectors; v++)
                sums[r][v] += strip[i].vectors[v] * from[r][at];
    UNROLL for (int r = 0; r < TILE_ROWS; r++)
        UNROLL for (int v = 0; v < vectors; v++) y[r].vectors[v] += sums[r][v];
}

// y[r] += the sum over i of a[r * row_stride + i * stride] * strip[i]. y has room for whole tiles.
static void add_float_products(Line *y, const float *a, long rows, long row_stride, long stride,
                               const Line *strip, long length, long vectors) {
    for (long r = 0; r < rows; r += TILE_ROWS) {
        WITH_VECTORS(vectors, float_tile, y + r, a + r * row_stride, rows - r, row_stride, stride,
                     strip, length);
    }
}

// Copies `length` 32-bit values of up to LANES rows into vector `v` of a strip. Missing rows are 0.
static void to_strip(Line *strip, long v, const float *const *rows, long count, long length) {
    for (long i = 0; i < length; i += LANES) {
        Floats square[LANES];
        for (int r = 0; r < LANES; r++)
            square[r] = r < count ? load_some(rows[r] + i, length - i) : splat(0);
        transpose(square);
        for (int line = 0; line < MIN(LANES, length - i); line++)
            strip[i + line].vectors[v] = square[line];
    }
}

// The reverse, to rows[r] + first. `bias` is added to every row, unless it is NULL.
static void from_strip(float *const *rows, long count, long first, const Line *strip, long v,
                       long length, const float *bias) {
    for (long i = 0; i < length; i += LANES) {
        Floats square[LANES], added = bias ? load_some(bias + first + i, length - i) : splat(0);
        for (int line = 0; line < LANES; line++)
            square[line] = strip[MIN(i + line, length - 1)].vectors[v];
        transpose(square);
        for (int r = 0; r < MIN(LANES, count); r++)
            store_some(rows[r] + first + i, square[r] + added, length - i);
    }
}

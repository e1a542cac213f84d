// One weight type's loops: decoding rows, and multiplying a few rows straight from the blocks.
#include "blocks.h"

#define BYTES_OF(values) ((size_t)(values) / BLOCK * BLOCK_BYTES)
// Weights are asked for this far ahead. The processor's own prefetching stops at every page.
#define PREFETCH_BYTES 1536

INLINE void prefetch(const uint8_t *weights, int values) {
    UNROLL for (size_t line = 0; line < BYTES_OF(values); line += 64)
        __builtin_prefetch(weights + line + PREFETCH_BYTES);
}

// ---- Exact values

#ifdef IS_FLOAT

#define STEP 32  // How many values are read at a time.
typedef const uint8_t *Unpacked;
INLINE void unpack(const uint8_t *weights, Unpacked *unpacked) { *unpacked = weights; }
INLINE Floats values_at(const Unpacked *unpacked, int i) { return stored_floats(*unpacked, i); }

#else

#define STEP CHUNK
typedef struct {
    uint8_t quants[CHUNK];  // Less ZERO, and so signed.
    float scales[GROUPS], offsets[GROUPS];
} Unpacked;

#ifndef HAS_OFFSETS
OFFSETS { return splat(0); }
#endif

INLINE void unpack(const uint8_t *chunk, Unpacked *unpacked) {
    UNROLL for (int n = 0; n < CHUNK / 32; n++)
        *(Bytes32 *)(unpacked->quants + 32 * n) = quants(chunk, n) - (uint8_t)ZERO;
    UNROLL for (int first = 0; first < GROUPS; first += LANES) {
#define GROUP_IN_ORDER(lane) (first + lane)
        FLOATS(unpacked->scales + first) = scales(chunk, (Bytes16){EACH_LANE(GROUP_IN_ORDER)});
        if (ZERO == 0)
            FLOATS(unpacked->offsets + first) =
                offsets(chunk, (Bytes16){EACH_LANE(GROUP_IN_ORDER)});
    }
    // Reading these back from memory widens them, or fills every lane with one, at no cost.
    __asm__("" : "+m"(*unpacked));
}

INLINE Floats values_at(const Unpacked *unpacked, int i) {
    Floats scaled =
        to_floats(widen_bytes(BYTES16(unpacked->quants + i))) * unpacked->scales[i / GROUP];
    return scaled - (ZERO ? 0 : unpacked->offsets[i / GROUP]);
}

#endif

static void decode(const uint8_t *row, long first, long count, float *values) {
    const uint8_t *weights = row + BYTES_OF(first);
    for (; count >= STEP; count -= STEP, weights += BYTES_OF(STEP), values += STEP) {
        Unpacked unpacked;
        prefetch(weights, STEP);
        unpack(weights, &unpacked);
        UNROLL for (int i = 0; i < STEP; i += LANES) FLOATS(values + i) = values_at(&unpacked, i);
    }
    if (count) {
        uint8_t padded[BYTES_OF(STEP)] = {0};
        float rest[STEP];
        decode(memcpy(padded, weights, BYTES_OF(count)), 0, STEP, rest);
        memcpy(values, rest, count * sizeof(float));
    }
}

// Adds the products of STEP values of two weight rows with `rows` inputs, from value `at` of their
// chunks on.
INLINE void add_floats(const uint8_t *weights[], const Chunk *x, long at, int rows,
                       Floats sums[][DOT_ROWS]) {
    Unpacked unpacked[2];
    UNROLL for (int w = 0; w < 2; w++) unpack(weights[w], unpacked + w);
    UNROLL_4 for (int i = 0; i < STEP; i += LANES) {
        Floats values[2];
        UNROLL for (int w = 0; w < 2; w++) values[w] = values_at(unpacked + w, i);
        UNROLL for (int r = 0; r < rows; r++) {
            Floats input = FLOATS(x[r].floats + at + i);
            UNROLL for (int w = 0; w < 2; w++) sums[w][r] += values[w] * input;
        }
    }
}

// ---- Rounded inputs

#if defined(IS_FLOAT) || defined(FLOATS_ONLY)
#define add_bytes(...) abort()
#else
#define HAS_BYTE_PRODUCTS
#include "byte_products.h"
#endif

// ---- Whole rows

// Computes `rows` inputs' products, and stores `kept` of them. A row's result does not depend on
// `rows`. Two weight rows go together, and so read the inputs while they are at hand. They come
// from the two halves of the range, since two long streams arrive from memory faster than one.
INLINE void dot_rows(bool is_rounded, int rows, const uint8_t *matrix, long width,
                     const Chunk *inputs, long kept, float *const *y, long start, long stop) {
    long half = CEIL_DIV(stop - start, 2);
    for (long first = start; first < start + half; first++) {
        long outputs[2] = {first, MIN(first + half, stop - 1)};
        Floats sums[2][DOT_ROWS];
        UNROLL for (int r = 0; r < rows; r++) sums[0][r] = sums[1][r] = splat(0);
        for (size_t i = 0; i < (size_t)width; i += STEP) {
            // A quantised row's last chunk may overlap the one before it: see `Chunk`.
            size_t column = STEP == CHUNK ? MIN(i, (size_t)width - CHUNK) : i;
            const uint8_t *weights[2];
            const Chunk *x = inputs + i / CHUNK * DOT_ROWS;
            UNROLL for (int w = 0; w < 2; w++) {
                weights[w] = matrix + outputs[w] * BYTES_OF(width) + BYTES_OF(column);
                prefetch(weights[w], STEP);
                // GCC would otherwise keep all the inputs for the second row, on the stack.
                if (rows > LANES / 4) __asm__ volatile("" : "+r"(x));
                if (is_rounded) add_bytes(weights[w], x, rows, sums[w]);
            }
            if (!is_rounded) add_floats(weights, x, i % CHUNK, rows, sums);
        }
        UNROLL for (int r = 0; r < rows; r++)
            UNROLL for (int w = 0; w < 2; w++)
                if (r < kept) y[r][outputs[w]] = sum_lanes(sums[w][r]);
    }
}

// Loops for one row, half of DOT_ROWS and all of them, since each needs its sums in registers.
#define DEFINE_DOT(name, is_rounded)                                                    \
    static void name(const uint8_t *matrix, long width, const Chunk *x, long rows,      \
                     float *const *y, long start, long stop) {                          \
        if (rows == 1)                                                                  \
            dot_rows(is_rounded, 1, matrix, width, x, rows, y, start, stop);            \
        else if (rows <= DOT_ROWS / 2)                                                  \
            dot_rows(is_rounded, DOT_ROWS / 2, matrix, width, x, rows, y, start, stop); \
        else                                                                            \
            dot_rows(is_rounded, DOT_ROWS, matrix, width, x, rows, y, start, stop);     \
    }

DEFINE_DOT(dot_floats, false)
#ifdef HAS_BYTE_PRODUCTS
DEFINE_DOT(dot_bytes, true)
#else
#define dot_bytes NULL
#endif

const Format format = {decode, dot_floats, dot_bytes, BLOCK > 1};

// One weight type's loops: decoding rows, and multiplying a few rows straight from the blocks.
#include "blocks.h"

#define BYTES_OF(values) ((size_t)(values) / BLOCK * BLOCK_BYTES)
// Weights are asked for this far ahead. The processor's own prefetching stops at every page.
#define PREFETCH_BYTES 1536
// For several inputs: the weight rows in a tile, and those of them that share a loop over floats.
#define TILE 12
#define TOGETHER 3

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

// Adds a vector's products to sums [outputs][rows]: the weights' from value i on, and the inputs'
// from value `at` on.
INLINE void add_floats(const Unpacked *unpacked, int outputs, long i, const Chunk *x, int rows,
                       long at, Floats *sums) {
    Floats values[TOGETHER];
    UNROLL for (int w = 0; w < outputs; w++) values[w] = values_at(unpacked + w, i);
    UNROLL for (int r = 0; r < rows; r++) {
        Floats input = FLOATS(x[r].floats + at);
#ifdef AVX2
        if (rows > 1) __asm__("" : "+x"(input));  // Or GCC loads it for each weight row.
#endif
        UNROLL for (int w = 0; w < outputs; w++) sums[w * rows + r] += values[w] * input;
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

// Where the weights for a row's values from `i` on start. A quantised row's last chunk may overlap
// the one before it: see `Chunk`.
INLINE const uint8_t *weights_at(const uint8_t *matrix, long width, long output, long i) {
    return matrix + output * BYTES_OF(width) + BYTES_OF(STEP == CHUNK ? MIN(i, width - CHUNK) : i);
}

// So few input rows that the loop waits for memory. Two weight rows go together, from the two
// halves of the range, since two long streams arrive faster than one. It stores `kept` of `rows`.
INLINE void dot_streams(bool is_rounded, int rows, const uint8_t *matrix, long width,
                        const Chunk *inputs, long kept, float *const *y, long start, long stop) {
    long half = CEIL_DIV(stop - start, 2);
    for (long first = start; first < start + half; first++) {
        long outputs[2] = {first, MIN(first + half, stop - 1)};
        Floats sums[2 * FLOAT_ROWS];
        UNROLL for (int i = 0; i < 2 * rows; i++) sums[i] = splat(0);
        for (size_t i = 0; i < (size_t)width; i += STEP) {
            const Chunk *x = inputs + i / CHUNK * rows;
            Unpacked unpacked[2];
            UNROLL for (int w = 0; w < 2; w++) {
                const uint8_t *weights = weights_at(matrix, width, outputs[w], i);
                prefetch(weights, STEP);
                if (is_rounded) add_bytes(weights, x, rows, sums + w * rows);
                else unpack(weights, unpacked + w);
            }
            UNROLL_4 for (int at = 0; !is_rounded && at < STEP; at += LANES)
                add_floats(unpacked, 2, at, x, rows, i % CHUNK + at, sums);
        }
        UNROLL for (int r = 0; r < rows; r++)
            UNROLL for (int w = 0; w < 2; w++)
                if (r < kept) y[r][outputs[w]] = sum_lanes(sums[w * rows + r]);
    }
}

// Adds a chunk's products for TOGETHER weight rows and FLOAT_ROWS inputs to sums [][stride]. It
// prefetches `pace` bytes from `ahead` at each step, as a burst would stall the arithmetic.
INLINE void add_float_chunk(const Unpacked *unpacked, const Chunk *x, long count, Floats *sums,
                            long stride, const uint8_t *ahead, long pace) {
    Floats held[TOGETHER * FLOAT_ROWS];
    UNROLL for (int n = 0; n < TOGETHER * FLOAT_ROWS; n++)
        held[n] = sums[n / FLOAT_ROWS * stride + n % FLOAT_ROWS];
    long i = 0;
    do {
        __builtin_prefetch(ahead += pace, 0, 2);
        add_floats(unpacked, TOGETHER, i, x, FLOAT_ROWS, i, held);
    } while ((i += LANES) < count);
    UNROLL for (int n = 0; n < TOGETHER * FLOAT_ROWS; n++)
        sums[n / FLOAT_ROWS * stride + n % FLOAT_ROWS] = held[n];
}

// More rows, as in a batch or a draft, whose inputs do not fit the first-level cache. So each
// chunk of them meets a tile of weight rows before the next is read. Every sum is added up in the
// order of `dot_streams`, so a row's result does not depend on the others.
INLINE void dot_tiles(bool is_rounded, const uint8_t *matrix, long width, const Chunk *inputs,
                     long rows, float *const *y, long start, long stop) {
    long padded = PADDED_ROWS(rows);
    long pace = TOGETHER * BYTES_OF(CHUNK) / (CHUNK / LANES) / (padded / FLOAT_ROWS);
    for (long first = start; first < stop; first += TILE) {
        long outputs = MIN(TILE, stop - first);
        Floats sums[TILE * DOT_ROWS];
        memset(sums, 0, TILE * padded * sizeof(Floats));
        const uint8_t *ahead = weights_at(matrix, width, first + TILE, 0);
        for (long i = 0; i < width; i += CHUNK) {
            const Chunk *x = inputs + i / CHUNK * padded;
            long count = STEP == CHUNK ? CHUNK : MIN(CHUNK, width - i);
            for (long o = 0; o < outputs; o += TOGETHER, ahead += TOGETHER * BYTES_OF(count)) {
                Unpacked unpacked[TOGETHER];
                UNROLL for (int w = 0; w < TOGETHER; w++) {
                    long output = first + MIN(o + w, outputs - 1);
                    const uint8_t *weights = weights_at(matrix, width, output, i);
                    if (!is_rounded) {
                        unpack(weights, unpacked + w);
                        continue;
                    }
                    prefetch(ahead + w * BYTES_OF(CHUNK), CHUNK);
                    add_bytes(weights, x, rows, sums + (o + w) * padded);
                }
                for (long r = 0; !is_rounded && r < rows; r += FLOAT_ROWS)
                    add_float_chunk(unpacked, x + r, count, sums + o * padded + r, padded,
                                    ahead + r / FLOAT_ROWS * pace * (count / LANES), pace);
            }
        }
        for (long r = 0; r < rows; r++)
            for (long o = 0; o < outputs; o++) y[r][first + o] = sum_lanes(sums[o * padded + r]);
    }
}

#define DEFINE_DOT(name, is_rounded)                                                    \
    static void name(const uint8_t *matrix, long width, const Chunk *x, long rows,      \
                     float *const *y, long start, long stop) {                          \
        if (rows == 1)                                                                  \
            dot_streams(is_rounded, 1, matrix, width, x, rows, y, start, stop);         \
        else if (!is_rounded && rows <= FLOAT_ROWS)                                     \
            dot_streams(false, FLOAT_ROWS, matrix, width, x, rows, y, start, stop);     \
        else                                                                            \
            dot_tiles(is_rounded, matrix, width, x, rows, y, start, stop);              \
    }

DEFINE_DOT(dot_floats, false)
#ifdef HAS_BYTE_PRODUCTS
DEFINE_DOT(dot_bytes, true)
#else
#define dot_bytes NULL
#endif

const Format format = {decode, dot_floats, dot_bytes, BLOCK > 1};

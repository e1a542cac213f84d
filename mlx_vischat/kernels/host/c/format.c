// One weight type's loops: decoding rows, and products with a few input rows straight from the blocks.
#include "format.h"

#include "blocks.h"

// Weights are asked for this far ahead. The processor's own prefetching stops at every page.
#define PREFETCH_BYTES 1536

INLINE void prefetch(const uint8_t *block) {
    UNROLL for (int line = 0; line < BLOCK_BYTES; line += 64) __builtin_prefetch(block + line + PREFETCH_BYTES);
}

// Makes the compiler read a table back from memory, where spreading an entry over all lanes is free.
#define KEEP_IN_MEMORY(table) __asm__("" : "+m"(table))

// Entries from `first` on of a header's 16.
INLINE Ints entries(Bytes16 bytes, int first) {
    union { Bytes16 all; HalfBytes parts[16 / LANES]; } split = {bytes};
    return widen_small(split.parts[first / LANES]);
}

// A block's factors as floats: one of each for every group.
typedef struct {
    Floats scale, offset;
    float scales[16], offsets[16];
} Factors;

#ifdef IS_FLOAT

INLINE void read_factors(const uint8_t *block, Factors *factors) {}
INLINE void read_values(const uint8_t *block, const Factors *factors, int i, Floats values[2]) {
    values[0] = stored_floats(block, i), values[1] = stored_floats(block, i + LANES);
}

#else

INLINE void read_factors(const uint8_t *block, Factors *factors) {
    Header h = header(block);
    factors->scale = h.scale, factors->offset = h.offset;
    if (!GROUP) return;
    UNROLL for (int g = 0; g < 16; g += LANES) {
        FLOATS(factors->scales + g) = to_floats(entries(h.scales, g)) * h.scale;
        if (HAS_OFFSETS) FLOATS(factors->offsets + g) = to_floats(entries(h.offsets, g)) * h.offset;
    }
    KEEP_IN_MEMORY(*factors);
}

// SHORT_LANES values from value i on, exactly.
INLINE void read_values(const uint8_t *block, const Factors *factors, int i, Floats values[2]) {
    union { Shorts all; HalfShorts halves[2]; } whole = {quants(block, i)};
    UNROLL for (int half = 0; half < 2; half++) {
        int at = i + half * LANES;
        values[half] = to_floats(widen_shorts(whole.halves[half]));
        values[half] *= GROUP ? splat(factors->scales[at / MAX(GROUP, 1)]) : factors->scale;
        if (HAS_OFFSETS) values[half] -= GROUP ? splat(factors->offsets[at / 16]) : factors->offset;
    }
}

#endif

static void decode(const uint8_t *row, long first, long count, float *values) {
    const uint8_t *block = row + first / BLOCK * BLOCK_BYTES;
    for (; count >= BLOCK; count -= BLOCK, block += BLOCK_BYTES, values += BLOCK) {
        prefetch(block);
        Factors factors;
        read_factors(block, &factors);
        UNROLL for (int i = 0; i < BLOCK; i += SHORT_LANES) read_values(block, &factors, i, (Floats *)(values + i));
    }
#ifdef IS_FLOAT
    if (count) {  // Only float types can end inside a block.
        uint8_t padded[BLOCK_BYTES] = {0};
        float rest[BLOCK];
        decode(memcpy(padded, block, count * BLOCK_BYTES / BLOCK), 0, BLOCK, rest);
        memcpy(values, rest, count * sizeof(float));
    }
#endif
}

// Adds the products of two weight rows' blocks with `rows` inputs, from value `at` of their chunks on.
INLINE void add_floats(const uint8_t *blocks[2], const Chunk *x, long at, int rows, Floats sums[2][DOT_ROWS]) {
    Factors factors[2];
    UNROLL for (int w = 0; w < 2; w++) read_factors(blocks[w], &factors[w]);
    UNROLL for (int i = 0; i < BLOCK; i += SHORT_LANES) {
        Floats values[2][2];
        UNROLL for (int w = 0; w < 2; w++) read_values(blocks[w], &factors[w], i, values[w]);
        UNROLL for (int half = 0; half < 2; half++)
            UNROLL for (int r = 0; r < rows; r++) {
                Floats input = FLOATS(x[r].floats + at + i + half * LANES);
                UNROLL for (int w = 0; w < 2; w++) sums[w][r] += values[w][half] * input;
            }
    }
}

#if defined(IS_FLOAT) || defined(FLOATS_ONLY)
#define SHORT_ROWS 0
#define add_shorts add_floats
#else
// Blocks of 32 pay for converting each row's sum so often that floats soon catch up.
#define SHORT_ROWS (GROUP ? DOT_ROWS : !HAS_OFFSETS)

// The scales of SHORT_LANES values from value i on. Each entry of `pairs` holds a scale twice.
INLINE Shorts scales_at(const int32_t *pairs, int i) {
    Ints scales = (Ints){0} + pairs[i / MAX(GROUP, 1)];
#ifdef AVX512
    if (GROUP == 16) return (Shorts)_mm512_mask_set1_epi32((__m512i)scales, 0xff00, pairs[i / 16 + 1]);
#endif
    return (Shorts)scales;
}

// As add_floats, on rounded inputs. The weights stay exact: a quant times its scale fits 16 bits.
INLINE void add_shorts(const uint8_t *blocks[2], const Chunk *x, long at, int rows, Floats sums[2][DOT_ROWS]) {
    Header headers[2] = {header(blocks[0]), header(blocks[1])};
    int32_t pairs[2][16];
    Ints whole[2][DOT_ROWS];
    UNROLL for (int w = 0; w < 2; w++) {
        UNROLL for (int r = 0; r < rows; r++) whole[w][r] = (Ints){0};
        UNROLL for (int g = 0; g * GROUP < BLOCK && GROUP; g += LANES) {
            Ints scales = entries(headers[w].scales, g);
            *(Ints *)(pairs[w] + g) = (scales & 0xffff) | scales << 16;
        }
    }
    if (GROUP) KEEP_IN_MEMORY(pairs);
    UNROLL for (int i = 0; i < BLOCK; i += SHORT_LANES) {
        Shorts weights[2];
        UNROLL for (int w = 0; w < 2; w++) {
            weights[w] = quants(blocks[w], i);
            if (GROUP) weights[w] *= scales_at(pairs[w], i);
        }
        UNROLL for (int r = 0; r < rows; r++) {
            Shorts input = *(const Shorts *)(x[r].shorts + at + i);
            UNROLL for (int w = 0; w < 2; w++) whole[w][r] = add_pair_products(whole[w][r], weights[w], input);
        }
    }
    UNROLL for (int w = 0; w < 2; w++) {
        UNROLL for (int r = 0; r < rows; r++) sums[w][r] += to_floats(whole[w][r]) * (headers[w].scale * x[r].step);
        UNROLL for (int g = 0; g < 16 && HAS_OFFSETS; g += LANES) {
            Floats offsets = to_floats(entries(headers[w].offsets, g)) * headers[w].offset;
            UNROLL for (int r = 0; r < rows; r++) sums[w][r] -= offsets * FLOATS(x[r].sums + g);
        }
    }
}
#endif

// Two weight rows at a time, which share each load of the inputs. They come from the two halves of
// the range, since two long streams arrive from memory faster than one. Computes `rows`, and stores `kept`.
INLINE void dot_rows(bool is_rounded, int rows, const uint8_t *weights, long width, const Chunk *inputs,
                     long kept, float *const *y, long start, long stop) {
    size_t row_bytes = width / BLOCK * BLOCK_BYTES;
    long half = (stop - start + 1) / 2;
    for (long output = start; output < start + half; output++) {
        long second = MIN(output + half, stop - 1);
        const uint8_t *blocks[2] = {weights + output * row_bytes, weights + second * row_bytes};
        Floats sums[2][DOT_ROWS];
        UNROLL for (int r = 0; r < rows; r++) sums[0][r] = sums[1][r] = splat(0);
        for (size_t i = 0; i < (size_t)width; i += BLOCK) {
            prefetch(blocks[0]), prefetch(blocks[1]);
            const Chunk *x = inputs + i / CHUNK * DOT_ROWS;
            if (is_rounded) add_shorts(blocks, x, i % CHUNK, rows, sums);
            else add_floats(blocks, x, i % CHUNK, rows, sums);
            blocks[0] += BLOCK_BYTES, blocks[1] += BLOCK_BYTES;
        }
        UNROLL for (int r = 0; r < rows; r++)
            if (r < kept) y[r][output] = sum_lanes(sums[0][r]), y[r][second] = sum_lanes(sums[1][r]);
    }
}

#define DEFINE_DOT(name, is_rounded, most_rows)                                                            \
    static void name(const uint8_t *weights, long width, const Chunk *inputs, long rows, float *const *y, \
                     long start, long stop) {                                                             \
        if (most_rows == 0) return;                                                                       \
        if (rows == 1 || most_rows == 1)                                                                  \
            dot_rows(is_rounded, 1, weights, width, inputs, rows, y, start, stop);                        \
        else if (rows <= DOT_ROWS / 2)                                                                    \
            dot_rows(is_rounded, DOT_ROWS / 2, weights, width, inputs, rows, y, start, stop);             \
        else                                                                                              \
            dot_rows(is_rounded, DOT_ROWS, weights, width, inputs, rows, y, start, stop);                 \
    }
DEFINE_DOT(dot_floats, false, DOT_ROWS)
DEFINE_DOT(dot_shorts, true, SHORT_ROWS)

const Format format = {decode, dot_floats, dot_shorts, SHORT_ROWS};

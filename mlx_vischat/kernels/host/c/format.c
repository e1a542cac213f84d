// One weight type's loops: decoding rows, and products with a few input rows straight from the blocks.
#include "blocks.h"

#define BYTES_OF(values) ((size_t)(values) / BLOCK * BLOCK_BYTES)
// Weights are asked for this far ahead. The processor's own prefetching stops at every page.
#define PREFETCH_BYTES 1536

INLINE void prefetch(const uint8_t *weights, int values) {
    UNROLL for (size_t line = 0; line < BYTES_OF(values); line += 64) __builtin_prefetch(weights + line + PREFETCH_BYTES);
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
    UNROLL for (int n = 0; n < CHUNK / 32; n++) *(Bytes32 *)(unpacked->quants + 32 * n) = quants(chunk, n) - (uint8_t)ZERO;
    UNROLL for (int first = 0; first < GROUPS; first += LANES) {
#define GROUP_IN_ORDER(lane) (first + lane)
        FLOATS(unpacked->scales + first) = scales(chunk, (Bytes16){EACH_LANE(GROUP_IN_ORDER)});
        if (ZERO == 0) FLOATS(unpacked->offsets + first) = offsets(chunk, (Bytes16){EACH_LANE(GROUP_IN_ORDER)});
    }
    // Reading these back from memory widens them, or fills every lane with one, at no cost.
    __asm__("" : "+m"(*unpacked));
}

INLINE Floats values_at(const Unpacked *unpacked, int i) {
    Floats scaled = to_floats(widen_bytes(BYTES16(unpacked->quants + i))) * unpacked->scales[i / GROUP];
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

// Adds the products of STEP values of some weight rows with `rows` inputs, from value `at` of their chunks on.
INLINE void add_floats(const uint8_t *weights[], int together, const Chunk *x, long at, int rows, Floats sums[][DOT_ROWS]) {
    Unpacked unpacked[2];
    UNROLL for (int w = 0; w < together; w++) unpack(weights[w], unpacked + w);
    _Pragma("GCC unroll 4") for (int i = 0; i < STEP; i += LANES) {
        Floats values[2];
        UNROLL for (int w = 0; w < together; w++) values[w] = values_at(unpacked + w, i);
        UNROLL for (int r = 0; r < rows; r++) {
            Floats input = FLOATS(x[r].floats + at + i);
            UNROLL for (int w = 0; w < together; w++) sums[w][r] += values[w] * input;
        }
    }
}

// ---- Quants times inputs that are rounded to bytes

#if !defined(IS_FLOAT) && !defined(FLOATS_ONLY)
#define HAS_BYTE_PRODUCTS

#ifdef AVX512
#define SIMD(name) _mm512_##name
typedef __m512i Register;
enum { BIAS = ZERO };

INLINE Register load_quants(const uint8_t *chunk, int i) {
    Register low = _mm512_castsi256_si512((__m256i)quants(chunk, i / 32));
    return _mm512_inserti64x4(low, (__m256i)quants(chunk, i / 32 + 1), 1);
}

INLINE Ints group_products(const Register weights[4], const Register inputs[4]) {
    Register sums = {0};
    UNROLL for (int t = 0; t < 4; t++) __asm__("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(weights[t]), "vm"(inputs[t]));
    return (Ints)sums;
}
#else
#define SIMD(name) _mm256_##name
typedef __m256i Register;
// AVX2 adds products in 16 bits, which a whole unsigned byte would overflow. Such quants become signed.
enum { IS_SIGNED = LARGEST > 127, BIAS = IS_SIGNED ? 0 : ZERO };

INLINE Register load_quants(const uint8_t *chunk, int i) { return (Register)(quants(chunk, i / 32) ^ (uint8_t)(ZERO - BIAS)); }

INLINE Ints group_products(const Register weights[4], const Register inputs[4]) {
    const int in_16_bits = LARGEST < 32 ? 4 : LARGEST < 64 ? 2 : 1;  // How many vectors' sums fit.
    Register pairs = {0};
    Ints sums = {0};
    UNROLL for (int t = 0; t < 4; t++) {
        Register magnitudes = IS_SIGNED ? _mm256_abs_epi8(weights[t]) : weights[t];
        Register signed_inputs = IS_SIGNED ? _mm256_sign_epi8(inputs[t], weights[t]) : inputs[t];
        pairs = _mm256_add_epi16(pairs, _mm256_maddubs_epi16(magnitudes, signed_inputs));
        if ((t + 1) % in_16_bits == 0) sums += (Ints)_mm256_madd_epi16(pairs, _mm256_set1_epi16(1)), pairs = (Register){0};
    }
    return sums;
}
#endif

// `load_groups` gives LANES groups from value i on, each in one lane of four vectors: see LANE_GROUP.
// It returns what the scales must be multiplied by.
#if defined(AVX512) && defined(Q4_K)
// The commonest type, in half the instructions: every lane picks its own four bytes, and high nibbles
// are not shifted down.
INLINE Floats load_groups(const uint8_t *chunk, int i, Register groups[4]) {
#define FIRST_WORD(lane) (LANE_GROUP(lane) / 4 * 8 + LANE_GROUP(lane) % 2 * 4)
#define NIBBLE_UNIT(lane) (LANE_GROUP(lane) % 4 < 2 ? 1 : 16)
    const Ints words = {EACH_LANE(FIRST_WORD)}, units = {EACH_LANE(NIBBLE_UNIT)};
    Register a = _mm512_loadu_si512(chunk + 16), b = _mm512_loadu_si512(chunk + 80);
    __asm__("" : "+v"(a), "+v"(b));  // Or GCC loads them four times.
    UNROLL for (int t = 0; t < 4; t++)
        groups[t] = _mm512_permutex2var_epi32(a, (Register)(words + t), b) & (Register)((units == 16) ^ 0x0f0f0f0f);
    return 1 / to_floats(units);
}
#else
INLINE Floats load_groups(const uint8_t *chunk, int i, Register groups[4]) {
    Register a = load_quants(chunk, i), b = load_quants(chunk, i + 4 * LANES);
    Register c = load_quants(chunk, i + 8 * LANES), d = load_quants(chunk, i + 12 * LANES);
    Register ab_low = SIMD(unpacklo_epi32)(a, b), ab_high = SIMD(unpackhi_epi32)(a, b);
    Register cd_low = SIMD(unpacklo_epi32)(c, d), cd_high = SIMD(unpackhi_epi32)(c, d);
    groups[0] = SIMD(unpacklo_epi64)(ab_low, cd_low), groups[1] = SIMD(unpackhi_epi64)(ab_low, cd_low);
    groups[2] = SIMD(unpacklo_epi64)(ab_high, cd_high), groups[3] = SIMD(unpackhi_epi64)(ab_high, cd_high);
    return splat(1);
}
#endif

// Adds the products of one weight row's chunk with `rows` inputs.
INLINE void add_bytes(const uint8_t *chunk, const Chunk *x, int rows, Floats sums[DOT_ROWS]) {
    UNROLL for (int s = 0; s < GROUPS / LANES; s++) {
#define GROUP_BY_LANE(lane) (s * LANES + LANE_GROUP(lane))
        const Bytes16 groups = {EACH_LANE(GROUP_BY_LANE)};
        Floats scale = scales(chunk, groups), offset = offsets(chunk, groups);
        if (ZERO) offset = scale * (float)BIAS;
        Register weights[4];
        scale *= load_groups(chunk, s * LANES * GROUP, weights);
        UNROLL for (int r = 0; r < rows; r++) {
            const Span *span = x[r].spans + s;
            Floats products = to_floats(group_products(weights, (const Register *)span->bytes)) * span->steps;
            sums[r] += products * scale;
            if (BIAS != 0 || ZERO == 0) sums[r] -= span->sums * offset;
        }
    }
}
#else
#define add_bytes(...) abort()
#endif

// ---- Whole rows

// Computes `rows` inputs' products, and stores `kept` of them. Where the registers allow, two weight
// rows go together. They come from the two halves of the range, since two long streams arrive from
// memory faster than one.
INLINE void dot_rows(bool is_rounded, int rows, const uint8_t *matrix, long width, const Chunk *inputs,
                     long kept, float *const *y, long start, long stop) {
    const int together = rows << is_rounded <= LANES / 2 ? 2 : 1;
    long share = CEIL_DIV(stop - start, together);
    for (long first = start; first < start + share; first++) {
        long outputs[2] = {first, MIN(first + share, stop - 1)};
        Floats sums[2][DOT_ROWS];
        UNROLL for (int r = 0; r < rows; r++) sums[0][r] = sums[1][r] = splat(0);
        for (size_t i = 0; i < (size_t)width; i += STEP) {
            const uint8_t *column = matrix + BYTES_OF(STEP == CHUNK ? MIN(i, (size_t)width - CHUNK) : i), *weights[2];
            const Chunk *x = inputs + i / CHUNK * DOT_ROWS;
            UNROLL for (int w = 0; w < together; w++) {
                weights[w] = column + outputs[w] * BYTES_OF(width);
                prefetch(weights[w], STEP);
                if (is_rounded) add_bytes(weights[w], x, rows, sums[w]);
            }
            if (!is_rounded) add_floats(weights, together, x, i % CHUNK, rows, sums);
        }
        UNROLL for (int w = 0; w < together; w++)
            UNROLL for (int r = 0; r < rows; r++)
                if (r < kept) y[r][outputs[w]] = sum_lanes(sums[w][r]);
    }
}

// Loops for one row, half of DOT_ROWS and all of them, since each needs its sums in registers.
#define DEFINE_DOT(name, is_rounded)                                                                                  \
    static void name(const uint8_t *matrix, long width, const Chunk *x, long rows, float *const *y, long start, long stop) { \
        if (rows == 1) dot_rows(is_rounded, 1, matrix, width, x, rows, y, start, stop);                               \
        else if (rows <= DOT_ROWS / 2) dot_rows(is_rounded, DOT_ROWS / 2, matrix, width, x, rows, y, start, stop);    \
        else dot_rows(is_rounded, DOT_ROWS, matrix, width, x, rows, y, start, stop);                                  \
    }

DEFINE_DOT(dot_floats, false)
#ifdef HAS_BYTE_PRODUCTS
DEFINE_DOT(dot_bytes, true)
#else
#define dot_bytes NULL
#endif

const Format format = {decode, dot_floats, dot_bytes, BLOCK > 1};

// Vector types and the few operations that differ between AVX-512, AVX2 and any other CPU.
// All other code uses the compiler's vector arithmetic on these types.
#pragma once

#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")
#define UNROLL_4 _Pragma("GCC unroll 4")
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))

#if defined(AVX512) || defined(AVX2)
#include <immintrin.h>
#endif

#ifdef AVX512
#define LANES 16
#define EACH_LANE(f)                                                                               \
    f(0), f(1), f(2), f(3), f(4), f(5), f(6), f(7), f(8), f(9), f(10), f(11), f(12), f(13), f(14), \
        f(15)
#else
#define LANES 8
#define EACH_LANE(f) f(0), f(1), f(2), f(3), f(4), f(5), f(6), f(7)
#endif

// Any address may be read or written as one of these.
#define VECTOR(type, count) \
    type __attribute__((vector_size(sizeof(type) * (count)), aligned(1), may_alias))
typedef VECTOR(float, LANES) Floats;
typedef VECTOR(int32_t, LANES) Ints;  // Also as many pairs of shorts, or fours of bytes.
typedef VECTOR(int16_t, LANES) Shorts;
typedef VECTOR(uint8_t, 16) Bytes16;
typedef VECTOR(uint8_t, 32) Bytes32;

#define FLOATS(address) (*(Floats *)(address))

INLINE Floats splat(float x) { return x - (Floats){0}; }
INLINE Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }
INLINE Floats blend(Ints mask, Floats yes, Floats no) {
    return (Floats)((mask & (Ints)yes) | (~mask & (Ints)no));
}

#if defined(AVX512)

INLINE Floats maximum(Floats a, Floats b) { return _mm512_max_ps(a, b); }
INLINE float sum_lanes(Floats x) { return _mm512_reduce_add_ps(x); }
INLINE Floats widen_halves(Shorts x) { return _mm512_cvtph_ps((__m256i)x); }
INLINE Ints widen_shorts(Shorts x) { return (Ints)_mm512_cvtepi16_epi32((__m256i)x); }
INLINE Ints widen_bytes(Bytes16 x) { return (Ints)_mm512_cvtepi8_epi32((__m128i)x); }
INLINE Floats permute(Floats x, Ints lanes) { return _mm512_permutexvar_ps((__m512i)lanes, x); }
INLINE Ints add_pair_products(Ints sum, Ints a, Ints b) {
    // As an intrinsic, GCC copies every accumulator before and after this instruction.
    __asm__("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
}

#elif defined(AVX2)

INLINE Floats maximum(Floats a, Floats b) { return _mm256_max_ps(a, b); }
INLINE float sum_lanes(Floats x) {
    __m128 half = _mm256_castps256_ps128(x) + _mm256_extractf128_ps(x, 1);
    half += _mm_movehl_ps(half, half);
    return half[0] + half[1];
}
INLINE Floats widen_halves(Shorts x) { return _mm256_cvtph_ps((__m128i)x); }
INLINE Ints widen_shorts(Shorts x) { return (Ints)_mm256_cvtepi16_epi32((__m128i)x); }
INLINE Ints widen_bytes(Bytes16 x) { return (Ints)_mm256_cvtepi8_epi32((__m128i)x); }
INLINE Floats permute(Floats x, Ints lanes) { return _mm256_permutevar8x32_ps(x, (__m256i)lanes); }
INLINE Ints add_pair_products(Ints sum, Ints a, Ints b) {
    sum += (Ints)_mm256_madd_epi16((__m256i)a, (__m256i)b);
    __asm__("" : "+x"(sum));  // Or GCC postpones the additions, and runs out of registers.
    return sum;
}

#else

// Without instructions for sums of products, whole numbers gain nothing over floats.
#define FLOATS_ONLY

INLINE Floats maximum(Floats a, Floats b) { return blend(a > b, a, b); }
INLINE float sum_lanes(Floats x) {
    return (x[0] + x[4]) + (x[1] + x[5]) + ((x[2] + x[6]) + (x[3] + x[7]));
}
INLINE Ints widen_shorts(Shorts x) { return __builtin_convertvector(x, Ints); }
INLINE Floats widen_halves(Shorts x) {
    Ints bits = widen_shorts(x), shifted = (bits & 0x7fff) << 13;
    Ints magnitude = (Ints)((Floats)shifted * 0x1p112f);  // Moves the exponent's bias to float32's.
    Ints not_finite = (shifted >= 0x7c00 << 13) & 0x7f800000;
    return (Floats)(magnitude | not_finite | (bits & INT32_MIN));
}
#define SIGNED_BYTE(i) (int8_t)x[i]
INLINE Ints widen_bytes(Bytes16 x) { return (Ints){EACH_LANE(SIGNED_BYTE)}; }
#define PERMUTED(i) x[lanes[i] % LANES]
INLINE Floats permute(Floats x, Ints lanes) { return (Floats){EACH_LANE(PERMUTED)}; }

#endif

#ifdef __clang__
#define SHUFFLE(a, b, lane) __builtin_shufflevector(a, b, EACH_LANE(lane))
#else
#define SHUFFLE(a, b, lane) __builtin_shuffle(a, b, (Ints){EACH_LANE(lane)})
#endif

INLINE float max_lane(Floats x) {
#define NEXT_1(i) (i ^ 1)
#define NEXT_2(i) (i ^ 2)
#define NEXT_4(i) (i ^ 4)
    x = maximum(x, SHUFFLE(x, x, NEXT_1));
    x = maximum(x, SHUFFLE(x, x, NEXT_2));
    x = maximum(x, SHUFFLE(x, x, NEXT_4));
    return MAX(x[0], x[LANES - 1]);
}

// Transposes a square of LANES x LANES 32-bit values.
INLINE void transpose(Floats rows[LANES]) {
#define ZIP_LOW(i) (i / 2 + i % 2 * LANES)
#define ZIP_HIGH(i) (ZIP_LOW(i) + LANES / 2)
    UNROLL for (int round = 0; round < __builtin_ctz(LANES); round++) {
        Floats zipped[LANES];
        UNROLL for (int i = 0; i < LANES / 2; i++) {
            zipped[2 * i] = SHUFFLE(rows[i], rows[i + LANES / 2], ZIP_LOW);
            zipped[2 * i + 1] = SHUFFLE(rows[i], rows[i + LANES / 2], ZIP_HIGH);
        }
        UNROLL for (int i = 0; i < LANES; i++) rows[i] = zipped[i];
    }
}

// The first `count` values, and zeros in any lanes that remain.
INLINE Floats load_some(const float *x, long count) {
    if (count >= LANES) return FLOATS(x);
    Floats some = {0};
    memcpy(&some, x, MAX(count, 0) * sizeof(float));
    return some;
}

INLINE void store_some(float *y, Floats x, long count) {
    if (count >= LANES) {
        FLOATS(y) = x;
    } else {
        Floats some = x;
        memcpy(y, &some, MAX(count, 0) * sizeof(float));
    }
}

// Adding this leaves a float's nearest whole number in its low bits.
#define ROUNDER 0x1.8p23f

// e^x within 2e-7 of its value, for x up to 80. Below -70 it is 0, so no product is subnormal.
INLINE Floats exponential(Floats x) {
    Floats shifted = x * 1.44269504f + ROUNDER, twos = shifted - ROUNDER;
    Floats r = x - twos * 0.693359375f + twos * 2.12194440e-4f;  // ln 2, in two parts
    Floats series = r * (1.0f / 720) + 1.0f / 120;
    series = (((series * r + 1.0f / 24) * r + 1.0f / 6) * r + 0.5f) * r + 1;
    Floats power = (Floats)(((Ints)shifted + 127) << 23);
    return blend(x < -70, splat(0), (series * r + 1) * power);
}

INLINE Floats sigmoid(Floats x) { return blend(x < -70, splat(0), 1 / (1 + exponential(-x))); }

INLINE float dot(const float *a, const float *b, long count) {
    Floats sum = {0};
    long i = 0;
    for (; i + LANES <= count; i += LANES) sum += FLOATS(a + i) * FLOATS(b + i);
    float total = sum_lanes(sum);
    for (; i < count; i++) total += a[i] * b[i];
    return total;
}

// Lane i is the sum of the lanes of x[i]. Each round halves the vectors and the lanes of each sum.
INLINE Floats sum_each(Floats x[LANES]) {
#define FOLD(bit)                                                                           \
    UNROLL for (int n = 0; n < LANES; n += 2 * bit) {                                       \
        enum { BIT = bit };                                                                 \
        x[n] = SHUFFLE(x[n], x[n + BIT], OWN_LANE) + SHUFFLE(x[n], x[n + BIT], OTHER_LANE); \
    }
#define OWN_LANE(i) (i + (i & BIT ? LANES : 0))
#define OTHER_LANE(i) (OWN_LANE(i) ^ BIT)
    FOLD(1) FOLD(2) FOLD(4)
#if LANES > 8
    FOLD(8)
#endif
    return x[0];
}

#define SUMMED_COLUMNS 64

// y = the sum of rows[k] * weights[k], in up to SUMMED_COLUMNS of `columns`. Rows are `size` apart.
INLINE void weighted_sum(float *y, const float *rows, const float *weights, long count, long size,
                         long columns) {
    if (columns >= SUMMED_COLUMNS) {
        Floats sums[SUMMED_COLUMNS / LANES] = {0};
        for (long k = 0; k < count; k++)
            UNROLL for (int v = 0; v < SUMMED_COLUMNS / LANES; v++)
                sums[v] += FLOATS(rows + k * size + v * LANES) * weights[k];
        UNROLL for (int v = 0; v < SUMMED_COLUMNS / LANES; v++) FLOATS(y + v * LANES) = sums[v];
        return;
    }
    for (long i = 0; i < columns; i += LANES) {
        Floats sum = {0};
        for (long k = 0; k < count; k++)
            sum += load_some(rows + k * size + i, columns - i) * weights[k];
        store_some(y + i, sum, columns - i);
    }
}

// Memory on a cache line's boundary, or NULL.
INLINE void *allocate(size_t bytes) { return aligned_alloc(64, (bytes / 64 + 1) * 64); }

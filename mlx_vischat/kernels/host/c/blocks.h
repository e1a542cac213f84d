// GGUF's block layouts. The macro that names a type, such as Q4_K, selects its section.
//
// A quantised value is  scale * (quant - ZERO) - offset,  with an unsigned quant of at most
// LARGEST. A section reads a chunk, which is one block of 256 values or eight of 32. It gives:
//   quants(chunk, n)        the quants of values [32 * n, 32 * n + 32)
//   scales(chunk, groups)   in each lane, the scale of the group that `groups` names there
//   offsets(chunk, groups)  the same, for types that have offsets
#include "format.h"

typedef VECTOR(uint16_t, 16) Pairs16;
typedef VECTOR(uint32_t, 4) Words4;
typedef VECTOR(uint64_t, 4) Longs4;

#define BYTES16(address) (*(const Bytes16 *)(address))
#define BYTES32(address) (*(const Bytes32 *)(address))
#define BLOCK_OF_GROUP(lane) (groups[lane] / 2)  // Which 32 values a lane's group lies in.

INLINE uint32_t word_at(const uint8_t *at) {
    uint32_t word;
    memcpy(&word, at, sizeof word);
    return word;
}

INLINE uint16_t short_at(const uint8_t *at) { return at[0] | at[1] << 8; }

#ifdef FLOATS_ONLY
INLINE Bytes32 twice(Bytes16 x) {
    Bytes16 halves[2] = {x, x};
    return BYTES32(halves);
}
INLINE Bytes32 look_up(Bytes16 table, Bytes32 index) {
    for (int i = 0; i < 32; i++) index[i] = table[index[i]];
    return index;
}
INLINE Bytes16 pick(Bytes16 table, Bytes16 index) {
    for (int i = 0; i < 16; i++) index[i] = table[index[i]];
    return index;
}
#else
INLINE Bytes32 twice(Bytes16 x) { return (Bytes32)_mm256_broadcastsi128_si256((__m128i)x); }
INLINE Bytes32 look_up(Bytes16 table, Bytes32 index) {
    return (Bytes32)_mm256_shuffle_epi8((__m256i)twice(table), (__m256i)index);
}
INLINE Bytes16 pick(Bytes16 table, Bytes16 index) {
    return (Bytes16)_mm_shuffle_epi8((__m128i)table, (__m128i)index);
}
#endif

// Bits [shift, shift + count) of 32 bytes, moved to start at bit `to`.
INLINE Bytes32 bit_field(const uint8_t *bytes, int shift, int count, int to) {
    Pairs16 pairs = (Pairs16)BYTES32(bytes);
    return (Bytes32)(shift > to ? pairs >> (shift - to) : pairs << (to - shift)) &
           (uint8_t)(((1 << count) - 1) << to);
}

// 32 values in 16 bytes: the low halves of the bytes, then the high halves.
INLINE Bytes32 nibbles(const uint8_t *bytes) {
    return (Bytes32)((Longs4)twice(BYTES16(bytes)) >> (Longs4){0, 0, 4, 4}) & 15;
}

// 16 for each of 32 bits that is set.
INLINE Bytes32 fifth_bits(const uint8_t *bits) {
#ifdef AVX512
    return (Bytes32)_mm256_maskz_set1_epi8(word_at(bits), 16);
#else
    const Bytes32 own_bit = (Bytes32)((Longs4){0} + 0x8040201008040201);
    const Bytes32 own_byte = (Bytes32)((Longs4){0, 1, 2, 3} * 0x0101010101010101);
    Bytes32 spread = look_up((Bytes16)((Words4){0} + word_at(bits)), own_byte);
    return (Bytes32)((spread & own_bit) == own_bit) & 16;
#endif
}

// The float16 at an address, times entries of a table of signed bytes.
INLINE Floats scaled_entries(const uint8_t *half, Bytes16 table, Bytes16 index) {
    return widen_halves((Shorts){0} + (int16_t)short_at(half)) *
           to_floats(widen_bytes(pick(table, index)));
}

// The float16 of each group's block of 32, given where the first block has it.
INLINE Floats block_halves(const uint8_t *first, int block_bytes, Bytes16 groups) {
    Shorts halves = {0};
    UNROLL for (int n = 0; n < 8; n++) halves[n] = short_at(first + n * block_bytes);
    return permute(widen_halves(halves), (Ints){EACH_LANE(BLOCK_OF_GROUP)});
}

// Q4_K and Q5_K start with two halves, and a table of eight scales and eight offsets in six bits
// each.
INLINE Bytes16 six_bit_table(const uint8_t *chunk) {
    const Bytes16 low_from = {4, 5, 6, 7, 12, 13, 14, 15, 8, 9, 10, 11, 12, 13, 14, 15};
    const Bytes16 high_from = {4, 5, 6, 7, 4, 5, 6, 7, 8, 9, 10, 11, 8, 9, 10, 11};
    Words4 low = (Words4)pick(BYTES16(chunk), low_from) >> (Words4){0, 0, 0, 4};
    Words4 high = (Words4)pick(BYTES16(chunk), high_from) >> (Words4){0, 2, 0, 2};
    return (Bytes16)((low & 0x0f0f0f0f) | (high & 0x30303030));
}

// The scales if `first` is 0, and the offsets if it is 8.
INLINE Floats six_bit_factors(const uint8_t *chunk, int first, Bytes16 groups) {
    Bytes16 table = six_bit_table(chunk);
    // Where a vector holds all sixteen, both calls compute the same `factors`, and so only one
    // does.
    if (first == LANES) table = (Bytes16)(Words4){((Words4)table)[2], ((Words4)table)[3]};
#define HALF_BYTES(lane) (first / LANES * 8 + lane < 8 ? 0x0100 : 0x0302)
    Bytes32 halves = look_up(BYTES16(chunk), (Bytes32)(Pairs16){EACH_LANE(HALF_BYTES)});
    Floats factors = widen_halves(*(Shorts *)&halves) * to_floats(widen_bytes(table));
    return permute(factors, (Ints){EACH_LANE(BLOCK_OF_GROUP)} + first);
}

// What a nibble stands for, plus ZERO. FP4's values are doubled, and its scales halved.
#define IQ4_VALUES \
    ((Bytes16){1, 24, 45, 63, 79, 93, 106, 118, 129, 141, 153, 166, 181, 197, 217, 241})
#define FP4_VALUES ((Bytes16){12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0})

// IQ2 and IQ3 take magnitudes from a grid, 8 or 4 to an entry. Python fills it in, from gguf.
uint8_t grid[8192] __attribute__((aligned(64)));

// 32 quants around a ZERO of 64, from their grid indices and a sign bit for each.
INLINE Bytes32 grid_quants(int entry_bytes, const int indices[], uint32_t signs) {
    Longs4 longs;
    VECTOR(uint32_t, 8) words;
    UNROLL for (int i = 0; i < 32 / entry_bytes; i++) {
        if (entry_bytes == 8) longs[i] = ((const uint64_t *)grid)[indices[i]];
        else words[i] = ((const uint32_t *)grid)[indices[i]];
    }
    Bytes32 magnitudes = entry_bytes == 8 ? (Bytes32)longs : (Bytes32)words;
    Bytes32 is_negative = (Bytes32)(fifth_bits((const uint8_t *)&signs) != 0);
    return (magnitudes ^ is_negative) - is_negative + 64;
}

// Four fields of seven sign bits, `step` bits apart. An eighth makes the count of minus signs even.
INLINE uint32_t even_signs(uint64_t fields, int step) {
    uint32_t signs = 0;
    UNROLL for (int i = 0; i < 4; i++) signs |= (fields >> step * i & 127) << 8 * i;
    uint32_t parity = signs ^ (signs >> 4 & 0x0f0f0f0f);
    parity ^= parity >> 2;
    return signs | ((parity ^ parity >> 1) & 0x01010101) << 7;
}

// The float16 that starts a chunk, times `unit` and 2s + 1. Group g's s is nibble
// `first + g / shared * step` of the chunk.
INLINE Floats odd_scales(const uint8_t *chunk, Bytes16 groups, int first, int shared, int step,
                         float unit) {
    Bytes16 table;
    UNROLL for (int g = 0; g < 16; g++) {
        int nibble = first + g / shared * step;
        table[g] = chunk[nibble / 2] >> nibble % 2 * 4;
    }
    return scaled_entries(chunk, (table & 15) * 2 + 1, groups) * unit;
}
#define INDICES(count, index) \
    int indices[count];       \
    UNROLL for (int i = 0; i < count; i++) indices[i] = (index)

#define LAYOUT(values, bytes, zero, largest) \
    enum { BLOCK = values, BLOCK_BYTES = bytes, ZERO = zero, LARGEST = largest };
#define QUANTS INLINE Bytes32 quants(const uint8_t *chunk, int n)
#define SCALES INLINE Floats scales(const uint8_t *chunk, Bytes16 groups)
#define OFFSETS INLINE Floats offsets(const uint8_t *chunk, Bytes16 groups)
// Float types give this instead: LANES values from value i on.
#define VALUES INLINE Floats stored_floats(const uint8_t *chunk, int i)

#if defined(F32)
#define IS_FLOAT
LAYOUT(1, 4, 0, 0)
VALUES { return FLOATS(chunk + 4 * i); }

#elif defined(F16)
#define IS_FLOAT
LAYOUT(1, 2, 0, 0)
VALUES { return widen_halves(*(const Shorts *)(chunk + 2 * i)); }

#elif defined(BF16)
#define IS_FLOAT
LAYOUT(1, 2, 0, 0)
VALUES { return (Floats)(widen_shorts(*(const Shorts *)(chunk + 2 * i)) << 16); }

#elif defined(Q4_0)
LAYOUT(32, 18, 8, 15)
QUANTS { return nibbles(chunk + 18 * n + 2); }
SCALES { return block_halves(chunk, 18, groups); }

#elif defined(Q4_1)
#define HAS_OFFSETS
LAYOUT(32, 20, 0, 15)
QUANTS { return nibbles(chunk + 20 * n + 4); }
SCALES { return block_halves(chunk, 20, groups); }
OFFSETS { return -block_halves(chunk + 2, 20, groups); }

#elif defined(Q5_0)
LAYOUT(32, 22, 16, 31)
QUANTS { return nibbles(chunk + 22 * n + 6) | fifth_bits(chunk + 22 * n + 2); }
SCALES { return block_halves(chunk, 22, groups); }

#elif defined(Q5_1)
#define HAS_OFFSETS
LAYOUT(32, 24, 0, 31)
QUANTS { return nibbles(chunk + 24 * n + 8) | fifth_bits(chunk + 24 * n + 4); }
SCALES { return block_halves(chunk, 24, groups); }
OFFSETS { return -block_halves(chunk + 2, 24, groups); }

#elif defined(Q8_0)
LAYOUT(32, 34, 128, 255)
QUANTS { return BYTES32(chunk + 34 * n + 2) ^ 128; }
SCALES { return block_halves(chunk, 34, groups); }

#elif defined(IQ4_NL)
LAYOUT(32, 18, 128, 255)
QUANTS { return look_up(IQ4_VALUES, nibbles(chunk + 18 * n + 2)); }
SCALES { return block_halves(chunk, 18, groups); }

#elif defined(MXFP4)
LAYOUT(32, 17, 12, 24)
QUANTS { return look_up(FP4_VALUES, nibbles(chunk + 17 * n + 1)); }
// 2 ^ (exponent - 128), which is subnormal for exponents 0 and 1.
SCALES {
    Bytes16 exponents = {0};
    UNROLL for (int n = 0; n < 8; n++) exponents[n] = chunk[17 * n];
    Ints bits = (widen_bytes(pick(exponents, groups >> 1)) & 0xff) << 23;
    return blend(bits > 1 << 23, (Floats)(bits - (1 << 23)), (Floats)((bits >> 2) + (1 << 21)));
}

#elif defined(Q2_K)
#define HAS_OFFSETS
LAYOUT(256, 84, 0, 3)
QUANTS { return bit_field(chunk + 16 + n / 4 * 32, n % 4 * 2, 2, 0); }
SCALES { return scaled_entries(chunk + 80, BYTES16(chunk) & 15, groups); }
OFFSETS { return scaled_entries(chunk + 82, BYTES16(chunk) >> 4, groups); }

#elif defined(Q3_K)
LAYOUT(256, 110, 4, 7)
QUANTS { return bit_field(chunk + 32 + n / 4 * 32, n % 4 * 2, 2, 0) | bit_field(chunk, n, 1, 2); }
SCALES {
    uint32_t a = word_at(chunk + 96), b = word_at(chunk + 100), c = word_at(chunk + 104);
    Bytes16 low = (Bytes16)((Words4){a, b, a, b} >> (Words4){0, 0, 4, 4}) & 15;
    Bytes16 high = (Bytes16)((Words4){c, c, c, c} >> (Words4){0, 2, 4, 6} << 4) & 48;
    return scaled_entries(chunk + 108, (low | high) - 32, groups);
}

#elif defined(Q4_K)
#define HAS_OFFSETS
LAYOUT(256, 144, 0, 15)
QUANTS { return bit_field(chunk + 16 + n / 2 * 32, n % 2 * 4, 4, 0); }
SCALES { return six_bit_factors(chunk, 0, groups); }
OFFSETS { return six_bit_factors(chunk, 8, groups); }

#elif defined(Q5_K)
#define HAS_OFFSETS
LAYOUT(256, 176, 0, 31)
QUANTS {
    return bit_field(chunk + 48 + n / 2 * 32, n % 2 * 4, 4, 0) | bit_field(chunk + 16, n, 1, 4);
}
SCALES { return six_bit_factors(chunk, 0, groups); }
OFFSETS { return six_bit_factors(chunk, 8, groups); }

#elif defined(Q6_K)
LAYOUT(256, 210, 32, 63)
QUANTS {
    Bytes32 low = bit_field(chunk + n / 4 * 64 + n % 2 * 32, n / 2 % 2 * 4, 4, 0);
    return low | bit_field(chunk + 128 + n / 4 * 32, n % 4 * 2, 2, 4);
}
SCALES { return scaled_entries(chunk + 208, BYTES16(chunk + 192), groups); }

#elif defined(IQ4_XS)
LAYOUT(256, 136, 128, 255)
QUANTS { return look_up(IQ4_VALUES, nibbles(chunk + 8 + 16 * n)); }
// Scale n's low bits are nibble n of bytes 4 to 7, and its high ones pair n of bytes 2 and 3.
SCALES {
    Ints n = {EACH_LANE(BLOCK_OF_GROUP)};
    Ints low = ((Ints){0} + (int32_t)word_at(chunk + 4)) >> 4 * n & 15;
    Ints high = ((Ints){0} + short_at(chunk + 2)) >> 2 * n & 3;
    return widen_halves((Shorts){0} + (int16_t)short_at(chunk)) * to_floats((low | high << 4) - 32);
}

#elif defined(IQ2_XXS)
LAYOUT(256, 66, 64, 107)
QUANTS {
    INDICES(4, chunk[2 + 8 * n + i]);
    return grid_quants(8, indices, even_signs(word_at(chunk + 6 + 8 * n), 7));
}
SCALES { return odd_scales(chunk, groups, 19, 2, 16, 0.125f); }

#elif defined(IQ2_XS)
LAYOUT(256, 74, 64, 107)
QUANTS {
    uint64_t entries = word_at(chunk + 2 + 8 * n) | (uint64_t)word_at(chunk + 6 + 8 * n) << 32;
    INDICES(4, entries >> 16 * i & 511);
    return grid_quants(8, indices, even_signs(entries >> 9, 16));
}
SCALES { return odd_scales(chunk, groups, 2 * 66, 1, 1, 0.125f); }

#elif defined(IQ2_S)
LAYOUT(256, 82, 64, 107)
QUANTS {
    INDICES(4, chunk[2 + 4 * n + i] | (chunk[66 + n] >> 2 * i & 3) << 8);
    return grid_quants(8, indices, word_at(chunk + 34 + 4 * n));
}
SCALES { return odd_scales(chunk, groups, 2 * 74, 1, 1, 0.125f); }

#elif defined(IQ3_XXS)
LAYOUT(256, 98, 64, 126)
QUANTS {
    INDICES(8, chunk[2 + 8 * n + i]);
    return grid_quants(4, indices, even_signs(word_at(chunk + 66 + 4 * n), 7));
}
SCALES { return odd_scales(chunk, groups, 2 * 66 + 7, 2, 8, 0.25f); }

#elif defined(IQ3_S)
LAYOUT(256, 110, 64, 79)
QUANTS {
    INDICES(8, chunk[2 + 8 * n + i] | (chunk[66 + n] >> i & 1) << 8);
    return grid_quants(4, indices, word_at(chunk + 74 + 4 * n));
}
SCALES { return odd_scales(chunk, groups, 2 * 106, 2, 1, 1); }

#endif

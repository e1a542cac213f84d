// GGUF's block layouts. The macro that names a type, such as Q4_K, selects its section.
//
// Value i of a block is  scale * scales[g] * quant(i) - offset * offsets[g],  where g = i / GROUP.
// Types with blocks of 32 have no groups, and only some types have offsets. A section gives
// `header`, and `quants`, which reads SHORT_LANES whole numbers from value i on.
#include "simd.h"

typedef VECTOR(uint8_t, 16) Bytes16;
typedef VECTOR(uint32_t, 4) Words4;

typedef struct {
    Floats scale, offset;  // The same in every lane.
    Bytes16 scales;        // Signed.
    Bytes16 offsets;       // One for every 16 values, whatever the size of a group.
} Header;

INLINE uint32_t word_at(const uint8_t *at) {
    uint32_t word;
    memcpy(&word, at, sizeof word);
    return word;
}

INLINE Floats half_at(const uint8_t *at) {
    int16_t bits;
    memcpy(&bits, at, sizeof bits);
    return widen_halves((HalfShorts){0} + bits);
}

// Bits [shift, shift + count) of 32 consecutive bytes, moved to start at bit `to`.
INLINE Shorts bit_field(const uint8_t *bytes, int i, int shift, int count, int to) {
    Shorts wide = widen_bytes(*(const Bytes *)(bytes + i % 32));
    if (shift + count == 8 && to == 0) return wide >> shift;
    return (shift > to ? wide >> (shift - to) : wide << (to - shift)) & (int16_t)(((1 << count) - 1) << to);
}

// 32 values in 16 bytes: the low halves of the bytes, then the high halves.
INLINE Bytes nibbles(const uint8_t *bytes, int i) {
#ifdef AVX512
    (void)i;
    return (Bytes)_mm256_srlv_epi64((__m256i)repeat_16(bytes), (__m256i){0, 0, 4, 4}) & 15;
#else
    return i % 32 ? repeat_16(bytes) >> 4 : repeat_16(bytes) & 15;
#endif
}

// 16 where the value's bit of `word` is set.
INLINE Shorts fifth_bits(uint32_t word, int i) {
#ifdef AVX512
    (void)i;
    return (Shorts)_mm512_maskz_set1_epi16(word, 16);
#else
    const Shorts bits = {1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192, 16384, INT16_MIN};
    return ((bits & (int16_t)(word >> i)) == bits) & 16;
#endif
}

// Q4_K's and Q5_K's header: two halves, then eight scales and eight offsets of six bits each.
INLINE Header six_bit_header(const uint8_t *block) {
    uint32_t a = word_at(block + 4), b = word_at(block + 8), c = word_at(block + 12);
    uint32_t scales = (c & 0x0f0f0f0f) | (a >> 2 & 0x30303030);
    uint32_t offsets = (c >> 4 & 0x0f0f0f0f) | (b >> 2 & 0x30303030);
    Bytes16 once = (Bytes16)(Words4){b & 0x3f3f3f3f, offsets};
#define TWICE 0, 0, 1, 1, 2, 2, 3, 3, 4, 4, 5, 5, 6, 6, 7, 7
#ifdef __clang__
    Bytes16 twice = __builtin_shufflevector(once, once, TWICE);
#else
    Bytes16 twice = __builtin_shuffle(once, (Bytes16){TWICE});
#endif
    return (Header){half_at(block), half_at(block + 2), (Bytes16)(Words4){a & 0x3f3f3f3f, scales}, twice};
}

static const int8_t IQ4_VALUES[16] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};
static const int8_t TWICE_FP4_VALUES[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};

#define LAYOUT(values, bytes, group, has_offsets) \
    enum { BLOCK = values, BLOCK_BYTES = bytes, GROUP = group, HAS_OFFSETS = has_offsets };
#define HEADER INLINE Header header(const uint8_t *block)
#define QUANTS INLINE Shorts quants(const uint8_t *block, int i)
// Float types give this instead: LANES values from value i on.
#define VALUES INLINE Floats stored_floats(const uint8_t *block, int i)

#if defined(F32)
#define IS_FLOAT
LAYOUT(32, 128, 0, false)
VALUES { return FLOATS(block + 4 * i); }

#elif defined(F16)
#define IS_FLOAT
LAYOUT(32, 64, 0, false)
VALUES { return widen_halves(*(const HalfShorts *)(block + 2 * i)); }

#elif defined(BF16)
#define IS_FLOAT
LAYOUT(32, 64, 0, false)
VALUES { return (Floats)(widen_shorts(*(const HalfShorts *)(block + 2 * i)) << 16); }

#elif defined(Q4_0)
LAYOUT(32, 18, 0, false)
HEADER { return (Header){.scale = half_at(block)}; }
QUANTS { return widen_bytes(nibbles(block + 2, i)) - 8; }

#elif defined(Q4_1)
LAYOUT(32, 20, 0, true)
HEADER { return (Header){.scale = half_at(block), .offset = -half_at(block + 2)}; }
QUANTS { return widen_bytes(nibbles(block + 4, i)); }

#elif defined(Q5_0)
LAYOUT(32, 22, 0, false)
HEADER { return (Header){.scale = half_at(block)}; }
QUANTS { return widen_bytes(nibbles(block + 6, i)) - fifth_bits(~word_at(block + 2), i); }

#elif defined(Q5_1)
LAYOUT(32, 24, 0, true)
HEADER { return (Header){.scale = half_at(block), .offset = -half_at(block + 2)}; }
QUANTS { return widen_bytes(nibbles(block + 8, i)) | fifth_bits(word_at(block + 4), i); }

#elif defined(Q8_0)
LAYOUT(32, 34, 0, false)
HEADER { return (Header){.scale = half_at(block)}; }
QUANTS { return widen_signed(*(const SignedBytes *)(block + 2 + i)); }

#elif defined(IQ4_NL)
LAYOUT(32, 18, 0, false)
HEADER { return (Header){.scale = half_at(block)}; }
QUANTS { return widen_signed(look_up(IQ4_VALUES, nibbles(block + 2, i))); }

#elif defined(MXFP4)
LAYOUT(32, 17, 0, false)
HEADER {  // 2 ^ (exponent - 128), which is subnormal for the two smallest.
    int32_t bits = block[0] < 2 ? 0x00200000 << block[0] : (block[0] - 1) << 23;
    return (Header){.scale = (Floats)((Ints){0} + bits)};
}
QUANTS { return widen_signed(look_up(TWICE_FP4_VALUES, nibbles(block + 1, i))); }

#elif defined(Q2_K)
LAYOUT(256, 84, 16, true)
HEADER {
    Bytes16 both = *(const Bytes16 *)block;
    return (Header){half_at(block + 80), half_at(block + 82), both & 15, both >> 4};
}
QUANTS { return bit_field(block + 16 + i / 128 * 32, i, i / 32 % 4 * 2, 2, 0); }

#elif defined(Q3_K)
LAYOUT(256, 110, 16, false)
HEADER {
    uint32_t a = word_at(block + 96), b = word_at(block + 100), c = word_at(block + 104);
    Bytes16 low = (Bytes16)(Words4){a, b, a >> 4, b >> 4}, high = (Bytes16)(Words4){c << 4, c << 2, c, c >> 2};
    return (Header){.scale = half_at(block + 108), .scales = ((low & 15) | (high & 48)) - 32};
}
QUANTS {
    return (bit_field(block + 32 + i / 128 * 32, i, i / 32 % 4 * 2, 2, 0) | bit_field(block, i, i / 32, 1, 2)) - 4;
}

#elif defined(Q4_K)
LAYOUT(256, 144, 32, true)
HEADER { return six_bit_header(block); }
QUANTS { return bit_field(block + 16 + i / 64 * 32, i, i / 32 % 2 * 4, 4, 0); }

#elif defined(Q5_K)
LAYOUT(256, 176, 32, true)
HEADER { return six_bit_header(block); }
QUANTS {
    return bit_field(block + 48 + i / 64 * 32, i, i / 32 % 2 * 4, 4, 0) | bit_field(block + 16, i, i / 32, 1, 4);
}

#elif defined(Q6_K)
LAYOUT(256, 210, 16, false)
HEADER { return (Header){.scale = half_at(block + 208), .scales = *(const Bytes16 *)(block + 192)}; }
QUANTS {
    Shorts low = bit_field(block + i / 128 * 64 + i / 32 % 2 * 32, i, i / 64 % 2 * 4, 4, 0);
    return (low | bit_field(block + 128 + i / 128 * 32, i, i / 32 % 4 * 2, 2, 4)) - 32;
}

#elif defined(IQ4_XS)
LAYOUT(256, 136, 32, false)
HEADER {
    uint32_t high = word_at(block) >> 16, low = word_at(block + 4);
    uint64_t scales = 0;
    UNROLL for (int g = 0; g < 8; g++) scales |= (uint64_t)((low >> 4 * g & 15) | (high >> 2 * g & 3) << 4) << 8 * g;
    return (Header){.scale = half_at(block), .scales = (Bytes16)(Words4){scales, scales >> 32} - 32};
}
QUANTS { return widen_signed(look_up(IQ4_VALUES, nibbles(block + 8 + i / 32 * 16, i))); }

#endif

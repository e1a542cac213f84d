// A weight type's quants times inputs that are rounded to bytes, on AVX-512 or AVX2.
//
// One instruction adds four products of bytes into each lane. The quants are arranged so that four
// such instructions sum one whole group in each lane, and a single multiplication scales them all.
// BIAS is what the quants that are multiplied exceed their true values by.

#ifdef AVX512
#define SIMD(name) _mm512_##name
typedef __m512i Register;
enum { BIAS = ZERO };

INLINE Register load_quants(const uint8_t *chunk, int i) {
#ifdef Q6_K  // The usual type of the output matrix: as `quants`, on 64 values at once.
    Register nibbles = _mm512_loadu_si512(chunk + i / 128 * 64);
    Register pairs =
        _mm512_broadcast_i64x4(_mm256_loadu_si256((const void *)(chunk + 128 + i / 128 * 32)));
    if (i % 128) {
        nibbles = _mm512_srli_epi64(nibbles, 4);
        pairs = _mm512_srlv_epi64(pairs, (Register){0, 0, 0, 0, 2, 2, 2, 2});
    } else {
        pairs = _mm512_sllv_epi64(pairs, (Register){4, 4, 4, 4, 2, 2, 2, 2});
    }
    return (nibbles & _mm512_set1_epi8(15)) | (pairs & _mm512_set1_epi8(48));
#else
    Register low = _mm512_castsi256_si512((__m256i)quants(chunk, i / 32));
    return _mm512_inserti64x4(low, (__m256i)quants(chunk, i / 32 + 1), 1);
#endif
}

INLINE Ints group_products(const Register weights[4], const Register inputs[4]) {
    Register sums = {0};
    UNROLL for (int t = 0; t < 4; t++)
        __asm__("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(weights[t]), "vm"(inputs[t]));
    return (Ints)sums;
}
#else
#define SIMD(name) _mm256_##name
typedef __m256i Register;
// AVX2 adds products in 16 bits, which a whole unsigned byte would overflow. Such quants become
// signed.
enum { IS_SIGNED = LARGEST > 127, BIAS = IS_SIGNED ? 0 : ZERO };

INLINE Register load_quants(const uint8_t *chunk, int i) {
    return (Register)(quants(chunk, i / 32) ^ (uint8_t)(ZERO - BIAS));
}

INLINE Ints group_products(const Register weights[4], const Register inputs[4]) {
    const int in_16_bits = LARGEST < 32 ? 4 : LARGEST < 64 ? 2 : 1;  // How many vectors' sums fit.
    Register pairs = {0};
    Ints sums = {0};
    UNROLL for (int t = 0; t < 4; t++) {
        Register magnitudes = IS_SIGNED ? _mm256_abs_epi8(weights[t]) : weights[t];
        Register signed_inputs = IS_SIGNED ? _mm256_sign_epi8(inputs[t], weights[t]) : inputs[t];
        pairs = _mm256_add_epi16(pairs, _mm256_maddubs_epi16(magnitudes, signed_inputs));
        if ((t + 1) % in_16_bits) continue;
        sums += (Ints)_mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
        pairs = (Register){0};
    }
    return sums;
}
#endif

INLINE void transpose_words(Register a, Register b, Register c, Register d, Register groups[4]) {
    Register ab_low = SIMD(unpacklo_epi32)(a, b), ab_high = SIMD(unpackhi_epi32)(a, b);
    Register cd_low = SIMD(unpacklo_epi32)(c, d), cd_high = SIMD(unpackhi_epi32)(c, d);
    groups[0] = SIMD(unpacklo_epi64)(ab_low, cd_low);
    groups[1] = SIMD(unpackhi_epi64)(ab_low, cd_low);
    groups[2] = SIMD(unpacklo_epi64)(ab_high, cd_high);
    groups[3] = SIMD(unpackhi_epi64)(ab_high, cd_high);
}

// `load_groups` gives the groups of span s, each in one lane of four vectors: see LANE_GROUP. It
// returns what the scales must be multiplied by.
#if defined(AVX512) && defined(Q4_K)
// The commonest type, in half the instructions: every lane picks its own four bytes, and high
// nibbles are not shifted down.
INLINE Floats load_groups(const uint8_t *chunk, int s, Register groups[4]) {
#define FIRST_WORD(lane) (LANE_GROUP(0, lane) / 4 * 8 + LANE_GROUP(0, lane) % 2 * 4)
#define NIBBLE_UNIT(lane) (LANE_GROUP(0, lane) % 4 < 2 ? 1 : 16)
    const Ints words = {EACH_LANE(FIRST_WORD)}, units = {EACH_LANE(NIBBLE_UNIT)};
    Register a = _mm512_loadu_si512(chunk + 16), b = _mm512_loadu_si512(chunk + 80);
    __asm__("" : "+v"(a), "+v"(b));  // Or GCC loads them four times.
    Register own_nibbles = (Register)((units == 16) ^ 0x0f0f0f0f);
    UNROLL for (int t = 0; t < 4; t++)
        groups[t] = _mm512_permutex2var_epi32(a, (Register)(words + t), b) & own_nibbles;
    return 1 / to_floats(units);
}
#else
INLINE Floats load_groups(const uint8_t *chunk, int s, Register groups[4]) {
    transpose_words(load_quants(chunk, 32 * s), load_quants(chunk, 32 * s + 64),
                    load_quants(chunk, 32 * s + 128), load_quants(chunk, 32 * s + 192), groups);
    return splat(1);
}
#endif

// `add_bytes` adds the products of one weight row's chunk with `rows` inputs.
#if defined(AVX2) && defined(Q4_K)
// The commonest type, in fewer instructions: both spans come from one transposition, and a group's
// scale is applied by the instruction that widens its sum.
INLINE void add_bytes(const uint8_t *chunk, const Chunk *x, int rows, Floats *sums) {
    const Bytes16 table = six_bit_table(chunk);
    const __m128 halves = _mm_cvtph_ps((__m128i)BYTES16(chunk));
    const Floats scale = splat(halves[0]), offset = splat(halves[1]);
    const Bytes32 *packed = (const Bytes32 *)(chunk + 16);
    Register words[4];
    transpose_words((Register)packed[0], (Register)packed[1], (Register)packed[2],
                    (Register)packed[3], words);
    // In an index, 0x80 picks a zero.
#define SCALE_TWICE(lane) (int32_t)(0x80008000 + 0x10001 * (LANE_GROUP(s, lane) / 2))
#define OFFSET_ONCE(lane) (int32_t)(0x80808008 + lane % 4 * 2 + lane / 4)
    const Floats offsets =
        offset * to_floats((Ints)look_up(table, (Bytes32)(Ints){EACH_LANE(OFFSET_ONCE)}));
    Register weights[2][4], scales[2];
    UNROLL for (int s = 0; s < 2; s++) {
        scales[s] = (Register)look_up(table, (Bytes32)(Ints){EACH_LANE(SCALE_TWICE)});
        UNROLL for (int t = 0; t < 4; t++)
            weights[s][t] = _mm256_srli_epi16(words[t], 4 * s) & _mm256_set1_epi8(15);
    }
    for (int r = 0; r < rows; r++) {
        Floats total;
        UNROLL for (int s = 0; s < 2; s++) {
            const Span *span = x[r].spans + s;
            Register pairs = {0};
            UNROLL for (int t = 0; t < 4; t++)
                pairs = _mm256_add_epi16(
                    pairs, _mm256_maddubs_epi16(weights[s][t], (Register)span->bytes[t]));
            Floats products = to_floats((Ints)_mm256_madd_epi16(pairs, scales[s]));
            total = s ? total + products * span->steps : products * span->steps;
        }
        sums[r] += total * scale;
        sums[r] -= x[r].block_sums * offsets;
    }
}
#else
INLINE void add_bytes(const uint8_t *chunk, const Chunk *x, int rows, Floats *sums) {
    UNROLL for (int s = 0; s < GROUPS / LANES; s++) {
#define GROUP_BY_LANE(lane) LANE_GROUP(s, lane)
        const Bytes16 groups = {EACH_LANE(GROUP_BY_LANE)};
        Floats scale = scales(chunk, groups), offset = offsets(chunk, groups);
        if (ZERO) offset = scale * (float)BIAS;
        Register weights[4];
        scale *= load_groups(chunk, s, weights);
        for (int r = 0; r < rows; r++) {
            const Span *span = x[r].spans + s;
            Floats products =
                to_floats(group_products(weights, (const Register *)span->bytes)) * span->steps;
            sums[r] += products * scale;
            if (BIAS != 0 || ZERO == 0) sums[r] -= span->sums * offset;
        }
    }
}
#endif

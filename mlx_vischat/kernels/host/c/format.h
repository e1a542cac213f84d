// What a product needs from a weight type. format.c provides it, compiled once for each type.
#pragma once

#include "simd.h"

// Rows are read in chunks of this many values, and each group of a chunk shares its factors.
#define CHUNK 256
#define GROUP 16
#define GROUPS (CHUNK / GROUP)
// The most input rows that share one reading of the weights.
#define DOT_ROWS 32
// How many rows of floats keep their sums in registers. More than one are padded to a multiple.
#define FLOAT_ROWS (LANES / 2)
#define PADDED_ROWS(rows) ((rows) == 1 ? 1 : CEIL_DIV(rows, FLOAT_ROWS) * FLOAT_ROWS)

// To multiply bytes, each lane of four vectors holds one group. This is a lane's group. Where a
// chunk takes two spans, they alternate every 32 values, as the nibbles of a Q4_K byte do.
#define LANE_GROUP(span, lane) (lane % 4 * 4 + lane / 4 + 2 * (span))

// LANES groups of an input row, rounded to signed bytes.
typedef struct {
    Ints bytes[4];
    Floats steps, sums;  // The sums are of the rounded values.
} Span;

// A chunk of an input row. Inputs are stored as [chunks of the width][padded rows]. For a
// quantised type the last chunk is the row's last CHUNK values, with zeros for those that the chunk
// before it has.
typedef union {
    float floats[CHUNK + 16];  // A spare cache line keeps rows out of each other's cache sets.
    struct {
        Span spans[GROUPS / LANES];
        Floats block_sums;  // With two spans, the sums of each 32 values: span 0's four, then 1's.
    };
} __attribute__((aligned(64))) Chunk;

// y[row][output] = inputs[row] . weights[output], for up to DOT_ROWS rows and outputs [start,
// stop).
typedef void Dot(const uint8_t *weights, long width, const Chunk *inputs, long rows,
                 float *const *y, long start, long stop);

typedef struct {
    // Writes `count` values of a row, at most a chunk, from the start of a chunk on.
    void (*decode)(const uint8_t *row, long first, long count, float *values);
    Dot *dot_floats;  // The width must be a multiple of 32, and at least a chunk.
    Dot *dot_bytes;  // Or NULL.
    bool is_quantised;
} Format;

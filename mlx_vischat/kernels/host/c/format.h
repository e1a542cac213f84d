// What products.c needs from a weight type. format.c provides it, compiled once for each type.
#pragma once

#include "simd.h"

// Values are rounded to 16-bit whole numbers in chunks of this many, each with its own step.
#define CHUNK 256
// How many input rows share one reading of the weights: as many as the registers hold.
#define DOT_ROWS (LANES / 2)

// A chunk of one input row. Inputs are stored as [chunks of the width][DOT_ROWS].
typedef struct {
    union {
        float floats[CHUNK];
        struct {
            int16_t shorts[CHUNK];
            float sums[CHUNK / 16];  // Of every 16 rounded values, for types with offsets.
        };
    };
    float step;
} __attribute__((aligned(64))) Chunk;

// y[row][output] = inputs[row] . weights[output], for up to DOT_ROWS rows and outputs [start, stop).
typedef void Dot(const uint8_t *weights, long width, const Chunk *inputs, long rows, float *const *y,
                 long start, long stop);

typedef struct {
    // Writes `count` values of a row from `first` on, which is a multiple of 32 and of the block.
    void (*decode)(const uint8_t *row, long first, long count, float *values);
    Dot *dot_floats;  // Both need a width that is a multiple of 32.
    Dot *dot_shorts;
    long short_rows;  // dot_shorts is the faster one for up to this many rows.
} Format;

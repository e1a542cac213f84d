// A product of float32 rows with a weight matrix that stays as it lies in the file.
#pragma once

#include "format.h"

typedef struct {
    const Format *format;
    const uint8_t *weights;
    long outputs, row_bytes;
    long may_round;
    long rank;  // Of a LoRA, or 0.
    const float *a, *b;  // [rank, width], and [tiles of outputs, rank, LORA_TILE].
} Matrix;

typedef struct {
    Matrix matrix;
    long width, rows;
    const float *const *x;
    float *const *y;
    const float *bias;  // Or NULL.
    bool is_rounded;
    void *inputs;  // x in the form that the loops read.
    void *panels;  // One for each thread.
} Product;

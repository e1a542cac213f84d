// Products and row look-ups, as Python calls them.
#include "product.h"

// Row i of y = row i of x through the matrices, side by side, plus `bias` unless it is NULL.
// With `experts`, each matrix is a stack, and row i takes the entry experts[i].
// False if memory ran out.
bool multiply(const Matrix *matrices, long count, long width, const float *x, long rows,
              const int32_t *experts, const float *bias, float *y) {
    long outputs = 0, last_expert = 0;
    for (long m = 0; m < count; m++) outputs += matrices[m].outputs;
    for (long i = 0; experts && i < rows; i++) last_expert = MAX(last_expert, experts[i]);
    float **from = allocate(2 * rows * sizeof(float *)), **to = from + rows;
    bool has_memory = from;
    for (long expert = 0; has_memory && expert <= last_expert; expert++) {
        Product p = {.width = width, .x = (const float *const *)from, .y = to, .bias = bias};
        for (long i = 0; i < rows; i++)
            if (!experts || experts[i] == expert)
                from[p.rows] = (float *)x + i * width, to[p.rows++] = y + i * outputs;
        for (long m = 0; has_memory && p.rows && m < count; m++) {
            p.matrix = matrices[m];
            p.matrix.weights += expert * p.matrix.outputs * p.matrix.row_bytes;
            has_memory = has_few_rows(&p) ? multiply_few(p) : multiply_many(p);
            for (long i = 0; i < p.rows; i++) to[i] += p.matrix.outputs;
            if (bias) p.bias += p.matrix.outputs;
        }
    }
    free(from);
    return has_memory;
}

// y[i] = the matrix's row ids[i], as floats.
void decode_rows(const Matrix *matrix, long width, const int32_t *ids, long count, float *y) {
    for (long i = 0; i < count; i++)
        matrix->format->decode(matrix->weights + ids[i] * matrix->row_bytes, 0, width,
                               y + i * width);
}

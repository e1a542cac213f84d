// Products and row look-ups, as Python calls them.
#include "product.h"

#define LORA_TILE 64

typedef struct {
    const Product *p;
    const float *a, *b;
    float *low;  // [rows, rank]
} LowRank;

static void multiply_a(const void *job, long start, long stop, long thread) {
    const LowRank *l = job;
    long rank = l->p->matrix.rank, width = l->p->width;
    for (long i = start; i < stop; i++)
        l->low[i] = dot(l->a + i % rank * width, l->p->x[i / rank], width);
}

static void add_b(const void *job, long start, long stop, long thread) {
    const LowRank *l = job;
    long rank = l->p->matrix.rank;
    for (long first = start * LORA_TILE; first < stop * LORA_TILE; first += LORA_TILE)
        for (long row = 0; row < l->p->rows; row++) {
            float sums[LORA_TILE], *y = l->p->y[row] + first;
            weighted_sum(sums, l->b + first * rank, l->low + row * rank, rank, LORA_TILE,
                         LORA_TILE);
            for (long i = 0, n = MIN(LORA_TILE, l->p->matrix.outputs - first); i < n; i += LANES)
                store_some(y + i, load_some(y + i, n - i) + FLOATS(sums + i), n - i);
        }
}

// y += b (a x), with the factors of one expert. False if memory ran out.
static bool add_low_rank(const Product *p, long expert) {
    long rank = p->matrix.rank, tiles = CEIL_DIV(p->matrix.outputs, LORA_TILE);
    LowRank l = {p, p->matrix.a + expert * rank * p->width,
                 p->matrix.b + expert * tiles * rank * LORA_TILE,
                 allocate(p->rows * rank * sizeof(float))};
    if (!l.low) return false;
    parallel_for(multiply_a, &l, p->rows * rank, p->width);
    parallel_for(add_b, &l, tiles, p->rows * rank * LORA_TILE);
    free(l.low);
    return true;
}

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
            if (has_memory && p.matrix.rank) has_memory = add_low_rank(&p, expert);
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

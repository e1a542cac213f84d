// Products of a few rows, as in decoding. The weight type's own loops (format.c) read the blocks.
#include "product.h"

// Rounds span `s` of a chunk to signed bytes, each group with its own step.
static void round_span(const float *values, int s, Span *span) {
    Floats columns[GROUP], largest = {0}, total = {0};
    UNROLL for (int i = 0; i < GROUP; i += LANES) {
        UNROLL for (int lane = 0; lane < LANES; lane++)
            columns[i + lane] = FLOATS(values + LANE_GROUP(s, lane) * GROUP + i);
        transpose(columns + i);
    }
    UNROLL for (int i = 0; i < GROUP; i++)
        largest = maximum(largest, (Floats)((Ints)columns[i] & INT32_MAX));
    Floats inverse = 127 / maximum(splat(1e-30f), largest);
    UNROLL for (int i = 0; i < GROUP; i++) {
        Floats shifted = columns[i] * inverse + ROUNDER;
        total += shifted - ROUNDER;
        if (i % 4 == 0) span->bytes[i / 4] = (Ints){0};
        span->bytes[i / 4] |= ((Ints)shifted & 0xff) << i % 4 * 8;
    }
    span->steps = largest / 127 + 0 * total;  // A NaN has no byte, so the step passes it on.
    span->sums = total * span->steps;
}

static void prepare_chunks(const void *job, long start, long stop, long thread) {
    const Product *p = job;
    for (long row = start; row < stop; row++)
        for (long c = 0; c * CHUNK < p->width; c++) {
            Chunk *chunk = (Chunk *)p->inputs + c * PADDED_ROWS(p->rows) + row;
            float padded[CHUNK];
            long count = row < p->rows ? MIN(CHUNK, p->width - c * CHUNK) : 0;
            const float *values =
                count == CHUNK ? p->x[row] + c * CHUNK : memset(padded, 0, sizeof padded);
            if (count % CHUNK)
                memcpy(padded + p->matrix.format->is_quantised * (CHUNK - count),
                       p->x[row] + c * CHUNK, count * sizeof(float));
            if (!p->is_rounded) memcpy(chunk->floats, values, sizeof padded);
            for (int s = 0; p->is_rounded && s < GROUPS / LANES; s++)
                round_span(values, s, chunk->spans + s);
            for (int i = 0; p->is_rounded && LANES == 8 && i < LANES; i++)
                chunk->block_sums[i] =
                    chunk->spans[i / 4].sums[i % 4] + chunk->spans[i / 4].sums[i % 4 + 4];
        }
}

// An item is LANES outputs, so that threads seldom write to one cache line.
static void multiply_chunks(const void *job, long start, long stop, long thread) {
    const Product *p = job;
    Dot *dot = p->is_rounded ? p->matrix.format->dot_bytes : p->matrix.format->dot_floats;
    long first = start * LANES, last = MIN(stop * LANES, p->matrix.outputs);
    dot(p->matrix.weights, p->width, p->inputs, p->rows, p->y, first, last);
    for (long row = 0; p->bias && row < p->rows; row++)
        for (long i = first; i < last; i++) p->y[row][i] += p->bias[i];
}

static bool uses_bytes(const Product *p) {
    return p->matrix.may_round && p->matrix.format->dot_bytes;
}

// Whether multiplying straight from the blocks is quicker than decoding panels, and possible.
static bool has_few_rows(const Product *p) {
    return p->rows <= (uses_bytes(p) ? DOT_ROWS : 16) && p->width >= CHUNK && p->width % 32 == 0;
}

static bool multiply_few(Product p) {
    p.is_rounded = uses_bytes(&p);
    long padded_rows = PADDED_ROWS(p.rows);
    if (!(p.inputs = allocate(padded_rows * CEIL_DIV(p.width, CHUNK) * sizeof(Chunk))))
        return false;
    parallel_for(prepare_chunks, &p, p.is_rounded ? p.rows : padded_rows, p.width);
    parallel_for(multiply_chunks, &p, CEIL_DIV(p.matrix.outputs, LANES), LANES * p.width * p.rows);
    free(p.inputs);
    return true;
}

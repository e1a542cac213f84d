// Products of many rows, as in prefill and towers. Each thread decodes a panel of weights into its
// cache, and passes all the rows over it, a strip at a time (tiles.c).
#include "product.h"

#define PANEL 48  // Weight rows: a multiple of TILE_ROWS and of LANES.
// Lines of a strip that stay in the first-level cache: a rounded chunk, at two values a line.
#define LINES (CHUNK / 2)

// Rounds a chunk to 16-bit whole numbers, and returns their step. The chunk's Euclidean length is
// held below the root of 2^31, so the dot product of two chunks cannot overflow. A typical value
// keeps 12 bits, where float16 has 11.
static float round_chunk(const float *values, int16_t *shorts) {
    Floats squares[2] = {0};
    UNROLL for (int i = 0; i < CHUNK; i += LANES)
        squares[i / LANES % 2] += FLOATS(values + i) * FLOATS(values + i);
    // A lane's sum of squares bounds each of its values, which must also fit 16 bits.
    float by_length = sum_lanes(squares[0] + squares[1]) * (1 / (46300.0f * 46300.0f));
    float by_value = max_lane(squares[0] + squares[1]) * (1 / (32760.0f * 32760.0f));
    float step = sqrtf(MAX(by_value, by_length)), inverse = step > 0 ? 1 / step : 0;
    UNROLL for (int i = 0; i < CHUNK; i += 2 * LANES) {  // Value i is paired with value i + LANES.
        Ints low = (Ints)(FLOATS(values + i) * inverse + ROUNDER);
        Ints high = (Ints)(FLOATS(values + i + LANES) * inverse + ROUNDER);
        *(Ints *)(shorts + i) = (low & 0xffff) | high << 16;
    }
    return step;
}

// A row's chunk that starts at `first`, in `padded` with zeros after it if the row ends sooner.
static const float *whole_chunk(const float *row, long first, long width, float *padded) {
    if (first + CHUNK <= width) return row + first;
    memset(padded, 0, CHUNK * sizeof(float));
    return memcpy(padded, row + first, (width - first) * sizeof(float));
}

// A chunk of a strip's rows, or of a panel's: 2 * LINES floats, or half as many pairs of shorts.
typedef struct {
    Line steps, lines[];
} StripChunk;

typedef struct {
    float steps[PANEL];
    float words[];  // [PANEL][the chunk's lines]
} PanelChunk;

static long chunk_lines(const Product *p) { return p->is_rounded ? LINES : 2 * LINES; }

static long strip_bytes(const Product *p) {
    return CEIL_DIV(p->width, CHUNK) * (1 + chunk_lines(p)) * sizeof(Line);
}
static long panel_bytes(const Product *p) {
    return CEIL_DIV(p->width, CHUNK) * (1 + chunk_lines(p)) * PANEL * 4;
}

static StripChunk *strip_chunk(const Product *p, long strip, long c) {
    return (StripChunk *)((Line *)((char *)p->inputs + strip * strip_bytes(p)) +
                          c * (1 + chunk_lines(p)));
}

static PanelChunk *panel_chunk(const Product *p, long thread, long c) {
    return (PanelChunk *)((float *)((char *)p->panels + thread * panel_bytes(p)) +
                          c * (1 + chunk_lines(p)) * PANEL);
}

// An item is LANES input rows.
static void prepare_strips(const void *job, long start, long stop, long thread) {
    const Product *p = job;
    for (long item = start; item < stop; item++)
        for (long c = 0; c * CHUNK < p->width; c++) {
            StripChunk *chunk = strip_chunk(p, item / STRIP_VECTORS, c);
            long count = MIN(LANES, p->rows - item * LANES), v = item % STRIP_VECTORS;
            float padded[CHUNK], steps[LANES] = {0}, pairs[LANES][LINES];
            const float *rows[LANES];
            for (long r = 0; r < count; r++) {
                const float *row = p->x[item * LANES + r];
                rows[r] = p->is_rounded ? pairs[r] : row + c * CHUNK;
                if (p->is_rounded)
                    steps[r] = round_chunk(whole_chunk(row, c * CHUNK, p->width, padded),
                                           (int16_t *)pairs[r]);
            }
            chunk->steps.vectors[v] = FLOATS(steps);
            to_strip(chunk->lines, v, rows, count,
                     p->is_rounded ? LINES : MIN(CHUNK, p->width - c * CHUNK));
        }
}

static void decode_panel(const Product *p, long thread, long first, long outputs) {
    for (long r = 0; r < CEIL_DIV(outputs, TILE_ROWS) * TILE_ROWS; r++) {
        const uint8_t *row =
            p->matrix.weights + (first + MIN(r, outputs - 1)) * p->matrix.row_bytes;
        for (long c = 0; c * CHUNK < p->width; c++) {
            PanelChunk *chunk = panel_chunk(p, thread, c);
            long count = MIN(CHUNK, p->width - c * CHUNK);
            _Alignas(64) float values[CHUNK];
            p->matrix.format->decode(row, c * CHUNK, count,
                                     p->is_rounded ? values : chunk->words + r * CHUNK);
            if (!p->is_rounded) continue;
            if (count < CHUNK) memset(values + count, 0, (CHUNK - count) * sizeof(float));
            chunk->steps[r] = round_chunk(values, (int16_t *)(chunk->words + r * LINES));
        }
    }
}

#ifndef FLOATS_ONLY
// As float_tile, on pairs of shorts: twice the products for each instruction.
INLINE void short_tile(int vectors, Line *y, const PanelChunk *panel, long first,
                       const StripChunk *strip, long length) {
    const int32_t *pairs = (const int32_t *)panel->words + first * LINES;
    Ints sums[TILE_ROWS][STRIP_VECTORS];
    UNROLL for (int r = 0; r < TILE_ROWS; r++)
        UNROLL for (int v = 0; v < vectors; v++) sums[r][v] = (Ints){0};
    for (long i = 0; i < length; i++)
        UNROLL for (int r = 0; r < TILE_ROWS; r++) {
            Ints pair = (Ints){0} + pairs[r * LINES + i];
            UNROLL for (int v = 0; v < vectors; v++)
                sums[r][v] = add_pair_products(sums[r][v], pair, (Ints)strip->lines[i].vectors[v]);
        }
    UNROLL for (int r = 0; r < TILE_ROWS; r++)
        UNROLL for (int v = 0; v < vectors; v++)
            y[r].vectors[v] +=
                to_floats(sums[r][v]) * (strip->steps.vectors[v] * panel->steps[first + r]);
}
#endif

static void add_chunk_products(const Product *p, Line *y, const PanelChunk *panel, long outputs,
                               const StripChunk *strip, long count, long vectors) {
#ifndef FLOATS_ONLY
    for (long r = 0; p->is_rounded && r < outputs; r += TILE_ROWS) {
        WITH_VECTORS(vectors, short_tile, y + r, panel, r, strip,
                     CEIL_DIV(count, 2 * LANES) * LANES);
    }
#endif
    for (long i = 0; !p->is_rounded && i < count; i += LINES)
        add_float_products(y, panel->words + i, outputs, CHUNK, 1, strip->lines + i,
                           MIN(LINES, count - i), vectors);
}

// An item is a panel.
static void multiply_panels(const void *job, long start, long stop, long thread) {
    const Product *p = job;
    for (long first = start * PANEL; first < stop * PANEL; first += PANEL) {
        long outputs = MIN(PANEL, p->matrix.outputs - first);
        decode_panel(p, thread, first, outputs);
        for (long row = 0; row < p->rows; row += STRIP) {
            long vectors = MIN(STRIP_VECTORS, CEIL_DIV(p->rows - row, LANES));
            Line y[PANEL] = {0};
            for (long c = 0; c * CHUNK < p->width; c++)
                add_chunk_products(p, y, panel_chunk(p, thread, c), outputs,
                                   strip_chunk(p, row / STRIP, c), MIN(CHUNK, p->width - c * CHUNK),
                                   vectors);
            for (long v = 0; v < vectors; v++)
                from_strip(p->y + row + v * LANES, p->rows - row - v * LANES, first, y, v, outputs,
                           p->bias);
        }
    }
}

static bool multiply_many(Product p) {
#ifndef FLOATS_ONLY
    p.is_rounded = p.matrix.may_round;
#endif
    long input_bytes = CEIL_DIV(p.rows, STRIP) * strip_bytes(&p);
    if (!(p.inputs = allocate(input_bytes + thread_count * panel_bytes(&p)))) return false;
    p.panels = (char *)p.inputs + input_bytes;
    parallel_for(prepare_strips, &p, CEIL_DIV(p.rows, LANES), LANES * p.width);
    parallel_for(multiply_panels, &p, CEIL_DIV(p.matrix.outputs, PANEL),
                 PANEL * p.width * p.rows / LANES);
    free(p.inputs);
    return true;
}

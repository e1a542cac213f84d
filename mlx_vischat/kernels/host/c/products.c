// Products of float32 rows with weight matrices that stay as they lie in the file.
//
// A few rows are multiplied straight from the blocks (format.c). For many rows, each thread decodes
// a panel of weights into its cache, and passes all the rows over it (tiles.c).
#include "format.h"

#define FEW_ROWS 16
#define PANEL 48  // Weight rows: a multiple of TILE_ROWS and of LANES.
// Lines of a strip that stay in the first-level cache. A rounded chunk fills them, two values a line.
#define LINES (CHUNK / 2)

typedef struct {
    const Format *format;
    const uint8_t *weights;
    long outputs, row_bytes;
    long may_round;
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

// ---- A few rows

// Rounds LANES groups to signed bytes, each group with its own step.
static void round_span(const float *values, Span *span) {
    Floats columns[GROUP], largest = {0}, total = {0};
    UNROLL for (int i = 0; i < GROUP; i += LANES) {
        UNROLL for (int lane = 0; lane < LANES; lane++) columns[i + lane] = FLOATS(values + LANE_GROUP(lane) * GROUP + i);
        transpose(columns + i);
    }
    UNROLL for (int i = 0; i < GROUP; i++) largest = maximum(largest, (Floats)((Ints)columns[i] & INT32_MAX));
    Floats inverse = 127 / maximum(splat(1e-30f), largest);
    UNROLL for (int i = 0; i < GROUP; i++) {
        Floats shifted = columns[i] * inverse + ROUNDER;
        total += shifted - ROUNDER;
        if (i % 4 == 0) span->bytes[i / 4] = (Ints){0};
        span->bytes[i / 4] |= ((Ints)shifted & 0xff) << i % 4 * 8;
    }
    span->steps = largest / 127, span->sums = total * span->steps;
}

static void prepare_chunks(const void *job, long start, long stop, long thread) {
    const Product *p = job;
    long chunks = CEIL_DIV(p->width, CHUNK);
    for (long row = start; row < stop; row++)
        for (long c = 0; c < chunks; c++) {
            Chunk *chunk = (Chunk *)p->inputs + (row / DOT_ROWS * chunks + c) * DOT_ROWS + row % DOT_ROWS;
            float padded[CHUNK];
            long count = row < p->rows ? MIN(CHUNK, p->width - c * CHUNK) : 0;
            const float *values = count == CHUNK ? p->x[row] + c * CHUNK : memset(padded, 0, sizeof padded);
            if (count % CHUNK)
                memcpy(padded + p->matrix.format->is_quantised * (CHUNK - count), p->x[row] + c * CHUNK, count * sizeof(float));
            if (!p->is_rounded) memcpy(chunk->floats, values, sizeof padded);
            for (int s = 0; p->is_rounded && s < GROUPS / LANES; s++) round_span(values + s * LANES * GROUP, chunk->spans + s);
        }
}

// An item is LANES outputs, so that threads seldom write to one cache line.
static void multiply_chunks(const void *job, long start, long stop, long thread) {
    const Product *p = job;
    Dot *dot = p->is_rounded ? p->matrix.format->dot_bytes : p->matrix.format->dot_floats;
    // Rows beyond the first DOT_ROWS should find the weights in the cache.
    long end = MIN(stop * LANES, p->matrix.outputs), step = p->rows > DOT_ROWS ? 2 * LANES : end;
    for (long first = start * LANES; first < end; first += step) {
        long last = MIN(first + step, end);
        for (long row = 0; row < p->rows; row += DOT_ROWS)
            dot(p->matrix.weights, p->width, (Chunk *)p->inputs + row * CEIL_DIV(p->width, CHUNK),
                MIN(DOT_ROWS, p->rows - row), p->y + row, first, last);
        for (long row = 0; p->bias && row < p->rows; row++)
            for (long i = first; i < last; i++) p->y[row][i] += p->bias[i];
    }
}

static bool multiply_few(Product p) {
    p.is_rounded = p.matrix.may_round && p.matrix.format->dot_bytes;
    long padded_rows = CEIL_DIV(p.rows, DOT_ROWS) * DOT_ROWS;
    if (!(p.inputs = allocate(padded_rows * CEIL_DIV(p.width, CHUNK) * sizeof(Chunk)))) return false;
    parallel_for(prepare_chunks, &p, p.rows == 1 ? 1 : padded_rows, p.width);
    parallel_for(multiply_chunks, &p, CEIL_DIV(p.matrix.outputs, LANES), LANES * p.width * p.rows);
    free(p.inputs);
    return true;
}

// ---- Many rows

// Rounds a chunk to whole numbers, and returns their step. Its length is held below the root of 2^31,
// so the dot product of two chunks cannot overflow. Each value keeps about 12 bits, float16 has 11.
static float round_chunk(const float *values, int16_t *shorts) {
    Floats squares[2] = {0}, largest[2] = {0};
    UNROLL for (int i = 0; i < CHUNK / LANES; i++) {
        Floats square = FLOATS(values + i * LANES) * FLOATS(values + i * LANES);
        squares[i % 2] += square, largest[i % 2] = maximum(largest[i % 2], square);
    }
    float by_length = sum_lanes(squares[0] + squares[1]) / (46300.0f * 46300.0f);
    float by_largest = max_lane(maximum(largest[0], largest[1])) / (32760.0f * 32760.0f);
    float step = sqrtf(MAX(by_largest, by_length)), inverse = step > 0 ? 1 / step : 0;
    for (int i = 0; i < CHUNK; i += 2 * LANES) {
        // A pair of shorts is value i and value i + 1, so both vectors' low halves are interleaved.
        Ints low = (Ints)(FLOATS(values + i) * inverse + ROUNDER), high = (Ints)(FLOATS(values + i + LANES) * inverse + ROUNDER);
#define EVEN(i) (2 * i)
#define ODD(i) (2 * i + 1)
        *(Ints *)(shorts + i) = (SHUFFLE(low, high, EVEN) & 0xffff) | SHUFFLE(low, high, ODD) << 16;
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

static long strip_bytes(const Product *p) { return CEIL_DIV(p->width, CHUNK) * (1 + chunk_lines(p)) * sizeof(Line); }
static long panel_bytes(const Product *p) { return CEIL_DIV(p->width, CHUNK) * (1 + chunk_lines(p)) * PANEL * 4; }

static StripChunk *strip_chunk(const Product *p, long strip, long c) {
    return (StripChunk *)((Line *)((char *)p->inputs + strip * strip_bytes(p)) + c * (1 + chunk_lines(p)));
}

static PanelChunk *panel_chunk(const Product *p, long thread, long c) {
    return (PanelChunk *)((float *)((char *)p->panels + thread * panel_bytes(p)) + c * (1 + chunk_lines(p)) * PANEL);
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
                if (p->is_rounded) steps[r] = round_chunk(whole_chunk(row, c * CHUNK, p->width, padded), (int16_t *)pairs[r]);
            }
            chunk->steps.vectors[v] = FLOATS(steps);
            to_strip(chunk->lines, v, rows, count, p->is_rounded ? LINES : MIN(CHUNK, p->width - c * CHUNK));
        }
}

static void decode_panel(const Product *p, long thread, long first, long outputs) {
    for (long r = 0; r < CEIL_DIV(outputs, TILE_ROWS) * TILE_ROWS; r++) {
        const uint8_t *row = p->matrix.weights + (first + MIN(r, outputs - 1)) * p->matrix.row_bytes;
        for (long c = 0; c * CHUNK < p->width; c++) {
            PanelChunk *chunk = panel_chunk(p, thread, c);
            long count = MIN(CHUNK, p->width - c * CHUNK);
            _Alignas(64) float values[CHUNK];
            p->matrix.format->decode(row, c * CHUNK, count, p->is_rounded ? values : chunk->words + r * CHUNK);
            if (!p->is_rounded) continue;
            if (count < CHUNK) memset(values + count, 0, (CHUNK - count) * sizeof(float));
            chunk->steps[r] = round_chunk(values, (int16_t *)(chunk->words + r * LINES));
        }
    }
}

#ifndef FLOATS_ONLY
// As float_tile, on pairs of shorts: twice the products for each instruction.
INLINE void short_tile(int vectors, Line *y, const PanelChunk *panel, long first, const StripChunk *strip, long length) {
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
            y[r].vectors[v] += to_floats(sums[r][v]) * (strip->steps.vectors[v] * panel->steps[first + r]);
}
#endif

static void add_chunk_products(const Product *p, Line *y, const PanelChunk *panel, long outputs,
                               const StripChunk *strip, long count, long vectors) {
#ifndef FLOATS_ONLY
    for (long r = 0; p->is_rounded && r < outputs; r += TILE_ROWS) {
        WITH_VECTORS(vectors, short_tile, y + r, panel, r, strip, CEIL_DIV(count, 2));
    }
#endif
    for (long i = 0; !p->is_rounded && i < count; i += LINES)
        add_float_products(y, panel->words + i, outputs, CHUNK, 1, strip->lines + i, MIN(LINES, count - i), vectors);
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
                add_chunk_products(p, y, panel_chunk(p, thread, c), outputs, strip_chunk(p, row / STRIP, c),
                                   MIN(CHUNK, p->width - c * CHUNK), vectors);
            for (long v = 0; v < vectors; v++)
                from_strip(p->y + row + v * LANES, p->rows - row - v * LANES, first, y, v, outputs, p->bias);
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
    parallel_for(multiply_panels, &p, CEIL_DIV(p.matrix.outputs, PANEL), PANEL * p.width * p.rows / LANES);
    free(p.inputs);
    return true;
}

// ---- What Python calls. Those that return a bool return false if memory ran out.

// Row i of y = row i of x through the matrices, side by side, plus `bias` unless it is NULL.
// With `experts`, each matrix is a stack, and row i takes the entry experts[i].
bool multiply(const Matrix *matrices, long count, long width, const float *x, long rows, const int32_t *experts,
              const float *bias, float *y) {
    long outputs = 0, last_expert = 0;
    for (long m = 0; m < count; m++) outputs += matrices[m].outputs;
    for (long i = 0; experts && i < rows; i++) last_expert = MAX(last_expert, experts[i]);
    float **from = allocate(2 * rows * sizeof(float *)), **to = from + rows;
    bool has_memory = from;
    for (long expert = 0; has_memory && expert <= last_expert; expert++) {
        Product p = {.width = width, .x = (const float *const *)from, .y = to, .bias = bias};
        for (long i = 0; i < rows; i++)
            if (!experts || experts[i] == expert) from[p.rows] = (float *)x + i * width, to[p.rows++] = y + i * outputs;
        for (long m = 0; has_memory && p.rows && m < count; m++) {
            p.matrix = matrices[m];
            p.matrix.weights += expert * p.matrix.outputs * p.matrix.row_bytes;
            has_memory = p.rows <= FEW_ROWS && width >= CHUNK && width % 32 == 0 ? multiply_few(p) : multiply_many(p);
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
        matrix->format->decode(matrix->weights + ids[i] * matrix->row_bytes, 0, width, y + i * width);
}

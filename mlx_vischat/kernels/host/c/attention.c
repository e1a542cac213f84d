// Attention with its head norms, rotary embedding and cache writes. Strides count floats.
// Scores exist for one block of keys at a time, so memory does not grow with the context.
#include <float.h>

#include "simd.h"

#define KEY_BLOCK 96  // A multiple of TILE_ROWS and of LANES.
#define FEW_QUERIES 16

// See `specs.Heads`.
typedef struct {
    const float *gains;
    long queries, size, normalises_values, is_gated;
    float scale, eps;
} Heads;

typedef struct {
    const float *table;  // [rows][cosines, then sines][pairs]
    long pairs, is_adjacent;
} Rotation;

static void rotate_head(float *head, const Rotation *rotation, long row) {
    long pairs = rotation->pairs;
    const float *cosines = rotation->table + 2 * row * pairs, *sines = cosines + pairs;
    for (long i = 0; rotation->is_adjacent && i < pairs; i++) {
        float a = head[2 * i], b = head[2 * i + 1];
        head[2 * i] = a * cosines[i] - b * sines[i],
                 head[2 * i + 1] = b * cosines[i] + a * sines[i];
    }
    for (long i = 0; !rotation->is_adjacent && i < pairs; i += LANES) {
        Floats a = load_some(head + i, pairs - i), b = load_some(head + pairs + i, pairs - i);
        Floats cosine = load_some(cosines + i, pairs - i), sine = load_some(sines + i, pairs - i);
        store_some(head + i, a * cosine - b * sine, pairs - i);
        store_some(head + pairs + i, b * cosine + a * sine, pairs - i);
    }
}

// Copies head `index` of the first projection, through its norm and rotation if there are any.
static void prepare_head(float *y, const float *x, const Heads *heads, long index,
                         const Rotation *rotation, long row) {
    if (heads->gains)
        rms_norm_row(y, x, heads->size, heads->gains + index * heads->size, heads->eps);
    else
        memcpy(y, x, heads->size * sizeof(float));
    if (rotation) rotate_head(y, rotation, row);
}

// ---- Rotating a tower's heads

typedef struct {
    const Rotation *rotation;
    const float *x;
    long rows, size, head_stride, row_stride;
    float *y;
} Rotate;

static void rotate_heads(const void *job, long start, long stop, long thread) {
    const Rotate *r = job;
    for (long head = start; head < stop; head++)
        for (long row = 0; row < r->rows; row++) {
            float *y = r->y + (head * r->rows + row) * r->size;
            rotate_head(memcpy(y, r->x + head * r->head_stride + row * r->row_stride,
                               r->size * sizeof(float)),
                        r->rotation, row);
        }
}

// x and y are [heads][rows][size].
void rotate(const Rotation *rotation, const float *x, long head_stride, long row_stride, long heads,
            long rows, long size, float *y) {
    parallel_for(rotate_heads, &(Rotate){rotation, x, rows, size, head_stride, row_stride, y},
                 heads, rows * size);
}

// ---- Attention

// The arguments of `attend`, in their order.
typedef struct {
    const Heads *heads;
    const Rotation *rotation;  // Or NULL.
    const float *q;  // The first projection, which has the new keys after the queries.
    long head_stride, row_stride;
    const float *new_values;  // Or NULL, if the values are the keys.
    long value_stride;
    float *y;
    float *keys, *values;  // [key heads][capacity][size]
    long key_heads, capacity, stored_rows, first_row, rows, columns, is_causal, window;
    const bool *mask;  // [rows][columns], or NULL.
    long group;  // Query heads for each key head.
    void *scratch;
    long blocks;  // The most blocks of keys that one of a few queries sees.
} Attention;

static void store_rows(const void *job, long start, long stop, long thread) {
    const Attention *a = job;
    const Heads *h = a->heads;
    long first_key = h->queries << h->is_gated;
    for (long i = start; i < stop; i++)
        for (long head = 0, row = a->first_row + i; head < a->key_heads; head++) {
            long place = (head * a->capacity + a->columns - a->rows + i) * h->size;
            const float *key = a->q + row * a->row_stride + (first_key + head) * h->size;
            const float *value =
                a->new_values ? a->new_values + row * a->value_stride + head * h->size : key;
            prepare_head(a->keys + place, key, h, first_key + head, a->rotation, row);
            if (h->normalises_values)
                rms_norm_row(a->values + place, value, h->size, NULL, h->eps);
            else
                memcpy(a->values + place, value, h->size * sizeof(float));
        }
}

// The last query lines up with the last key. A query sees [first_key, last_key), unless there is a
// mask.
static long first_key(const Attention *a, long query) {
    return a->window && !a->mask ? MAX(0, a->columns - a->rows + query + 1 - a->window) : 0;
}
static long last_key(const Attention *a, long query) {
    return a->is_causal && !a->mask ? a->columns - a->rows + query + 1 : a->columns;
}

static const float *query_at(const Attention *a, long query, long head) {
    return a->q + (a->first_row + query) * a->row_stride + head * a->head_stride;
}
static float *output_at(const Attention *a, long query, long head) {
    return a->y + ((a->first_row + query) * a->heads->queries + head) * a->heads->size;
}

static void prepare_query(float *y, const Attention *a, long query, long head) {
    const Heads *h = a->heads;
    prepare_head(y, query_at(a, query, head), h, head << h->is_gated, a->rotation,
                 a->first_row + query);
    scale_row(y, y, h->size, 0, h->scale, NULL, NULL);
}

static void apply_gate(const Attention *a, long query, long head) {
    long size = a->heads->size;
    float *y = output_at(a, query, head);
    for (long i = 0; a->heads->is_gated && i < size; i += LANES) {
        Floats gate = load_some(query_at(a, query, head) + size + i, size - i);
        store_some(y + i, load_some(y + i, size - i) * sigmoid(gate), size - i);
    }
}

// A few queries, as in decoding or verifying a draft. Each (query, head) pair gets the arithmetic
// that it would get alone, so a draft changes no bit of a result.
//
// An item is a block of one key head's keys, so that even a single key head fills every core. The
// scratch holds each pair's prepared query, then its {largest score, total, values} for each block.
static long block_count(const Attention *a, long query) {
    return CEIL_DIV(last_key(a, query) - first_key(a, query), KEY_BLOCK);
}

static long pair_floats(const Attention *a) {
    return CEIL_DIV(a->heads->size + a->blocks * (2 + a->heads->size), 16) * 16;  // Whole lines.
}

static float *pair_scratch(const Attention *a, long query, long head) {
    return (float *)a->scratch + (query * a->heads->queries + head) * pair_floats(a);
}

static float *block_result(const Attention *a, long query, long head, long block) {
    return pair_scratch(a, query, head) + a->heads->size + block * (2 + a->heads->size);
}

// The products of a query with up to LANES keys, and -infinity in the other lanes.
INLINE Floats score_keys(const float *query, const float *keys, long count, long size) {
    Floats sums[LANES];
    const float *key[LANES];
    UNROLL for (int k = 0; k < LANES; k++)
        sums[k] = splat(0), key[k] = keys + (count < LANES ? MIN(k, count - 1) : k) * size;
    long i = 0;
    for (; i + LANES <= size; i += LANES)
        UNROLL for (int k = 0; k < LANES; k++) sums[k] += FLOATS(query + i) * FLOATS(key[k] + i);
    if (i < size)
        UNROLL for (int k = 0; k < LANES; k++)
            sums[k] += load_some(query + i, size - i) * load_some(key[k] + i, size - i);
#define LANE(i) i
    return blend((Ints){EACH_LANE(LANE)} < (int32_t)count, sum_each(sums), splat(-INFINITY));
}

typedef struct {
    const float *query;
    float *result, scores[KEY_BLOCK];
    long place, count;  // Of the block's keys. With a window, each query's start at another key.
} Pair;

// The pairs take turns at each few keys, and then at each few columns of values, which so stay in
// the first-level cache.
static void attend_pairs(const Attention *a, Pair *pairs, long count) {
    long size = a->heads->size;
    for (long k = 0; k < KEY_BLOCK; k += LANES)
        for (Pair *p = pairs; p < pairs + count; p++) {
            long place = p->place + k * size;
            for (long i = 0; p == pairs && i < LANES * size; i += 16)
                __builtin_prefetch(a->values + place + i, 0, 2),
                    __builtin_prefetch(a->keys + place + LANES * size + i);
            if (k < p->count)
                FLOATS(p->scores + k) = score_keys(p->query, a->keys + place, p->count - k, size);
        }
    for (Pair *p = pairs; p < pairs + count; p++) {
        Floats largest = splat(-FLT_MAX), total = {0};
        for (long k = 0; k < p->count; k += LANES)
            largest = maximum(largest, FLOATS(p->scores + k));
        float top = p->result[0] = max_lane(largest);
        for (long k = 0; k < p->count; k += LANES)
            total += FLOATS(p->scores + k) = exponential(FLOATS(p->scores + k) - top);
        p->result[1] = sum_lanes(total);
    }
    for (long i = 0; i < size; i += SUMMED_COLUMNS)
        for (Pair *p = pairs; p < pairs + count; p++)
            weighted_sum(p->result + 2 + i, a->values + p->place + i, p->scores, p->count, size,
                         size - i);
}

static void attend_blocks(const void *job, long start, long stop, long thread) {
    const Attention *a = job;
    Pair pairs[FEW_QUERIES];
    for (long item = start; item < stop; item++) {
        long key_head = item / a->blocks, block = item % a->blocks, count = 0;
        for (long pair = 0; pair < a->rows * a->group; pair++) {
            long query = pair / a->group, head = key_head * a->group + pair % a->group;
            long column = first_key(a, query) + block * KEY_BLOCK;
            if (column >= last_key(a, query)) continue;
            Pair *p = pairs + count++;
            p->query = pair_scratch(a, query, head);
            p->result = block_result(a, query, head, block);
            p->place = (key_head * a->capacity + column) * a->heads->size;
            p->count = MIN(KEY_BLOCK, last_key(a, query) - column);
            if (count == FEW_QUERIES) attend_pairs(a, pairs, count), count = 0;
        }
        attend_pairs(a, pairs, count);
    }
}

// An item is a pair.
static void join_blocks(const void *job, long start, long stop, long thread) {
    const Attention *a = job;
    long size = a->heads->size;
    for (long pair = start; pair < stop; pair++) {
        long query = pair / a->heads->queries, head = pair % a->heads->queries;
        float *y = memset(output_at(a, query, head), 0, size * sizeof(float));
        float largest = -FLT_MAX, total = 0;
        for (long block = 0; block < block_count(a, query); block++)
            largest = MAX(largest, block_result(a, query, head, block)[0]);
        for (long block = 0; block < block_count(a, query); block++) {
            const float *result = block_result(a, query, head, block);
            float share = exponential(splat(result[0] - largest))[0];
            total += share * result[1];
            scale_row(y, result + 2, size, 0, share, NULL, y);
        }
        scale_row(y, y, size, 0, 1 / total, NULL, NULL);
        apply_gate(a, query, head);
    }
}

static bool attend_few(Attention *a) {
    long heads = a->heads->queries, size = a->heads->size;
    a->blocks = MAX(block_count(a, 0), block_count(a, a->rows - 1));
    if (!(a->scratch = allocate(a->rows * heads * pair_floats(a) * sizeof(float)))) return false;
    for (long query = 0; query < a->rows; query++)
        for (long head = 0; head < heads; head++)
            prepare_query(pair_scratch(a, query, head), a, query, head);
    parallel_for(attend_blocks, a, a->key_heads * a->blocks,
                 MIN(KEY_BLOCK, a->columns) * a->rows * a->group * size);
    parallel_for(join_blocks, a, a->rows * heads, a->blocks * size);
    return true;
}

// More queries. A key head's (query, head) pairs are numbered in that order, and an item is a
// strip of them: each lane of a vector follows one pair through a running softmax.
static void hide_keys(const Attention *a, Line *scores, long column, long count, long first_pair,
                      long pairs) {
    long first_query = first_pair / a->group, last_query = (first_pair + pairs - 1) / a->group;
    if (!a->mask && column >= first_key(a, last_query) &&
        column + count <= last_key(a, first_query))
        return;
    for (long lane = 0; lane < pairs; lane++) {
        long query = (first_pair + lane) / a->group, first = first_key(a, query),
             last = last_key(a, query);
        for (long k = column; k < column + count; k++)
            if (k < first || k >= last || (a->mask && !a->mask[query * a->columns + k]))
                ((float *)(scores + k - column))[lane] = -INFINITY;
    }
}

// Turns a block's scores into shares, and rescales what earlier blocks left to the new largest
// score.
static void update_softmax(Line *scores, long count, long v, Floats *largest, Floats *total,
                           Line *mixed, long size) {
    Floats next = *largest, sum = {0};
    for (long k = 0; k < count; k++) next = maximum(next, scores[k].vectors[v]);
    for (long k = 0; k < count; k++)
        sum += scores[k].vectors[v] = exponential(scores[k].vectors[v] - next);
    Floats kept = exponential(*largest - next);
    for (long i = 0; i < size; i++) mixed[i].vectors[v] *= kept;
    *largest = next, *total = *total * kept + sum;
}

static long strip_scratch_lines(long size) { return 3 * size + TILE_ROWS; }

static void attend_strips(const void *job, long start, long stop, long thread) {
    const Attention *a = job;
    long size = a->heads->size, strips = CEIL_DIV(a->rows * a->group, STRIP);
    Line *queries = (Line *)a->scratch + thread * strip_scratch_lines(size),
         *mixed = queries + 2 * size;
    for (long item = start; item < stop; item++) {
        long key_head = item / strips, first_pair = item % strips * STRIP;
        long pairs = MIN(STRIP, a->rows * a->group - first_pair), vectors = CEIL_DIV(pairs, LANES);
        float *rows[STRIP];
        for (long lane = 0, pair = first_pair; lane < pairs; lane++, pair++) {
            rows[lane] = (float *)(queries + size) + lane * size;
            prepare_query(rows[lane], a, pair / a->group, key_head * a->group + pair % a->group);
        }
        Line largest, total = {0};
        for (long v = 0; v < vectors; v++) {
            to_strip(queries, v, (const float *const *)rows + v * LANES, pairs - v * LANES, size);
            largest.vectors[v] = splat(-FLT_MAX);
        }
        memset(mixed, 0, (size + TILE_ROWS) * sizeof(Line));
        long last = last_key(a, (first_pair + pairs - 1) / a->group);
        for (long column = first_key(a, first_pair / a->group); column < last;
             column += KEY_BLOCK) {
            long count = MIN(KEY_BLOCK, last - column),
                 place = (key_head * a->capacity + column) * size;
            Line scores[KEY_BLOCK] = {0};
            add_float_products(scores, a->keys + place, count, size, 1, queries, size, vectors);
            hide_keys(a, scores, column, count, first_pair, pairs);
            for (long v = 0; v < vectors; v++)
                update_softmax(scores, count, v, largest.vectors + v, total.vectors + v, mixed,
                               size);
            add_float_products(mixed, a->values + place, size, 1, size, scores, count, vectors);
        }
        for (long lane = 0, pair = first_pair; lane < pairs; lane++, pair++)
            rows[lane] = output_at(a, pair / a->group, key_head * a->group + pair % a->group);
        for (long v = 0; v < vectors; v++) {
            Floats inverse = 1 / total.vectors[v];
            for (long i = 0; i < size; i++) mixed[i].vectors[v] *= inverse;
            from_strip(rows + v * LANES, pairs - v * LANES, 0, mixed, v, size, NULL);
        }
        for (long pair = first_pair; pair < first_pair + pairs; pair++)
            apply_gate(a, pair / a->group, key_head * a->group + pair % a->group);
    }
}

static bool attend_many(Attention *a) {
    long size = a->heads->size, strips = CEIL_DIV(a->rows * a->group, STRIP);
    if (!(a->scratch = allocate(thread_count * strip_scratch_lines(size) * sizeof(Line))))
        return false;
    parallel_for(attend_strips, a, a->key_heads * strips, a->columns * size * STRIP_VECTORS);
    return true;
}

// Rows [first_row, first_row + rows) of q attend to the first `columns` keys, into the same rows of
// y. Before that, `stored_rows` rows from first_row on are written to the cache, from that row's
// column on. A window of 0 is none. False if memory ran out.
bool attend(const Heads *heads, const Rotation *rotation, const float *q, long head_stride,
            long row_stride, const float *new_values, long value_stride, float *y, float *keys,
            float *values, long key_heads, long capacity, long stored_rows, long first_row,
            long rows, long columns, long is_causal, long window, const bool *mask) {
    Attention a = {heads,      rotation,     q,           head_stride, row_stride,
                   new_values, value_stride, y,           keys,        values,
                   key_heads,  capacity,     stored_rows, first_row,   rows,
                   columns,    is_causal,    window,      mask,        heads->queries / key_heads,
                   NULL};
    parallel_for(store_rows, &a, stored_rows, 2 * key_heads * heads->size);
    bool is_few = rows <= FEW_QUERIES && !mask;
    bool has_memory = rows == 0 || (is_few ? attend_few(&a) : attend_many(&a));
    free(a.scratch);
    return has_memory;
}

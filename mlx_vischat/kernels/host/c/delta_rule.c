// A gated delta-net layer between its projections: convolution, recurrence and gated norm.
//
// The columns of a head's state do not depend on each other. So the state is stored in slabs of
// SLAB columns, and each slab stays in the first-level cache while all the rows pass over it.
#include "simd.h"

#define SLAB 32
#define SLAB_VECTORS (SLAB / LANES)

typedef struct {
    Floats vectors[SLAB_VECTORS];
} SlabRow;

// As `specs.DeltaRule`.
typedef struct {
    const float *taps, *decay_rates, *decay_biases, *output_gains;
    long key_heads, value_heads, size, tap_count;
    float eps;
} DeltaRule;

typedef struct {
    const DeltaRule *rule;
    long rows, channels;  // Rows for each sequence.
    const float *inputs, *gates, *betas, *alphas;
    const SlabRow *before;  // [sequences][value heads][slabs][size]
    SlabRow *after;
    float *convolved, *y;
} DeltaJob;

// An item is a row. A sequence's inputs start with those of the tap_count - 1 rows before it.
static void convolve_rows(const void *job, long start, long stop, long thread) {
    const DeltaJob *d = job;
    const DeltaRule *rule = d->rule;
    for (long row = start; row < stop; row++) {
        const float *x = d->inputs + (row + row / d->rows * (rule->tap_count - 1)) * d->channels;
        float *y = d->convolved + row * d->channels;
        for (long i = 0; i < d->channels; i += LANES) {
            Floats sum = {0};
            for (long at = i; at < rule->tap_count * d->channels; at += d->channels)
                sum += load_some(x + at, d->channels - i) *
                       load_some(rule->taps + at, d->channels - i);
            store_some(y + i, sum * sigmoid(sum), d->channels - i);
        }
        for (long head = 0; head < 2 * rule->key_heads; head++, y += rule->size) {
            float scale = head < rule->key_heads ? 1 / sqrtf(rule->size) : 1;
            scale_row(y, y, rule->size, 0, scale / sqrtf(dot(y, y, rule->size) + rule->eps), NULL,
                      NULL);
        }
    }
}

static float softplus(float x) { return MAX(x, 0) + log1pf(expf(-fabsf(x))); }

// Takes one slab, which starts at `column` of a head, through a sequence's rows.
static void run_slab(const DeltaJob *d, long sequence, long head, long column,
                     const SlabRow *before, SlabRow *state) {
    const DeltaRule *rule = d->rule;
    long size = rule->size, first = sequence * d->rows, keys = rule->key_heads * size;
    const float *q = d->convolved + first * d->channels + head % rule->key_heads * size;
    SlabRow recalled = {0};  // What the state holds for the next row's key.
    for (long i = 0; i < size; i++)
        UNROLL for (int v = 0; v < SLAB_VECTORS; v++)
            recalled.vectors[v] += before[i].vectors[v] * q[keys + i];
    for (long row = first; row < first + d->rows; row++, q += d->channels, before = state) {
        const float *k = q + keys, *next_k = row + 1 < first + d->rows ? k + d->channels : k;
        const float *value = d->convolved + row * d->channels + 2 * keys + head * size + column;
        long at = row * rule->value_heads + head;
        float decay =
            expf(rule->decay_rates[head] * softplus(d->alphas[at] + rule->decay_biases[head]));
        float strength = 1 / (1 + expf(-d->betas[at]));
        SlabRow update, output = {0};
        UNROLL for (int v = 0; v < SLAB_VECTORS; v++) {
            update.vectors[v] = (load_some(value + v * LANES, size - column - v * LANES) -
                                 recalled.vectors[v] * decay) *
                                strength;
            recalled.vectors[v] = splat(0);
        }
        for (long i = 0; i < size; i++)
            UNROLL for (int v = 0; v < SLAB_VECTORS; v++) {
                Floats entry = before[i].vectors[v] * decay + update.vectors[v] * k[i];
                output.vectors[v] += entry * q[i], recalled.vectors[v] += entry * next_k[i];
                state[i].vectors[v] = entry;
            }
        UNROLL for (int v = 0; v < SLAB_VECTORS; v++)
            store_some(d->y + at * size + column + v * LANES, output.vectors[v],
                       size - column - v * LANES);
    }
}

// An item is one sequence's value head.
static void run_heads(const void *job, long start, long stop, long thread) {
    const DeltaJob *d = job;
    long size = d->rule->size, heads = d->rule->value_heads, slabs = CEIL_DIV(size, SLAB);
    for (long item = start; item < stop; item++) {
        long sequence = item / heads, head = item % heads;
        for (long slab = 0; slab < slabs; slab++) {
            long place = (item * slabs + slab) * size;
            run_slab(d, sequence, head, slab * SLAB, d->before + place, d->after + place);
        }
        for (long row = sequence * d->rows; row < (sequence + 1) * d->rows; row++) {
            long at = (row * heads + head) * size;
            rms_norm_row(d->y + at, d->y + at, size, d->rule->output_gains, d->rule->eps);
            for (long i = 0; i < size; i += LANES) {
                Floats gate = load_some(d->gates + at + i, size - i);
                store_some(d->y + at + i, load_some(d->y + at + i, size - i) * gate * sigmoid(gate),
                           size - i);
            }
        }
    }
}

// `convolved` is scratch of [sequences * rows][channels]. `before` is only read.
void delta_rule(const DeltaRule *rule, long sequences, long rows, const float *inputs,
                const float *gates, const float *betas, const float *alphas, const SlabRow *before,
                SlabRow *after, float *convolved, float *y) {
    long channels = (2 * rule->key_heads + rule->value_heads) * rule->size;
    DeltaJob job = {rule,   rows,   channels, inputs,    gates, betas,
                    alphas, before, after,    convolved, y};
    parallel_for(convolve_rows, &job, sequences * rows, channels * rule->tap_count);
    parallel_for(run_heads, &job, sequences * rule->value_heads, rows * rule->size * rule->size);
}

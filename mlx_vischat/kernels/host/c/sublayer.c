// A projection or a feed-forward with the norms and the residual around it, as one call.
#include "simd.h"

typedef struct {
    const Matrix *matrices;
    const float *bias;  // Or NULL.
    long count, inputs, outputs;
} Linear;

// Each part but `first` may be NULL.
typedef struct {
    const float *gains, *post_gains;  // Of the RMS norms before and after.
    const Linear *first;
    const Linear *down;  // With this, `first` gives a gate's outputs and then as many more.
    float eps, post_eps, linear, cubic;
} Sublayer;

typedef struct {
    const Sublayer *sublayer;
    const float *residual;
    long size;
    float scale, *y;
} Residual;

static void add_residuals(const void *job, long start, long stop, long thread) {
    const Residual *r = job;
    for (long at = start * r->size; at < stop * r->size; at += r->size) {
        if (r->sublayer->post_gains)
            rms_norm_row(r->y + at, r->y + at, r->size, r->sublayer->post_gains,
                         r->sublayer->post_eps);
        scale_row(r->y + at, r->y + at, r->size, 0, 1, NULL, r->residual + at);
        if (r->scale != 1) scale_row(r->y + at, r->y + at, r->size, 0, r->scale, NULL, NULL);
    }
}

static bool apply_linear(const Linear *linear, const float *x, long rows, float *y) {
    return multiply(linear->matrices, linear->count, linear->inputs, x, rows, NULL, linear->bias,
                    y);
}

// y = f(norm(x)), or with a residual, (residual + post_norm(f(norm(x)))) * scale. False if memory
// ran out.
bool run_sublayer(const Sublayer *s, const float *x, long rows, const float *residual, float scale,
                  float *y) {
    long width = s->first->inputs, hidden = s->down ? s->down->inputs : 0;
    float *normed = allocate(rows * ((s->gains ? width : 0) + 3 * hidden) * sizeof(float));
    if (!normed) return false;
    float *gate_up = normed + (s->gains ? rows * width : 0),
          *activated = gate_up + 2 * rows * hidden;
    if (s->gains) normalise(x, width, rows, width, s->gains, NULL, s->eps, false, normed);
    bool has_memory = apply_linear(s->first, s->gains ? normed : x, rows, s->down ? gate_up : y);
    if (has_memory && s->down) {
        activate(gate_up, 2 * hidden, rows, hidden, gate_up + hidden, 2 * hidden, s->linear,
                 s->cubic, 1, activated);
        has_memory = apply_linear(s->down, activated, rows, y);
    }
    long size = (s->down ? s->down : s->first)->outputs;
    if (has_memory && residual)
        parallel_for(add_residuals, &(Residual){s, residual, size, scale, y}, rows, size);
    free(normed);
    return has_memory;
}

// Norms and activations, a row at a time. Strides count floats.
#include "simd.h"

// y = (x - mean) * factor * gains + offsets. Either array may be NULL.
INLINE void scale_row(float *y, const float *x, long size, float mean, float factor,
                      const float *gains, const float *offsets) {
    for (long i = 0; i < size; i += LANES) {
        Floats value = (load_some(x + i, size - i) - mean) * factor;
        if (gains) value *= load_some(gains + i, size - i);
        if (offsets) value += load_some(offsets + i, size - i);
        store_some(y + i, value, size - i);
    }
}

static void rms_norm_row(float *y, const float *x, long size, const float *gains, float eps) {
    scale_row(y, x, size, 0, 1 / sqrtf(dot(x, x, size) / size + eps), gains, NULL);
}

typedef struct {
    const float *x, *gains, *offsets;
    long size, stride;
    float eps;
    bool is_centred;
    float *y;
} Norm;

static void normalise_rows(const void *job, long start, long stop, long thread) {
    const Norm *n = job;
    for (long row = start; row < stop; row++) {
        const float *x = n->x + row * n->stride;
        float *y = n->y + row * n->size;
        if (n->is_centred) {
            Floats sum = {0};
            for (long i = 0; i < n->size; i += LANES) sum += load_some(x + i, n->size - i);
            scale_row(y, x, n->size, sum_lanes(sum) / n->size, 1, NULL, NULL);
            x = y;
        }
        scale_row(y, x, n->size, 0, 1 / sqrtf(dot(x, x, n->size) / n->size + n->eps), n->gains,
                  n->offsets);
    }
}

// An RMS norm, or a layer norm if it is centred.
void normalise(const float *x, long stride, long rows, long size, const float *gains,
               const float *offsets, float eps, long is_centred, float *y) {
    parallel_for(normalise_rows, &(Norm){x, gains, offsets, size, stride, eps, is_centred, y}, rows,
                 size);
}

typedef struct {
    const float *x, *times;
    long size, stride, times_stride;
    float linear, cubic, scale;
    float *y;
} Activation;

// The normal distribution's CDF within 1e-7, by formula 7.1.26 of Abramowitz and Stegun.
INLINE Floats normal_cdf(Floats x) {
    Floats t = 1 / (1 + 0.23164189f * blend(x < 0, -x, x));
    Floats series = (1.061405429f * t - 1.453152027f) * t + 1.421413741f;
    series = ((series * t - 0.284496736f) * t + 0.254829592f) * t;
    Floats tail = 0.5f * series * exponential(-0.5f * x * x);
    return blend(x < 0, tail, 1 - tail);
}

static void activate_rows(const void *job, long start, long stop, long thread) {
    const Activation a = *(const Activation *)job;
    for (long row = start; row < stop; row++)
        for (long i = 0; i < a.size; i += LANES) {
            Floats x = load_some(a.x + row * a.stride + i, a.size - i);
            Floats gate = a.linear ? sigmoid(x * (a.linear + a.cubic * x * x)) : normal_cdf(x);
            Floats y = x * a.scale * gate;
            if (a.times) y *= load_some(a.times + row * a.times_stride + i, a.size - i);
            store_some(a.y + row * a.size + i, y, a.size - i);
        }
}

// y = x * sigmoid(linear * x + cubic * x^3) * scale * times. `times` may be NULL.
// If `linear` is 0, the normal CDF of x takes the sigmoid's place: that is the exact GELU.
void activate(const float *x, long stride, long rows, long size, const float *times,
              long times_stride, float linear, float cubic, float scale, float *y) {
    Activation job = {x, times, size, stride, times_stride, linear, cubic, scale, y};
    parallel_for(activate_rows, &job, rows, size);
}

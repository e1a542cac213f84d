"""MLX's stock operations at the shapes of published models, on the GPU beside the CPU.

Tiny models never reach most of Metal's kernels, which are chosen by head size and length.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

import mlx.core as mx
import numpy as np

from mlx_vischat.kernels.device import dtype_name
from mlx_vischat.kernels.mlx.matrices import GROUP_SIZE

Normal = Callable[..., mx.array]
"""Gives seeded values of a shape, in the precision under test."""

# Of the norm of the result.
_TOLERANCES = {"float32": 2e-3, "float16": 2e-2, "bfloat16": 1e-1}


def _attention(
    size: int, heads: tuple[int, int], queries: int, keys: int, rule: str, normal: Normal
) -> mx.array:
    q, (k, v) = normal(1, heads[0], queries, size), normal(2, 1, heads[1], keys, size)
    masks: dict[str, mx.array | str | None] = {"full": None, "masked": mx.arange(keys) % 3 > 0}
    return mx.fast.scaled_dot_product_attention(
        q,
        k,
        v,
        scale=2 * size**-0.5,
        mask=masks.get(rule, "causal"),
        window_size=keys // 2 if rule == "windowed" else -1,
    )


def _dense(rows: int, normal: Normal) -> mx.array:
    return normal(rows, 2560) @ normal(64, 2560).T


def _quantised(bits: int, rows: int, experts: int, normal: Normal) -> mx.array:
    shape, inputs = (experts, 64) if experts else (64,), 2560
    words = np.random.default_rng(0).integers(0, 2**32, (*shape, inputs * bits // 32), np.uint32)
    scales = normal(*shape, inputs // GROUP_SIZE) / 2**bits
    weight = mx.array(words), scales, scales * -(2 ** (bits - 1))
    if not experts:
        return mx.quantized_matmul(normal(rows, inputs), *weight, True, GROUP_SIZE, bits)
    return mx.gather_qmm(
        normal(rows, 1, inputs),
        *weight,
        rhs_indices=mx.arange(rows, dtype=mx.uint32) * experts // rows,
        group_size=GROUP_SIZE,
        bits=bits,
        sorted_indices=rows > experts,
    )


def _rope(size: int, normal: Normal) -> mx.array:
    periods = np.where(np.arange(size // 2) % 3, 1e6 ** np.linspace(0, 1, size // 2), np.inf)
    x = normal(6, 8, 1, size)
    return mx.fast.rope(
        x if mx.default_device() == mx.gpu else x.astype(mx.float32),  # As `rotate_rows` does.
        size,
        traditional=False,
        base=None,
        scale=1.0,
        offset=mx.arange(6) * 200,
        freqs=mx.array(periods, mx.float32),
    )


def _delta_rule(value_heads: int, rows: int, normal: Normal) -> mx.array:
    q, k = normal(2, 1, rows, 16, 128).astype(mx.float32) * 128**-0.5
    decay, strength = mx.sigmoid(normal(2, 1, rows, value_heads).astype(mx.float32) + 1)
    v, state = (normal(1, *shape, 128) for shape in ((rows, value_heads), (value_heads, 128)))
    wide = v.astype(mx.float32), decay, strength, state.astype(mx.float32)
    return mx.concatenate([y.flatten() for y in mx.fast.gated_delta_update(q, k, *wide)])


def _probes() -> Iterator[tuple[str, Callable[[Normal], mx.array]]]:
    shapes = [
        *((size, (2, 2), 300, 300, "full") for size in (64, 72, 80)),
        *((size, (4, 1), 70, 600, rule) for size in (128, 256) for rule in ("causal", "windowed")),
        *((size, (8, 1), 1, 4200, rule) for size in (128, 256, 512) for rule in ("full", "masked")),
        *((size, (8, 2), 4, 600, "causal") for size in (64, 128, 256)),
        (256, (1, 1), 2048, 2048, "causal"),
        (512, (2, 1), 1024, 1024, "causal"),
    ]
    for shape in shapes:
        size, _, queries, keys, rule = shape
        name = f"{rule} attention, head size {size}, {queries} queries, {keys} keys"
        yield name, partial(_attention, *shape)
    for rows in (1, 8, 128):
        yield f"product, {rows} rows", partial(_dense, rows)
        for bits in (4, 5, 8):
            yield f"{bits}-bit product, {rows} rows", partial(_quantised, bits, rows, 0)
        for bits in (3, 4):
            yield f"{bits}-bit experts, {rows} rows", partial(_quantised, bits, rows, 8)
    for size in (128, 256, 512):
        yield f"RoPE, head size {size}", partial(_rope, size)
    for heads, rows in ((16, 1), (32, 1), (32, 70), (48, 70)):
        yield f"gated delta rule, {heads} heads, {rows} rows", partial(_delta_rule, heads, rows)
    yield "RMS norm", lambda normal: mx.fast.rms_norm(normal(9, 5376), normal(5376), 1e-6)
    yield "layer norm", lambda normal: mx.fast.layer_norm(normal(9, 1152), normal(1152), None, 1e-6)


PROBES = dict(_probes())


def stock_faults(dtype: mx.Dtype) -> list[str]:
    """What goes wrong on the default device in this precision, against the CPU in float32."""

    def run(probe: Callable[[Normal], mx.array], precision: mx.Dtype) -> np.ndarray:
        random = np.random.default_rng(0)

        def normal(*shape: int) -> mx.array:
            values = mx.array(random.standard_normal(shape, np.float32))
            return values.astype(dtype).astype(precision)

        mx.eval(result := probe(normal).astype(mx.float32))
        return np.array(result)

    faults = []
    for name, probe in PROBES.items():
        with mx.stream(mx.cpu):
            wanted = run(probe, mx.float32)
        try:
            gap = np.linalg.norm(run(probe, dtype) - wanted) / np.linalg.norm(wanted)
        except (RuntimeError, ValueError) as error:
            faults.append(f"{name}: {error}")
        else:
            if not gap <= _TOLERANCES[dtype_name(dtype)]:
                faults.append(f"{name}: off by {gap:.0%}")
    return faults

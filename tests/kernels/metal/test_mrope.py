import mlx.core as mx
import numpy as np
import pytest

import mlx_vischat as vc
from mlx_vischat.kernels import HostKernels, Kernels
from mlx_vischat.kernels.metal.mrope import kernel_rotation
from mlx_vischat.kernels.mlx.rotary import NO_AXIS, Rotary, fused_rotation, geometric_periods
from mlx_vischat.vision.blocks import planar_rotary
from support.gradients import assert_gradient_is_right, loss_of
from vischat_conformance.pictures import draw

SECTIONED = Rotary(geometric_periods(1e6, 64), np.repeat([0, 1, 2], [16, 24, 24]))
INTERLEAVED = Rotary(geometric_periods(5e6, 64), np.r_[np.arange(60) % 3, 0, NO_AXIS, NO_AXIS, 0])
PARTIAL = Rotary(geometric_periods(100, 3), np.arange(3), adjacent=True)
ROUNDING = {mx.float32: 1e-4, mx.float16: 2**-10, mx.bfloat16: 2**-7}


@pytest.mark.parametrize(
    ("rotary", "batch", "heads", "rows", "size", "dtype"),
    [
        (SECTIONED, 1, (28, 4), 9, 128, mx.float16),
        (INTERLEAVED, 1, (32, 8), 5, 128, mx.bfloat16),
        (INTERLEAVED, 1, (5,), 1, 128, mx.float32),
        (planar_rotary(1e4, 72), 3, (16, 16), 6, 72, mx.float16),
        (PARTIAL, 2, (1, 3), 4, 17, mx.float32),
        (PARTIAL, 1, (1, 1), 1, 6, mx.float16),  # So small that MLX passes it as `constant`.
    ],
)
def test_kernel_agrees_with_stock_rope(metal, rotary, batch, heads, rows, size, dtype):
    random = np.random.default_rng(1)
    positions = random.integers(0, 200, (3, rows))
    arrays = [mx.array(random.normal(size=(batch, n, rows, size))).astype(dtype) for n in heads]

    turned = kernel_rotation(rotary, positions)(*arrays)

    assert metal.launches == ["M-RoPE"]
    for got, array in zip(turned, arrays, strict=True):
        wanted = fused_rotation(rotary, positions)(array)
        assert (got.dtype, got.shape) == (dtype, array.shape)
        assert mx.allclose(got, wanted, rtol=ROUNDING[dtype], atol=1e-4)


def test_text_and_the_host_kernels_use_no_custom_kernel(metal):
    q = mx.ones((1, 2, 4, 128))
    Kernels("float32").joint_rotation(SECTIONED, np.tile(np.arange(4), (3, 1)))(q, q)
    HostKernels().joint_rotation(SECTIONED, np.arange(12).reshape(3, 4))(q, q)
    assert metal.launches == []


def test_a_picture_takes_one_launch_a_layer_and_gives_the_same_logits(
    metal, pair_files, monkeypatch
):
    pair = vc.load(*pair_files("qwen25vl"), kernels="mlx", dtype="float32")

    def logits():
        session = pair.model.create_session()
        session.decode_parts([[5, 6], pair.embedder.encode_image(draw(112, 56, 0)), [7]])
        return np.array(session.logits)

    logits()  # The self-checks launch too.
    metal.launches.clear()
    custom = logits()
    assert len(metal.launches) == pair.embedder.tower.config.layers + len(pair.model.config.layers)
    monkeypatch.setenv("VISCHAT_METAL_KERNELS", "0")
    np.testing.assert_allclose(custom, logits(), atol=1e-3)


def test_gradients_pass_through_the_kernel(metal, pair_files):
    pair = vc.load(*pair_files("qwen25vl"), kernels="mlx", dtype="float32", max_image_tokens=4)
    assert_gradient_is_right(pair.embedder.tower, loss_of(pair))
    assert "M-RoPE" in metal.launches

"""Exit with 0 only if MLX's own kernels agree on this machine's GPU and CPU.

GitHub's Macs are virtual. Their paravirtual GPU may be missing, abort, hang or return zeros.
"""

import signal
import sys

import mlx.core as mx

SECONDS = 120


def compute(device: mx.Device) -> mx.array:
    with mx.stream(device):
        x = mx.sin(mx.arange(64 * 512, dtype=mx.float32)).reshape(64, 512)
        heads = x.reshape(1, 8, 64, 64)
        words = mx.arange(64 * 64, dtype=mx.uint32).reshape(64, 64) * 1_000_003
        results = [
            x @ x.T,
            mx.fast.rms_norm(x, None, 1e-6),
            mx.fast.scaled_dot_product_attention(heads, heads, heads, scale=0.1, mask="causal"),
            mx.quantized_matmul(x, words, x[:, :16], x[:, 16:32], group_size=32, bits=4),
        ]
        return mx.concatenate([(y / mx.abs(y).max()).flatten() for y in results])


if __name__ == "__main__":
    signal.alarm(SECONDS)
    if not mx.metal.is_available():
        sys.exit("There is no Metal device.")
    print(mx.device_info())
    if not mx.allclose(compute(mx.gpu), compute(mx.cpu), atol=1e-2, stream=mx.cpu).item():
        sys.exit("The GPU disagrees with the CPU.")

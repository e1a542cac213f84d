"""GGUF files with one tensor, "w", of seeded blocks of any type."""

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from mlx_vischat.weights.gguf_file import GGUFFile

FLOATS = [Type.F32, Type.F16, Type.BF16]
COLUMNS = 512


def seeded_rows(kind, count, columns=COLUMNS):
    """Random blocks, keeping those whose values are finite and of a weight's size."""
    random = np.random.default_rng([int(kind), count])
    if kind in FLOATS:
        return gguf.quantize(random.normal(0, 1, (count, columns)).astype(np.float32), kind)
    values, size = gguf.GGML_QUANT_SIZES[kind]
    needed = count * columns // values
    blocks = random.integers(0, 256, (needed * 64, size), dtype=np.uint8)
    with np.errstate(all="ignore"):
        peaks = np.abs(gguf.dequantize(blocks, kind)).max(axis=1)
    return blocks[(peaks > 1e-2) & (peaks < 300)][:needed].reshape(count, -1)


def write_tensors(path, tensors):
    """`tensors` maps each name to its type and its blocks."""
    writer = gguf.GGUFWriter(path, "llama")
    for name, (kind, data) in tensors.items():
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return GGUFFile(path)


def stored(folder, kind, shape, columns=COLUMNS):
    """The file, and gguf-py's values for its tensor of shape [*shape, columns]."""
    data = seeded_rows(kind, int(np.prod(shape)), columns).reshape(*shape, -1)
    path = folder / f"{len(list(folder.iterdir()))}.gguf"
    return write_tensors(path, {"w": (kind, data)}), gguf.dequantize(data, kind)

"""Metal kernels for sub-block matrices: a product for a few rows, and unpacking in one launch.

Both read a sub-block in the same way, from source that is put together for each format.
"""

from __future__ import annotations

import functools
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_vischat.kernels.metal.self_check import SelfCheck
from mlx_vischat.kernels.mlx import sub_blocks
from mlx_vischat.kernels.mlx.sub_blocks import FORMATS, SUB_BLOCK, Format, SubBlocks

_SIMD_WIDTH, _SIMD_GROUPS = 32, 2
_OUTPUTS_A_SIMD_GROUP = 4
_LARGEST_TILE = 4  # More rows of x than this would not stay in registers.
_THREADS_A_GROUP = 256

# For each bit width: how many values fit whole in a 32-bit window, and how to fill the windows
# with the 16 values of sub-block number `at`.
_WINDOWS = {
    2: (16, "const uint windows[1] = {words[at]};"),
    3: (
        8,
        """const auto packed = words + size_t(at) * 3 / 2;
      const uint low = at % 2 ? (packed[0] >> 16) | (packed[1] << 16) : packed[0];
      const uint high = at % 2 ? packed[1] >> 16 : packed[1];
      const uint windows[2] = {low, (low >> 24) | (high << 8)};""",
    ),
    4: (8, "const uint windows[2] = {words[size_t(at) * 2], words[size_t(at) * 2 + 1]};"),
    6: (
        5,
        """const auto packed = words + size_t(at) * 3;
      const uint low = packed[0];
      const uint middle = packed[1];
      const uint high = packed[2];
      const uint windows[4] = {low, (low >> 30) | (middle << 2), (middle >> 28) | (high << 4),
                               high >> 26};""",
    ),
}

# With a grid, the windows are its entries' magnitudes, a byte each. GRID holds four to a word.
_GRID_WINDOWS = {
    2: """const uint signs = words[at] >> 16;
      const uint one = 2 * ((words[at] & 255) | (extra & @HIGH) << 8);
      const uint two = 2 * ((words[at] >> 8 & 255) | (extra >> 2 & @HIGH) << 8);
      const uint windows[4] = {GRID[one], GRID[one + 1], GRID[two], GRID[two + 1]};""",
    3: """const auto packed = words + size_t(at) * 3 / 2;
      const uint low = at % 2 ? (packed[0] >> 16) | (packed[1] << 16) : packed[0];
      const uint signs = at % 2 ? packed[1] >> 16 : packed[1];
      uint windows[4];
      #pragma clang loop unroll(full)
      for (uint w = 0; w < 4; ++w) {
        windows[w] = GRID[(low >> 8 * w & 255) | (extra >> w & @HIGH) << 8];
      }""",
}
_GRID_LEVEL = "float(windows[i / 4] >> 8 * (i % 4) & 255) * (signs >> i & 1 ? -1.0f : 1.0f)"

# A SIMD group makes OUTPUTS outputs for TILE rows of x. Each lane takes every 32nd sub-block, so
# the group reads adjacent words. Without a codebook, a q is masked where it lies in its window
# and never shifted down: x is scaled down to match, once for all outputs. What is subtracted
# from every value is taken out as a multiple of the sum of x.
_PRODUCT = """
  const uint lane = thread_index_in_simdgroup;
  const uint rows = uint(x_shape[0]);
  const uint first_row = threadgroup_position_in_grid.x * TILE;
  const uint first_output = thread_position_in_grid.y * OUTPUTS;
  @MATRIX

  float totals[OUTPUTS][TILE] = {};
  for (uint column = lane; column < SUB_BLOCKS; column += 32) {
    float inputs[TILE][16];
    float sums[TILE] = {};
    #pragma clang loop unroll(full)
    for (uint r = 0; r < TILE; ++r) {
      const size_t row = metal::min(first_row + r, rows - 1);
      const auto values = x + (row * SUB_BLOCKS + column) * 16;
      #pragma clang loop unroll(full)
      for (uint i = 0; i < 16; ++i) {
        const float value = static_cast<float>(values[i]);
        sums[r] += value;
        inputs[r][i] = @INPUT;
      }
    }

    #pragma clang loop unroll(full)
    for (uint o = 0; o < OUTPUTS; ++o) {
      const uint at = (skipped + metal::min(first_output + o, outputs - 1)) * SUB_BLOCKS + column;
      @READ
      float dots[TILE] = {};
      #pragma clang loop unroll(full)
      for (uint i = 0; i < 16; ++i) {
        const float q = @FACTOR;
        #pragma clang loop unroll(full)
        for (uint r = 0; r < TILE; ++r) {
          dots[r] = metal::fma(q, inputs[r][i], dots[r]);
        }
      }
      #pragma clang loop unroll(full)
      for (uint r = 0; r < TILE; ++r) {
        totals[o][r] += scale * (dots[r] - @ZERO * sums[r]) - minimum * sums[r];
      }
    }
  }

  #pragma clang loop unroll(full)
  for (uint o = 0; o < OUTPUTS; ++o) {
    #pragma clang loop unroll(full)
    for (uint r = 0; r < TILE; ++r) {
      const float total = metal::simd_sum(totals[o][r]);
      if (lane == 0 && first_output + o < outputs && first_row + r < rows) {
        y[size_t(first_row + r) * outputs + first_output + o] = static_cast<T>(total);
      }
    }
  }
"""
_ONE_MATRIX = "const uint outputs = uint(words_shape[0]);\n  const uint skipped = 0;"
_ROUTED_MATRIX = (
    "const uint outputs = uint(words_shape[1]);\n"
    "  const uint skipped = uint(experts[first_row]) * outputs;"
)

# A thread unpacks one sub-block of one wanted row.
_UNPACK = """
  const uint column = thread_position_in_grid.x;
  const uint row = thread_position_in_grid.y;
  const uint at = uint(ids[row]) * SUB_BLOCKS + column;
  @READ
  const size_t start = (size_t(row) * SUB_BLOCKS + column) * 16;
  #pragma clang loop unroll(full)
  for (uint i = 0; i < 16; ++i) {
    y[start + i] = static_cast<T>(scale * (@LEVEL - @ZERO) - minimum);
  }
"""


@functools.cache
def _kernel(job: str, form: Format) -> Any:
    """`job` is "product", "routed" or "unpack"."""
    count, windows = _WINDOWS[form.bits]
    window, shift = f"windows[i / {count}]", f"({form.bits} * (i % {count}))"
    mask, block = f"{2**form.bits - 1}u", f"at / {form.block // SUB_BLOCK}"
    quant = f"({window} >> {shift}) & {mask}"
    level = f"CODEBOOK[{quant}]" if form.codebook else f"float({quant})"
    scale, table = "float(scales[at])", ", ".join(f"{value}.0f" for value in form.codebook)
    header = f"constant float CODEBOOK[16] = {{{table}}};\n" if table else ""
    if form.grid_unit:
        grid = sub_blocks.grid_of(form)
        table = ", ".join(f"{word}u" for word in grid.view("<u4").flat)
        header = f"constant uint GRID[{grid.size // 4}] = {{{table}}};\n"
        windows = "const uint extra = uint(scales[at]) >> 4;\n      " + _GRID_WINDOWS[form.bits]
        windows = windows.replace("@HIGH", f"{len(grid) // 256 - 1}u")
        level, scale = _GRID_LEVEL, f"float(2 * (scales[at] & 15) + 1) * {form.grid_unit:f}f"
    minimum = f"static_cast<float>(block_mins[{block}]) * float(mins[at])"
    parts = {
        "@MATRIX": _ROUTED_MATRIX if job == "routed" else _ONE_MATRIX,
        "@READ": f"""{windows}
      const float scale = static_cast<float>(block_scales[{block}]) * {scale};
      const float minimum = {minimum if form.has_mins else "0.0f"};""",
        "@LEVEL": level,
        "@FACTOR": level if header else f"float({window} & ({mask} << {shift}))",
        "@INPUT": "value" if header else f"value * (1.0f / float(1u << {shift}))",
        "@ZERO": f"{form.zero}.0f",
    }
    source = _UNPACK if job == "unpack" else _PRODUCT
    for name, part in parts.items():
        source = source.replace(name, part)
    inputs = {"product": ["x"], "routed": ["x", "experts"], "unpack": ["ids"]}[job]
    return mx.fast.metal_kernel(
        name=f"vischat_{job}_{form.name}",
        input_names=[*inputs, *SubBlocks._fields[1 : 6 if form.has_mins else 4]],
        output_names=["y"],
        header=header,
        source=source,
    )


def _tile(rows: int, weight: SubBlocks) -> int:
    """The rows for each pass over the weights: as few passes as can be, evenly filled."""
    if weight.words.ndim == 3:
        return 1
    passes = -(-rows // _LARGEST_TILE)
    return -(-rows // passes)


def product_passes(x: mx.array, weight: SubBlocks) -> bool:
    is_stack = weight.words.ndim == 3
    return PRODUCT_CHECK.passes(x.dtype, weight.format, _tile(len(x), weight), is_stack)


def unpack_passes(form: Format, dtype: mx.Dtype) -> bool:
    return UNPACK_CHECK.passes(dtype, form)


def product(x: mx.array, weight: SubBlocks, experts: mx.array | None = None) -> mx.array:
    """x [rows, inputs] @ weight.T. For a stack, row i goes through the matrix of experts[i]."""
    rows, outputs, tile = len(x), weight.words.shape[-2], _tile(len(x), weight)
    threadgroups = -(-outputs // (_OUTPUTS_A_SIMD_GROUP * _SIMD_GROUPS))
    (y,) = _kernel("product" if experts is None else "routed", weight.format)(
        inputs=[x, *([] if experts is None else [experts]), *weight.arrays],
        template=[
            ("T", x.dtype),
            ("SUB_BLOCKS", weight.scales.shape[-1]),
            ("TILE", tile),
            ("OUTPUTS", _OUTPUTS_A_SIMD_GROUP),
        ],
        # Tiles come first, so that the passes over the same weights meet them in the cache.
        grid=(_SIMD_WIDTH * -(-rows // tile), threadgroups * _SIMD_GROUPS, 1),
        threadgroup=(_SIMD_WIDTH, _SIMD_GROUPS, 1),
        output_shapes=[(rows, outputs)],
        output_dtypes=[x.dtype],
    )
    return y


def unpack(weight: SubBlocks, ids: mx.array, dtype: mx.Dtype) -> mx.array:
    """The given rows as floats, [*ids.shape, inputs]."""
    if ids.size == 0:
        return mx.zeros((*ids.shape, weight.inputs), dtype)
    columns = weight.scales.shape[-1]
    width = min(columns, _SIMD_WIDTH)
    (y,) = _kernel("unpack", weight.format)(
        inputs=[ids.flatten(), *weight.arrays],
        template=[("T", dtype), ("SUB_BLOCKS", columns)],
        grid=(columns, ids.size, 1),
        threadgroup=(width, min(ids.size, _THREADS_A_GROUP // width), 1),
        output_shapes=[(*ids.shape, weight.inputs)],
        output_dtypes=[dtype],
    )
    return y


def _seeded_weight(form: Format, rows: tuple[int, ...]) -> SubBlocks:
    random, inputs = np.random.default_rng(0), 768
    arrays = [random.integers(0, 2**32, (*rows, inputs * form.bits // 32), np.uint32)]
    for _ in range(2 if form.has_mins else 1):
        arrays.append(random.integers(-128, 128, (*rows, inputs // SUB_BLOCK), np.int8))
        arrays.append(random.uniform(-1e-4, 1e-4, (*rows, inputs // form.block)).astype(np.float16))
    return SubBlocks(form, *map(mx.array, arrays))


def _probe_product(
    dtype: mx.Dtype, form: Format, tile: int, is_stack: bool
) -> tuple[list[mx.array], list[mx.array]]:
    weight = _seeded_weight(form, (3, 21) if is_stack else (21,))
    rows = max(count for count in range(1, 2 * _LARGEST_TILE) if _tile(count, weight) == tile)
    x = mx.random.normal((rows, weight.inputs), key=mx.random.key(0)).astype(dtype)
    if not is_stack:
        return [product(x, weight)], [sub_blocks.plain_product(x, weight, mx.arange(21))]
    experts = mx.arange(rows, dtype=mx.uint32) * 2 % 3
    return [product(x, weight, experts)], [sub_blocks.plain_routed(x, weight, experts)]


def _probe_unpack(dtype: mx.Dtype, form: Format) -> tuple[list[mx.array], list[mx.array]]:
    weight, ids = _seeded_weight(form, (21,)), mx.arange(30, dtype=mx.uint32) * 4 % 21
    return [unpack(weight, ids, dtype)], [sub_blocks.plain_unpack(weight, ids, dtype)]


_TILINGS = [*((tile, False) for tile in range(1, _LARGEST_TILE + 1)), (1, True)]
PRODUCT_CHECK = SelfCheck(
    "sub-block product",
    _probe_product,
    [(form, *tiling) for form in FORMATS.values() for tiling in _TILINGS],
)
UNPACK_CHECK = SelfCheck("sub-block unpack", _probe_unpack, [(form,) for form in FORMATS.values()])

"""Custom Metal kernels, where MLX's stock operations fall short. Each has a plain MLX version."""

from __future__ import annotations

from mlx_vischat.kernels.metal import mrope, sub_block
from mlx_vischat.kernels.metal.self_check import SelfCheck


def self_checks() -> list[SelfCheck]:
    return [mrope.CHECK, sub_block.PRODUCT_CHECK, sub_block.UNPACK_CHECK]


def describe_custom_kernels() -> str:
    return ", ".join(check.describe() for check in self_checks())

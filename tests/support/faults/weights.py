"""Faults in reading quantised weights."""

from support.faults.fault import Fault
from support.patching import (
    result,
)

# fmt: off
FAULTS = {
    "decoder": [
        Fault("K-quant minimums added", "qwen3vlmoe-q4_k/wide",
              result("kernels.mlx.storage._k_groups",
                     lambda g: (g[0], g[1], -g[2])), kernels="mlx"),
    ],
}
# fmt: on

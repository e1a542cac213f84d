import pytest

from mlx_vischat.errors import GPUTimeoutError, MemoryLimitError
from mlx_vischat.kernels.device import reporting_exhaustion

FAILED = "[METAL] Command buffer execution failed: "
CODE = "kIOGPUCommandBufferCallbackError"


@pytest.mark.parametrize(
    ("text", "error", "advice"),
    [
        (
            f"{FAILED}Caused GPU Timeout Error (00000002:{CODE}Timeout).",
            GPUTimeoutError,
            "too long",
        ),
        (f"{FAILED}Caused GPU Hang Error (00000003:{CODE}Hang)", GPUTimeoutError, "image-tokens"),
        (f"{FAILED}(0000000e:{CODE}ImpactingInteractivity)", GPUTimeoutError, "other programs"),
        (f"{FAILED}Insufficient Memory (00000008:{CODE}OutOfMemory)", MemoryLimitError, "memory"),
        ("[reshape] Cannot reshape", RuntimeError, "reshape"),
    ],
)
def test_metals_errors_become_advice(text, error, advice):
    with pytest.raises(error, match=advice) as caught, reporting_exhaustion():
        raise RuntimeError(text)
    assert caught.type is error

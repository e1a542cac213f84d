import mlx.core as mx
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from mlx_vischat.kernels import HostKernels, Kernels
from mlx_vischat.kernels.metal import self_checks
from mlx_vischat.kernels.mlx.sub_block_matrix import SubBlockMatrix
from mlx_vischat.kernels.mlx.sub_blocks import FORMATS
from mlx_vischat.vision.blocks import planar_rotary
from support.doctor import keep_to, run_doctor, statuses

pytestmark = pytest.mark.filterwarnings("error")


def rotate(dtype=mx.float32):
    q = mx.random.normal((1, 6, 4, 16), key=mx.random.key(0)).astype(dtype)
    turn = Kernels(dtype).joint_rotation(planar_rotary(100, 16), np.arange(8).reshape(2, 4))
    return turn(q, q)[0]


def q6_k(dtype):
    words = mx.random.randint(0, 2**31 - 1, (8, 144), mx.uint32, key=mx.random.key(0))
    scales = mx.ones((8, 48), mx.int8), mx.ones((8, 3), mx.float16)
    return SubBlockMatrix(FORMATS[Type.Q6_K], dtype, words, *scales)


PRODUCT, UNPACK = "sub-block product", "sub-block unpack"
OPERATIONS = {
    "M-RoPE": rotate,
    PRODUCT: lambda dtype=mx.float32: q6_k(dtype)(mx.ones((1, 768), dtype)),
    UNPACK: lambda dtype=mx.float32: q6_k(dtype).rows(mx.arange(8)),
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_a_kernel_is_checked_once_for_each_dtype(metal, name):
    assert f"{name} not needed so far" in Kernels().describe()
    for dtype in (mx.float32, mx.float16, mx.bfloat16):
        metal.launches.clear()
        OPERATIONS[name](dtype)
        OPERATIONS[name](dtype)
        assert len(metal.launches) == 3
    assert f"{name} in use" in Kernels().describe()
    assert name not in HostKernels().describe()


@pytest.mark.parametrize(
    ("name", "right", "wrong", "cause"),
    [
        ("M-RoPE", "a * sine + b", "a * sine - b", "disagreed"),
        ("M-RoPE", "still < HEAD_SIZE", "still < 2 * PAIRS", "disagreed"),
        ("M-RoPE", "head < HEADS1", "head < HEADS0", "failed to compile or run"),
        (UNPACK, "middle >> 28", "middle >> 27", "disagreed"),
        (PRODUCT, "metal::simd_sum(totals[o][r])", "totals[o][r]", "disagreed"),
        # A pointer with no address space, which Metal refuses.
        (PRODUCT, "const auto packed", "const uint* packed", "failed to compile or run.*error"),
    ],
)
def test_a_faulty_kernel_falls_back_with_one_warning(metal, monkeypatch, name, right, wrong, cause):
    operation = OPERATIONS[name]
    with monkeypatch.context() as switched_off:
        switched_off.setenv("VISCHAT_METAL_KERNELS", "0")
        wanted = operation()
        assert f"{name} switched off" in Kernels().describe()
    metal.edit = lambda source: source.replace(right, wrong)

    with pytest.warns(RuntimeWarning, match=f"The {name} Metal kernel {cause}") as warned:
        results = [operation(), operation(mx.float16), operation()]

    assert len(warned) == 1
    assert len(metal.launches) == 1
    assert mx.array_equal(results[0], wanted)
    assert f"{name} fell back" in Kernels().describe()
    assert Kernels().describe().count("fell back") == 1


@pytest.mark.parametrize("is_faulty", [False, True])
def test_doctor_runs_each_check_and_advises_the_switch(metal, monkeypatch, is_faulty):
    keep_to(monkeypatch, "smolvlm/wide")
    monkeypatch.setenv("VISCHAT_KERNELS", "mlx")
    for check in self_checks():
        monkeypatch.setattr(check, "variants", check.variants[1:2])
    if is_faulty:
        metal.edit = lambda source: source.replace("a * sine + b", "a * sine - b")

    report = run_doctor("--dtype", "float32")

    assert statuses(report) == {
        "M-RoPE kernel": "failed" if is_faulty else "passed",
        f"{PRODUCT} kernel": "passed",
        f"{UNPACK} kernel": "passed",
        "stock operations": "skipped",
        "conformance": "passed",
    }
    assert report["switch"] == ("VISCHAT_METAL_KERNELS=0" if is_faulty else None)


@pytest.mark.slow
def test_every_variant_of_every_kernel_passes_its_check(metal):
    assert [check.faults(mx.float16) for check in self_checks()] == [[], [], []]

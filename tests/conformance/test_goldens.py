"""This engine against every golden."""

import pytest

from vischat_conformance import Suite
from vischat_conformance.adapters.mlx_vischat import MlxVischat
from vischat_conformance.pytest_entry import conformance_test

FULL_SIZE = [case.id for case in Suite().cases if not case.quick]
# MLX's CPU backend is slow, so its kernels get one family for each kind of layer state.
ON_MLX = [case for case in FULL_SIZE if case.startswith(("gemma3", "gemma4e", "qwen35-"))]

test_host_kernels = conformance_test(MlxVischat("host", "float32"), quick=True)
test_mlx_kernels = conformance_test(MlxVischat("mlx", "float32"), quick=True)
test_half_precision = conformance_test(MlxVischat("mlx", "half"), quick=True)
test_bfloat16 = pytest.mark.slow(conformance_test(MlxVischat("mlx", "bfloat16"), quick=True))
test_full_size = pytest.mark.slow(conformance_test(MlxVischat("host"), cases=FULL_SIZE))
test_full_size_in_half = pytest.mark.slow(conformance_test(MlxVischat("mlx", "half"), cases=ON_MLX))


@pytest.mark.parametrize(
    ("dtype", "profile", "ran"),
    [("float32", "float32", "float32"), ("half", "half", "float16")],
)
def test_the_adapter_names_what_ran(dtype, profile, ran):
    backend = MlxVischat("mlx", dtype)
    assert backend.profile == profile
    assert f"mlx kernels, {ran}, " in backend.describe()

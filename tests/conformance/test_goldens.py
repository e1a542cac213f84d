"""This engine against every golden."""

import pytest

from vischat_conformance import Suite
from vischat_conformance.adapters.mlx_vischat import MlxVischat
from vischat_conformance.pytest_entry import conformance_test

CASES = Suite().cases
SMALL = [case for case in CASES if "-full/" not in case.id]
FULL_SIZE = [case.id for case in CASES if not case.quick]
# MLX's CPU backend is slow. Its quick tests take one case of each pair, and the slow ones the rest:
# in half precision here, and in float32 through `vischat doctor`.
BY_PAIR = {case.pair: case.id for case in SMALL}
BY_PAIR |= {case.pair: case.id for case in SMALL if case.id.endswith("/second-turn")}
ONE_EACH = list(BY_PAIR.values())
OTHERS = [case.id for case in SMALL if case.id not in ONE_EACH]
# At full size it gets one family for each kind of layer state.
LONG = [f"{name}-full/long-reply" for name in ("gemma3", "gemma4e", "qwen35")]
LONG += ["gemma4uv-full/full-picture", "qwen35-full/long-prompt"]


def on(kernels, dtype, cases=(), **options):
    return conformance_test(MlxVischat(kernels, dtype), cases=cases, **options)


test_host_kernels = on("host", "float32", quick=True)
test_mlx_kernels = on("mlx", "float32", ONE_EACH)
test_half_precision = on("mlx", "half", ONE_EACH)
test_host_kernels_at_full_size = pytest.mark.slow(on("host", "float32", FULL_SIZE))
test_half_precision_on_the_rest = pytest.mark.slow(on("mlx", "half", OTHERS + LONG))
test_bfloat16 = pytest.mark.slow(on("mlx", "bfloat16", ONE_EACH))


@pytest.mark.parametrize(
    ("dtype", "profile", "ran"),
    [("float32", "float32", "float32"), ("half", "half", "float16")],
)
def test_the_adapter_names_what_ran(dtype, profile, ran):
    backend = MlxVischat("mlx", dtype)
    assert backend.profile == profile
    assert f"mlx kernels, {ran}, " in backend.describe()

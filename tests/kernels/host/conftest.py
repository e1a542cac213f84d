import pytest

from mlx_vischat.kernels.host.build import NO_LOOPS, supported_instruction_sets

BEST, *OTHERS = supported_instruction_sets()


# Each further instruction set compiles everything again, so those are left to the slow tests.
@pytest.fixture(
    scope="module",
    params=[BEST, NO_LOOPS, *(pytest.param(name, marks=pytest.mark.slow) for name in OTHERS)],
)
def loops(request):
    """Makes the `host` kernels use each instruction set that this CPU has, and NumPy alone."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VISCHAT_HOST_LOOPS", request.param)
        yield request.param

"""The C loops on real machines: threads, forks, containers, and no compiler or no home."""

import os
import shutil
import subprocess
import sys

import pytest

import mlx_vischat as vc
from mlx_vischat.kernels import select_kernels
from mlx_vischat.kernels.host import loops

PRODUCT = """
import os, time
from concurrent.futures import ThreadPoolExecutor
import numpy as np
from mlx_vischat.kernels import select_kernels
from mlx_vischat.weights.gguf_file import TensorInfo

kernels = select_kernels("host")
weights, x = np.random.default_rng(0).integers(-9, 9, (2, 512, 256)).astype(np.float32)
tensor, expected = TensorInfo.of(weights), x @ weights.T
matrix = kernels.plan(tensor.type, tensor.shape, kernels.dtype).load(tensor)

def is_right(rows):
    return np.array_equal(matrix(x[:rows]), expected[:rows])

assert is_right(1) and is_right(100)
print(kernels.describe())
"""


def run(script, **environment):
    done = subprocess.run(
        [sys.executable, "-c", script],
        env=os.environ | {name: str(value) for name, value in environment.items()},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr
    return done


def test_python_threads_and_forked_children_share_no_work():
    done = run(
        PRODUCT
        + """
with ThreadPoolExecutor(3) as pool:
    results = pool.map(is_right, [1, 5, 40] * 100)
    for _ in range(5):  # While the other threads are inside the loops.
        if not (child := os.fork()):
            os._exit(not (is_right(1) and is_right(100)))
        assert os.waitpid(child, 0)[1] == 0
    assert all(results)
""",
        OMP_NUM_THREADS=5,
    )
    assert "threads: 5" in done.stdout


def test_idle_workers_sleep_and_wake_again():
    script = """
time.sleep(0.3)
before = time.process_time()
time.sleep(0.5)
assert time.process_time() - before < 0.02
assert is_right(100)
"""
    run(PRODUCT + script, OMP_NUM_THREADS=3, OPENBLAS_NUM_THREADS=1)


@pytest.mark.parametrize("compiler", ["no-such-compiler", "false"])
def test_without_a_working_compiler_a_model_still_answers(tiny, pair_files, tmp_path, compiler):
    script = f"""
import mlx_vischat as vc
pair = vc.load({str(pair_files("gemma3-q4_0")[0])!r}, kernels="host")
print(pair.model.kernels.describe(), pair.ask(None, "Hi", max_tokens=4).encode().hex())
"""
    done = run(script, CC=compiler, XDG_CACHE_HOME=tmp_path, HOME=tmp_path)
    assert "NumPy without the C loops" in done.stdout and "Install GCC or Clang" in done.stderr
    assert (
        done.stdout.split()[-1] == tiny("gemma3-q4_0").ask(None, "Hi", max_tokens=4).encode().hex()
    )


@pytest.mark.slow
@pytest.mark.parametrize("compiler", ["cc", "clang"])
def test_loops_are_compiled_once_into_the_packages_cache(tmp_path, compiler):
    if not shutil.which(compiler):
        pytest.skip(f"{compiler} is not installed")
    for name in (compiler, "no-such-compiler"):
        assert " loops, " in run(PRODUCT, CC=name, VISCHAT_CACHE=tmp_path).stdout
    assert any(tmp_path.glob("loops/*.so"))


@pytest.mark.slow
def test_loops_compile_where_no_cache_can_be_written(tmp_path):
    (blocked := tmp_path / "a-file").touch()
    assert " loops, " in run(PRODUCT, XDG_CACHE_HOME=blocked, HOME=blocked).stdout


def test_an_instruction_set_that_the_cpu_lacks_is_refused(monkeypatch):
    monkeypatch.setenv("VISCHAT_HOST_LOOPS", "sve")
    with pytest.raises(vc.InvalidInputError, match=r"VISCHAT_HOST_LOOPS is 'sve'.*portable, numpy"):
        select_kernels("host")


@pytest.mark.parametrize(("quota", "threads"), [("max", 64), ("150000", 2), ("20000", 1)])
def test_threads_follow_a_container_s_share_of_the_cores(monkeypatch, tmp_path, quota, threads):
    (limit := tmp_path / "cpu.max").write_text(f"{quota} 100000\n")
    monkeypatch.setattr(loops, "_CPU_QUOTA", limit)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64), raising=False)
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    assert loops.thread_count() == threads


@pytest.mark.parametrize("dtype", [None, "half", "float32"])
def test_the_kernels_say_whether_they_round(dtype):
    kernels = select_kernels("host", dtype)
    rounds = dtype != "float32" and kernels.instruction_set != "portable"
    assert ("rounded products" in kernels.describe()) == rounds
    assert str(kernels.precision).endswith("float16" if rounds else "float32")

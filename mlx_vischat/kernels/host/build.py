"""Compile the C loops for this machine on first use, and keep the result in the user's cache."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import os
import platform
import shlex
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

from mlx_vischat.errors import InvalidInputError, VischatError
from mlx_vischat.user_cache import cache_folder

_SOURCES = Path(__file__).parent / "c"
_FLAGS = ("-std=gnu11", "-O2", "-shared", "-fPIC", "-pthread", "-Wno-psabi")
# Products may fuse with sums, but nothing is reordered, and NaN and infinity keep their meaning.
_ARITHMETIC = ("-ffp-contract=fast", "-fno-math-errno", "-fwrapv", "-fno-strict-aliasing")
_AVX2 = ("avx2", "fma", "f16c")
# Best first, each with the CPU features that it needs, as Linux names them.
_INSTRUCTION_SETS = {
    "avx512": (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512_vnni"),
    "avx2": _AVX2,
    "portable": (),
}
NO_LOOPS = "numpy"


class CompileError(VischatError):
    """There is no C compiler, or it failed."""


@functools.cache
def supported_instruction_sets() -> list[str]:
    """Those that this CPU runs, best first."""
    cpu = Path("/proc/cpuinfo")
    features = set(cpu.read_text().split()) if cpu.exists() else set()
    return [name for name, needs in _INSTRUCTION_SETS.items() if features.issuperset(needs)]


def chosen_instruction_set() -> str:
    """The one in VISCHAT_HOST_LOOPS, else this CPU's best. `NO_LOOPS` asks for NumPy alone."""
    choices = [*supported_instruction_sets(), NO_LOOPS]
    chosen = os.environ.get("VISCHAT_HOST_LOOPS") or choices[0]
    if chosen not in choices:
        raise InvalidInputError(
            f"VISCHAT_HOST_LOOPS is {chosen!r}. On this CPU, use one of: {', '.join(choices)}."
        )
    return chosen


def load_library(source: str, instruction_set: str, *macros: str) -> ctypes.CDLL:
    """One C file as a library. Raises CompileError if it is not cached and can't be compiled."""
    flags = [*_FLAGS, *_ARITHMETIC, *(f"-D{name}" for name in (instruction_set.upper(), *macros))]
    flags += [f"-m{feature.replace('_', '')}" for feature in _INSTRUCTION_SETS[instruction_set]]
    key = hashlib.sha256(repr((source, flags, platform.machine(), _source_digest())).encode())
    name = "-".join([Path(source).stem, *macros, instruction_set, key.hexdigest()[:16]]) + ".so"
    folder = cache_folder() / "loops"
    with suppress(OSError):
        return ctypes.CDLL(str(folder / name))
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    # With a read-only home, every process compiles for itself.
    is_kept = os.access(folder, os.W_OK)
    with tempfile.TemporaryDirectory(dir=folder if is_kept else None) as scratch:
        built = Path(scratch) / name
        compiler = shlex.split(os.environ.get("CC") or "cc")
        command = [*compiler, *flags, str(_SOURCES / source), "-o", str(built), "-lm"]
        try:
            subprocess.run(command, check=True, capture_output=True, text=True)
            return ctypes.CDLL(str(built.replace(folder / name) if is_kept else built))
        except subprocess.CalledProcessError as error:
            raise CompileError(f"{compiler[0]} failed: {error.stderr[:500].strip()}") from error
        except OSError as error:
            raise CompileError(str(error)) from error


@functools.cache
def _source_digest() -> bytes:
    sources = sorted(_SOURCES.glob("*.[ch]"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).digest()

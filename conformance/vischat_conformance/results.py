"""What a backend produced for one case, as named arrays. Both ways in end here."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from vischat_conformance.errors import ADAPTER_FAILURES, BadResult


@dataclass
class Results:
    arrays: dict[str, np.ndarray] = field(default_factory=dict)
    problems: dict[str, str] = field(default_factory=dict)  # why an array is absent
    absent: str = "the backend did not provide it"
    tracebacks: bool = False

    @contextmanager
    def attempt(self, *names: str) -> Iterator[None]:
        """Turn an adapter's exception into the reason why these results are absent."""
        try:
            yield
        except ADAPTER_FAILURES as error:
            reason = describe_exception(error, self.tracebacks)
            self.problems |= {name: reason for name in names if name not in self.arrays}

    def get(self, name: str, *, integer: bool = False) -> np.ndarray:
        if name not in self.arrays:
            raise BadResult(f"no {name}: {self.problems.get(name, self.absent)}")
        array = self.arrays[name]
        if array.dtype.kind not in ("iu" if integer else "f"):
            wanted = "integers" if integer else "floats"
            raise BadResult(f"{name} holds {array.dtype} values, not {wanted}")
        if not np.isfinite(array).all():
            bad = np.argwhere(~np.isfinite(array))
            raise BadResult(
                f"{name} holds {len(bad)} non-finite values, the first at {bad[0].tolist()}"
            )
        return array.astype(np.int64 if integer else np.float64)

    def shaped(self, name: str, shape: tuple[int, ...], *, integer: bool = False) -> np.ndarray:
        array = self.get(name, integer=integer)
        if array.shape != shape:
            raise BadResult(f"{name} has shape {array.shape}, not {shape}")
        return array

    def mentions(self, name: str) -> bool:
        """Whether the backend gave this result, or tried to."""
        return name in self.arrays or name in self.problems

    def layer(self, name: str) -> np.ndarray | None:
        """Layer outputs are optional and only explain a failure, so a bad one is passed over."""
        array = self.arrays.get(name)
        usable = array is not None and array.ndim >= 2 and array.size and array.dtype.kind == "f"
        return array if usable else None


def describe_exception(error: BaseException, with_traceback: bool) -> str:
    if with_traceback:
        return "".join(traceback.format_exception(error))
    if isinstance(error, BadResult):
        return str(error)
    if isinstance(error, SystemExit):
        return f"the adapter called sys.exit({error.code!r})"
    kind = "unsupported" if isinstance(error, NotImplementedError) else type(error).__name__
    return f"{kind}: {error}" if str(error) else kind


def read_results(folder: Path) -> Results:
    results = Results(absent=f"there is no such .npy file in {folder}")
    for path in sorted(folder.glob("*.npy")):
        with results.attempt(path.stem):
            results.arrays[path.stem] = _read_npy(path)
    return results


def _read_npy(path: Path) -> np.ndarray:
    with path.open("rb") as file:
        start = file.read(4096)
    if start.startswith(b"\x80") or b"'|O'" in start:
        raise BadResult(f"{path} holds pickled objects, which are never loaded; save plain numbers")
    if not start.startswith(b"\x93NUMPY"):
        raise BadResult(f"{path} is not a .npy file")
    try:
        # Mapping first means that a header cannot ask for more memory than the file holds.
        return np.array(np.load(path, mmap_mode="r", allow_pickle=False))
    except ValueError as error:
        raise BadResult(f"{path} is cut off or corrupt ({error})") from error

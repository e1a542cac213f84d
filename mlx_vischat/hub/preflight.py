"""Refuse a model that could not run before it is downloaded, from the listing and its headers."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from mlx_vischat.decoder.config import read_config
from mlx_vischat.errors import ModelFileError, UnsupportedModelError
from mlx_vischat.hub.fit import check_memory
from mlx_vischat.hub.ollama import refuse_ollama_layout
from mlx_vischat.hub.pairing import PEEK_BYTES, check_pair, pair_problem
from mlx_vischat.hub.repository import HubError, Snapshot
from mlx_vischat.kernels import Kernels
from mlx_vischat.kernels.device import memory_limit
from mlx_vischat.vision.families import family_of_mmproj, is_mmproj
from mlx_vischat.weights.gguf_file import GGUFFile, Shard, locate_tensors
from mlx_vischat.weights.gguf_header import Header
from mlx_vischat.weights.loader import Weights, gigabytes, too_large

# Gemma 4's vocabulary makes the largest header known, of about 16 MB.
_LONGEST_HEADER = 64 << 20


class RemoteGGUF(GGUFFile):
    """The headers of a file on the hub. Its tensors have their shapes and types, but no values."""

    def __init__(self, snapshot: Snapshot, name: str) -> None:
        self._snapshot = snapshot
        super().__init__(Path(snapshot.repo, name))

    def _read_shard(self, path: Path) -> Shard:
        """A header does not state its length, so ever more is asked for until it parses."""
        name, count = path.relative_to(self._snapshot.repo).as_posix(), PEEK_BYTES
        while (start := self._snapshot.first_bytes(name, count)).startswith(b"GGUF"):
            try:
                header = Header(path, start)
                return header, locate_tensors(path, header, None)
            except ModelFileError:
                if len(start) < count or count >= _LONGEST_HEADER:
                    raise
            count *= 4
        raise ModelFileError(f"{path} is not a GGUF file.")


def check_listed_size(snapshot: Snapshot, names: Sequence[str]) -> None:
    """No storage is smaller than half of the file, as F32 is at half precision."""
    listed = sum(snapshot.sizes.get(name, 0) for name in names)
    if listed // 2 > memory_limit():
        need = f"over {gigabytes(listed / 2)} of memory (the download is {gigabytes(listed)})"
        raise too_large(f"{snapshot.repo}/{names[0]}", need)


def check_before_download(
    snapshot: Snapshot, chosen: Sequence[Sequence[str]], kernels: Kernels
) -> None:
    """`chosen` has the shards of each file. Raises what loading them would, but for damage."""
    check_listed_size(snapshot, chosen[0])
    files = []
    for shards in chosen:
        # Damage and a failing hub are left to the download, after which the message can be exact.
        with suppress(ModelFileError, HubError):
            files.append(_runnable_header(snapshot, shards[0]))
    decoders = [file for file in files if not is_mmproj(file)]
    mmprojs = [file for file in files if is_mmproj(file)]
    with suppress(ModelFileError):
        files = decoders + _usable_mmproj(mmprojs, decoders[0] if decoders else None)
        for file in files:
            _warn_of_growth(file, kernels)
        check_memory(files, kernels)


def _runnable_header(snapshot: Snapshot, name: str) -> GGUFFile:
    file = refuse_ollama_layout(RemoteGGUF(snapshot, name))
    if not is_mmproj(file):
        with suppress(ModelFileError):
            read_config(file)
    return file


def _usable_mmproj(mmprojs: list[GGUFFile], decoder: GGUFFile | None) -> list[GGUFFile]:
    """One that is supported and fits the decoder, if there are any candidates."""
    fitting = [file for file in mmprojs if decoder is None or not pair_problem(decoder, file)]
    if decoder is not None and mmprojs and not fitting:
        check_pair(decoder, mmprojs[0])
    for file in fitting:
        try:
            family_of_mmproj(file)
            return [file]
        except UnsupportedModelError:
            if file is fitting[-1]:
                raise
    return []


def _warn_of_growth(file: GGUFFile, kernels: Kernels) -> None:
    plans = Weights(file, kernels).plans()
    if rounded := {file.tensors[name].type.name for name in plans if not plans[name].exact}:
        warnings.warn(
            f"{file.path} will grow from {gigabytes(file.nbytes)} on disk to "
            f"{gigabytes(sum(plan.nbytes for plan in plans.values()))} in memory, since the "
            f"{kernels.name} kernels round its {', '.join(sorted(rounded))} tensors to 8 bits. "
            "Q2_K, Q3_K, IQ4 and all larger types stay exact and near their size.",
            RuntimeWarning,
            stacklevel=2,
        )

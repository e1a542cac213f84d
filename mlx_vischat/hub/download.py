"""From a hub name to cached files. Only what is missing is downloaded, and only if it can run."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from mlx_vischat.audio.families import check_supported, only_hears
from mlx_vischat.decoder.config import read_config
from mlx_vischat.errors import (
    ModelFileError,
    ModelNotFoundError,
    VischatError,
)
from mlx_vischat.hub import quant_names, repository
from mlx_vischat.hub.catalogue import Catalogue, imported_catalogue
from mlx_vischat.hub.fit import check_memory
from mlx_vischat.hub.importer import checkpoint
from mlx_vischat.hub.importer.store import remove_import
from mlx_vischat.hub.pairing import PEEK_BYTES, check_pair, pair_problem, refuse_ollama_layout
from mlx_vischat.hub.quant_names import (
    DECODER_QUANTS,
    MMPROJ_QUANTS,
    is_accessory,
    is_gguf_name,
    without_drafts,
)
from mlx_vischat.hub.repository import HubError, Snapshot
from mlx_vischat.kernels import Kernels, select_kernels
from mlx_vischat.kernels.device import memory_limit
from mlx_vischat.user_cache import recall, remember
from mlx_vischat.vision.families import find_family, has_vision, is_mmproj
from mlx_vischat.weights.gguf_file import SHARD_NAME, GGUFFile, Shard, locate_tensors
from mlx_vischat.weights.gguf_header import Header
from mlx_vischat.weights.loader import Weights, gigabytes, too_large

# Gemma 4's vocabulary makes the largest header known, of about 16 MB.
_LONGEST_HEADER = 64 << 20


class RepositoryError(ModelNotFoundError):
    """Neither the hub nor its cache can supply a repository of this name."""


@dataclass(frozen=True)
class HubName:
    """org/repo@revision:quant. `quant` picks the decoder, or the mmproj if only that is wanted."""

    repo: str
    revision: str | None = None
    quant: str | None = None


@dataclass(frozen=True)
class Wanted:
    name: HubName
    decoder: bool = True
    mmproj: bool = True

    @property
    def note_key(self) -> tuple[object, ...]:
        return "chosen file", self.name.repo, (self.name.quant or "").upper(), self.decoder


def fetch_catalogue(wanted: Wanted, kernels: Kernels | None, update: bool = False) -> Catalogue:
    """The files that are cached, with no request. The hub is asked for a gap, or to `update`."""
    cached, gap = None, ""
    try:
        cached = _cached_snapshot(wanted)
        # Another tool may have cached a decoder without its mmproj.
        if cached and not update and not (wanted.mmproj and _may_lack_mmproj(cached)):
            return _fetch(cached, wanted, kernels)
    except (ModelNotFoundError, ModelFileError) as error:
        cached, gap = None, f"\nThe cached copy won't do: {error}"
    try:
        snapshot = _listed_snapshot(wanted, update)
    except HubError as failure:
        if cached is None:
            raise RepositoryError(f"{failure}{gap}") from failure
        if update:
            warnings.warn(f"The cached copy was not updated. {failure}", stacklevel=2)
        snapshot = cached
    return _fetch(snapshot, wanted, kernels)


def is_cached(repo: str) -> bool:
    """Whether some whole pair of this repository is on this disk. The hub is not asked."""
    with suppress(VischatError):
        return _cached_snapshot(Wanted(HubName(repo))) is not None
    return False


def remove_cached(name: HubName) -> None:
    """Delete a repository's downloads and imports, or only a revision's or a quant's decoder."""
    snapshots = repository.cached_snapshots(name.repo, name.revision)
    if not snapshots:
        raise ModelNotFoundError(
            f"{'@'.join(filter(None, (name.repo, name.revision)))} is not in the cache. "
            "`vischat models` shows which aliases are."
        )
    names = None
    if name.quant:
        files = sorted({file for one in snapshots for file in one.names if is_gguf_name(file)})
        decoders = [file for file in files if not quant_names.named_mmproj(file)]
        names = quant_names.with_quant(decoders, name.quant)
        if not names:
            raise ModelNotFoundError(
                f"{name.repo} has no cached GGUF decoder {name.quant!r}. Leave out the colon to "
                f"remove all of it{': ' if files else ''}{', '.join(files)}."
            )
    else:
        for snapshot in snapshots:
            remove_import(snapshot.folder)
    repository.delete_cached(name.repo, snapshots, names)


def _cached_snapshot(wanted: Wanted) -> Snapshot | None:
    """The one that this name last stood for, or else the newest of those with the best quant.

    None if nothing is cached. Raises ModelNotFoundError if no snapshot has the files.
    """
    main_files, gaps = {}, []
    for snapshot in repository.cached_snapshots(wanted.name.repo, wanted.name.revision):
        try:
            main_files[snapshot] = _main_file(snapshot, wanted)
        except VischatError as gap:
            gaps.append(str(gap))
    if gaps and not main_files:
        raise ModelNotFoundError(gaps[0])
    chosen = recall(*wanted.note_key)
    best = quant_names.best_quant(list(main_files.values()), DECODER_QUANTS)

    def rank(snapshot: Snapshot) -> tuple[bool, ...]:
        file = main_files[snapshot]
        revision = recall("revision", snapshot.repo, file)
        return file != chosen, file not in best, snapshot.revision != revision

    return min(main_files, key=rank, default=None)


def _main_file(snapshot: Snapshot, wanted: Wanted) -> str:
    """The first of the cached GGUF files that are wanted, or "" for a checkpoint."""
    if any(map(is_gguf_name, snapshot.names)):
        chosen = _choose_files(snapshot, wanted.name.quant, wanted.decoder, wanted.mmproj)
        return chosen[0][0] if chosen else ""
    _fetch_checkpoint(snapshot, wanted.name.quant)
    return ""


def _may_lack_mmproj(snapshot: Snapshot) -> bool:
    is_gguf = any(map(is_gguf_name, snapshot.names))
    return is_gguf and not snapshot.is_listed and not snapshot.mmproj_names()


def _listed_snapshot(wanted: Wanted, update: bool) -> Snapshot:
    """A cached decoder gets the mmproj of its own revision, so that it is not replaced."""
    if wanted.decoder and not update:
        with suppress(ModelNotFoundError):
            if half := _cached_snapshot(replace(wanted, mmproj=False)):
                return repository.listed_snapshot(half.repo, half.revision)
    return repository.listed_snapshot(wanted.name.repo, wanted.name.revision)


def _fetch(snapshot: Snapshot, wanted: Wanted, kernels: Kernels | None) -> Catalogue:
    if any(map(is_gguf_name, snapshot.names)):
        chosen = _choose_files(snapshot, wanted.name.quant, wanted.decoder, wanted.mmproj)
        names = [shard for shards in chosen for shard in shards]
        if not all((snapshot.folder / name).exists() for name in names):
            _check_before_download(snapshot, chosen, kernels or select_kernels())
            snapshot.require_space(names)
        for name in names:
            snapshot.fetch(name)
        catalogue = Catalogue(snapshot.folder, names, snapshot.repo)
    else:
        _fetch_checkpoint(snapshot, wanted.name.quant)
        names, catalogue = [""], imported_catalogue(snapshot.repo, snapshot.folder)
    # The name keeps this meaning, whatever other names and other tools download later.
    if names and wanted.name.revision is None:
        remember(*wanted.note_key, value=names[0])
        for name in names if snapshot.online else names[:1]:
            remember("revision", snapshot.repo, name, value=snapshot.revision)
    return catalogue


def _choose_files(
    snapshot: Snapshot, quant: str | None, decoder: bool, mmproj: bool
) -> list[list[str]]:
    """The shards of the decoder, then those of each mmproj."""
    models = quant_names.group_shards(filter(is_gguf_name, snapshot.names))
    mmprojs = snapshot.mmproj_names()
    decoders = [name for name in models if name not in mmprojs and not is_accessory(name)]
    if not snapshot.online:
        decoders = [name for name in decoders if _is_whole(models[name])]
        if mmproj and mmprojs and not any(name in models for name in mmprojs):
            raise ModelNotFoundError("its mmproj was not downloaded.")
        mmprojs = [name for name in mmprojs if name in models]
    wanted = []
    if decoder:
        wanted.append(_choose_decoder(snapshot.repo, decoders, quant))
    elif quant and (named := quant_names.with_quant(mmprojs, quant)):
        mmprojs = named
    elif quant and not quant_names.with_quant(decoders, quant):
        raise quant_names.unknown_quant(snapshot.repo, quant, mmprojs or decoders)
    if mmproj:
        wanted += _one_precision_each(mmprojs)
    return [models[name] for name in wanted]


def _is_whole(shards: list[str]) -> bool:
    shard = SHARD_NAME.fullmatch(shards[0])
    return shard is None or int(shard["count"]) == len(shards)


def _choose_decoder(repo: str, names: list[str], quant: str | None) -> str:
    if not names:
        raise ModelNotFoundError(f"{repo} holds no whole decoder. Give a repository that does.")
    if quant is None:
        chosen = quant_names.best_quant(without_drafts(names), DECODER_QUANTS)
    elif not (chosen := without_drafts(quant_names.with_quant(names, quant))):
        raise quant_names.unknown_quant(repo, quant, names)
    if len(chosen) > 1:
        choices = "".join(f"\n  {repo}:{name}" for name in chosen)
        raise ModelNotFoundError(f"{repo} holds several models. Give one of these names:{choices}")
    return chosen[0]


def _one_precision_each(names: list[str]) -> list[str]:
    projectors: dict[str, list[str]] = {}
    for name in names:
        projectors.setdefault(quant_names.without_quant(name), []).append(name)
    return [quant_names.best_quant(group, MMPROJ_QUANTS)[0] for group in projectors.values()]


def _fetch_checkpoint(snapshot: Snapshot, quant: str | None) -> None:
    if not checkpoint.is_checkpoint(snapshot.names):
        raise ModelNotFoundError(
            f"{snapshot.repo} holds no GGUF file and no safetensors checkpoint. Give a GGUF "
            "version of the model (often under the same name with -GGUF)."
        )
    if "config.json" in snapshot.names:
        snapshot.fetch("config.json")
    checkpoint.read_sizes(snapshot.folder)
    if quant and not quant_names.with_quant(["F16"], quant):
        raise quant_names.unknown_quant(snapshot.repo, quant, ["F16"])
    for name in checkpoint.SETTINGS_FILES:
        if name in snapshot.names:
            snapshot.fetch(name)
    weights = checkpoint.weight_files(snapshot.folder)
    if not all((snapshot.folder / name).exists() for name in weights):
        _check_listed_size(snapshot, weights)
        snapshot.require_space(weights)
    for name in weights:
        snapshot.fetch(name)


class RemoteGGUF(GGUFFile):
    """The headers of a file on the hub. Its tensors have their shapes and types, but no values."""

    def __init__(self, snapshot: Snapshot, name: str) -> None:
        self._snapshot = snapshot
        super().__init__(Path(snapshot.repo, name))

    def _read_shard(self, path: Path) -> Shard:
        """A header does not state its length, so fetch longer prefixes until one parses."""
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


def _check_listed_size(snapshot: Snapshot, names: Sequence[str]) -> None:
    """Loaded weights take at least half the file's size, which is F32 held at half precision."""
    listed = sum(snapshot.sizes.get(name, 0) for name in names)
    if listed // 2 > memory_limit():
        need = f"over {gigabytes(listed / 2)} of memory (the download is {gigabytes(listed)})"
        raise too_large(f"{snapshot.repo}/{names[0]}", need)


def _check_before_download(
    snapshot: Snapshot, chosen: Sequence[Sequence[str]], kernels: Kernels
) -> None:
    """Raises what loading would, unless a file is damaged. `chosen` has each file's shards."""
    _check_listed_size(snapshot, chosen[0])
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
    supported = [file for file in fitting if has_vision(file) and find_family(file)]
    supported += filter(only_hears, fitting)
    chosen = supported[:1] or fitting[-1:]
    for file in chosen:
        check_supported(file)
    return chosen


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

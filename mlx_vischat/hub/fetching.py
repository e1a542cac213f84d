"""Download no more of a hub repository than the asked-for half, or pair, needs."""

from __future__ import annotations

from contextlib import suppress

from mlx_vischat.errors import ModelNotFoundError, VischatError
from mlx_vischat.hub import importer, quant_names, repository
from mlx_vischat.hub.catalogue import Catalogue, imported_catalogue
from mlx_vischat.hub.preflight import check_before_download, check_listed_size
from mlx_vischat.hub.quant_names import DECODER_QUANTS, MMPROJ_QUANTS, is_accessory, without_drafts
from mlx_vischat.hub.repository import HubError, Snapshot
from mlx_vischat.kernels import Kernels, select_kernels
from mlx_vischat.weights.gguf_file import SHARD_NAME


class RepositoryError(ModelNotFoundError):
    """Neither the hub nor its cache can supply a repository of this name."""


def fetch_catalogue(
    repo: str, quant: str | None, kernels: Kernels | None, *, decoder: bool, mmproj: bool
) -> Catalogue:
    """`quant` picks the decoder, or the mmproj when no decoder is asked for."""
    try:
        snapshot = repository.latest_snapshot(repo)
    except HubError as failure:
        gaps = []
        for snapshot in repository.cached_snapshots(repo):
            try:
                return _fetch(snapshot, quant, kernels, decoder, mmproj)
            except ModelNotFoundError as gap:
                gaps.append(f"\nThe cached copy won't do: {gap}")
        raise RepositoryError(f"{failure}{gaps[0] if gaps else ''}") from failure
    return _fetch(snapshot, quant, kernels, decoder, mmproj)


def is_cached(repo: str) -> bool:
    """Whether some whole pair of this repository is on this disk. The hub is not asked."""
    for snapshot in repository.cached_snapshots(repo):
        with suppress(VischatError):
            if importer.is_checkpoint(snapshot.names):
                _fetch_checkpoint(snapshot, None)
            else:
                _choose_files(snapshot, None, decoder=True, mmproj=True)
            return True
    return False


def _fetch(
    snapshot: Snapshot, quant: str | None, kernels: Kernels | None, decoder: bool, mmproj: bool
) -> Catalogue:
    if not any(map(quant_names.is_gguf_name, snapshot.names)):
        _fetch_checkpoint(snapshot, quant)
        return imported_catalogue(snapshot.repo, snapshot.folder)
    chosen = _choose_files(snapshot, quant, decoder, mmproj)
    names = [shard for shards in chosen for shard in shards]
    if not all((snapshot.folder / name).exists() for name in names):
        check_before_download(snapshot, chosen, kernels or select_kernels())
    for name in names:
        snapshot.fetch(name)
    return Catalogue(snapshot.repo, snapshot.folder, names)


def _choose_files(
    snapshot: Snapshot, quant: str | None, decoder: bool, mmproj: bool
) -> list[list[str]]:
    """The shards of the decoder, then those of each mmproj."""
    models = quant_names.group_shards(filter(quant_names.is_gguf_name, snapshot.names))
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
    if not importer.is_checkpoint(snapshot.names):
        raise ModelNotFoundError(
            f"{snapshot.repo} holds no GGUF file and no safetensors checkpoint. Give a GGUF "
            "version of the model (often under the same name with -GGUF)."
        )
    if "config.json" in snapshot.names:
        snapshot.fetch("config.json")
    importer.read_config(snapshot.folder)
    if quant and not quant_names.with_quant(["F16"], quant):
        raise quant_names.unknown_quant(snapshot.repo, quant, ["F16"])
    for name in importer.SETTINGS_FILES:
        if name in snapshot.names:
            snapshot.fetch(name)
    weights = importer.weight_files(snapshot.folder)
    if not all((snapshot.folder / name).exists() for name in weights):
        check_listed_size(snapshot, weights)
    for name in weights:
        snapshot.fetch(name)

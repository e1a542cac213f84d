"""From a model's name (a file, a folder, an alias or a hub name) to its local files."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from pathlib import Path

from mlx_vischat.errors import InvalidInputError, ModelNotFoundError, PairMismatchError
from mlx_vischat.hub import aliases
from mlx_vischat.hub.catalogue import Catalogue, imported_catalogue
from mlx_vischat.hub.importer.checkpoint import is_checkpoint
from mlx_vischat.hub.pairing import (
    check_pair,
    peek,
    refuse_ollama_layout,
    starts_like_mmproj,
)
from mlx_vischat.hub.quant_names import is_gguf_name, named_mmproj, quant_of
from mlx_vischat.kernels import Kernels
from mlx_vischat.vision.families import is_mmproj
from mlx_vischat.weights.adapter import refuse_adapter
from mlx_vischat.weights.gguf_file import GGUFFile

DEFAULT_MODEL = "HuggingFaceTB/SmolVLM2-500M-Video-Instruct"

ModelName = str | os.PathLike[str]
HUB_NAME = re.compile(
    r"(?:(?:https:/+)?(?:huggingface|hf)\.co/)?"
    r"(?P<repo>\w[\w.-]{0,95}/\w[\w.-]{0,95})/?"
    r"(?:@(?P<revision>\w[\w.-]{0,95}(?:/\w[\w.-]{0,95}){0,3}))?(?::(?P<quant>.+))?",
    re.ASCII,
)


@dataclass(frozen=True)
class ModelFiles:
    decoder: Path
    mmproj: Path | None


def default_model() -> str:
    return os.environ.get("VISCHAT_MODEL") or DEFAULT_MODEL


def resolve_pair(
    model: ModelName | None = None,
    mmproj: ModelName | None = None,
    kernels: Kernels | None = None,
    *,
    update: bool = False,
) -> ModelFiles:
    """Finds, downloads or imports both files. The mmproj is None if the model's place has none.

    A download is refused beforehand if `kernels`, or else the default set, could not run it. A
    cached pair is used as it is, unless `update` asks for the hub's latest.
    """
    given = None if mmproj is None else _locate(mmproj, kernels, update, decoder=False, mmproj=True)
    found = _locate(model, kernels, update, decoder=True, mmproj=given is None)
    if isinstance(given, GGUFFile):
        decoder = found if isinstance(found, GGUFFile) else found.decoder(given)
        check_pair(decoder, given)
        return ModelFiles(decoder.path, given.path)
    decoder = _decoder(found)
    if given is not None:
        return ModelFiles(decoder.path, given.mmproj(decoder, given.quant).path)
    catalogue = _mmproj_catalogue(found)
    return ModelFiles(
        decoder.path, catalogue.mmproj(decoder).path if catalogue.offers_mmproj else None
    )


def resolve_decoder(model: ModelName | None = None, kernels: Kernels | None = None) -> Path:
    return _decoder(_locate(model, kernels, decoder=True, mmproj=False)).path


def resolve_mmproj(name: ModelName | None = None, kernels: Kernels | None = None) -> Path:
    found = _locate(name, kernels, decoder=False, mmproj=True)
    if isinstance(found, Catalogue):
        return _mmproj_catalogue(found).mmproj(quant=found.quant).path
    if name is None:  # VISCHAT_MODEL names a decoder file
        return _mmproj_catalogue(found).mmproj(found).path
    if not is_mmproj(found):
        raise PairMismatchError(
            f"{found.path} is not an mmproj file: its architecture is {found.architecture!r}. "
            "Give the mmproj that was published with it; the two may be swapped."
        )
    return found.path


def remove_model(name: str) -> None:
    """Delete what was downloaded and imported for an alias or a hub name."""
    from mlx_vischat.hub.download import HubName, remove_cached

    if (hub_name := _hub_name(name)) is None or os.path.lexists(_local_path(name)):
        raise InvalidInputError(
            f"{name} is not an alias or a hub name, and only downloads are removed. Delete your "
            f"own files yourself.{aliases.suggestion(name)}"
        )
    remove_cached(HubName(**hub_name.groupdict()))


def _decoder(found: GGUFFile | Catalogue) -> GGUFFile:
    if isinstance(found, Catalogue):
        return found.decoder()
    if is_mmproj(found):
        raise PairMismatchError(
            f"{found.path} is an mmproj file, not a decoder. "
            "Give the decoder as the model; the two may be swapped."
        )
    return found


def _locate(
    name: ModelName | None,
    kernels: Kernels | None,
    update: bool = False,
    *,
    decoder: bool,
    mmproj: bool,
) -> GGUFFile | Catalogue:
    if name is None:
        try:
            return _locate(default_model(), kernels, update, decoder=decoder, mmproj=mmproj)
        except ModelNotFoundError as error:
            if default_model() == DEFAULT_MODEL:
                raise
            raise ModelNotFoundError(f"VISCHAT_MODEL is {default_model()!r}. {error}") from error
    text = os.fspath(name) if isinstance(name, str | os.PathLike) else None
    if not isinstance(text, str) or not text.strip():
        argument = "model" if decoder else "mmproj"
        raise InvalidInputError(
            f"{argument} is {name!r}. Give a GGUF file, a folder or a hub name like org/repo."
        )
    path = _local_path(text)
    if os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises on a name that is too long)
        return _open_folder(path)
    if os.path.lexists(path):
        if is_checkpoint([path.name]):
            return _open_folder(path.parent)
        return refuse_ollama_layout(refuse_adapter(GGUFFile(path)))
    folder, _, quant = text.rpartition(":")
    if folder and quant and os.path.isdir(_local_path(folder)):  # noqa: PTH112
        return _open_folder(_local_path(folder), quant)
    hub_name = _hub_name(text)
    is_file_name = text.lower().endswith((".gguf", ".safetensors"))
    if hub_name is None or (is_file_name and not hub_name["quant"]):
        raise ModelNotFoundError(
            f"{path} does not exist. Check the path, or give a hub name like org/repo or an alias "
            f"from `vischat models`.{aliases.suggestion(text)}"
        )
    # Imported here, so that a local model never waits for the HTTP libraries to load.
    from mlx_vischat.hub.download import HubName, RepositoryError, Wanted, fetch_catalogue

    try:
        wanted = Wanted(HubName(**hub_name.groupdict()), decoder, mmproj)
        return fetch_catalogue(wanted, kernels, update)
    except RepositoryError as error:
        if text == DEFAULT_MODEL or hub_name["quant"] or hub_name["revision"] or "/" not in text:
            raise
        raise ModelNotFoundError(
            f"{path} does not exist as a file or folder. As a hub name: {error}"
        ) from error


def _hub_name(text: str) -> re.Match[str] | None:
    name, at, rest = text.partition("@")
    return HUB_NAME.fullmatch(aliases.expand(name) + at + rest)


def _local_path(text: str) -> Path:
    return Path(os.path.expanduser(text)).absolute()  # noqa: PTH111 (leaves an unknown ~user be)


def _open_folder(folder: Path, quant: str | None = None) -> Catalogue:
    files, subfolders = _list(folder)
    catalogue = Catalogue(folder, _files_with_parts(folder))
    if not catalogue.decoders and is_checkpoint(files):
        catalogue = imported_catalogue(str(folder), folder)
    elif not catalogue.decoders and not any(map(is_gguf_name, files)):
        catalogue = Catalogue(folder, _files_in(folder, subfolders))
    catalogue.quant = quant
    return catalogue


def _mmproj_catalogue(found: GGUFFile | Catalogue) -> Catalogue:
    """The nearest place that has any mmproj.

    Links are not followed: in the hub cache they lead away from the siblings, into blobs/.
    """
    if isinstance(found, GGUFFile):
        folder = found.path.parent
        catalogue = _mmprojs_among(folder, _list(folder)[0])
        if not catalogue.offers_mmproj:
            catalogue = _mmprojs_among(folder, _files_with_parts(folder))
    else:
        folder, catalogue = found.folder, found
    if catalogue.offers_mmproj or not quant_of(folder.name):
        return catalogue
    above = _mmprojs_among(folder.parent, _files_with_parts(folder.parent))
    return above if above.offers_mmproj else catalogue


def _mmprojs_among(folder: Path, names: list[str]) -> Catalogue:
    """Skips decoders by their first bytes, as parsing every vocabulary in a folder is slow."""

    def may_be_mmproj(name: str) -> bool:
        start = peek(folder / name)
        return starts_like_mmproj(start) or b"general.architecture" not in start

    return Catalogue(folder, filter(may_be_mmproj, filter(is_gguf_name, names)))


def _files_with_parts(folder: Path) -> list[str]:
    """Its own files, and those in subfolders that are named for a quant or for the mmproj."""
    files, subfolders = _list(folder)
    return files + _files_in(
        folder, [sub for sub in subfolders if quant_of(sub) or named_mmproj(sub)]
    )


def _files_in(folder: Path, subfolders: list[str]) -> list[str]:
    return [f"{sub}/{name}" for sub in subfolders for name in _list(folder / sub)[0]]


def _list(folder: Path) -> tuple[list[str], list[str]]:
    """The names of a folder's files and of its subfolders; none if it can't be read."""
    _, subfolders, files = next(os.walk(folder), ("", [], []))
    return files, subfolders

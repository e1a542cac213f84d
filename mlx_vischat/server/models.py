"""The models that a server offers: their names, and which are in memory."""

from __future__ import annotations

import gc
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import version

import mlx.core as mx

from mlx_vischat.api.model import Model
from mlx_vischat.api.pair import Pair
from mlx_vischat.audio.families import find_audio_family
from mlx_vischat.engine.disk_cache import CacheFolder, DiskCache
from mlx_vischat.engine.engine import Engine
from mlx_vischat.errors import InvalidInputError
from mlx_vischat.hub.aliases import expand
from mlx_vischat.hub.fit import cache_budget, memory_budget
from mlx_vischat.hub.quant_names import is_gguf_name, quant_of, without_quant
from mlx_vischat.hub.resolve import HUB_NAME
from mlx_vischat.kernels import Kernels
from mlx_vischat.kernels.device import dtype_name, memory_limit
from mlx_vischat.prompt.prompter import Prompter
from mlx_vischat.server.http.wire import CodedError
from mlx_vischat.server.settings import Settings
from mlx_vischat.vision.families import has_vision
from mlx_vischat.walk import fingerprint
from mlx_vischat.weights.gguf_file import GGUFFile


@dataclass(eq=False)
class ServedModel:
    """Local files, and how to load them. `pair` and `engine` are None until they are loaded."""

    files: Sequence[GGUFFile]
    """The decoder, and then any mmproj."""
    kernels: Kernels
    load: Callable[[], Pair]
    given_name: str = ""
    """What the command line called it."""
    context_length: int | None = None
    chat_template: str | None = None
    pair: Pair | None = None
    engine: Engine | None = None

    def __post_init__(self) -> None:
        self.name = self.files[0].path.stem

    @classmethod
    def of(cls, pair: Pair, given_name: str = "") -> ServedModel:
        """For a pair that is loaded already, and stays so."""
        files = [pair.model.file, *([pair.media_embedder.file] if pair.media_embedder else [])]
        return cls(files, pair.model.kernels, lambda: pair, given_name, pair=pair)

    @cached_property
    def needed_bytes(self) -> int:
        """For its weights, and for one conversation."""
        return memory_budget(self.files, self.kernels, self.context_length).needed

    def claimed_bytes(self) -> int:
        """Its need, or more while requests hold more. Cached prompts can be dropped."""
        held = (
            self.engine.memory_bytes - self.engine.resources.prefixes.nbytes if self.engine else 0
        )
        return max(self.needed_bytes, held)

    @cached_property
    def abilities(self) -> dict[str, int]:
        """Known without its weights, but reading the tokenizer may take a second."""
        model = self.pair and self.pair.model
        prompter = model.prompter if model else Prompter(self.files[0], self.chat_template)
        context = model.context_length if model else self.context_length
        return {
            "vision": any(map(has_vision, self.files[1:])),
            "audio": any(map(find_audio_family, self.files[1:])),
            "thinking": prompter.template.reasoning is not None,
            "context_length": context or prompter.config.context_length,
        }

    def is_named(self, repo: str, quant: str | None) -> bool:
        """Whether it came from this repository, or its file is named after it."""
        given = HUB_NAME.fullmatch(expand(self.given_name))
        stem, wanted = self.files[0].path.stem, repo.lower().partition("/")[2]
        is_same = bool(given and given["repo"].lower() == repo.lower())
        is_same |= without_quant(stem) == without_quant(wanted.removesuffix("-gguf"))
        return is_same and (not quant or quant_of(quant) in ("", quant_of(stem)))


class ModelPool:
    """Only the model thread loads and unloads. Any thread may `find`."""

    def __init__(self, models: Sequence[ServedModel], settings: Settings) -> None:
        self.models, self._settings = models, settings
        self.loaded: list[ServedModel] = []
        """The one that was used longest ago comes first."""
        self.folder = (
            CacheFolder(settings.cache_dir, settings.cache_dir_bytes)
            if settings.cache_dir
            else None
        )
        stems = Counter(model.name for model in models)
        for model in models:
            model.name = model.name if stems[model.name] == 1 else model.given_name
        for path, count in Counter(model.files[0].path.resolve() for model in models).items():
            if count > 1:
                raise InvalidInputError(f"{path} is given {count} times. Give each model once.")

    def find(self, name: str | None, or_first: bool = True) -> ServedModel:
        """A name that could be no model's, such as "any", gets the first one."""
        wanted = (name or "").lower()
        for model in self.models:
            names = model.name, model.given_name or model.name, model.files[0].path.name
            if wanted in map(str.lower, names):
                return model
        if hub_name := HUB_NAME.fullmatch(expand(wanted)):
            for model in self.models:
                if model.is_named(hub_name["repo"], hub_name["quant"]):
                    return model
        elif or_first and not is_gguf_name(wanted):
            return self.models[0]
        served = ", ".join(model.name for model in self.models)
        message = f"The model {name!r:.200} is not served. This server has: {served}."
        raise CodedError(404, message, "model_not_found")

    def to_unload(self, wanted: ServedModel, busy: Collection[ServedModel]) -> list[ServedModel]:
        """The models that must go to make room: idle ones first, and the longest unused first."""
        staying = sorted(self.loaded, key=lambda model: model in busy)
        leaving = []
        while staying and sum(one.claimed_bytes() for one in (wanted, *staying)) > memory_limit():
            leaving.append(staying.pop(0))
        return leaving

    def load(self, model: ServedModel, in_place_of: Sequence[ServedModel] = ()) -> None:
        for other in in_place_of:
            self.loaded.remove(other)
            other.pair = other.engine = None
        if in_place_of:
            gc.collect()
            mx.clear_cache()
        models = [*self.loaded, model]
        self._share_memory(models)
        try:
            model.pair = model.load()
            size = self._cache_bytes(model, models)
            engine = model.pair.model.create_engine(self._settings.slots, cache_bytes=size)
            if self.folder:
                decoder, key = model.pair.model.decoder, _model_key(model.pair.model)
                engine.resources.prefixes.disk = DiskCache(self.folder, decoder, key)
            model.engine, self.loaded = engine, models
        finally:
            self._share_memory(self.loaded)

    def mark_used(self, model: ServedModel) -> None:
        self.loaded = sorted(self.loaded, key=lambda one: one is model)

    def _share_memory(self, models: Sequence[ServedModel]) -> None:
        """Each may use what it needs, and an equal part of what is left."""
        for model in models:
            if model.engine is not None:
                resources, size = model.engine.resources, self._cache_bytes(model, models)
                resources.memory.limit = model.needed_bytes + _spare(models) if models[1:] else None
                resources.prefixes.limit(max(0, size - resources.media.max_bytes))
                resources.prefixes.trim(resources.memory.room() - resources.media.nbytes)

    def _cache_bytes(self, model: ServedModel, models: Sequence[ServedModel]) -> int:
        if (total := self._settings.cache_bytes) is not None:
            return total // len(models)
        return cache_budget(model.files, model.kernels, _spare(models))


def _spare(models: Sequence[ServedModel]) -> int:
    return max(0, memory_limit() - sum(model.needed_bytes for model in models)) // len(models)


def _model_key(model: Model) -> str:
    """All that a cached row depends on. The fingerprint only samples, so the date counts too."""
    kernels, paths = model.kernels, model.file.paths
    files = fingerprint(paths), [path.stat().st_mtime_ns for path in paths]
    precision = kernels.name, dtype_name(kernels.dtype), kernels.kv_bits
    return repr((version("mlx-vischat"), files, precision, model.adapter_key))

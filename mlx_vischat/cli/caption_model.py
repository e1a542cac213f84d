"""The files that `vischat caption -m` names, found only when they are needed."""

from __future__ import annotations

from functools import cached_property

from mlx_vischat.errors import ModelNotFoundError
from mlx_vischat.hub.resolve import ModelFiles, resolve_pair
from mlx_vischat.weights.gguf_file import GGUFFile


class NamedModel:
    def __init__(self, model: str | None, mmproj: str | None) -> None:
        self._names = model, mmproj

    @cached_property
    def paths(self) -> ModelFiles:
        return resolve_pair(*self._names)

    def files(self) -> list[GGUFFile]:
        return [GGUFFile(path) for path in (self.paths.decoder, self.paths.mmproj) if path]

    def files_on_disk(self) -> list[GGUFFile]:
        """For a dry run: nothing is downloaded, and a model that is not here has no files."""
        from huggingface_hub import constants  # slow to import

        was_offline, constants.HF_HUB_OFFLINE = constants.HF_HUB_OFFLINE, True
        try:
            return self.files()
        except ModelNotFoundError:
            return []
        finally:
            constants.HF_HUB_OFFLINE = was_offline

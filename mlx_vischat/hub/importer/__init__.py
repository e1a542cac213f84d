"""Turn a SmolVLM safetensors checkpoint into a cached F16 GGUF pair."""

from mlx_vischat.hub.importer.checkpoint import SETTINGS_FILES, is_checkpoint, weight_files
from mlx_vischat.hub.importer.config import read_config
from mlx_vischat.hub.importer.store import import_checkpoint

__all__ = ["SETTINGS_FILES", "import_checkpoint", "is_checkpoint", "read_config", "weight_files"]

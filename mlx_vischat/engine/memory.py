"""The bytes that a model, its passes and its sequences take, by which requests are admitted."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from mlx_vischat.decoder.config import DecoderConfig
from mlx_vischat.decoder.layout import PADDING_ROWS
from mlx_vischat.decoder.state import GROWTH_ROWS
from mlx_vischat.errors import MemoryLimitError
from mlx_vischat.hub.fit import Scratch, scratch_of
from mlx_vischat.kernels import Kernels
from mlx_vischat.kernels.device import buffer_cache_bytes, limit_buffers, memory_limit
from mlx_vischat.weights.gguf_file import GGUFFile
from mlx_vischat.weights.loader import gigabytes, weight_bytes

# When memory is short, prefill chunks shrink: to the first of these to let another sequence run,
# and to the second before a request is refused.
_SHARED_CHUNK, _SMALLEST_CHUNK = 256, 32


class Reservation(NamedTuple):
    """What one sequence may grow to."""

    rows: int
    checkpoints: int = 0


class Memory:
    """One model's share of the machine. It holds no state of a request."""

    def __init__(self, file: GGUFFile, kernels: Kernels, config: DecoderConfig) -> None:
        self.limit: int | None = None
        """For the weights, the caches and the running requests. None is all of the machine's."""
        self._kernels, self._config = kernels, config
        self._weights = {file.path: weight_bytes(file, kernels)}
        self._scratch, self._tower_scratch = scratch_of(file, kernels), Scratch(0, 0)
        self._attention = {
            (one.heads, one.kv_heads, one.head_size) for one in config.attention_layers
        }
        self._checkpoint = config.checkpoint_bytes(kernels)

    @property
    def weights(self) -> int:
        return sum(self._weights.values())

    def add(self, file: GGUFFile, is_tower: bool = False) -> None:
        """Count another loaded file, once: an mmproj, or a draft head."""
        if file.path not in self._weights:
            self._weights[file.path] = weight_bytes(file, self._kernels)
            if is_tower:
                self._tower_scratch = scratch_of(file, self._kernels)

    def room(self) -> int:
        """What the weights and MLX's cache of freed buffers leave. It holds MLX to that."""
        machine = memory_limit()
        spare = (machine if self.limit is None else self.limit) - self.weights
        buffers = buffer_cache_bytes(spare)
        if self._kernels.name == "mlx":
            limit_buffers(machine, buffers)
        return spare - buffers

    def held(self, reservations: Sequence[Reservation], media_rows: int = 0) -> int:
        """The bytes of these sequences' caches, and of the soft tokens in their prompts."""
        kernels, config, lengths = self._kernels, self._config, [one.rows for one in reservations]
        if kernels.batches_sequences:
            lengths = [max(n for n in lengths if n <= 2 * own + PADDING_ROWS) for own in lengths]
        # A sliding layer holds a chunk beyond its window.
        beyond = kernels.prefill_rows + GROWTH_ROWS
        caches = sum(config.cache_bytes(rows + GROWTH_ROWS, kernels, beyond) for rows in lengths)
        moving = 2 * caches // len(config.stateful_layers)  # A buffer grows by being copied.
        checkpoints = self._checkpoint * sum(one.checkpoints for one in reservations)
        return caches + moving + checkpoints + media_rows * config.row_width * kernels.dtype.size

    def scratch(self, reservations: Sequence[Reservation], chunk: int) -> int:
        """The estimated bytes of a pass with `chunk` rows of prompts."""
        keys = max((one.rows for one in reservations), default=0)
        rows = min(chunk, sum(one.rows for one in reservations))
        scores = (self._kernels.attention_bytes(*shape, rows, keys) for shape in self._attention)
        return self._scratch.of(rows) + max(scores, default=0)

    def fits(self, reservations: Sequence[Reservation], media_rows: int, cached: int) -> bool:
        """Whether they can run together, beside `cached` bytes that can't be dropped."""
        scratch = self.scratch(reservations, _SHARED_CHUNK)
        if media_rows:
            scratch = max(scratch, self._tower_scratch.of(self._kernels.tower_patches))
        return self.held(reservations, media_rows) + scratch + cached <= self.room()

    def extended(self, least: Reservation, more: int, media_rows: int) -> Reservation:
        """`least` with up to `more` rows, to fit alone. Raises MemoryLimitError if it can't."""

        def need(rows: int) -> int:
            alone = [least._replace(rows=least.rows + rows)]
            return self.held(alone, media_rows) + self.scratch(alone, _SMALLEST_CHUNK)

        if need(0) > (room := self.room()):
            kernels = self._kernels
            can_halve = kernels.name == "mlx" and kernels.kv_bits is None
            raise MemoryLimitError(
                f"This request needs {gigabytes(need(0))} of memory for {least.rows:,} tokens, and "
                f"the model's weights leave {gigabytes(max(room, 0))}. Shorten it, lower the "
                f"image tokens, {'use --kv-bits 8, ' * can_halve}or use a smaller model."
            )
        while need(more) > room:
            more //= 2
        return least._replace(rows=least.rows + more)

    def chunk_rows(self, reservations: Sequence[Reservation], free: int) -> int:
        """The largest prefill chunk whose scratch fits in `free` bytes."""
        rows = self._kernels.prefill_rows
        while rows >= 2 * _SMALLEST_CHUNK and self.scratch(reservations, rows) > free:
            rows //= 2
        return rows

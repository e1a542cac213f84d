"""A request under way: a generator of stages and events, and what that generator works with."""

from __future__ import annotations

from collections.abc import Callable, Generator, Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import TypeVar

from mlx_vischat.decoder.model import Decoder
from mlx_vischat.engine.events import Completion, Event
from mlx_vischat.engine.media_encoder import MediaEncoder
from mlx_vischat.engine.prefill import Prefill
from mlx_vischat.engine.prefix_cache import PrefixCache
from mlx_vischat.engine.stages import Stage
from mlx_vischat.errors import ContextOverflowError
from mlx_vischat.prompt.prompter import Prompter

Result = TypeVar("Result")
Steps = Generator[Stage | Event, None, Result]


@dataclass(frozen=True)
class Resources:
    """A model and its caches, which hold no state of a running request."""

    decoder: Decoder
    prompter: Prompter
    context_length: int
    prefixes: PrefixCache
    media: MediaEncoder

    def require_room(self, rows: int, name: str = "", at_least: bool = False) -> None:
        if rows > self.context_length:
            raise ContextOverflowError(
                f"{name or 'The prompt'} needs {'at least ' * at_least}{rows:,} tokens, and the "
                f"context holds {self.context_length:,}. Shorten it, start a new chat, or lower "
                "the image tokens."
            )


class Job:
    """`handler` gives its steps. It may reuse the rows of the `running` jobs of its `scope`."""

    def __init__(
        self,
        handler: Callable[[Job], Steps[None]],
        number: int,
        resources: Resources,
        scope: Hashable,
        running: Iterable[Job],
    ) -> None:
        self.number, self.resources, self.scope, self.running = number, resources, scope, running
        self.completion = Completion()
        self.stage: Stage | None = None
        self.prefill: Prefill | None = None
        """The prefill of its prompt, from when that begins until the job ends."""
        self.leave_rows: Callable[[], None] | None = None
        """Puts what it has computed in the prefix cache. It is called unless the job fails."""
        self._steps = handler(self)

    def advance(self) -> Iterator[Event]:
        """Go on to the next stage that has work to do. At the end, `stage` is None."""
        while self.stage is None or self.stage.is_done:
            self.stage, item = None, next(self._steps, None)
            if item is None:
                return
            if isinstance(item, Stage):
                self.stage = item
            else:
                yield item

    def close(self, failed: bool = False) -> None:
        completion = self.completion
        completion.finish_reason = completion.finish_reason or ("error" if failed else "cancelled")
        self._steps.close()
        leave_rows, self.leave_rows, self.stage, self.prefill = self.leave_rows, None, None, None
        if leave_rows is not None and not failed:
            leave_rows()

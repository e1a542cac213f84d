"""A sequence driven by hand: feed it tokens or rows, read its logits, sample from them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol

import mlx.core as mx

from mlx_vischat.api.reply import Reply
from mlx_vischat.engine.engine import Engine
from mlx_vischat.engine.params import SamplingParams, given_or_default
from mlx_vischat.engine.requests import FeedRequest
from mlx_vischat.engine.sampling import Sampler, all_finite, require_finite
from mlx_vischat.engine.sequence import SequenceState
from mlx_vischat.errors import InvalidInputError, require_count, require_type
from mlx_vischat.kernels.device import require_own_process
from mlx_vischat.prompt.layout import Prompt, Rows, Run, TextRowIds, as_rows, check_width, lay_out
from mlx_vischat.prompt.prompter import Prompter
from mlx_vischat.vision.soft_tokens import NO_GRID, Part, SoftTokens, checked_grid


class _Model(Protocol):
    prompter: Prompter
    text_row_ids: TextRowIds

    def create_engine(self) -> Engine: ...


class Session:
    """A sequence driven by hand: feed it tokens or rows, read its logits, and sample from them.

    Every method checks its arguments before it changes anything, and raises InvalidInputError or
    ContextOverflowError. `bidirectional` is None to attend an image as the model was trained, True
    for every row of it to see the whole image in every layer, and False for causal attention.
    """

    def __init__(self, model: _Model, state: SequenceState) -> None:
        self._model, self._state, self._prompter = model, state, model.prompter

    def __repr__(self) -> str:
        return f"Session(length={self.length}, position={self.position})"

    @property
    def length(self) -> int:
        """How many rows the session holds."""
        return self._state.length

    @property
    def position(self) -> int:
        """The next token's position. After an M-RoPE image it is less than `length`."""
        return self._state.cursor.position

    @property
    def logits(self) -> mx.array:
        """The last row's raw float32 logits."""
        return self._state.require_logits()

    def fork(self) -> Session:
        """An independent copy. Memory is shared until one of the two writes."""
        require_own_process()
        return Session(self._model, self._state.fork())

    def restore(self, saved: Session) -> None:
        """Go back to a fork, which stays usable."""
        require_type("saved", saved, Session)
        if saved._model is not self._model:
            raise InvalidInputError("saved is another model's session. Give a fork of this one.")
        self._state.replace_with(saved._state.fork())

    def eval(self, tokens: Sequence[int] | Any) -> None:
        """Feed token ids."""
        self._feed(lay_out([Run(self._prompter.checked_tokens(tokens))]))

    def eval_embd(self, rows: Any) -> None:
        """Feed a matrix of rows, all of them causal."""
        checked = self._checked(rows)
        self._feed(lay_out([Run(checked.tokens, checked.values)]))

    def eval_embd_span(
        self, rows: Any, lo: int, hi: int, bidirectional: bool | None = None
    ) -> None:
        """Feed rows, of which [lo, hi) are an image with one position a row."""
        self._feed(self._span_prompt(rows, lo, hi, NO_GRID, bidirectional))

    def eval_embd_span_mrope(
        self, rows: Any, lo: int, hi: int, grid: tuple[int, int], bidirectional: bool | None = None
    ) -> None:
        """Feed rows, of which [lo, hi) are an image with positions on a grid of (columns, rows)."""
        self._feed(self._span_prompt(rows, lo, hi, grid, bidirectional))

    def decode_parts(self, parts: Sequence[Part], bidirectional: bool | None = None) -> None:
        """Feed a list of token lists and SoftTokens."""
        parts = [parts] if isinstance(parts, SoftTokens) else parts
        self._feed(self._prompter.prompt(parts, bidirectional))

    def sample(self, params: SamplingParams | None = None) -> int:
        """Draw the next token from the logits, and return it without feeding it."""
        require_own_process()
        params = given_or_default(params)
        if params.json_schema is not None or params.presence_penalty or params.frequency_penalty:
            raise InvalidInputError(
                "json_schema and the presence and frequency penalties shape a whole reply. "
                "Use generate, not sample."
            )
        require_finite(bool(all_finite(self.logits)))
        sampler, recent = Sampler(params, self._prompter.tokenizer), self._state.cursor.recent
        drawn = sampler(self.logits, self.length, recent).result
        if drawn[1]:
            drawn = sampler(self.logits, self.length, recent, whole_sort=True).result
        return int(drawn[0])

    def generate(self, params: SamplingParams | None = None) -> Reply:
        """A Reply from where the session stands. Each of its tokens is fed as it is read.

        If the session is changed meanwhile, reading the reply raises InvalidInputError.
        """
        return self._feed(lay_out([]), given_or_default(params))

    def generate_embd(
        self,
        rows: Any,
        lo: int,
        hi: int,
        grid: tuple[int, int] = NO_GRID,
        params: SamplingParams | None = None,
        bidirectional: bool | None = None,
    ) -> Reply:
        """Prefill as `eval_embd_span_mrope` does, and return the Reply."""
        prompt = self._span_prompt(rows, lo, hi, grid, bidirectional)
        return self._feed(prompt, given_or_default(params))

    def _feed(self, rows: Prompt, params: SamplingParams | None = None) -> Reply:
        return Reply.start(self._model.create_engine(), FeedRequest(self._state, rows, params))

    def _checked(self, rows: Any) -> Rows:
        checked = as_rows(rows)
        check_width(checked.shape[1], self._prompter.config, allow_narrow=True)
        return self._model.text_row_ids.restore(checked)

    def _span_prompt(
        self, rows: Any, lo: int, hi: int, grid: tuple[int, int], bidirectional: bool | None
    ) -> Prompt:
        checked = self._checked(rows)
        lo, hi = (require_count(f"The span's {name}", n, 0) for name, n in (("lo", lo), ("hi", hi)))
        if not lo <= hi <= len(checked):
            raise InvalidInputError(
                f"The span [{lo}, {hi}) does not lie within the {len(checked)} rows. "
                "Give lo <= hi <= len(rows)."
            )
        grid = checked_grid(grid, hi - lo)
        self._prompter.check_grid(grid)
        whole = Run(checked.tokens, checked.values)
        attention = self._prompter.span_attention(bidirectional)
        span = Run(checked.tokens[lo:hi], checked.values[lo:hi], grid, attention)
        return lay_out([whole.cut(slice(lo)), span, whole.cut(slice(hi, None))])

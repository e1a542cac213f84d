"""A sequence driven by hand: feed it tokens or rows, read its logits, sample from them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import mlx.core as mx

from mlx_vischat.errors import InvalidInputError, require_count
from mlx_vischat.kernels.device import reporting_exhaustion
from mlx_vischat.prompt.layout import Prompt, Run, lay_out
from mlx_vischat.prompt.rows import Rows, as_rows, check_width
from mlx_vischat.runtime.generation import Generation
from mlx_vischat.runtime.reply import Reply
from mlx_vischat.runtime.sampling import (
    Sampler,
    SamplingParams,
    all_finite,
    given_or_default,
    require_finite,
)
from mlx_vischat.runtime.sequence import SequenceState
from mlx_vischat.vision.soft_tokens import NO_GRID, Part, SoftTokens, checked_grid


class Session(SequenceState):
    """Every method checks its arguments before it changes anything.

    `bidirectional` is None to attend an image as the model was trained, True for every row of it
    to see the whole image in every layer, and False for causal attention.
    """

    def eval(self, tokens: Sequence[int] | Any) -> None:
        self.prefill(lay_out([Run(self.prompter.checked_tokens(tokens))]))

    def eval_embd(self, rows: Any) -> None:
        """Every row causal."""
        checked = self._checked(rows)
        self.prefill(lay_out([Run(checked.tokens, checked.values)]))

    def eval_embd_span(
        self, rows: Any, lo: int, hi: int, bidirectional: bool | None = None
    ) -> None:
        """Rows [lo, hi) are an image."""
        self.prefill(self._span_prompt(rows, lo, hi, NO_GRID, bidirectional))

    def eval_embd_span_mrope(
        self, rows: Any, lo: int, hi: int, grid: tuple[int, int], bidirectional: bool | None = None
    ) -> None:
        """Rows [lo, hi) are an image with positions on a grid of (columns, rows)."""
        self.prefill(self._span_prompt(rows, lo, hi, grid, bidirectional))

    def decode_parts(self, parts: Sequence[Part], bidirectional: bool | None = None) -> None:
        parts = [parts] if isinstance(parts, SoftTokens) else parts
        self.prefill(self.prompter.prompt(parts, bidirectional))

    @reporting_exhaustion()
    def prefill(self, prompt: Prompt, *, wants_logits: bool = True) -> None:
        self.require_room(len(prompt))
        while len(prompt):
            chunk, prompt = prompt.split(prompt.chunk_size(self.decoder.kernels.prefill_rows))
            segment = self.chunk_segment(chunk, wants_logits and not len(prompt))
            hidden = self.decoder([segment], self.trace)
            logits = None if hidden is None else self.decoder.logits(hidden)[0]
            mx.eval(self.cache.arrays, logits)
            self.commit_chunk(chunk, logits)

    def sample(self, params: SamplingParams | None = None) -> int:
        """The next token, which is not fed."""
        params = given_or_default(params)
        if params.json_schema is not None:
            raise InvalidInputError("json_schema shapes a whole reply. Use generate, not sample.")
        require_finite(bool(all_finite(self.logits)))
        sampler = Sampler(params, self.prompter.tokenizer.suppressed_ids)
        return int(sampler(self.logits, self.length, mx.array(self.recent, mx.uint32))[0])

    def generate(self, params: SamplingParams | None = None) -> Reply:
        """Stream text from where the session stands. Each token of the text is fed."""
        return Reply(Generation(self, lay_out([]), given_or_default(params)))

    def generate_embd(
        self,
        rows: Any,
        lo: int,
        hi: int,
        grid: tuple[int, int] = NO_GRID,
        params: SamplingParams | None = None,
        bidirectional: bool | None = None,
    ) -> Reply:
        """Prefill as `eval_embd_span_mrope` does, then stream text."""
        prompt = self._span_prompt(rows, lo, hi, grid, bidirectional)
        return Reply(Generation(self, prompt, given_or_default(params)))

    def _checked(self, rows: Any) -> Rows:
        checked = as_rows(rows)
        check_width(checked.shape[1], self.decoder.config, allow_narrow=True)
        return checked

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
        self.prompter.check_grid(grid)
        whole = Run(checked.tokens, checked.values)
        attention = self.prompter.span_attention(bidirectional)
        span = Run(checked.tokens[lo:hi], checked.values[lo:hi], grid, attention)
        return lay_out([whole.cut(slice(lo)), span, whole.cut(slice(hi, None))])

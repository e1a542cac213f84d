"""The markers that models put around their reasoning."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from mlx_vischat.text.tokenizer.tokenizer import Tokenizer


@dataclass(frozen=True)
class ReasoningMarkers:
    open: str
    close: str

    @property
    def tokens(self) -> tuple[str, str]:
        """The tags in the markers, which most vocabularies have as single tokens."""
        return self.open.removesuffix("thought"), self.close


# Each pair, and how an empty block of it was written in training.
EMPTY_BLOCKS = {
    ReasoningMarkers("<|channel>thought", "<channel|>"): "<|channel>thought\n<channel|>",
    ReasoningMarkers("<think>", "</think>"): "<think>\n\n</think>\n\n",
    ReasoningMarkers("[THINK]", "[/THINK]"): "[THINK][/THINK]",
}


def find_markers(template: str | None, tokenizer: Tokenizer) -> ReasoningMarkers | None:
    """The template decides, since models that never reason share a vocabulary with ones that do."""
    text = template or ""
    may_reason = template is None or "enable_thinking" in text
    for markers in EMPTY_BLOCKS:
        if markers.open in text or markers.close in text:
            return markers
        if may_reason and tokenizer.token_id(markers.close) is not None:
            return markers
    return None


def piece_or_marker(tokenizer: Tokenizer, token: int, markers: Collection[str]) -> bytes:
    """A token's bytes. A control token has none, unless it spells one of `markers`."""
    if tokenizer.is_control(token) and (spelling := tokenizer.text_of(token)) in markers:
        return spelling.encode()
    return tokenizer.piece(token)


def opens_reasoning(
    prompt_tail: Sequence[int], markers: ReasoningMarkers | None, tokenizer: Tokenizer
) -> bool:
    """Whether a prompt that ends in these tokens leaves a reasoning block open."""
    if markers is None:
        return False
    # Any other control token ends a turn: a marker typed before it opens nothing.
    pieces = (piece_or_marker(tokenizer, token, markers.tokens) for token in prompt_tail)
    text = b"".join(piece or b"\0" for piece in pieces).rpartition(b"\0")[2]
    return text.rfind(markers.open.encode()) > text.rfind(markers.close.encode())

"""A recording of any length as text: cut at quiet places, and asked about a piece at a time."""

from __future__ import annotations

import html
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from mlx_vischat.api.model import Model
from mlx_vischat.audio.embedder import AudioEmbedder
from mlx_vischat.audio.families import only_hears
from mlx_vischat.engine.events import Completion, Failed, Finished
from mlx_vischat.engine.params import SamplingParams
from mlx_vischat.engine.requests import Attachment, GenerateRequest
from mlx_vischat.media.sound import RATE, Audio, is_silent
from mlx_vischat.text.message import Message

PIECE_SECONDS = 30
QUESTION = "Transcribe this speech in its own language. Write only what is said."

_MAX_TOKENS = 1024  # Several times what anybody says in a piece.
_PIECES_AT_ONCE = 4
_ASR_TEXT = "<asr_text>"  # Qwen3-ASR writes "language English<asr_text>" before the words.


@dataclass(frozen=True)
class SpokenPiece:
    """What is said between two times of a recording, in seconds."""

    start: float
    end: float
    text: str
    is_cut_off: bool = False
    """Whether the model hit its token limit, as it does when it repeats itself."""


@dataclass(frozen=True)
class Transcriber:
    """`language` is the speech's, if known. `context` may spell names and terms that occur."""

    model: Model
    embedder: AudioEmbedder
    language: str = ""
    context: str = ""
    params: SamplingParams = field(default_factory=SamplingParams)

    def run(self, sound: Audio) -> Iterator[SpokenPiece]:
        engine = self.model.create_engine(_PIECES_AT_ONCE, cache_bytes=0)
        for piece, event in engine.map(self.request, audible_pieces(sound)):
            if isinstance(event, Failed):
                raise event.error
            assert isinstance(event, Finished)
            if (spoken := self.result(piece, event.completion)).text:
                yield spoken

    def request(self, piece: Audio) -> GenerateRequest:
        content: list[Attachment | str] = [Attachment(piece)]
        opening = ""
        if not (self.embedder.family == "qwen3a" and only_hears(self.embedder.file)):
            hint = f" The language is {self.language}." if self.language else ""
            content.append(QUESTION + hint)
        elif len(self.language) > 3:  # It knows languages by name, and not by their codes.
            opening = f"language {self.language.title()}"
        messages = [Message("system", [self.context])] if self.context else []
        params = replace(self.params, max_tokens=self.params.max_tokens or _MAX_TOKENS)
        return GenerateRequest(
            [*messages, Message("user", content)],
            params,
            self.embedder,
            opening=opening,
            one_off=True,
        )

    def result(self, piece: Audio, reply: Completion) -> SpokenPiece:
        text, tokenizer = reply.text, self.model.tokenizer
        if (marker := tokenizer.token_id(_ASR_TEXT)) in reply.tokens:
            text = tokenizer.decode(reply.tokens[reply.tokens.index(marker) + 1 :])
        text = " ".join(text.rpartition(_ASR_TEXT)[2].split())
        end = piece.start + piece.duration
        return SpokenPiece(piece.start, end, text, reply.finish_reason != "stop")


def audible_pieces(sound: Audio) -> Iterator[Audio]:
    """Silent pieces are left out, as a model would make up words for them."""
    for start, samples in sound.pieces(PIECE_SECONDS):
        if not is_silent(samples):
            piece = Audio(samples, RATE)
            piece.start = start
            yield piece


def subtitle(number: int, piece: SpokenPiece, is_vtt: bool = False) -> str:
    """One cue of SRT or WebVTT, with its blank line."""
    decimal = "." if is_vtt else ","

    def clock(seconds: float) -> str:
        whole, milliseconds = divmod(round(seconds * 1000), 1000)
        return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{decimal}{milliseconds:03}"

    text = html.escape(piece.text, quote=False) if is_vtt else piece.text.replace("-->", "->")
    return f"{number}\n{clock(piece.start)} --> {clock(piece.end)}\n{text}\n\n"

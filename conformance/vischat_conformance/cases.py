"""A case: the turns that one pair is given."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from vischat_conformance.backend import MEDIA_MARKER
from vischat_conformance.deviations import OF_EVERY_PICTURE

CLIP_SUFFIX = ".json"  # a clip is a file that lists its frames and their times
SOUND_SUFFIX = ".wav"


@dataclass(frozen=True)
class Turn:
    text: str  # rendered, with a marker for each picture and no BOS
    pictures: tuple[str, ...] = ()  # file names of pictures, clips and sounds


@dataclass(frozen=True)
class Case:
    pair: str
    name: str
    turns: tuple[Turn, ...]  # all but the first follow the further tokens
    min_tokens: int | None = None
    max_tokens: int | None = None
    deviations: tuple[str, ...] = ()
    reply: str = ""  # if set, its tokens are the further tokens, in place of greedy ones
    quick: bool = True  # whether `--quick` runs it
    lora: tuple[float, ...] = ()  # the scale of each seeded LoRA that the decoder is loaded with

    @property
    def id(self) -> str:
        return f"{self.pair}/{self.name}"

    @property
    def pictures(self) -> list[str]:
        return [picture for turn in self.turns for picture in turn.pictures]

    @property
    def has_sound(self) -> bool:
        return any(name.endswith(SOUND_SUFFIX) for name in self.pictures)

    @property
    def has_video(self) -> bool:
        return any(name.endswith(CLIP_SUFFIX) for name in self.pictures)


@dataclass(frozen=True)
class PromptFormat:
    user: str
    assistant: str
    end: str
    start: str = ""
    reply_end: str = ""  # what closes a reply, where `end` does not

    def turn(
        self, question: str, pictures: Sequence[str] = (), *, first: bool = True, before: str = ""
    ) -> Turn:
        """A user's turn of `before`, the pictures and the question, up to the reply."""
        opening = (self.start if first else self.reply_end or self.end) + self.user + before
        text = opening + MEDIA_MARKER * len(pictures) + question + self.end + self.assistant
        return Turn(text, tuple(pictures))


_GEMMA4 = PromptFormat("<|turn>user\n", "<|turn>model\n", "<turn|>\n")
_QWEN = PromptFormat("<|im_start|>user\n", "<|im_start|>assistant\n", "<|im_end|>\n")
_LLAMA3_HEADER = "<|start_header_id|>{}<|end_header_id|>\n\n"
FORMATS = {
    "gemma3": PromptFormat("<start_of_turn>user\n", "<start_of_turn>model\n", "<end_of_turn>\n"),
    "gemma4v": _GEMMA4,
    "gemma4uv": _GEMMA4,
    "qwen2.5vl_merger": _QWEN,
    "qwen2.5o": _QWEN,
    "qwen3vl_merger": _QWEN,
    "qwen2vl_merger": _QWEN,
    "lightonocr": _QWEN,
    "pixtral": PromptFormat("[INST]", "[/INST]", "", reply_end="</s>"),
    "glm4v": PromptFormat("<|user|>\n", "<|assistant|>\n", "", "[gMASK]<sop>"),
    "mlp": PromptFormat(
        _LLAMA3_HEADER.format("user"), _LLAMA3_HEADER.format("assistant"), "<|eot_id|>"
    ),
    "idefics3": PromptFormat("User:", "Assistant:", "<end_of_utterance>\n", "<|im_start|>"),
}

QUESTION = "What is this?"
# Longer than the small pairs' sliding windows, with characters that only byte tokens can spell.
LONG_TEXT = "Describe a  naïve cat in one picture.\n\nIt's 2048 × 10 px, isn't it? 猫 🙂"


def own_cases(
    pair: str, projector: str, pictures: Sequence[str], question: str, max_tokens: int | None
) -> list[Case]:
    """For a user's pair: each picture alone, the first with a follow-up, and text only."""
    prompt = FORMATS[projector]
    turns: dict[str, tuple[Turn, ...]] = {
        picture.removesuffix(".png"): (prompt.turn(question, [picture]),) for picture in pictures
    }
    turns[next(iter(turns))] += (prompt.turn("Which colours do you see?", first=False),)
    turns["text-only"] = (prompt.turn(LONG_TEXT),)
    cases = [Case(pair, name, each, max_tokens=max_tokens) for name, each in turns.items()]
    return with_family_deviations(cases, projector)


def with_family_deviations(cases: Iterable[Case], projector: str) -> list[Case]:
    """Add to each case with a picture the deviations that all of the family's pictures meet."""
    met = OF_EVERY_PICTURE.get(projector, ())
    return [replace(c, deviations=c.deviations + met) if c.pictures else c for c in cases]

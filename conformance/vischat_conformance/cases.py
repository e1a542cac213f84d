"""What is asked of each pair."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from vischat_conformance import deviations
from vischat_conformance.backend import MEDIA_MARKER
from vischat_conformance.pairs.catalogue import FAMILIES
from vischat_conformance.pairs.spec import PairSpec
from vischat_conformance.pairs.vocabulary import MARKED_WORD


@dataclass(frozen=True)
class Turn:
    text: str  # rendered, with a marker for each picture and no BOS
    pictures: tuple[str, ...] = ()


@dataclass(frozen=True)
class Case:
    pair: str
    name: str
    turns: tuple[Turn, ...]  # the second, if any, follows the further tokens
    min_tokens: int | None = None
    max_tokens: int | None = None
    deviation: str = ""

    @property
    def id(self) -> str:
        return f"{self.pair}/{self.name}"

    @property
    def pictures(self) -> list[str]:
        return [picture for turn in self.turns for picture in turn.pictures]


@dataclass(frozen=True)
class PromptFormat:
    user: str
    assistant: str
    end: str
    start: str = ""

    def turn(self, question: str, pictures: Sequence[str] = (), *, first: bool = True) -> Turn:
        opening = (self.start if first else self.end) + self.user
        text = opening + MEDIA_MARKER * len(pictures) + question + self.end + self.assistant
        return Turn(text, tuple(pictures))


_GEMMA4 = PromptFormat("<|turn>user\n", "<|turn>model\n", "<turn|>\n")
_QWEN = PromptFormat("<|im_start|>user\n", "<|im_start|>assistant\n", "<|im_end|>\n")
FORMATS = {
    "gemma3": PromptFormat("<start_of_turn>user\n", "<start_of_turn>model\n", "<end_of_turn>\n"),
    "gemma4v": _GEMMA4,
    "gemma4uv": _GEMMA4,
    "qwen2.5vl_merger": _QWEN,
    "qwen2.5o": _QWEN,
    "qwen3vl_merger": _QWEN,
    "idefics3": PromptFormat("User:", "Assistant:", "<end_of_utterance>\n", "<|im_start|>"),
}

QUESTION = "What is this?"
# Longer than every sliding window, with characters that only byte tokens can spell.
LONG_TEXT = "Describe a  naïve cat in one picture.\n\nIt's 2048 × 10 px, isn't it? 猫 🙂"

# The pairs that stand for a published model get every picture; the others get one.
THOROUGH = {spec.name for spec in FAMILIES} | {
    "gemma3-legacy",
    "gemma3-62-layers",
    "gemma4-std-bias",
    "smolvlm-old",
}


def built_in_cases(spec: PairSpec) -> list[Case]:
    return with_marker_deviation(list(_built_in_cases(spec)), spec.tower.projector)


def _built_in_cases(spec: PairSpec) -> Iterator[Case]:
    projector = spec.tower.projector
    prompt = FORMATS[projector]

    def asking(name: str, *pictures: str) -> Case:
        return Case(spec.name, name, (prompt.turn(QUESTION, [f"{p}.png" for p in pictures]),))

    text = f"{LONG_TEXT} {MARKED_WORD}" if spec.decoder.dialect == "qwen35" else LONG_TEXT
    text_only = Case(spec.name, "text-only", (prompt.turn(text),))
    if spec.name == "qwen25vl-epsilon":
        yield replace(text_only, deviation=deviations.QWEN2VL_EPSILON)
        return
    if spec.name.endswith("-routing"):
        # A short text makes few choices, so none is close enough for rounding to change it.
        yield replace(text_only, turns=(prompt.turn(QUESTION),))
        return
    yield asking("wide", "wide")
    if spec.name not in THOROUGH:
        return
    for shape in ("tall", "tiny", "strip"):
        yield asking(shape, shape)
    yield asking("two-pictures", "wide", "tall")
    yield text_only
    follow_up = prompt.turn("And this one?", ["wide.png"], first=False)
    yield Case(spec.name, "second-turn", (*asking("", "tall").turns, follow_up))
    if spec.name in ("gemma4moe", "gemma4uv", "qwen25vl", "qwen3vl"):
        yield replace(asking("token-limits", "wide", "tiny"), min_tokens=4, max_tokens=10)
    if spec.name == "gemma4uv":
        yield asking("large", "large")
    if spec.name == "qwen3vl":
        yield replace(asking("exif", "rotated"), deviation=deviations.EXIF_ORIENTATION)
        yield replace(asking("alpha", "transparent"), deviation=deviations.ALPHA_ON_WHITE)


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
    return with_marker_deviation(cases, projector)


def with_marker_deviation(cases: list[Case], projector: str) -> list[Case]:
    if projector != "qwen2.5o":
        return cases
    return [replace(c, deviation=deviations.OMNI_MARKERS) if c.pictures else c for c in cases]

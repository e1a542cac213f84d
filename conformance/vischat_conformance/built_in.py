"""The cases of each built-in pair."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from vischat_conformance import deviations
from vischat_conformance.cases import FORMATS, LONG_TEXT, QUESTION, Case, with_family_deviations
from vischat_conformance.conversations import chat_cases
from vischat_conformance.pairs.catalogue import FAMILIES
from vischat_conformance.pairs.full_size import FULL_SIZE
from vischat_conformance.pairs.spec import PairSpec
from vischat_conformance.pairs.vocabulary import MARKED_WORD
from vischat_conformance.pictures import CARDS

# The pairs that stand for a published model get every picture; the others get one.
THOROUGH = {spec.name for spec in FAMILIES} | {
    "gemma3-legacy",
    "gemma3-62-layers",
    "gemma4-std-bias",
    "smolvlm-old",
}
# llama.cpp gives video to these as they were trained to see it.
WITH_VIDEO = {"qwen3vl", "qwen3vlmoe", "qwen35", "qwen35moe"}
# Between them these have sliding windows, M-RoPE and a recurrent state.
QUICK_AT_FULL_SIZE = {"gemma3-full/long-reply", "qwen35-full/long-reply"}
# No two of these merge in any built-in vocabulary, so each character is one token.
_UNMERGED = ".,bdfgjklnqrvwxzBCEFGHJKLMNPQRTVXZ0123456789"


def built_in_cases(spec: PairSpec) -> list[Case]:
    if spec in FULL_SIZE:
        cases = [replace(c, quick=c.id in QUICK_AT_FULL_SIZE) for c in _full_size_cases(spec)]
    else:
        cases = [*_small_cases(spec), *(chat_cases(spec) if spec in FAMILIES else ())]
    return with_family_deviations(cases, spec.tower.projector)


def _small_cases(spec: PairSpec) -> Iterator[Case]:
    prompt = FORMATS[spec.tower.projector]

    def asking(name: str, *pictures: str) -> Case:
        return Case(spec.name, name, (prompt.turn(QUESTION, [f"{p}.png" for p in pictures]),))

    text = f"{LONG_TEXT} {MARKED_WORD}" if spec.decoder.dialect == "qwen35" else LONG_TEXT
    text_only = Case(spec.name, "text-only", (prompt.turn(text),))
    if spec.name == "qwen25vl-epsilon":
        yield replace(text_only, deviations=(deviations.QWEN2VL_EPSILON,))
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
        yield replace(asking("exif", "rotated"), deviations=(deviations.EXIF_ORIENTATION,))
        yield replace(asking("alpha", "transparent"), deviations=(deviations.ALPHA_ON_WHITE,))
    if spec.name in WITH_VIDEO:
        yield Case(spec.name, "video", (prompt.turn(QUESTION, ["clip.json"]),))
        turns = (
            prompt.turn(QUESTION, ["odd-clip.json"]),
            prompt.turn("", ["clip.json"], first=False),
        )
        yield Case(spec.name, "video-odd", turns)


def _full_size_cases(spec: PairSpec) -> Iterator[Case]:
    """The lengths put each usual threshold (256, 512, 1024, 2048 and 4096 rows) inside a case."""
    prompt, name = FORMATS[spec.tower.projector], spec.name
    stream = np.random.PCG64(0)

    def text(tokens: int) -> str:
        # Random, since a tiny model's greedy reply soon loops, and a loop hides a wrong position.
        return "".join(_UNMERGED[n] for n in stream.random_raw(tokens) % len(_UNMERGED))

    # The picture is beyond every family's limit, so it gets the most rows or tiles.
    photo = prompt.turn(text(800), ["photo.png"])
    yield Case(name, "full-picture", (photo,), reply=text(40))

    # Rows 512 and 1024 are decoded, so windows fill and caches grow during the reply.
    opening = prompt.turn(text(60), [CARDS[0]], before=text(40))
    follow_up = prompt.turn(text(300), [CARDS[1]], first=False)
    rows_of_a_card = {"gemma3": 256, "idefics3": 320}.get(spec.tower.projector, 0)
    yield Case(name, "long-reply", (opening, follow_up), reply=text(950 - rows_of_a_card))

    # The picture lies across row 2048, where a chunk of any usual size ends.
    panorama = prompt.turn(text(2200), ["panorama.png"], before=text(1950))
    yield Case(name, "long-prompt", (panorama,), reply=text(60))

    later = (
        prompt.turn(text(20), [CARDS[turn // 4]] * (turn % 4 == 3), first=False)
        for turn in range(36)
    )
    yield Case(name, "many-turns", (prompt.turn(QUESTION, CARDS), *later), reply=text(20))

    if name.removesuffix("-full") in WITH_VIDEO:
        yield Case(name, "long-video", (prompt.turn(QUESTION, ["long-clip.json"]),), reply=text(20))

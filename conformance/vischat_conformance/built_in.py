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
from vischat_conformance.pairs.vocabulary import MARKED_WORD, PROBES
from vischat_conformance.pictures import (
    CARDS,
    COLOUR_MODES,
    HALF_TRANSPARENT,
    NEAR_TWINS,
    ORIENTED,
)

# The pairs that stand for a published model get every picture; the others get one.
THOROUGH = {spec.name for spec in FAMILIES} | {
    "gemma3-legacy",
    "gemma3-62-layers",
    "gemma4-std-bias",
    "smolvlm-old",
}
# A picture is decoded alike for every family, so these stand for those of their maker.
WITH_SAVED_PICTURES = {"gemma3", "qwen3vl", "smolvlm"}
# Beside the families: a fused QKV, and quantised bases.
ALSO_WITH_LORA = {"qwen25vl-legacy", "qwen35-q4_k", "gemma4e-q6_k"}
# llama.cpp gives video to these as they were trained to see it.
WITH_VIDEO = {"qwen3vl", "qwen3vlmoe", "qwen35", "qwen35moe"}
# It has a 256-row span, a window that fills and a long reply, so gross faults fail `--quick` too.
QUICK_AT_FULL_SIZE = "gemma3-full/long-reply"
# No two of these merge in any built-in vocabulary, so each character is one token.
_UNMERGED = ".,bdfgjklnqrvwxzBCEFGHJKLMNPQRTVXZ0123456789"


def built_in_cases(spec: PairSpec) -> list[Case]:
    if spec.audio:
        return _sound_cases(spec)
    if spec in FULL_SIZE:
        cases = [replace(c, quick=c.id == QUICK_AT_FULL_SIZE) for c in _full_size_cases(spec)]
    else:
        cases = [*_small_cases(spec), *(chat_cases(spec) if spec in FAMILIES else ())]
    return with_family_deviations(cases, spec.tower.projector)


def _sound_cases(spec: PairSpec) -> list[Case]:
    """Three seconds, and 35, which make several pieces. One pair has a second turn instead."""
    prompt = FORMATS[spec.tower.projector]
    short, long = (prompt.turn(QUESTION, [name]) for name in ("short.wav", "long.wav"))
    if spec.audio and spec.audio.alone:
        return [Case(spec.name, "short", (short, prompt.turn("", ["short.wav"], first=False)))]
    is_cheap = spec.tower.audio == "qwen3a"
    return [Case(spec.name, "short", (short,)), Case(spec.name, "long", (long,), quick=is_cheap)]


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
    if spec.name.endswith("-words"):
        # A special token between two probes keeps each from changing how the other is cut.
        special = (prompt.end or prompt.user).strip()
        yield replace(text_only, turns=(prompt.turn(special.join(["", *PROBES])),))
        return
    if "-subnormal" in spec.name:
        yield text_only
        return
    yield asking("wide", "wide")
    if spec in FAMILIES or spec.name in ALSO_WITH_LORA:
        yield replace(asking("lora", "wide"), lora=(1.0, -0.5))
    if spec.name not in THOROUGH:
        return
    for shape in ("tall", "tiny", "strip"):
        yield asking(shape, shape)
    yield asking("two-pictures", "wide", "tall")
    yield text_only
    follow_up = prompt.turn("And this one?", ["wide.png"], first=False)
    yield Case(spec.name, "second-turn", (*asking("", "tall").turns, follow_up))
    if spec.name in ("gemma4moe", "gemma4uv", "qwen25vl", "qwen3vl", "ministral3", "lightonocr"):
        yield replace(asking("token-limits", "wide", "tiny"), min_tokens=4, max_tokens=10)
    if spec.name == "gemma4uv":
        yield asking("large", "large")
    if spec.name == "qwen3vl":
        yield replace(asking("exif", "rotated"), deviations=(deviations.EXIF_ORIENTATION,))
        yield replace(asking("alpha", "transparent"), deviations=(deviations.ALPHA_ON_WHITE,))
    if spec.name in WITH_SAVED_PICTURES:
        for name, files, met in (
            ("near-twins", NEAR_TWINS, ()),
            ("colour-modes", COLOUR_MODES, ()),
            ("half-alpha", HALF_TRANSPARENT, (deviations.ALPHA_ON_WHITE,)),
            ("orientations", ORIENTED, (deviations.EXIF_ORIENTATION,)),
        ):
            yield Case(spec.name, name, (prompt.turn(QUESTION, files),), deviations=met)
    if spec.name in WITH_VIDEO:
        yield Case(spec.name, "video", (prompt.turn(QUESTION, ["clip.json"]),))
        turns = (
            prompt.turn(QUESTION, ["odd-clip.json"]),
            prompt.turn("", ["clip.json"], first=False),
        )
        yield Case(spec.name, "video-odd", turns)


def _full_size_cases(spec: PairSpec) -> Iterator[Case]:
    """A wrong row shows only when a later token attends to it, so each case has many of those."""
    prompt, name = FORMATS[spec.tower.projector], spec.name
    stream = np.random.PCG64(0)

    def text(tokens: int) -> str:
        # Random, since a tiny model's greedy reply soon loops, and a loop hides a wrong position.
        return "".join(_UNMERGED[n] for n in stream.random_raw(tokens) % len(_UNMERGED))

    # The picture is beyond every family's limit, so it gets the most rows or tiles.
    photo = prompt.turn(QUESTION, ["photo.png"], before=text(800))
    yield Case(name, "full-picture", (photo,), reply=text(120))

    # The window fills early in the reply, so most of its tokens have a key at the window's edge.
    rows_of_a_card = {"gemma3": 256, "idefics3": 320, "mlp": 729}.get(spec.tower.projector, 70)
    lead = (spec.decoder.window or 1024) - rows_of_a_card - 120
    opening = prompt.turn(text(40), [CARDS[0]], before=text(lead))
    follow_up = prompt.turn(text(300), [CARDS[1]], first=False)
    yield Case(name, "long-reply", (opening, follow_up), reply=text(640))

    # The picture lies across rows 4000 and 4096, where a chunk of any usual size ends.
    panorama = prompt.turn(QUESTION, ["panorama.png"], before=text(3970))
    yield Case(name, "long-prompt", (panorama,), reply=text(120))

    later = (
        prompt.turn(text(20), [CARDS[turn // 4]] * (turn % 4 == 3), first=False)
        for turn in range(36)
    )
    cards = CARDS[:3] if spec.tower.projector == "mlp" else CARDS  # all would fill the context
    yield Case(name, "many-turns", (prompt.turn(QUESTION, cards), *later), reply=text(20))

    if name.removesuffix("-full") in WITH_VIDEO:
        yield Case(name, "long-video", (prompt.turn(QUESTION, ["long-clip.json"]),), reply=text(20))

    yield Case(name, "long-text", (prompt.turn(text(8300)),), reply=text(40))

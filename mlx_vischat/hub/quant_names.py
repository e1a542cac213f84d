"""The quantisation that a GGUF file's name or folder announces, as in Q8_0/model-Q8_0.gguf."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from pathlib import PurePosixPath

from mlx_vischat.errors import ModelNotFoundError
from mlx_vischat.weights.gguf_file import SHARD_NAME

_QUANT = re.compile(
    r"(?<![A-Z0-9])(?:UD-)?(?:[IT]?Q\d(?:_(?:[KSMLP]|X{1,2}[SL]|NL|\d))*|BF16|FP?(?:16|32)"
    r"|(?:MX|NV)FP4(?:_MOE)?)(?![A-Z0-9])",
    re.IGNORECASE,
)
DECODER_QUANTS = (
    *("Q4_K_M", "Q4_K_XL", "Q4_K_L", "Q4_K", "Q4_K_S", "Q4_0", "Q4_1"),
    *("Q5_K_M", "Q5_K_XL", "Q5_K_L", "Q5_K", "Q5_K_S", "Q5_0", "Q5_1"),
    *("Q8_0", "Q8_K_XL", "Q6_K", "Q6_K_XL", "Q6_K_L", "IQ4_XS", "IQ4_NL"),
    *("F16", "BF16", "F32"),
)
MMPROJ_QUANTS = ("F16", "BF16", "F32", "Q8_0")
# The kinds of draft for speculative decoding in llama.cpp's common/download.cpp.
_DRAFT = "(?:mtp|dflash|eagle3|dspark)"
_DRAFT_NAME = re.compile(rf"(?:^|/){_DRAFT}(?:/|-[^/]*$)", re.IGNORECASE)
_DRAFT_WORD = re.compile(rf"(?<![a-z]){_DRAFT}", re.IGNORECASE)


def is_gguf_name(name: str) -> bool:
    """Leaves out hidden files, such as the `._` companions that macOS writes."""
    hidden = any(part.startswith(".") for part in PurePosixPath(name).parts)
    return name.lower().endswith(".gguf") and not hidden


def named_mmproj(name: str) -> bool:
    """A hint for files whose metadata is out of reach: broken, or not downloaded yet."""
    return "mmproj" in name.lower()


def is_accessory(name: str) -> bool:
    """Drafts and importance matrices are published beside decoders, and can't be run."""
    is_imatrix = "imatrix" in name.lower().rpartition("/")[2] and not quant_of(name)
    return is_imatrix or bool(_DRAFT_NAME.search(name))


def without_drafts(names: Sequence[str]) -> list[str]:
    """Leaves out names with a word such as mtp, unless all have one: whole models use it too."""
    return [name for name in names if not _DRAFT_WORD.search(name)] or list(names)


def group_shards(names: Iterable[str]) -> dict[str, list[str]]:
    """Each model's files, under the name of the first."""
    groups: dict[str, list[str]] = {}
    for name in sorted(names):
        groups.setdefault(_unsplit(name), []).append(name)
    return {shards[0]: shards for shards in groups.values()}


def quant_of(name: str) -> str:
    """The last quantisation in a relative path, in capitals, or ""."""
    found = _QUANT.findall(name)
    return _canonical(found[-1]) if found else ""


def without_quant(name: str) -> str:
    """What is common to one model's file names at every quantisation."""
    return re.sub(r"[\W_]", "", _QUANT.sub("", _unsplit(name)).lower())


def best_quant(names: Sequence[str], preference: Sequence[str]) -> list[str]:
    """The names at the most preferred quantisation. Unlisted ones rank last, by their bits."""

    def rank(name: str) -> tuple[int, int, str, bool]:
        quant = quant_of(name).removeprefix("UD-")
        place = preference.index(quant) if quant in preference else len(preference)
        bits = re.search(r"\d", quant)
        return place, -int(bits[0]) if bits else 0, quant, quant != quant_of(name)

    best = min(map(rank, names), default=None)
    return [name for name in names if rank(name) == best]


def with_quant(names: Sequence[str], wanted: str) -> list[str]:
    """The names that the text after a colon selects: a quantisation, or a file's name."""
    quant, file = _canonical(wanted), _unsplit(wanted).lower().removesuffix(".gguf") + ".gguf"
    return (
        [name for name in names if quant_of(name) == quant]
        or [name for name in names if quant_of(name) == f"UD-{quant}"]
        or [name for name in names if _unsplit(name).lower() == file]
        or [name for name in names if _unsplit(name).lower().endswith(f"/{file}")]
    )


def unknown_quant(place: str, wanted: str, names: Iterable[str]) -> ModelNotFoundError:
    choices = ", ".join(sorted({quant_of(name) or name for name in names}))
    return ModelNotFoundError(f"{place} has no {wanted!r}. After the colon, put one of: {choices}.")


def _canonical(quant: str) -> str:
    return re.sub(r"^FP(?=16|32)", "F", quant.upper())


def _unsplit(name: str) -> str:
    shard = SHARD_NAME.fullmatch(name)
    return shard["stem"] + shard["suffix"] if shard else name

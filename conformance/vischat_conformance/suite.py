"""A folder of goldens: its manifest, and the files that the manifest vouches for."""

import hashlib
import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from vischat_conformance.backend import Clip, Medium
from vischat_conformance.cases import Case, Turn
from vischat_conformance.deviations import known_deviations
from vischat_conformance.errors import ConformanceError
from vischat_conformance.golden import Golden
from vischat_conformance.model_facts import read_tokens
from vischat_conformance.pairs import PAIRS, write_pair
from vischat_conformance.pairs.former import former_pair
from vischat_conformance.pairs.lora import write_loras
from vischat_conformance.pictures import open_medium

FORMAT_VERSION = 3
MANIFEST = "manifest.json"
PLAIN_NAME = re.compile(r"\w[\w.-]*")


@dataclass(frozen=True)
class PairEntry:
    summary: str
    projector: str
    weights: str  # "float", "packed" (quantised, can be held exactly) or "lossy"
    decoder_sha256: str
    mmproj_sha256: str
    decoder: str = ""  # paths of a user's files; a seeded pair has none
    mmproj: str = ""


def built_in_folder() -> Path:
    package = Path(__file__).resolve().parent
    in_wheel = package / "golden"
    return in_wheel if in_wheel.is_dir() else package.parent.parent / "golden"


def shards(path: Path) -> list[Path]:
    """The file, or all the parts of a split GGUF."""
    split = re.fullmatch(r"(.*)-00001-of-(\d{5})\.gguf", path.name)
    if not split:
        return [path]
    numbers = range(1, int(split[2]) + 1)
    return [path.with_name(f"{split[1]}-{n:05}-of-{split[2]}.gguf") for n in numbers]


def sha256(path: Path) -> str:
    digest = hashlib.sha256()
    for shard in shards(path):
        with shard.open("rb") as file:
            while block := file.read(1 << 20):
                digest.update(block)
    return digest.hexdigest()


def golden_file(case: Case, deviations: Sequence[str] = ()) -> str:
    return f"{case.id}.{'+'.join(deviations)}.npz" if deviations else f"{case.id}.npz"


def view_file(digest: str) -> str:
    return f"views/{digest}.png"


def matches(case_id: str, pattern: str) -> bool:
    """A pattern is a glob over `pair/case`, or over the pair alone."""
    return fnmatchcase(case_id, pattern if "/" in pattern else f"{pattern}/*")


def select_cases(cases: Iterable[Case], patterns: Sequence[str], quick: bool = False) -> list[Case]:
    cases = [case for case in cases if case.quick or not quick]
    for pattern in patterns:
        if not any(matches(case.id, pattern) for case in cases):
            raise ConformanceError(
                f"No {'quick ' * quick}case matches {pattern!r}, so nothing would be checked. "
                "`vischat-conformance list` shows the pairs and cases."
            )
    return [c for c in cases if any(matches(c.id, p) for p in patterns or ["*"])]


def read_versioned_json(path: Path, remedy: str, newest: int) -> dict[str, Any]:
    try:
        data = json.loads(path.read_text(encoding="utf-8-sig"))
        newer = data["format"] > newest
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise ConformanceError(f"{path} cannot be read ({error}). {remedy}") from error
    if newer:
        raise ConformanceError(
            f"{path} has format {data['format']}, and this version reads up to "
            f"{newest}. Upgrade mlx-vischat."
        )
    return data


def require_own_folder(path: Path, keys: Iterable[str], content: str, newest: int) -> None:
    """`path` is the index of a folder to write in. Others give their files such names too."""
    folder = path.parent
    if not folder.is_dir() or not any(folder.iterdir()):
        return
    refusal = f"{folder} holds files that are not {content}; name a new folder."
    try:
        index = json.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise ConformanceError(refusal) from error
    if not isinstance(index, dict) or not index.keys() >= {"format", *keys}:
        raise ConformanceError(refusal)
    read_versioned_json(path, "Name a new folder.", newest)  # a newer one's is not ours either


class Suite:
    """A folder of goldens, with its `pairs` and `cases`. `Suite()` is the built-in set.

    `models` is where to find a user's pair that has moved. Every method raises ConformanceError
    for a file that is missing or whose hash is not the manifest's.
    """

    def __init__(self, folder: str | Path | None = None, models: str | Path | None = None) -> None:
        self.folder = built_in_folder() if folder is None else Path(folder)
        self.models = None if models is None else Path(models)
        self._spellings = cache(self._read_spellings)
        path, remedy = self.folder / MANIFEST, "Give a folder that `dump` wrote."
        manifest = read_versioned_json(path, remedy, FORMAT_VERSION)
        try:
            self.reference = {str(key): value for key, value in manifest["reference"].items()}
            self.hashes: dict[str, str] = dict(manifest["files"])
            self._views = {file: names.split() for file, names in manifest.get("views", {}).items()}
            self.pairs = {name: PairEntry(**entry) for name, entry in manifest["pairs"].items()}
            self.cases = [self._read_case(entry) for entry in manifest["cases"]]
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise ConformanceError(f"{path} is malformed ({error!r}). {remedy}") from error

    def _read_case(self, entry: dict[str, Any]) -> Case:
        turns = tuple(Turn(turn["text"], tuple(turn["pictures"])) for turn in entry["turns"])
        fields = {**entry, "turns": turns}
        sole = fields.pop("deviation", "")  # format 1 has at most one
        fields["deviations"] = (sole,) if sole else tuple(entry.get("deviations", ()))
        known_deviations(fields["deviations"])
        fields["lora"] = tuple(map(float, entry.get("lora", ())))
        case = Case(**fields)
        # These become paths, and a folder of goldens may come from someone else.
        for name in (case.pair, case.name, *case.pictures):
            if not PLAIN_NAME.fullmatch(name):
                raise ValueError(f"{name!r} is not a plain file name")
        if case.pair not in self.pairs or not turns:
            raise ValueError(f"{case.id} has no pair or no turn")
        return case

    def select(self, patterns: Sequence[str] = (), *, quick: bool = False) -> list[Case]:
        """The cases that match any pattern, or all; with `quick`, only the quick ones."""
        return select_cases(self.cases, patterns, quick)

    def case(self, case_id: str) -> Case:
        """The first case that matches."""
        return self.select([case_id])[0]

    def golden(self, case: Case, deviations: Iterable[str] = ()) -> Golden:
        """The case's arrays, for a backend that follows these deviations."""
        declared = set(deviations)
        undone = tuple(name for name in case.deviations if name in declared)
        file = golden_file(case, undone)
        with np.load(self._verified(file), allow_pickle=False) as arrays:
            views = (self._verified(view_file(digest)) for digest in self.view_digests(file))
            pictures = (self.folder / "pictures" / name for name in case.pictures)
            return Golden(
                dict(arrays),
                undone,
                tuple(views),
                case.turns[0].text,
                () if case.has_video or case.has_sound else tuple(pictures),
                partial(self._spellings, case.pair),
            )

    def _read_spellings(self, pair: str) -> list[bytes]:
        try:
            with TemporaryDirectory() as scratch:
                return read_tokens(self.pair_files(pair, Path(scratch))[0])[0]
        except ConformanceError:  # `check` can judge results without the user's files
            return []

    def view_digests(self, file: str) -> list[str]:
        return self._views.get(file, [])

    def picture(self, name: str) -> Path:
        """The path of one of a case's pictures."""
        return self._verified(f"pictures/{name}")

    def medium(self, name: str) -> Medium:
        """One of a case's pictures, or the clip that the name stands for."""
        medium = open_medium(self.picture(name))
        if isinstance(medium, Clip):
            return Clip(tuple(self.picture(frame.name) for frame in medium.frames), medium.times)
        return medium

    def pair_files(self, name: str, scratch: Path) -> tuple[Path, Path]:
        """The decoder and mmproj, checked by hash. A seeded pair is built in `scratch`."""
        entry = self.pairs[name]
        if entry.decoder:
            decoder, mmproj = (self._locate(path) for path in (entry.decoder, entry.mmproj))
            remedy = "Give the folder of the files that were dumped with --models, or dump again."
        elif name in PAIRS:
            decoder, mmproj = write_pair(PAIRS[name], scratch)
            if sha256(decoder) != entry.decoder_sha256:
                decoder, mmproj = write_pair(former_pair(PAIRS[name]), scratch)
            remedy = "The seeded pair has changed since these goldens were made; dump again."
        else:
            raise ConformanceError(f"This version cannot build the pair {name}; dump again.")
        _verify(decoder, entry.decoder_sha256, remedy)
        _verify(mmproj, entry.mmproj_sha256, remedy)
        return decoder, mmproj

    def lora_files(self, case: Case, scratch: Path) -> list[tuple[Path, float]]:
        """The case's LoRA files, built in `scratch`, each with its scale."""
        if case.lora and case.pair not in PAIRS:
            raise ConformanceError(f"This version cannot build the LoRA of {case.id}; dump again.")
        return write_loras(PAIRS[case.pair], case.lora, scratch) if case.lora else []

    def _locate(self, recorded: str) -> Path:
        path = Path(recorded).expanduser()
        return self.models / path.name if self.models else path

    def _verified(self, name: str) -> Path:
        path = self.folder / name
        _verify(path, self.hashes.get(name), "Reinstall the suite, or dump these goldens again.")
        return path


def _verify(path: Path, expected: str | None, remedy: str) -> None:
    try:
        actual = sha256(path)
    except OSError as error:
        raise ConformanceError(f"{path} cannot be read ({error.strerror}). {remedy}") from error
    if actual != expected:
        raise ConformanceError(f"{path} does not have the hash in the manifest. {remedy}")

"""The way in for other languages: cases go out as files, and results come back as .npy."""

import json
import os
import shutil
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from vischat_conformance.backend import Clip
from vischat_conformance.cases import Case
from vischat_conformance.deviations import known_deviations
from vischat_conformance.errors import ConformanceError
from vischat_conformance.golden import Golden
from vischat_conformance.hf import NoLayoutError, write_checkpoint
from vischat_conformance.judge import judge
from vischat_conformance.outcome import Check, Stage
from vischat_conformance.results import read_results
from vischat_conformance.suite import (
    MANIFEST,
    Suite,
    matches,
    read_versioned_json,
    require_own_folder,
    sha256,
)
from vischat_conformance.tolerances import Limits

CASE_LIST = "cases.json"
FORMAT_VERSION = 1
EARLIER_RESULTS = "earlier-results"


def export(
    suite: Suite,
    cases: Sequence[Case],
    deviations: frozenset[str],
    folder: Path,
    checkpoints: bool = False,
) -> None:
    """Write the cases into `folder`, and set aside any results of an earlier export.

    With `checkpoints`, each pair that has a Hugging Face layout here is also written in it.
    """
    listing: dict[str, Any] = {
        "format": FORMAT_VERSION,
        "manifest_sha256": sha256(suite.folder / MANIFEST),
        "deviations": sorted(deviations),
        "cases": [],
    }
    require_own_folder(folder / CASE_LIST, listing, "an export", FORMAT_VERSION)
    folder.mkdir(parents=True, exist_ok=True)
    if not (folder / CASE_LIST).exists():
        _write_listing(listing, folder)  # so that an export that was interrupted can be repeated
    _set_results_aside(folder)
    pairs = {}
    for name in dict.fromkeys(case.pair for case in cases):
        models = suite.pair_files(name, folder / "pairs")
        decoder, mmproj = (_path_from(folder, path) for path in models)
        pairs[name] = {"decoder": decoder, "mmproj": mmproj}
        if checkpoints:
            with suppress(NoLayoutError):
                write_checkpoint(*models, folder / "checkpoints" / name)
                pairs[name]["checkpoint"] = f"checkpoints/{name}"
    entries = []
    for case in cases:
        golden = suite.golden(case, deviations)
        files = [*map(suite.picture, case.pictures), *golden.view_files]
        for medium in map(suite.medium, case.pictures):
            files += medium.frames if isinstance(medium, Clip) else ()
        for file in files:
            (folder / file.parent.name).mkdir(exist_ok=True)
            shutil.copyfile(file, folder / file.parent.name / file.name)
        entries.append({"id": case.id, **pairs[case.pair], **_export_case(case, golden, folder)})
        if lora := suite.lora_files(case, folder / "pairs"):
            entries[-1]["lora"] = [{"file": _path_from(folder, p), "scale": s} for p, s in lora]
    _write_listing(listing | {"cases": entries}, folder)


def _set_results_aside(folder: Path) -> None:
    """Left where they are, they would pass for those of a program that has since broken."""
    for file in list(folder.glob("results/*/*/*.npy")):
        kept = folder / EARLIER_RESULTS / file.relative_to(folder / "results")
        kept.parent.mkdir(parents=True, exist_ok=True)
        file.replace(kept)


def _path_from(folder: Path, file: Path) -> str:
    # A linked file keeps its name, by which the other parts of a split GGUF are found.
    real = file.parent.resolve() / file.name
    try:
        return Path(os.path.relpath(real, folder.resolve())).as_posix()
    except ValueError:  # on another drive
        return real.as_posix()


def _write_listing(listing: dict[str, Any], folder: Path) -> None:
    (folder / CASE_LIST).write_text(json.dumps(listing, indent=1) + "\n", encoding="utf-8")


def _export_case(case: Case, golden: Golden, folder: Path) -> dict[str, Any]:
    (folder / "results" / case.id).mkdir(parents=True, exist_ok=True)
    rows = f"golden_rows/{case.id}.npy" if golden.has_all_rows else None
    if rows:
        (folder / rows).parent.mkdir(parents=True, exist_ok=True)
        np.save(folder / rows, golden["rows"])
    # All later turns go out as one, which a program may feed whole or cut at `turn_starts`.
    turns = {"tokens": case.turns[:1], "second_tokens": case.turns[1:]}
    return {
        "min_tokens": case.min_tokens,
        "max_tokens": case.max_tokens,
        "turns": [
            {
                "text": "".join(turn.text for turn in joined),
                "pictures": [f"pictures/{name}" for turn in joined for name in turn.pictures],
                "tokens": golden[tokens].tolist(),
            }
            for tokens, joined in turns.items()
            if joined
        ],
        "turn_starts": golden["turn_starts"].tolist() if "turn_starts" in golden else [],
        "step_tokens": golden["step_tokens"].tolist(),
        "golden_spans": golden["spans"].tolist(),
        "golden_pixels": [f"views/{file.name}" for file in golden.view_files],
        "golden_rows": rows,
        "results": f"results/{case.id}",
    }


@dataclass(frozen=True)
class Export:
    folder: Path
    cases: list[Case]
    deviations: frozenset[str]

    def select(self, suite: Suite, patterns: Sequence[str], quick: bool = False) -> list[Case]:
        cases = [case for case in suite.select(patterns, quick=quick) if case in self.cases]
        for pattern in patterns:
            if not any(matches(case.id, pattern) for case in cases):
                raise ConformanceError(
                    f"No case that was exported to {self.folder} matches {pattern!r}, so it would "
                    "not be checked. Export it, or leave it out."
                )
        return cases

    def examine(
        self, case: Case, golden: Golden, limits: Limits, stages: Collection[Stage]
    ) -> Sequence[Check]:
        return judge(read_results(self.folder / "results" / case.id), golden, limits, stages)

    def describe(self) -> str:
        """What the backend wrote about itself, if anything."""
        note = self.folder / "results" / "backend.txt"
        text = note.read_text("utf-8-sig", errors="replace") if note.is_file() else ""
        return " ".join(text.split())[:300] or f"the results in {self.folder}"


def read_export(folder: Path, suite: Suite) -> Export:
    path, remedy = folder / CASE_LIST, "Give a folder that `export` wrote."
    listing = read_versioned_json(path, remedy, FORMAT_VERSION)
    by_id = {case.id: case for case in suite.cases}
    try:
        deviations = known_deviations(listing["deviations"])
        # A later release adds goldens, which changes the manifest but not the exported cases.
        if listing.get("manifest_sha256") != sha256(suite.folder / MANIFEST) and not all(
            entry["id"] in by_id and _is_export_of(entry, suite, by_id[entry["id"]], deviations)
            for entry in listing["cases"]
        ):
            raise ConformanceError(
                f"{folder} was exported from other goldens than {suite.folder}. "
                "Give the same --golden as to `export`, or export again."
            )
        return Export(folder, [by_id[entry["id"]] for entry in listing["cases"]], deviations)
    except (KeyError, TypeError) as error:
        raise ConformanceError(f"{path} is malformed ({error!r}). {remedy}") from error


def _is_export_of(
    entry: dict[str, Any], suite: Suite, case: Case, deviations: frozenset[str]
) -> bool:
    golden = suite.golden(case, deviations)
    given = entry["turns"][0]["tokens"], entry["step_tokens"], entry["golden_spans"]
    return given == tuple(golden[name].tolist() for name in ("tokens", "step_tokens", "spans"))

"""Makes a folder of goldens with llama.cpp."""

import json
import re
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from itertools import combinations, groupby
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from vischat_conformance import deviations, pictures, sounds
from vischat_conformance.backend import MEDIA_MARKER
from vischat_conformance.cases import FORMATS, Case, own_cases
from vischat_conformance.errors import ConformanceError
from vischat_conformance.model_facts import read_mmproj
from vischat_conformance.pairs import PAIRS, PairSpec, build_pair, write_pair
from vischat_conformance.pairs.lora import write_loras
from vischat_conformance.recording import (
    VIEW_PREFIX,
    Arrays,
    keep_samples,
    record,
    record_decoys,
    shorten,
)
from vischat_conformance.samples import pixel_digest
from vischat_conformance.suite import (
    FORMAT_VERSION,
    MANIFEST,
    PairEntry,
    Suite,
    golden_file,
    require_own_folder,
    select_cases,
    sha256,
    view_file,
)

if TYPE_CHECKING:
    from vischat_conformance.adapters.llama_cpp import LlamaCpp, LlamaPair

STEPS = 4
DEFAULT_QUESTION = "Describe this image in one sentence."
OMNI_MARKERS = ("<|vision_bos|>", "<|vision_eos|>")
FLOAT_TYPES = {"F32", "F16", "BF16"}
PACKED_TYPES = {"Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q4_K", "Q5_K"}

Progress = Callable[[str], None]


@dataclass
class Draft:
    """Goldens being written in a scratch folder, which reach their target only when whole."""

    reference: "LlamaCpp"
    scratch: Path
    pairs: dict[str, PairEntry] = field(default_factory=dict)
    cases: list[Case] = field(default_factory=list)
    views: dict[str, str] = field(default_factory=dict)  # golden file -> its views' digests

    @property
    def folder(self) -> Path:
        return self.scratch / "golden"

    @property
    def pictures(self) -> Path:
        return self.folder / "pictures"

    def save(self, case: Case, golden: Arrays, undone: Sequence[str]) -> None:
        for name in ("rows", "logits", "step_logits", "second_logits"):
            if name in golden and not np.isfinite(golden[name]).all():
                raise ConformanceError(f"llama.cpp gave non-finite {name} for {case.id}.")
        file = golden_file(case, undone)
        views = [name for name in golden if name.startswith(VIEW_PREFIX)]
        if views:
            self.views[file] = " ".join(self._save_view(golden[name]) for name in views)
        (self.folder / file).parent.mkdir(exist_ok=True)
        arrays = {name: array for name, array in golden.items() if name not in views}
        # Only a long case has enough positions and flat pixels to be worth compressing.
        save = np.savez_compressed if case.reply else np.savez
        save(self.folder / file, allow_pickle=False, **arrays)
        if not undone:
            self.cases.append(case)

    def keep(self, suite: Suite, cases: Sequence[Case]) -> None:
        """Take over the goldens that `suite` has of these cases, unchanged."""
        for case in cases:
            if case not in suite.cases:
                continue
            self.cases.append(case)
            self.pairs[case.pair] = suite.pairs[case.pair]
            for file in (golden_file(case, undone) for undone in _subsets(case.deviations)):
                if digests := suite.view_digests(file):
                    self.views[file] = " ".join(digests)
                for name in (file, *map(view_file, digests)):
                    (self.folder / name).parent.mkdir(exist_ok=True)
                    shutil.copyfile(suite.folder / name, self.folder / name)

    def _save_view(self, pixels: np.ndarray) -> str:
        digest = pixel_digest(pixels)
        path = self.folder / view_file(digest)
        if not path.exists():
            path.parent.mkdir(exist_ok=True)
            Image.fromarray(pixels).save(path)
        return digest

    def write_manifest(self) -> None:
        files = sorted(path for path in self.folder.rglob("*") if path.is_file())
        manifest = {
            "format": FORMAT_VERSION,
            "reference": self.reference.settings(),
            "pairs": {name: asdict(entry) for name, entry in self.pairs.items()},
            "cases": [asdict(case) for case in self.cases],
            "views": dict(sorted(self.views.items())),
            "files": {path.relative_to(self.folder).as_posix(): sha256(path) for path in files},
        }
        text = json.dumps(manifest, indent=1, ensure_ascii=False) + "\n"
        (self.folder / MANIFEST).write_text(text, encoding="utf-8", newline="\n")


@contextmanager
def _drafting(target: Path) -> Iterator[Draft]:
    keys = ("reference", "pairs", "cases", "files")
    require_own_folder(target / MANIFEST, keys, "goldens", FORMAT_VERSION)
    try:
        from vischat_conformance.adapters.llama_cpp import LlamaCpp
    except ImportError as error:
        raise ConformanceError(
            f"`dump` needs llama.cpp ({error}). In a clone, run: pip install '.[reference]'"
        ) from error
    target.mkdir(parents=True, exist_ok=True)
    # Beside the target, since an F32 twin may not fit in the system's temporary folder.
    with TemporaryDirectory(prefix=".dump-", dir=target.parent) as scratch:
        draft = Draft(LlamaCpp(), Path(scratch))
        draft.pictures.mkdir(parents=True)
        yield draft
        draft.write_manifest()
        shutil.copytree(draft.folder, target, dirs_exist_ok=True)


def weight_class(types: frozenset[str]) -> str:
    if types <= FLOAT_TYPES:
        return "float"
    return "packed" if types <= FLOAT_TYPES | PACKED_TYPES else "lossy"


def dump_built_in(target: Path, progress: Progress, patterns: Sequence[str] = ()) -> None:
    """With `patterns`, only the cases that match are made, and those in `target` are kept."""
    with _drafting(target) as draft:
        # Its chat cases need Jinja, which comes with llama.cpp and which nothing else needs.
        from vischat_conformance.built_in import built_in_cases

        cases = [case for spec in PAIRS.values() for case in built_in_cases(spec)]
        chosen = select_cases(cases, patterns)
        if patterns and (target / MANIFEST).exists():
            draft.keep(Suite(target), [case for case in cases if case not in chosen])
        pictures.write_built_in(draft.pictures)
        sounds.write_built_in(draft.pictures)
        for name, own in groupby(chosen, lambda case: case.pair):
            progress(name)
            _dump_seeded(draft, PAIRS[name], list(own))
        draft.cases = [case for case in cases if case in draft.cases]
        draft.pairs = {name: draft.pairs[name] for name in PAIRS if name in draft.pairs}


def _dump_seeded(draft: Draft, spec: PairSpec, cases: Sequence[Case]) -> None:
    draft.pairs[spec.name] = PairEntry(
        spec.summary,
        spec.tower.projector,
        weight_class(spec.tensor_types),
        *map(sha256, build_pair(spec.name, draft.scratch)),
    )
    twin = build_pair(spec.name, draft.scratch, twin=True)
    for case in cases:
        lora = write_loras(spec, case.lora, draft.scratch)
        pair = draft.reference.load(*twin, case.min_tokens, case.max_tokens, lora)
        for undone in _subsets(case.deviations):
            golden = _record(draft, pair, case, STEPS, undone)
            if case.reply:
                golden = shorten(golden)
            elif case.pictures and not (undone or case.has_video or case.has_sound):
                picture = draft.pictures / case.pictures[0]
                golden |= record_decoys(pair, golden, picture, draft.scratch)
            draft.save(case, golden, undone)


def _subsets(names: Sequence[str]) -> list[tuple[str, ...]]:
    return [subset for size in range(len(names) + 1) for subset in combinations(names, size)]


def _record(
    draft: Draft, pair: "LlamaPair", case: Case, steps: int, undone: Sequence[str]
) -> Arrays:
    """llama.cpp's numbers, for input that undoes the deviations in `undone`."""
    folder = draft.pictures
    if deviations.QWEN2VL_EPSILON in undone:
        # On text, qwen2 is the same network, and llama.cpp does read its epsilon.
        spec = PAIRS[case.pair]
        as_text = replace(spec, decoder=replace(spec.decoder, arch="qwen2", sections=()))
        pair = draft.reference.load(*write_pair(as_text, draft.scratch / "qwen2"), None, None)
    if deviations.EXIF_ORIENTATION in undone or deviations.ALPHA_ON_WHITE in undone:
        folder = draft.scratch
        for name in case.pictures:
            pictures.write_plain(draft.pictures / name, folder / name)
    if deviations.GEMMA3_STRETCH in undone:
        source, folder, side = folder, draft.scratch, pair.facts.image_size
        for name in case.pictures:
            square = pictures.open_rgb(source / name).resize(
                (side, side), Image.Resampling.BILINEAR
            )
            square.save(folder / name, "PNG")
    if deviations.GEMMA3_BLANK_LINES in undone:
        spaced = f"\n\n{MEDIA_MARKER}\n\n"
        turns = (replace(turn, text=turn.text.replace(MEDIA_MARKER, spaced)) for turn in case.turns)
        case = replace(case, turns=tuple(turns))
    if deviations.SMOLVLM_SPACE in undone:
        (turn,), spaced = case.turns, deviations.SPACED_PICTURE
        text = turn.text.replace(spaced, spaced.replace(" ", ""))
        case = replace(case, turns=(replace(turn, text=text),))
    markers = OMNI_MARKERS if deviations.OMNI_MARKERS in undone else ()
    return record(pair, case, folder, steps, markers)


@dataclass(frozen=True)
class OwnPair:
    decoder: Path
    mmproj: Path
    pictures: Sequence[Path]
    question: str = DEFAULT_QUESTION
    max_tokens: int | None = None
    steps: int = STEPS
    twin: bool = True  # run on F32 copies, as llama.cpp rounds activations for other types
    samples: bool = False


def dump_own(target: Path, own: OwnPair, progress: Progress) -> None:
    facts = read_mmproj(own.mmproj)
    if facts.projector not in FORMATS:
        raise ConformanceError(
            f"{own.mmproj} has the projector {facts.projector!r}; "
            f"the suite knows the prompts of {', '.join(FORMATS)}."
        )
    with _drafting(target) as draft:
        names = _copy_pictures(own.pictures, draft.pictures)
        name, files = _plain_name(own.decoder.stem), [own.decoder, own.mmproj]
        types = draft.reference.tensor_types(own.decoder) | draft.reference.tensor_types(own.mmproj)
        # Without the twin, the goldens themselves carry the noise of quantised activations.
        weights = weight_class(types) if own.twin or types <= FLOAT_TYPES else "lossy"
        hashes, paths = [sha256(file) for file in files], [_portable(file) for file in files]
        draft.pairs[name] = PairEntry(own.decoder.name, facts.projector, weights, *hashes, *paths)
        if own.twin and types != {"F32"}:
            progress("F32 copies")
            files = [draft.scratch / "decoder.gguf", draft.scratch / "mmproj.gguf"]
            draft.reference.dequantise(own.decoder, files[0])
            draft.reference.dequantise(own.mmproj, files[1])
        pair = draft.reference.load(files[0], files[1], None, own.max_tokens)
        cut = keep_samples if own.samples else dict
        for case in own_cases(name, facts.projector, names, own.question, own.max_tokens):
            progress(case.id)
            for undone in _subsets(case.deviations):
                draft.save(case, cut(_record(draft, pair, case, own.steps, undone)), undone)


def _copy_pictures(sources: Sequence[Path], folder: Path) -> list[str]:
    # The number keeps apart two pictures of one name, and a picture from the other cases.
    names = [f"{n}-{_plain_name(source.stem)}.png" for n, source in enumerate(sources, 1)]
    for source, name in zip(sources, names, strict=True):
        pictures.write_plain(source, folder / name)
    return names


def _plain_name(text: str) -> str:
    return re.sub(r"^\W|[^\w.-]", "_", text, flags=re.ASCII)


def _portable(path: Path) -> str:
    """Absolute, with ~ for the home folder, so that shared goldens do not name their maker."""
    absolute, home = path.absolute(), Path.home()
    if absolute.is_relative_to(home):
        return f"~/{absolute.relative_to(home).as_posix()}"
    return str(absolute)

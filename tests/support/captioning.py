"""Folders of small pictures, and caption runs with a scripted model."""

import csv
import json
from pathlib import Path

import numpy as np
from PIL import Image

from mlx_vischat.caption.generate import Answer, Described, finished
from mlx_vischat.caption.outputs.targets import Outputs
from mlx_vischat.caption.plan import RunPlan
from mlx_vischat.caption.run import run_plan
from mlx_vischat.caption.settings import RunSettings
from mlx_vischat.caption.wording import Wording
from mlx_vischat.media.files import included_extensions
from mlx_vischat.walk import Shard


def make_pictures(folder: Path, *names: str) -> list[Path]:
    """Noise pictures that differ in content and shape."""
    for seed, name in enumerate(names):
        random = np.random.default_rng(seed)
        coarse = Image.fromarray(random.integers(0, 256, (3, 3, 3), np.uint8))
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        coarse.resize(tuple(random.integers(24, 90, 2))).save(folder / name)
    return [folder / name for name in names]


def snapshot(folder: Path) -> dict[str, bytes]:
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def rows_of(path) -> list[dict]:
    """The rows of a JSONL or CSV file."""
    if Path(path).suffix == ".jsonl":
        return [json.loads(line) for line in Path(path).read_text().splitlines()]
    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


class ScriptedModel:
    """Says "About NAME." unless `replies` holds a text, flag or error for that file name."""

    def __init__(self, replies=None):
        self.asked, self.prompts = [], []
        self._replies = replies or {}

    def reply_to(self, subject):
        return self._replies.get(subject.path.name, {"text": f"About {subject.name}."})

    def start(self, *paths, wording=None, shard="1/1", include=(), model=True, **options):
        wording = wording or Wording()

        def describe(subjects):
            for subject in subjects:
                self.asked.append(subject.path.name)
                self.prompts.append(wording.prompt_for(subject))
                if "error" in (reply := self.reply_to(subject)):
                    yield Described(subject, error=reply["error"])
                else:
                    yield finished(wording, subject, [Answer(**reply)])

        settings = RunSettings(
            tuple if model else None,
            wording=wording,
            shard=Shard.parse(shard),
            restart=options.pop("restart", False),
            redo=options.pop("redo", None),
            extensions=included_extensions(include),
            outputs=Outputs(**options),
        )
        return run_plan(RunPlan(paths, settings), describe)

    def run(self, *paths, **options):
        return {result.path.name: result for result in self.start(*paths, **options)}


def run(replies=None, **options):
    return ScriptedModel(replies).run(".", **options)


def put(name, text):
    Path(name).write_text(text)


def edit(name, old, new):
    assert old in Path(name).read_text()
    put(name, Path(name).read_text().replace(old, new))


def text(name):
    return Path(name).read_text().strip()


def texts(table):
    return {row["file_name"]: row["text"] for row in rows_of(table)}

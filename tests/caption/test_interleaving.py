"""Runs, kills, second runs, edits, renames and changes of output, in any order.

Every text is made of words that occur nowhere else: P7 is a person's, and M7 is a model's.
"""

import csv
import itertools
import json
import os
import re
import shutil
import tempfile
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from mlx_vischat.caption.outputs.xmp import read_property, with_text
from mlx_vischat.caption.wording import Wording
from support.captioning import ScriptedModel, make_pictures, rows_of

FORMS = ("txt", "xmp", "jsonl", "csv")
PICTURES = st.integers(0, 2)


class Model(ScriptedModel):
    def __init__(self, word, numbers, fails):
        super().__init__()
        self._word, self._numbers, self._fails = word, numbers, fails

    def reply_to(self, subject):
        if self._fails and not self.asked[1:]:
            return {"error": "broken"}
        return {"text": f"{self._word}n{next(self._numbers)}."}


@dataclass
class Running:
    results: object
    job: str
    has_failed: bool = False


class Folder(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.top = Path(tempfile.mkdtemp())
        self.folder = self.top / "photos"
        self.names = ["a", "b", "c"]
        make_pictures(self.folder, *(f"{name}.png" for name in self.names))
        self.numbers, self.running = itertools.count(), []
        self.typed = {}  # (picture, form) -> the word that a person last typed there
        self.doomed = set()  # words that an overwrite began after
        self.unfinished = set()  # overwrites that a rerun only resumes
        # The journal finds a renamed picture by its text, and this model never repeats a reply.
        self.edited, self.renamed = set(), set()

    def teardown(self):
        for run in self.running:
            run.results.close()
        shutil.rmtree(self.top)

    @rule(
        existing=st.sampled_from(["skip", "overwrite", "append", "append", "prepend"]),
        prompt=st.sampled_from("12"),
        forms=st.sets(st.sampled_from(FORMS), min_size=1),
        fails=st.booleans(),
        steps=st.sampled_from([1, 2, 9, 9]),
    )
    def start(self, existing, prompt, forms, fails, steps):
        job = f"M{existing}{prompt}"
        if existing == "overwrite":
            # A rerun begins anew only in outputs and pictures that it has not seen before.
            for (picture, form), word in self.typed.items():
                if form in forms and (job, picture, form) not in self.unfinished:
                    self.doomed.add(word)
            self.unfinished |= set(itertools.product([job], range(3), forms))
        results = Model(job, self.numbers, fails).start(
            self.folder,
            wording=Wording(prompt=prompt),
            existing=existing,
            extension=".txt" if "txt" in forms else None,
            xmp="xmp" in forms,
            **{form: self.folder / f"c.{form}" for form in forms & {"jsonl", "csv"}},
        )
        self.running.append(Running(results, job))
        self.advance(-1, steps)

    @precondition(lambda self: self.running)
    @rule(which=st.integers(0, 3), steps=st.sampled_from([1, 9]))
    def advance(self, which, steps):
        run = self.running[which % len(self.running)]
        with mock.patch.object(os, "fsync"):
            results = list(itertools.islice(run.results, steps))
        run.has_failed |= any(result.error for result in results)
        if len(results) < steps:
            self.running.remove(run)
            if not run.has_failed:
                self.unfinished = {place for place in self.unfinished if place[0] != run.job}

    @precondition(lambda self: self.running)
    @rule(which=st.integers(0, 3), moment=st.integers(0, 9))
    def kill(self, which, moment):
        """The disk is copied just before or after a write, and put back once the run is over."""
        run, moments = self.running.pop(which % len(self.running)), itertools.count()
        copy, swap = self.top / "killed", Path.replace

        def tick(*_):
            if next(moments) == moment:
                shutil.copytree(self.folder, copy)

        def replace(source, target):
            swap(source, target)
            tick()

        with mock.patch.object(os, "fsync", tick), mock.patch.object(Path, "replace", replace):
            if next(run.results, None) is None and not copy.exists() and not run.has_failed:
                self.unfinished = {place for place in self.unfinished if place[0] != run.job}
            run.results.close()
        if copy.exists():
            shutil.rmtree(self.folder)
            copy.rename(self.folder)

    @rule(picture=PICTURES, form=st.sampled_from(FORMS), keep=st.booleans())
    def edit(self, picture, form, keep):
        self.edited |= {picture} if keep else set()
        word = self.typed[picture, form] = f"P{next(self.numbers)}."
        self.write(picture, form, f"{self.read(picture, form) * keep} {word}".strip())

    @rule(picture=PICTURES, back=st.booleans())
    def rename(self, picture, back):
        old = self.names[picture]
        self.renamed.add(picture)
        self.unfinished = {place for place in self.unfinished if place[1] != picture}
        new = self.names[picture] = "abc"[picture] + ("" if back else str(next(self.numbers)))
        for ending in (".png", ".txt", ".png.xmp"):
            if (self.folder / f"{old}{ending}").exists():
                (self.folder / f"{old}{ending}").rename(self.folder / f"{new}{ending}")
        for form in ("jsonl", "csv"):
            with self.rows(form) as rows:
                for row in rows:
                    if row["file_name"] == f"{old}.png":
                        row["file_name"] = f"{new}.png"

    @invariant()
    def no_persons_text_is_lost(self):
        for (picture, form), word in self.typed.items():
            assert word in self.doomed or word in self.read(picture, form).split()

    @invariant()
    def no_addition_lands_twice(self):
        for picture, form in itertools.product({0, 1, 2} - (self.edited & self.renamed), FORMS):
            jobs = Counter(re.findall(r"(M\w+)n\d", text := self.read(picture, form)))
            assert max(jobs.values(), default=0) <= 1, text

    def read(self, picture, form):
        name = self.names[picture]
        path = self.folder / {"txt": f"{name}.txt", "xmp": f"{name}.png.xmp"}.get(form, f"c.{form}")
        if not path.exists():
            return ""
        if form == "xmp":
            return "".join(read_property(path.read_bytes(), "description", ""))
        if form == "txt":
            return path.read_text().strip()
        (text,) = [r["text"] for r in rows_of(path) if r["file_name"] == f"{name}.png"] or [""]
        return text

    def write(self, picture, form, text):
        name = self.names[picture]
        if form == "txt":
            (self.folder / f"{name}.txt").write_text(text)
        elif form == "xmp":
            (self.folder / f"{name}.png.xmp").write_bytes(with_text(b"", "description", text, ""))
        else:
            with self.rows(form) as rows:
                rows[:] = [row for row in rows if row["file_name"] != f"{name}.png"]
                rows.append({"file_name": f"{name}.png", "text": text})

    @contextmanager
    def rows(self, form):
        path = self.folder / f"c.{form}"
        yield (rows := rows_of(path) if path.exists() else [])
        with path.open("w", newline="") as file:
            if form == "jsonl":
                file.writelines(json.dumps(row) + "\n" for row in rows)
            else:
                writer = csv.DictWriter(file, ["file_name", "text", "text_flag"])
                writer.writeheader()
                writer.writerows(rows)


class TestFolder(Folder.TestCase):
    settings = settings(max_examples=25, stateful_step_count=25)


@pytest.mark.slow
class TestFolderAtLength(Folder.TestCase):
    # A failure is shown as it was found, since shrinking one takes many minutes.
    settings = settings(max_examples=250, stateful_step_count=40, phases=[Phase.generate])

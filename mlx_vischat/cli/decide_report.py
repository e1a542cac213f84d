"""What `vischat decide` prints: a row for each file, as soon as it is decided."""

from __future__ import annotations

import csv
import io
import json
import os
import stat
import sys
from collections.abc import Sequence
from pathlib import Path

from rich.cells import cell_len

from mlx_vischat.cli.output import printable
from mlx_vischat.decision.run import Result
from mlx_vischat.decision.schema import Field
from mlx_vischat.text.files import guard_cell

_WIDEST_COLUMN = 60


class TableReport:
    def __init__(self, fields: Sequence[Field], files: Sequence[Path]) -> None:
        self._fields = fields
        columns = [["file", *map(str, files)]]
        columns += [[one.name, *(_cell(label, 1) for label in one.labels)] for one in fields]
        self._widths = [min(_WIDEST_COLUMN, max(map(cell_len, texts))) for texts in columns]
        self._print([texts[0] for texts in columns])

    def add(self, path: Path, result: Result) -> None:
        self._print([str(path), *(_cell(*_answer(one, result)) for one in self._fields)])

    def _print(self, cells: Sequence[str]) -> None:
        texts = (printable(cell).replace("\n", " ").replace("\t", " ") for cell in cells)
        columns = zip(texts, self._widths, strict=True)
        print("  ".join(text + " " * (width - cell_len(text)) for text, width in columns).rstrip())


class JsonlReport:
    def __init__(self, fields: Sequence[Field], files: Sequence[Path]) -> None:
        """JSON Lines has no header."""

    def add(self, path: Path, result: Result) -> None:
        print(json.dumps({"path": str(path), **result}))


class CsvReport:
    """UTF-8; a file gets the mark that Excel needs. Numbers stay numbers, and text stays text."""

    def __init__(self, fields: Sequence[Field], files: Sequence[Path]) -> None:
        self._fields = fields
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
        if _output_starts_a_file():
            sys.stdout.write("\ufeff")
        header = ["path"]
        for title in (one.name + ending for one in fields for ending in ("", "_probability")):
            while title in header:
                title += "_"
            header.append(title)
        self._print([guard_cell(title) for title in header])

    def add(self, path: Path, result: Result) -> None:
        cells = [guard_cell(str(path))]
        for one in self._fields:
            label, probability = _answer(one, result)
            cells += [
                guard_cell(label) if one.kind == "enum" else label,
                f"{probability:.6f}",
            ]
        self._print(cells)

    def _print(self, cells: Sequence[str]) -> None:
        shown = map(printable, cells) if sys.stdout.isatty() else cells
        csv.writer(sys.stdout, quoting=csv.QUOTE_ALL).writerow(shown)


REPORTS: dict[str, type[TableReport | JsonlReport | CsvReport]] = {
    "table": TableReport,
    "jsonl": JsonlReport,
    "csv": CsvReport,
}


def _output_starts_a_file() -> bool:
    try:
        status = os.fstat(sys.stdout.fileno())
    except OSError:  # a stream in memory
        return False
    return stat.S_ISREG(status.st_mode) and not status.st_size


def _answer(field: Field, result: Result) -> tuple[str, float]:
    answer = result["fields"][field.name]
    return field.label_of(answer["value"]), answer["probability"]


def _cell(label: str, probability: float) -> str:
    return f"{label} ({probability:.2f})"

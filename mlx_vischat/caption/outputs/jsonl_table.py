"""A JSONL file of captions. Saved as metadata.jsonl, it makes a Hugging Face imagefolder."""

import json
import re
from typing import Any

from mlx_vischat.caption.columns import NAME_COLUMN, Column, find_title
from mlx_vischat.caption.outputs.store import decode_output
from mlx_vischat.caption.outputs.tables import Row, TableStore
from mlx_vischat.errors import OutputError

_DECODER = json.JSONDecoder(strict=False)  # A person may type a tab into a string.
_BETWEEN_VALUES = re.compile(r"\s*[{,:]?\s*")


class JsonlTable(TableStore[str]):
    """Each row is kept as its line, and a change is spliced in, so no number is rewritten."""

    def _parse(self, data: bytes) -> list[Row[str]]:
        self._keys: dict[str, Any] = {}
        rows = []
        for number, line in enumerate(decode_output(data, self.path).split("\n"), 1):
            if not (line := line.strip()):
                continue
            try:
                values = _DECODER.decode(line)
            except (ValueError, RecursionError):
                raise self._refuse(number, "not JSON") from None
            name = _value(values, NAME_COLUMN) if isinstance(values, dict) else None
            if not isinstance(name, str):
                raise self._refuse(number, f"no '{NAME_COLUMN}' in this row")
            rows.append(Row(name, line))
            self._keys |= values
        return rows

    def _format(self) -> str:
        return "".join(f"{row.content}\n" for row in self._rows)

    def _new_row(self, name: str) -> Row[str]:
        return Row(name, _dumps({self._spelled(NAME_COLUMN): name}))

    def _spelled(self, key: str) -> str:
        """The key as other rows spell it, such as `Text` for `text`."""
        index = find_title(keys := list(self._keys), key)
        return key if index is None else keys[index]

    def _get(self, row: Row[str], column: Column) -> str:
        value = _value(_DECODER.decode(row.content), column.name)
        if column == self._text and not isinstance(value, str | None):
            raise OutputError(
                f"{self.path}: '{column.name}' of {row.name} is not text. Use another --column."
            )
        return column.from_json(value)

    def _set(self, row: Row[str], column: Column, text: str) -> None:
        line, value = row.content, _dumps(column.to_json(text))
        spans = _value_spans(line)
        if (span := _value(spans, column.name)) is None:
            row.content = f"{line[:-1].rstrip()}, {_dumps(self._spelled(column.name))}: {value}}}"
        else:
            row.content = line[: span[0]] + value + line[span[1] :]


def _value(values: dict[str, Any], key: str) -> Any:
    if key in values:
        return values[key]
    index = find_title(list(values), key)
    return None if index is None else list(values.values())[index]


def _value_spans(line: str) -> dict[str, tuple[int, int]]:
    """Where each value of a JSON object starts and ends."""

    def next_start(position: int) -> int:
        gap = _BETWEEN_VALUES.match(line, position)
        return gap.end() if gap else position

    spans, end = {}, 0
    while line[start := next_start(end)] != "}":
        key, end = _DECODER.raw_decode(line, start)
        _, end = _DECODER.raw_decode(line, start := next_start(end))
        spans[key] = start, end
    return spans


def _dumps(value: object) -> str:
    text = json.dumps(value, ensure_ascii=False)
    # Some readers take these for line ends.
    return re.sub("[\x85\u2028\u2029]", lambda match: f"\\u{ord(match[0]):04x}", text)

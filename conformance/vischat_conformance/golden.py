"""One case's arrays from llama.cpp."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from vischat_conformance import samples
from vischat_conformance.backend import VIEW_TOKEN, Part, View, to_parts


def span_bounds(tokens: np.ndarray, spans: np.ndarray) -> list[tuple[int, int]]:
    """Where each view's rows start and stop in the prompt."""
    bounds, extra = [], 0
    for place, count in zip(np.flatnonzero(tokens == VIEW_TOKEN), spans[:, 0], strict=False):
        bounds.append((int(place + extra), int(place + extra + count)))
        extra += count - 1
    return bounds


@dataclass(frozen=True)
class Golden:
    """llama.cpp's results for one case, by name. docs/conformance-goldens.md lists the arrays."""

    arrays: Mapping[str, np.ndarray]
    deviations: tuple[str, ...] = ()  # those that are undone in it
    view_files: tuple[Path, ...] = ()  # each view as llama.cpp resized it, named by its digest
    # These only explain a failure.
    text: str = ""  # of the first turn
    picture_files: tuple[Path, ...] = ()
    spellings: Callable[[], Sequence[bytes]] = tuple  # each token's bytes, if they can be had

    def __getitem__(self, name: str) -> np.ndarray:
        return self.arrays[name]

    def __contains__(self, name: str) -> bool:
        return name in self.arrays

    @property
    def deviation(self) -> str:
        return "+".join(self.deviations)

    @property
    def is_sound(self) -> bool:
        return "features" in self

    @property
    def has_all_rows(self) -> bool:
        return "rows" in self and "row_index" not in self

    def has_pixels(self, views: Sequence[np.ndarray | None]) -> bool:
        """Whether these are llama.cpp's pixels to the last level, as far as the golden can tell."""
        given = [np.asarray(view) for view in views if view is not None]
        if [view.shape for view in given] != [(h, w, 3) for w, h in self["view_sizes"].tolist()]:
            return False
        if self.view_files:
            return [*map(samples.pixel_digest, given)] == [file.stem for file in self.view_files]
        return np.array_equal([samples.pixel_lattice(view) for view in given], self["pixels"])

    def turn_tokens(self) -> list[list[int]]:
        """Each turn's ids."""
        turns = [self["tokens"]]
        if "second_tokens" in self:
            turns += np.split(self["second_tokens"], self.arrays.get("turn_starts", ()))
        return [tokens.tolist() for tokens in turns]

    def group_ends(self) -> np.ndarray:
        """The further tokens that end a group, when they are fed two and three at a time.

        The first group is the prompt's last token and the first further one.
        """
        steps = np.arange(len(self["step_tokens"]))
        return steps[np.isin(steps % 5, (0, 3))]

    def batch_steps(self) -> np.ndarray:
        """[passes, 2]: the further token that each of two sequences gets in each pass."""
        steps = len(self["step_tokens"])
        return np.arange(steps - steps // 2)[:, None] + [0, steps // 2]

    def views(self) -> list[View]:
        """Every view of every turn. Where only samples were kept, the rows are zeros."""
        counts = self["spans"][:, 0]
        if not len(counts):
            return []
        rows = self["rows"]
        if not self.has_all_rows:
            rows = np.zeros((counts.sum(), rows.shape[1]), np.float32)
        return [
            View(rows[stop - count : stop], (int(x), int(y)), is_sound=self.is_sound)
            for stop, (count, x, y) in zip(counts.cumsum(), self["spans"], strict=True)
        ]

    def parts(self) -> list[Part]:
        """The first turn, with llama.cpp's rows."""
        tokens = self["tokens"].tolist()
        return to_parts(tokens, self.views()[: tokens.count(VIEW_TOKEN)])

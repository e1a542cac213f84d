"""What a run shows: its progress, its result and a plot of its losses."""

from __future__ import annotations

import sys
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean

import numpy as np
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from mlx_vischat.atomic import replacing, writing

_SMOOTHED_STEPS = 10
_LOG_EVERY_SECONDS = 30


@dataclass(frozen=True)
class Losses:
    """Cross-entropy for each token of the answers, in nats."""

    training: tuple[float, ...] = ()
    """Each step's."""
    held_out: tuple[tuple[int, float], ...] = ()
    """(steps done, loss), from before the first step on."""

    @property
    def step(self) -> int:
        return len(self.training)

    @property
    def best(self) -> tuple[int, float]:
        """The entry of `held_out` whose adapter is kept."""
        return min(self.held_out[1:], key=lambda entry: entry[1], default=(0, np.inf))

    def smoothed(self, step: int) -> float:
        """The mean training loss of the few steps up to this one."""
        return fmean(self.training[max(0, step - _SMOOTHED_STEPS) : step])

    def __str__(self) -> str:
        return f"loss {self.smoothed(self.step):.3f}, held out {self.held_out[-1][1]:.3f}"


@dataclass(frozen=True)
class Comparison:
    """A held-out example's own answer, and the model's without the adapter and with it."""

    name: str
    wanted: str
    before: str
    after: str


@dataclass(frozen=True)
class TuneResult:
    """The adapter's `path`, the `plot` of the `losses`, and a few `comparisons`. Print it."""

    path: Path
    plot: Path
    losses: Losses
    comparisons: list[Comparison]

    def __str__(self) -> str:
        lines = []
        for texts in map(asdict, self.comparisons):
            lines.append(texts.pop("name"))
            lines += [
                f"  {label + ':':7} {' '.join(text.split())}" for label, text in texts.items()
            ]
        step, loss = self.losses.best
        return "\n".join(lines) + (
            f"\nThe held-out loss went from {self.losses.held_out[0][1]:.3f} to {loss:.3f}, at "
            f"step {step:,} of {self.losses.step:,}.\nAdapter: {self.path}\nPlot: {self.plot}"
        )


class Bar:
    """On standard error: a bar for each stage on a terminal, and a line now and then in a log."""

    def __init__(self, is_shown: bool) -> None:
        self._logs = is_shown and not sys.stderr.isatty()
        self._bar = Progress(
            TextColumn("{task.description}"),
            BarColumn(),
            MofNCompleteColumn(),
            TimeRemainingColumn(elapsed_when_finished=True),
            TextColumn("{task.fields[status]}"),
            console=Console(stderr=True),
            speed_estimate_period=600,
            redirect_stdout=False,
            disable=self._logs or not is_shown,
        )

    def start(self, stage: str, total: int | None, done: int = 0) -> None:
        self._bar.start()
        self._stage, self._total, self._logged = stage, total, -np.inf
        self._task = self._bar.add_task(stage, total=total, completed=done, status="")

    def update(self, done: int, status: str = "") -> None:
        self._bar.update(self._task, completed=done, status=status)
        is_due = done == self._total or time.monotonic() - self._logged >= _LOG_EVERY_SECONDS
        if self._logs and is_due:
            self._logged = time.monotonic()
            count = f"{done:,}/{self._total:,}" if self._total else f"{done:,}"
            print(f"{self._stage} {count} {status}".strip(), file=sys.stderr)

    def close(self) -> None:
        self._bar.live.stop()


def write_plot(path: Path, losses: Losses) -> None:
    """Both losses against the step, as SVG."""
    steps, (best_step, best) = losses.step, losses.best
    training = [(step, losses.smoothed(step)) for step in range(1, steps + 1)]
    top = max(loss for _, loss in [*training, *losses.held_out]) * 1.05 or 1

    def at(step: float, loss: float) -> tuple[float, float]:
        return round(60 + 550 * step / steps, 1), round(320 - 270 * loss / top, 1)

    def line(points: list[tuple[float, float]], colour: str, width: int = 2) -> str:
        placed = " ".join("{},{}".format(*at(*point)) for point in points)
        return f'<polyline points="{placed}" fill="none" stroke="{colour}" stroke-width="{width}"/>'

    def text(x: float, y: float, words: str, anchor: str = "middle", colour: str = "#333") -> str:
        return f'<text x="{x}" y="{y}" text-anchor="{anchor}" fill="{colour}">{words}</text>'

    marks = []
    for share in np.linspace(0, 1, 5).tolist():
        loss, step = share * top, round(share * steps)
        marks += [line([(0, loss), (steps, loss)], "#ddd", 1), text(at(step, 0)[0], 338, f"{step}")]
        marks.append(text(52, at(0, loss)[1] + 4, f"{loss:.2f}", "end"))
    marks += [
        line([*training], "#1f6fb2"),
        line([*losses.held_out], "#c8500a"),
        '<circle cx="{}" cy="{}" r="5" fill="#c8500a"/>'.format(*at(best_step, best)),
        text(335, 360, "step"),
        text(60, 28, f"training loss (mean of {_SMOOTHED_STEPS} steps)", "start", "#1f6fb2"),
        text(610, 28, f"held-out loss (kept: {best:.3f} at step {best_step})", "end", "#c8500a"),
    ]
    with writing(path), replacing(path) as file:
        file.write(
            b'<svg xmlns="http://www.w3.org/2000/svg" width="640" height="372" font-size="13" '
            b'font-family="sans-serif"><rect width="640" height="372" fill="white"/>\n'
        )
        file.write("\n".join([*marks, "</svg>\n"]).encode())

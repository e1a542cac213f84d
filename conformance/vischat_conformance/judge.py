"""Compares one case's results with its golden, stage by stage."""

from collections.abc import Callable, Collection
from dataclasses import replace

import numpy as np

from vischat_conformance import diagnosis, judge_inputs, samples, tracing
from vischat_conformance.errors import BadResult
from vischat_conformance.golden import Golden
from vischat_conformance.outcome import Check, ErrorMap, Stage, Status, failure
from vischat_conformance.places import place_of, split_by_view
from vischat_conformance.results import Results
from vischat_conformance.tolerances import Limits, after_resizing, logit_errors, row_errors

COPIED = (
    "these rows equal llama.cpp's to the last bit, which no other runtime does by chance: "
    "check that they are not the golden rows copied back"
)


def judge(
    results: Results, golden: Golden, limits: Limits, stages: Collection[Stage] = tuple(Stage)
) -> tuple[Check, ...]:
    """A check for each of `stages` that the golden covers, even after an earlier one failed."""
    numbers = _Numbers(results, golden, limits)
    applies: dict[Stage, tuple[bool, Callable[[], Check]]] = {
        Stage.TOKENS: (True, lambda: judge_inputs.tokens(results, golden)),
        Stage.GEOMETRY: ("rows" in golden, lambda: judge_inputs.geometry(results, golden)),
        Stage.FRONT_END: (golden.is_sound, lambda: judge_inputs.front_end(results, golden)),
        Stage.POSITIONS: (True, lambda: judge_inputs.positions(results, golden)),
        Stage.TOWER: (numbers.had_golden_pixels, numbers.tower),
        Stage.ROWS: ("rows" in golden, numbers.rows),
        Stage.DECODER: (golden.has_all_rows, numbers.decoder),
        Stage.END_TO_END: (True, numbers.end_to_end),
        Stage.STEPS: (True, numbers.steps),
        Stage.SECOND_TURN: ("second_tokens" in golden, numbers.second_turn),
    }
    checks = []
    for stage, (covered, compare) in applies.items():
        try:
            if covered and stage in stages:
                with np.errstate(all="ignore"):
                    checks.append(compare())
        except BadResult as problem:
            checks.append(failure(stage, str(problem), layer=numbers.first_layer(stage)[0]))
    return tuple(checks)


class _Numbers:
    """The stages that compare rows and logits."""

    def __init__(self, results: Results, golden: Golden, limits: Limits) -> None:
        self.results, self.golden, self.limits = results, golden, limits
        self.had_golden_pixels = "rows" in golden and results.mentions("golden_pixels_rows")
        pixels = [results.arrays.get(f"pixels_{view}") for view in range(len(golden["spans"]))]
        self.own_pixels_differ = (
            "is_video" not in golden
            and any(view is not None for view in pixels)
            and not golden.has_pixels(pixels)
        )
        # Whether the session was fed rows that come from llama.cpp's pixels.
        self.fed_exact_pixels = "golden_pixels_rows" in results.arrays or not self.own_pixels_differ

    def first_layer(self, stage: Stage) -> tuple[str, str]:
        """Where the stage's run first diverges, and why. A layer is blamed only for right input."""
        results, golden, limit = self.results, self.golden, self.limits.rows
        traced_tower = Stage.TOWER if self.had_golden_pixels else Stage.ROWS
        if stage == traced_tower and self.fed_exact_pixels:
            return tracing.first_tower_layer(results, golden, limit), ""
        if stage == Stage.DECODER or (
            stage == Stage.END_TO_END and not golden.has_all_rows and self._fed_right_rows()
        ):
            return tracing.first_decoder_layer(results, golden, limit)
        return "", ""

    def _fed_right_rows(self) -> bool:
        if "rows" not in self.golden:
            return True
        try:
            name = "golden_pixels_rows" if self.had_golden_pixels else "rows"
            return bool(np.nanmax(self._row_errors(name)) <= self.limits.rows)
        except BadResult:
            return False

    def tower(self) -> Check:
        return self._rows(Stage.TOWER, "golden_pixels_rows", self.limits.rows)

    def rows(self) -> Check:
        limits = after_resizing(self.limits) if self.own_pixels_differ else self.limits
        return self._rows(Stage.ROWS, "rows", limits.rows)

    def _row_errors(self, name: str) -> np.ndarray:
        """Each row's error; NaN for a row of which the golden keeps nothing."""
        golden, want = self.golden, self.golden["rows"]
        got = self.results.shaped(name, (int(golden["spans"][:, 0].sum()), want.shape[1]))
        errors = np.full(len(got), np.nan)
        if "row_sketches" in golden:
            errors = samples.sketch_errors(got, golden["row_sketches"])
        index = golden.arrays.get("row_index", np.arange(len(got)))
        errors[index] = row_errors(got[index], want)
        return errors

    def _rows(self, stage: Stage, name: str, limit: float) -> Check:
        golden, got = self.golden, self.results.get(name)
        try:
            errors = self._row_errors(name)
        except BadResult as problem:
            return failure(stage, str(problem), cause=diagnosis.width_cause(got, golden))
        worst = int(np.nanargmax(errors))
        check = Check(stage, error=float(errors[worst]), limit=limit)
        if errors[worst] <= limit:
            return replace(check, warning=COPIED) if np.array_equal(got, golden["rows"]) else check
        return replace(
            check,
            status=Status.FAILED,
            message=f"row {worst} ({place_of(golden, worst)}) is {errors[worst]:.2%} off, limit "
            f"{limit:.1%}; median {np.nanmedian(errors):.2%}, "
            f"{(errors > limit).sum()} of {(~np.isnan(errors)).sum()} rows over",
            layer=self.first_layer(stage)[0],
            cause=diagnosis.rows_cause(got, golden, limit),
            maps=tuple(
                ErrorMap(f"view {view}", self._backdrop(view), cells)
                for view, cells in enumerate(split_by_view(golden, errors))
                if not golden.is_sound
            ),
        )

    def _backdrop(self, view: int) -> np.ndarray:
        try:
            return judge_inputs.view_pixels(self.results, self.golden, view).astype(np.uint8)
        except BadResult:
            return samples.from_lattice(
                self.golden["pixels"][view], *self.golden["view_sizes"][view]
            )

    def decoder(self) -> Check:
        return self._logits(Stage.DECODER, "golden_rows_logits", "logits")

    def end_to_end(self) -> Check:
        return self._logits(Stage.END_TO_END, "logits", "logits")

    def steps(self) -> Check:
        golden = self.golden
        check = self._logits(Stage.STEPS, "step_logits", "step_logits")
        for name, steps, way in (
            ("grouped_logits", golden.group_ends(), "fed two or three at a time"),
            ("batch_logits", golden.batch_steps(), "fed in a batch with other sequences"),
        ):
            if check.status == Status.PASSED and self.results.mentions(name):
                other = self._logits(Stage.STEPS, name, "step_logits", steps)
                if other.status != Status.PASSED:
                    message = f"further tokens are right one by one, but not {way}: "
                    return replace(other, message=message + other.message)
                check = max(check, other, key=lambda each: each.error or 0)
        return check

    def second_turn(self) -> Check:
        tokens = judge_inputs.tokens(self.results, self.golden, "second_tokens")
        if tokens.status != Status.PASSED:
            return replace(tokens, stage=Stage.SECOND_TURN)
        return self._logits(Stage.SECOND_TURN, "second_logits", "second_logits")

    def _logits(
        self, stage: Stage, name: str, golden_name: str, steps: np.ndarray | None = None
    ) -> Check:
        """`steps` are the further tokens that the result is for, if not all."""
        golden, chosen = self.golden, ... if steps is None else steps
        want = golden[golden_name][chosen]
        exact = stage == Stage.DECODER or self.fed_exact_pixels
        limit = (self.limits if exact else after_resizing(self.limits)).logits
        vocabulary = int(golden["vocabulary"])
        index, stds = golden.arrays.get("logit_index", np.arange(vocabulary)), None
        if stage == Stage.STEPS and "step_logit_index" in golden:
            index, stds = golden["step_logit_index"], golden["step_logit_stds"][chosen]
        got = self.results.shaped(name, (*want.shape[:-1], vocabulary))[..., index]
        errors = logit_errors(got, want, stds)
        check = Check(stage, error=float(errors.max()), limit=limit)
        if errors.max() <= limit:
            return check

        worst = np.unravel_index(errors.argmax(), errors.shape)
        level = (got - want).mean(axis=-1)[worst[:-1]]  # log-probabilities lie lower by a constant
        message = (
            f"the logit of token {index[worst[-1]]} is {got[worst] - level:.4g}, "
            f"not {want[worst]:.4g}: "
            f"{errors.max():.2%} of the logits' standard deviation, limit {limit:.1%}; "
            f"rms {np.sqrt((errors**2).mean()):.2%}"
        )
        if stage == Stage.STEPS and steps is None:
            first = int((errors.max(axis=1) > limit).argmax())
            row = len(golden["positions"]) + first
            message += f"; wrong from further token {first + 1} of {len(errors)}, in row {row}"
        layer, cause = self.first_layer(stage)
        if stage == Stage.DECODER:
            cause = diagnosis.decoy_cause(got, golden) or cause
        cause = diagnosis.logits_cause(got, want, limit) or cause
        return replace(check, status=Status.FAILED, message=message, layer=layer, cause=cause)

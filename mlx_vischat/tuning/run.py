"""A training run: hold some examples out, train, keep the best adapter, and be resumable."""

from __future__ import annotations

import json
import math
import os
import shutil
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import asdict, dataclass
from functools import partial
from numbers import Real
from pathlib import Path
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import numpy as np
from filelock import FileLock, Timeout
from mlx.utils import tree_flatten, tree_map, tree_unflatten

from mlx_vischat.api.pair import Pair
from mlx_vischat.atomic import check_writable, digest, replacing, writing
from mlx_vischat.caption.wording import Wording
from mlx_vischat.decoder.lora import attached, read_deltas, targets
from mlx_vischat.engine.events import Failed, Finished
from mlx_vischat.engine.params import SamplingParams
from mlx_vischat.engine.requests import GenerateRequest
from mlx_vischat.errors import (
    InvalidInputError,
    OutputError,
    VischatError,
    require_count,
    require_type,
)
from mlx_vischat.kernels.device import dtype_name, reporting_exhaustion, require_own_process
from mlx_vischat.tuning.examples import Example, require_enough, shared_wording
from mlx_vischat.tuning.report import Bar, Comparison, Losses, TuneResult, write_plot
from mlx_vischat.tuning.samples import Sample, Samples, require_files
from mlx_vischat.tuning.trainer import ALPHA_PER_RANK, Trainer
from mlx_vischat.walk import fingerprint
from mlx_vischat.weights.adapter import Adapter, write_adapter
from mlx_vischat.weights.loader import Weights, weight_bytes

DEFAULT_RANK, DEFAULT_LAYERS, DEFAULT_LEARNING_RATE = 16, 16, 4e-4
_MOST_RANK = 1024
_STATE_VERSION = 1
_FEWEST_STEPS, _FEWEST_EPOCHS = 60, 2
_HELD_OUT_SHARE, _MOST_HELD_OUT, _COMPARED = 0.1, 50, 3
# The held-out loss is checked this often in a run, or more often in a long one.
_CHECKS, _MOST_STEPS_UNCHECKED = 6, 200
_WARM_UP_STEPS = 5
# Small gradients would vanish in float16. This is halved whenever one overflows.
_FLOAT16_LOSS_SCALE = 1024.0


def tune(
    pair: Pair,
    examples: Iterable[Any],
    output: str | os.PathLike[str],
    *,
    system: str = "",
    epochs: int | None = None,
    rank: int = DEFAULT_RANK,
    layers: int = DEFAULT_LAYERS,
    learning_rate: float = DEFAULT_LEARNING_RATE,
    seed: int = 0,
    overwrite: bool = False,
    progress: bool = True,
) -> TuneResult:
    """Train a LoRA adapter for the pair's decoder, and write it to `output`. The pair is unchanged.

    An example is (picture, question, answer), with any `images` of `Pair.ask` for the picture, or a
    list of messages as `Pair.complete` takes them. A tenth are held out, and `output` is the
    adapter that did best on those. After Ctrl-C it is usable, and the same call resumes the run.

    Raises InvalidInputError, ImageError, ContextOverflowError, MemoryLimitError, or OutputError if
    `output` exists and `overwrite` is not set.
    """
    require_type("pair", pair, Pair)
    require_type("system", system, str)
    if isinstance(examples, str | bytes | Mapping) or not isinstance(examples, Iterable):
        raise InvalidInputError(
            f"examples is a {type(examples).__name__}. Give a list of (picture, question, answer)."
        )
    settings = Settings(epochs, rank, layers, learning_rate, seed)
    read = (Example.of(f"examples[{i}]", one, system) for i, one in enumerate(examples))
    given = list(read) if isinstance(examples, Sequence) else read
    return train(pair, given, Output(output, overwrite), settings, None, progress)


@dataclass(frozen=True)
class Settings:
    epochs: int | None
    rank: int
    layers: int
    learning_rate: float
    seed: int

    def __post_init__(self) -> None:
        require_count("epochs", 1 if self.epochs is None else self.epochs)
        require_count("layers", self.layers)
        require_count("seed", self.seed, 0)
        if require_count("rank", self.rank) > _MOST_RANK:
            raise InvalidInputError(f"rank is {self.rank}. Give at most {_MOST_RANK}.")
        if not (isinstance(rate := self.learning_rate, Real) and 0 < rate < math.inf):
            raise InvalidInputError(f"The learning rate is {rate!r}. Give a number such as 2e-4.")


class Output:
    """The adapter's path, and the hidden folder beside it that an unfinished run keeps."""

    def __init__(self, path: str | os.PathLike[str], overwrite: bool) -> None:
        self.path, self._overwrite = Path(path).expanduser(), overwrite
        if self.path.is_dir():
            raise OutputError(f"{self.path} is a folder. Name a file, such as style.gguf.")
        self.folder = self.path.with_name(f".{self.path.name}.tuning")
        self.state = self.folder / "state.safetensors"
        self.plot = self.path.with_suffix(".loss.svg")
        check_writable(self.path)
        self.check(None)

    def check(self, run: str | None) -> None:
        """Only an unfinished run's own adapter is replaced unasked. None stands for any run."""
        if not self.path.exists():
            return
        try:
            made_by = Adapter(self.path).note("run")
        except VischatError:
            raise OutputError(
                f"{self.path} exists and is not an adapter, so it is left as it is. "
                "Name another file."
            ) from None
        if not (self._overwrite or (self.state.exists() and run in (None, made_by))):
            cause = ", from a run with other examples or settings" * self.state.exists()
            raise OutputError(
                f"{self.path} exists{cause}. Name another file, or replace it with --overwrite "
                "(overwrite=True in Python)."
            )

    @contextmanager
    def working(self) -> Iterator[None]:
        """The folder is removed when the run ends well, or has put nothing in it."""
        with writing(self.folder):
            self.folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.folder / "lock")
        try:
            lock.acquire(blocking=False)
        except Timeout:
            raise OutputError(f"Another run is training {self.path}. Name another file.") from None
        try:
            yield
            shutil.rmtree(self.folder)
        finally:
            (self.folder / "lock").unlink(missing_ok=True)
            lock.release()
            with suppress(OSError):
                self.folder.rmdir()


def train(
    pair: Pair,
    examples: Iterable[Example],
    output: Output,
    settings: Settings,
    wording: Wording | None,
    progress: bool = True,
) -> TuneResult:
    """The adapter records `wording`, or else the question that all examples share."""
    require_own_process()
    total = None
    if isinstance(examples, Sequence):
        require_enough(examples)
        require_files(examples)
        total = len(examples)
    if pair.model.adapters:
        raise InvalidInputError("The model has an adapter already. Load it without lora=.")
    embedder = pair.media_embedder
    tower = weight_bytes(embedder.file, embedder.kernels) if embedder else 0
    trainer = Trainer(pair.model, settings.rank, settings.layers, settings.seed, tower)
    with output.working(), closing(Bar(progress)) as bar, reporting_exhaustion():
        samples = Samples(pair, output.folder)
        made: list[list[Sample]] = []
        bar.start("Reading", total)
        for own in map(samples.make, examples):
            for sample in own:
                trainer.plan(len(sample), len(sample) - sample.rows[0], sample.example.name)
            made.append(own)
            bar.update(len(made))
        require_enough(made)
        wording = wording or shared_wording([own[0].example for own in made])
        run = _Run(pair, trainer, samples, *_split(made), output, settings, wording)
        run.train(bar)
        losses = run.state.losses
        write_plot(output.plot, losses)
        result = TuneResult(output.path, output.plot, losses, run.compare())
    if losses.best[1] >= losses.held_out[0][1]:
        warnings.warn(
            "Training never lowered the held-out loss, so the adapter may do harm. Give more "
            "examples, or more consistent ones, or lower the learning rate.",
            stacklevel=3,
        )
    return result


def _split(made: list[list[Sample]]) -> tuple[list[Sample], list[Sample]]:
    """Those to train on and those held out, in an order that depends on their content alone.

    Examples with the same pictures, or the same text, stay together unless they are all there is.
    """
    made.sort(key=lambda own: own[-1].digest)
    alike: dict[object, list[Sample]] = defaultdict(list)
    for own in made:
        alike[own[0].example.media or own[-1].digest] += own
    groups = sorted(alike.values() if len(alike) > 1 else made, key=len)
    count = min(math.ceil(_HELD_OUT_SHARE * len(groups)), _MOST_HELD_OUT)
    return [s for own in groups[count:] for s in own], [s for own in groups[:count] for s in own]


class _State(NamedTuple):
    """All that a run has reached. It is replaced in one assignment, for Ctrl-C's sake."""

    losses: Losses
    loss_scale: float
    arrays: dict[str, mx.array]
    """The factors and the optimizer's state."""


class _Run:
    def __init__(
        self,
        pair: Pair,
        trainer: Trainer,
        samples: Samples,
        training: list[Sample],
        held_out: list[Sample],
        output: Output,
        settings: Settings,
        wording: Wording | None,
    ) -> None:
        self._pair, self._trainer, self._samples, self._output = pair, trainer, samples, output
        self._training, self._held_out, self._settings = training, held_out, settings
        count, rate = len(training), settings.learning_rate
        self._steps = count * (settings.epochs or max(_FEWEST_EPOCHS, -(-_FEWEST_STEPS // count)))
        self._interval = min(math.ceil(self._steps / _CHECKS), _MOST_STEPS_UNCHECKED)
        decay = optim.cosine_decay(rate, self._steps, rate / 10)
        self._optimizer = optim.AdamW(
            lambda step: decay(step) * mx.minimum((step + 1) / _WARM_UP_STEPS, 1),
            bias_correction=True,
        )
        content = [[sample.digest for sample in part] for part in (training, held_out)]
        self._key = digest(
            repr((_STATE_VERSION, fingerprint(pair.model.file.paths), settings, content))
        )
        self._notes = {"run": self._key}
        if wording is not None:
            named = {name: getattr(wording, name) for name in ("preset", "prompt", "system")}
            self._notes |= {name: text for name, text in named.items() if text}
        output.check(self._key)
        is_half = trainer.decoder.kernels.dtype == mx.float16
        self.state = self._saved() or _State(Losses(), _FLOAT16_LOSS_SCALE if is_half else 1.0, {})

    def train(self, bar: Bar) -> None:
        bar.start("Training", self._steps, self.state.losses.step)
        try:
            if not self.state.losses.held_out:
                self._evaluate()
            while (step := self.state.losses.step) < self._steps:
                epoch, place = divmod(step, len(self._training))
                random = np.random.default_rng([self._settings.seed, epoch])
                self._step(self._training[random.permutation(len(self._training))[place]])
                if (step + 1) % self._interval == 0 or step + 1 == self._steps:
                    self._evaluate()
                bar.update(step + 1, str(self.state.losses))
        except KeyboardInterrupt:
            if self.state.losses.step:
                self._save(adapter=self.state.losses.best[0] == 0)
            raise

    def _step(self, sample: Sample) -> None:
        factors, state = self._trainer.factors, self.state
        prompt, scale = self._samples.prompt(sample), state.loss_scale
        while True:
            scaled, gradients = nn.value_and_grad(factors, self._scaled_loss)(prompt, sample, scale)
            gradients, norm = optim.clip_grad_norm(
                tree_map(partial(mx.multiply, 1 / scale), gradients), 1.0
            )
            mx.eval(scaled, norm, gradients)
            self._require_finite(loss := scaled.item() / scale, "loss", sample.example.name)
            if math.isfinite(norm.item()) or scale == 1:
                break
            scale /= 2
        self._require_finite(norm.item(), "gradient", sample.example.name)
        self._optimizer.update(factors, gradients)
        trees = {"factors": factors.parameters(), "optimizer": self._optimizer.state}
        mx.eval(trees)
        losses = Losses((*state.losses.training, loss), state.losses.held_out)
        self.state = _State(losses, scale, dict(tree_flatten(trees)))

    def _scaled_loss(self, prompt: Any, sample: Sample, scale: float) -> mx.array:
        return self._trainer.loss(prompt, sample.rows, sample.targets) * scale

    def _evaluate(self) -> None:
        passes = ((self._samples.prompt(s), s.rows, s.targets) for s in self._held_out)
        self._require_finite(loss := self._trainer.evaluate(passes), "loss", "a held-out example")
        before = self.state.losses
        losses = Losses(before.training, (*before.held_out, (before.step, loss)))
        reached = self.state._replace(losses=losses)
        if losses.step and losses.best[0] == losses.step:
            self._save(adapter=True)
        self.state = reached
        if losses.step:
            self._save(adapter=False)

    def _require_finite(self, value: float, what: str, name: str) -> None:
        if math.isfinite(value):
            return
        losses, dtype = self.state.losses, self._trainer.decoder.kernels.dtype
        wider = (
            ""
            if dtype == mx.float32
            else f"overflows {dtype_name(dtype)} (try --dtype float32) or "
        )
        cause = f"Nothing has been trained yet, so the model {wider}has damaged weights."
        if losses.step:
            cause = f"Training {wider}has diverged (lower --learning-rate)."
        kept = f" {self._output.path} holds step {losses.best[0]}." if losses.best[0] else ""
        raise VischatError(
            f"The {what} is {value} on {name}, after {losses.step} steps. {cause}{kept}"
        )

    def _save(self, adapter: bool) -> None:
        output, state = self._output, self.state
        about = json.dumps({"losses": asdict(state.losses), "loss_scale": state.loss_scale})
        with writing(output.path):
            if adapter:
                output.check(self._key)
                factors: dict[str, Any] = {
                    name: tuple(np.asarray(state.arrays[f"factors.{side}.{i}"]) for side in "ab")
                    for i, name in enumerate(self._trainer.factors.names)
                }
                alpha = ALPHA_PER_RANK * self._settings.rank
                architecture = self._pair.model.file.architecture
                write_adapter(output.path, architecture, alpha, factors, self._notes)
            with replacing(output.state) as file:
                mx.save_safetensors(file, state.arrays, {"run": self._key, "state": about})

    def _saved(self) -> _State | None:
        """The state that this run left, if its adapter is still there too."""
        try:
            loaded: Any = mx.load(str(self._output.state), return_metadata=True)
            arrays, about = loaded
            mx.eval(arrays)
            if not about["run"] == Adapter(self._output.path).note("run") == self._key:
                return None
        except (RuntimeError, ValueError, KeyError, VischatError):
            return None
        trees, state = tree_unflatten(arrays), json.loads(about["state"])
        self._trainer.factors.update(trees["factors"])
        self._optimizer.state = trees["optimizer"]
        training, held_out = state["losses"].values()
        losses = Losses(tuple(training), tuple(map(tuple, held_out)))
        return _State(losses, state["loss_scale"], arrays)

    def compare(self) -> list[Comparison]:
        """The answers to a few held-out examples, without the adapter that was kept and with it."""
        model, chosen = self._pair.model, self._held_out[:_COMPARED]

        def request(sample: Sample) -> GenerateRequest:
            params = SamplingParams(max_tokens=min(2 * len(sample.answer) + 32, 256))
            return GenerateRequest(self._samples.history(sample), params, one_off=True)

        def answers() -> Iterator[str]:
            for _, event in model.create_engine().map(request, chosen):
                if isinstance(event, Failed):
                    raise event.error
                assert isinstance(event, Finished)
                yield event.completion.text

        before = list(answers())
        weights = Weights(model.file, model.kernels)
        deltas = read_deltas([Adapter(self._output.path)], weights, model.config.layers)
        with attached(model.kernels, list(targets(model.decoder)), deltas):
            after = list(answers())
        return [
            Comparison(sample.example.name, sample.example.answers[sample.turn], *texts)
            for sample, *texts in zip(chosen, before, after, strict=True)
        ]

"""The instances that every method gets at one alpha, and how a method is timed and watched."""

import contextlib
import dataclasses
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

import torchamp as ta
from torchamp._core.random import Stream, derived_seed
from train._glm.recipes import Learners, Recipe
from train._sweeps.events import events_name, forget_events
from train._sweeps.output import Output
from train._sweeps.settings import Settings
from train._sweeps.table import Row, as_network, label_error, measured_row

VALIDATION_SAMPLES = 10_000
_MONITORED_SAMPLES = 2_000
_VALIDATION_SEED = derived_seed(0, Stream.VALIDATION)  # an instance is tested with its own seed


class Contest(NamedTuple):
    """What all the runs of a comparison share."""

    model: ta.GLM
    settings: Settings
    learners: Learners
    recipe: Recipe
    output: Output


class Instances:
    """Those that `model.sample` gives for these seeds, stacked, for the methods in `names`."""

    def __init__(
        self, contest: Contest, names: Sequence[str], alpha: float, seeds: Sequence[int]
    ) -> None:
        self.model, self.settings, self.learners, self.recipe, self._output = contest
        self.names, self.alpha, self.seeds = names, alpha, list(seeds)
        n, stacks = self.settings.n, list[Tensor]()
        for index, seed in enumerate(seeds):
            teacher, data = self.model.sample(n, alpha, seed, **self.settings.placement)
            parts: tuple[Any, ...] = teacher, data.F, data.y
            stacks = stacks or [part.new_empty(len(seeds), *part.shape) for part in parts]
            for stack, part in zip(stacks, parts, strict=True):
                stack[index] = part
        self.teachers, self.data = stacks[0], ta.GLMData(*stacks[1:])

    def validated(self, learner: Any) -> ta.metrics.Evaluation:
        """On new labels, which are all that tuning may look at."""
        options = {"test_samples": VALIDATION_SAMPLES, "seed": _VALIDATION_SEED}
        return ta.metrics.evaluate(self.model, learner, self.teachers, **options)

    def validation_errors(self, learner: Any) -> np.ndarray:
        return getattr(self.validated(learner), label_error(self.model)).double().cpu().numpy()

    def row(self, index: int, status: ta.Status, learner: Any = None) -> Row:
        """One instance's outcome: its errors by the best readout, and as a single network."""
        which = self.teachers[index], self.seeds[index], status
        row = single = measured_row(self.model, learner, *which)
        if isinstance(learner, ta.Result | ta.samplers.Ensemble):
            single = measured_row(self.model, learner.mean, *which)
        return row | as_network(single)

    def cost(self, products: float, seconds: float) -> Row:
        """That of one instance. They share the batch's time equally."""
        return {"products": products, "seconds": seconds / len(self.seeds)}

    @contextlib.contextmanager
    def monitor(self, only: int | None = None, run: str = "") -> Iterator[ta.Monitor | None]:
        """For the batch, or `only` one of it. Without seed 0, the charts stay as they are."""
        if self.seeds[only or 0] > 0:
            yield None
            return
        name, run, logdir = events_name(self.alpha), run or self.names[0], self._output.logdir
        forget_events(logdir / run, name)
        options: dict[str, Any] = {"name": name, "run": run, "model": self.model, "data": self.data}
        teachers = self.teachers if only is None else self.teachers[only]
        with ta.Monitor(logdir, teachers, test_samples=_MONITORED_SAMPLES, **options) as monitor:
            yield monitor


@dataclasses.dataclass
class Stopwatch:
    """The time spent inside its `with` blocks, less that spent watching."""

    seconds: float = 0.0

    def __enter__(self) -> "Stopwatch":
        self.seconds -= _now()
        return self

    def __exit__(self, *_: object) -> None:
        self.seconds += _now()

    def aside(self, watch: Callable[..., object] | None) -> Callable[..., None]:
        """A function that calls `watch`, if there is one, with the clock stopped."""

        def paused(*arguments: Any, **options: Any) -> None:
            if watch is not None:
                self.seconds += _now()
                try:
                    watch(*arguments, **options)
                finally:
                    self.seconds -= _now()

        return paused


def _now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def thinned(watch: Callable[[Any], object] | None) -> Callable[[Any], None]:
    """Scoring costs more than a step, so pass on ever fewer of them."""
    calls, due = itertools.count(1), 1.0

    def pass_on(progress: Any) -> None:
        nonlocal due
        count = next(calls)
        if watch is not None and (count >= due or not np.any(progress.status == ta.Status.RUNNING)):
            due = 1.4 * count
            watch(progress)

    return pass_on

"""A learning curve: theory and AMP runs at each alpha."""

import contextlib
import dataclasses
import functools
import warnings
from pathlib import Path

from torch import Tensor

import theory
import torchamp as ta
from train import _report
from train._output import Output, events_name
from train._plots import plot_curves
from train._settings import Settings, thresholds_if_any
from train._sweep import Ranks, run_sweep
from train._table import Row, as_table, measured_row, theory_rows


def draw_curve(
    model: ta.GLM, settings: Settings, out: Path | None, name: str, ranks: Ranks
) -> None:
    """The first seed's steps go to TensorBoard."""
    output = Output(out, name, model, dataclasses.asdict(settings), ranks)
    ranks.say(f"{_report.model_title(model)}\n")
    if (transitions := thresholds_if_any(model)) is not None:
        ranks.say(f"{_report.format_thresholds(transitions)}\n")

    instances = _Instances(model, settings)
    jobs = {
        f"alpha={alpha!r},seed={seed}": functools.partial(_run, instances, alpha, seed, output)
        for seed in range(settings.seeds)
        for alpha in settings.alphas
    }
    rows = run_sweep(jobs, output, ranks, "AMP")
    if ranks.is_first:
        table = as_table([*theory_rows(model, settings.alphas), *rows])
        output.save_results(table)
        print(f"\n{_report.format_table(model, table)}\n")
        output.save_figure("curve", plot_curves(model, table, settings))
        print(_report.format_files("curve.png, curve.pdf and results.csv", output))


class _Instances:
    """Drawing F costs as much as many steps, so each alpha takes the first rows of one draw."""

    def __init__(self, model: ta.GLM, settings: Settings) -> None:
        self.model, self.settings = model, settings
        self._drawn: dict[int, tuple[Tensor, ta.GLMData]] = {}

    def get(self, alpha: float, seed: int) -> tuple[Tensor, ta.GLMData]:
        n, most = self.settings.n, max(self.settings.alphas)
        if seed not in self._drawn:
            self._drawn.clear()  # first, or two matrices are in memory at once
            self._drawn[seed] = self.model.sample(n, most, seed, **self.settings.placement)
        teacher, whole = self._drawn[seed]
        return teacher, ta.GLMData(whole.F[: round(alpha * n)], whole.y[: round(alpha * n)])


def _run(instances: _Instances, alpha: float, seed: int, output: Output) -> list[Row]:
    model, settings = instances.model, instances.settings
    teacher, data = instances.get(alpha, seed)
    with warnings.catch_warnings(), contextlib.ExitStack() as stack:
        warnings.simplefilter("ignore", ta.ConvergenceWarning)  # the status is reported
        monitor = None
        if seed == 0:
            steps = min(100 if model.channel.k == 1 else 20, settings.max_steps)
            prediction = theory.state_evolution(model, alpha, steps)
            output.forget_events(events_name(alpha))
            monitor = ta.Monitor(output.logdir, teacher, prediction, name=events_name(alpha))
            stack.enter_context(monitor)
        layer = ta.GAMP(model, damping=settings.damping)
        result = ta.solve(
            layer, data, max_steps=settings.max_steps, tol=settings.tol, monitor=monitor
        )
    row = measured_row(model, result, teacher, seed, result.status)
    return [{"method": "amp", "alpha": alpha, "steps": result.steps, **row}]

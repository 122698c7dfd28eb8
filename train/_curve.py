"""A learning curve: theory and AMP runs at each alpha."""

import contextlib
import dataclasses
import functools
import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from matplotlib.figure import Figure
from torch import Tensor

import theory
import torchamp as ta
from torchamp._glm import as_model
from torchamp._graphs import require_cuda
from train import _report
from train._output import Output, events_name
from train._plots import plot_curves
from train._settings import (
    Settings,
    checked_settings,
    default_alphas,
    default_effort,
    thresholds_if_any,
)
from train._sweep import Ranks, run_sweep
from train._table import Row, as_table, measured_row, theory_rows


@dataclasses.dataclass(frozen=True, kw_only=True)
class Curve:
    """What `curve` found, and wrote in `folder`. `table` is as in results.csv."""

    table: pd.DataFrame
    figure: Figure
    folder: Path


def curve(
    model: ta.GLM,
    *,
    n: int | None = None,
    alphas: Sequence[float] | None = None,
    seeds: int | None = None,
    damping: float | None = None,
    max_steps: int | None = None,
    tol: float | None = None,
    device: torch.device | str = "cpu",
    dtype: torch.dtype | str = torch.float32,
    bits: int | None = None,
    cuda_graph: bool = False,
    out: str | os.PathLike[str] | None = None,
    name: str = "curve",
) -> Curve:
    """Run AMP at each alpha and seed, and set its errors beside the theory.

    It prints a table, and writes it with a figure and TensorBoard events. Called again with the
    same arguments, it resumes. Under `torch.distributed`, the ranks share the runs.

    Args:
        n, alphas, seeds: by default n is 2000, with 5 seeds, and less for several hidden units;
            and the alphas span the thresholds.
        damping, max_steps, tol, cuda_graph: as in `GAMP` and `solve`.
        device, dtype, bits: as in `GLM.sample`.
        out: the folder to write. By default it is runs/`name`.
    """
    model, ranks = as_model(model), Ranks()
    settings = checked_settings(
        model,
        default_effort(model),
        n=n,
        alphas=default_alphas(model, 10, 1.33) if alphas is None else alphas,
        seeds=seeds,
        device=device,
        dtype=dtype,
        bits=bits,
        damping=damping,
        max_steps=max_steps,
        tol=tol,
    )
    settings.require_room(1, "fewer ranks on each machine" if bits == 8 else "--bits 8")
    if cuda_graph:
        require_cuda(torch.device(settings.device))
    output = Output(
        None if out is None else Path(out), name, model, dataclasses.asdict(settings), ranks
    )
    ranks.say(f"{_report.model_title(model)}\n")
    if (transitions := thresholds_if_any(model)) is not None:
        ranks.say(f"{_report.format_thresholds(transitions)}\n")

    run = functools.partial(_run, _Instances(model, settings), output, cuda_graph)
    jobs = {
        f"alpha={alpha!r},seed={seed}": functools.partial(run, alpha, seed)
        for seed in range(settings.seeds)
        for alpha in settings.alphas
    }
    rows = run_sweep(jobs, output, ranks, "AMP")
    table = as_table([*theory_rows(model, settings.alphas), *rows])
    figure = plot_curves(model, table, settings)
    if ranks.is_first:
        output.save_results(table)
        output.save_figure("curve", figure)
        print(f"\n{_report.format_table(model, table)}\n")
        print(_report.format_files("curve.png, curve.pdf and results.csv", output))
    return Curve(table=table, figure=figure, folder=output.folder)


class _Instances:
    """Drawing F costs as much as many steps, so each alpha takes the first rows of one draw."""

    def __init__(self, model: ta.GLM, settings: Settings) -> None:
        self.model, self.settings = model, settings
        self._drawn: dict[int, tuple[Tensor, Any]] = {}

    def get(self, alpha: float, seed: int) -> tuple[Tensor, ta.GLMData]:
        n, most = self.settings.n, max(self.settings.alphas)
        if seed not in self._drawn:
            self._drawn.clear()  # first, or two matrices are in memory at once
            self._drawn[seed] = self.model.sample(n, most, seed, **self.settings.placement)
        teacher, whole = self._drawn[seed]
        return teacher, ta.GLMData(whole.F[: round(alpha * n)], whole.y[: round(alpha * n)])


def _run(
    instances: _Instances, output: Output, cuda_graph: bool, alpha: float, seed: int
) -> list[Row]:
    """The first seed's steps go to TensorBoard."""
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
            layer,
            data,
            max_steps=settings.max_steps,
            tol=settings.tol,
            monitor=monitor,
            cuda_graph=cuda_graph,
        )
    row = measured_row(model, result, teacher, seed, result.status)
    return [{"method": "amp", "alpha": alpha, "steps": result.steps, **row}]

"""The figure of a learning curve."""

import itertools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

import theory
from train._sweeps.method import AMP, BLUE, PINK, PREDICTIONS, YELLOW, Method
from train._sweeps.table import Results

_APART = 0.009  # of an axis, between the marks of methods, once there are more than two
_LUCK = (
    "The Bayes line is the mean over all instances at infinite $N$. Marks below it come from a few "
    "easy instances."
)
STYLE = {
    "font.family": "STIXGeneral",
    "mathtext.fontset": "stix",
    "font.size": 11,
    "axes.spines.top": False,
    "axes.spines.right": False,
}


def plot_curves(
    results: Results,
    n: int,
    caveat: str,
    single_lines: Callable[[np.ndarray], Mapping[str, Any]] = lambda _: {},
) -> Figure:
    """One panel for each error. `single_lines` gives predictions for single networks."""
    family, model, (weights, labels) = results.family, results.family.model, results.errors
    grid = np.sort(results.table[results.control].unique())
    found, right = family.thresholds(), 1.05 * grid[-1]
    if found is not None:  # without thresholds, each point costs a whole state evolution
        # A point just either side of each jump makes it vertical.
        jumps = [t for t in (found.it, found.algorithmic) if t and t < right]
        beside = [t * side for t, side in itertools.product(jumps, (1 - 1e-6, 1 + 1e-6))]
        even = np.linspace(family.least_control * right, right, family.points_on_a_line)
        grid = np.sort([*even, *beside])
    lines, singles = family.predictions(grid), single_lines(grid)
    titles = {
        weights: "the weights",
        labels: "each method's best readout",
        f"network_{labels}": "a single network",
    }
    panels = [column for column in titles if column in results.table]

    with rc_context(STYLE):  # type: ignore[arg-type]
        size = (8.6, 3.6) if len(panels) == 2 else (11.5, 4.8)
        figure = Figure(figsize=size, layout="constrained")
        for axes, column in zip(figure.subplots(1, len(panels)), panels, strict=True):
            error = column.removeprefix("network_")
            if found is not None:
                _shade_hard_phase(axes, found, right, right if model.control_helps else 0)
            for name, line in lines.items():
                _draw_line(axes, name, grid, getattr(line, error))
                _mark_beliefs(axes, grid, line, error)
            for bound, value in family.bounds().items():
                axes.axvline(value, color="black", linestyle="--", label=f"{bound}, {value:.4g}")
            for name, line in singles.items() if column != labels else ():
                _draw_line(axes, name, line.alpha, getattr(line, error))
            for method in results.having(column):  # a prediction that was made for each run
                if method.name in PREDICTIONS.keys() - {*lines, *singles}:
                    _draw_line(axes, method.name, results.summary(method, column).value)
            methods = results.measured(column)
            for index, method in enumerate(methods):
                shift = _APART * right * (index - (len(methods) - 1) / 2) * (len(methods) > 2)
                _draw_runs(axes, method, results.summary(method, column), shift)
            if lines:
                _scale(axes, getattr(lines["bayes"], error), family.may_use_log_axis)
            axes.set(xlabel=model.control_label, ylabel=family.error_labels[error], xlim=(0, right))
            axes.set_title(titles[column] if len(panels) == 3 else "", fontsize="medium")
        add_legend(figure, caveat or (_LUCK if _beats_bayes(results) else None))
        figure.suptitle(f"{family.title()}; $N$ = {n}, {_seeds(results)}")
    return figure


def _draw_line(axes: Axes, prediction: str, *points: Any) -> None:
    axes.plot(*points, label=PREDICTIONS[prediction].legend, **PREDICTIONS[prediction].style)


def add_legend(figure: Figure, note: str | None = None) -> None:
    entries: dict[str, Any] = {}
    for axes in figure.axes:
        handles, labels = axes.get_legend_handles_labels()
        entries |= dict(zip(labels, handles, strict=True))
    figure.legend(
        entries.values(),
        entries.keys(),
        loc="outside lower center",
        ncols=3 if 4 < len(entries) < 7 else 4,
        frameon=False,
        title=note,
        title_fontsize="small",
    )


def _scale(axes: Axes, best: np.ndarray, may_use_log: bool) -> None:
    if may_use_log and 1e-20 < best.min() < 3e-3 * best.max():
        axes.set_yscale("log")
    elif axes.get_ylim()[1] > 5 * best.max() > 0:  # one wild learner must not flatten the rest
        axes.set_ylim(-0.1 * best.max(), 2.5 * best.max())


def _seeds(results: Results) -> str:
    counts = set(results.runs.groupby(["method", results.control]).size()) or {0}
    return f"{'up to ' * (len(counts) > 1)}{max(counts)} seed{'s' * (max(counts) != 1)}"


def _beats_bayes(results: Results) -> bool:
    """Whether a baseline lies under the Bayes line by more than its error bar."""
    for error in results.errors:
        best = results.summary(PREDICTIONS["bayes"], error).value
        for method in results.measured(error):
            runs = results.summary(method, error)
            if method.name != AMP.name and (runs.value + runs.error.fillna(0) - best).min() < -1e-6:
                return True
    return False


def _mark_beliefs(axes: Axes, grid: np.ndarray, found: theory.Prediction, error: str) -> None:
    """For a student with another model: what it takes its error for, and where it is unstable."""
    if found.replicon is None:
        return
    if error == "mse" and found.free_entropy is not None:  # a penalty has no beliefs
        axes.plot(grid, found.variance, ":", color=BLUE, label="the error that AMP believes")
    if (is_unstable := found.replicon > 1).any():
        whole_height = axes.get_xaxis_transform()
        band = axes.fill_between(grid, 0, 1, where=is_unstable, transform=whole_height)
        band.set(color=PINK, alpha=0.2, linewidth=0, label="replica symmetry unstable")


def _shade_hard_phase(
    axes: Axes, thresholds: theory.Thresholds, right: float, easiest: float
) -> None:
    start, stop = thresholds.it, thresholds.algorithmic
    if start is None or start == stop or min(start, stop or easiest) >= right:
        return
    extent = f"{'from' if easiest else 'below'} {start:.5g}"
    if stop is not None:
        extent = "{:.5g} to {:.5g}".format(*sorted([start, stop]))
    axes.axvspan(
        start, stop or easiest, color=YELLOW, alpha=0.35, lw=0, label=f"hard phase, {extent}"
    )


def _draw_runs(axes: Axes, method: Method, summary: pd.DataFrame, shift: float) -> None:
    """The mean and its standard error at each alpha. The mark is hollow if a run ended badly."""
    is_good = summary.good == summary.runs
    trouble = f", some runs {'unconverged' if method.can_converge else 'failed'}"
    for rows, face, note in (summary[is_good], None, ""), (summary[~is_good], "white", trouble):
        if len(rows):
            style = {**method.style, "markerfacecolor": face, "capsize": 2, "elinewidth": 1}
            points = rows.index + shift, rows.value, rows.error.fillna(0)
            axes.errorbar(*points, label=method.legend + note, **style)

"""The figure of a learning curve."""

import itertools

import numpy as np
import pandas as pd
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

import theory
import torchamp as ta
from train._curve import THEORIES, Settings, shown_errors, summarise, thresholds_if_any

_AXIS_LABELS = {
    "mse": "mean squared error per weight",
    "label_mse": "mean squared error on new labels",
    "misclassification": "misclassification of new inputs",
}
# Okabe and Ito's colours, which survive colour blindness and greyscale.
_LINES = {
    "bayes": {"label": "Bayes-optimal", "color": "black", "linewidth": 2.2},
    "state_evolution": {"label": "state evolution", "color": "#0072B2", "linewidth": 1.3},
}
_AMP, _HARD = "#D55E00", "#F0E442"
_STYLE = {
    "font.family": "STIXGeneral",
    "mathtext.fontset": "stix",
    "font.size": 11,
    "axes.spines.top": False,
    "axes.spines.right": False,
}


def plot_curve(model: ta.GLM, table: pd.DataFrame, settings: Settings, title: str) -> Figure:
    found = thresholds_if_any(model)
    thresholds = found or theory.Thresholds(
        it=None, algorithmic=None, spinodal=None, instability=None
    )
    right = 1.03 * max(settings.alphas)
    # A point just either side of each jump makes it vertical.
    jumps = [t for t in (thresholds.it, thresholds.algorithmic) if t and t < right]
    beside = [t * side for t, side in itertools.product(jumps, (1 - 1e-6, 1 + 1e-6))]
    grid = np.sort([*np.linspace(0, right, 200), *beside])
    if found is None:  # each point then costs a whole run of state evolution
        grid = np.array(settings.alphas)
    lines = {method: predict(model, grid) for method, predict in THEORIES.items()}

    with rc_context(_STYLE):  # type: ignore[arg-type]
        figure = Figure(figsize=(8.6, 3.6), layout="constrained")
        for axes, error in zip(figure.subplots(1, 2), shown_errors(model), strict=True):
            _shade_hard_phase(axes, thresholds, right)
            for method, prediction in lines.items():
                axes.plot(grid, getattr(prediction, error), **_LINES[method])
            _draw_runs(axes, summarise(table, error), settings)
            best = getattr(lines["bayes"], error)
            if 1e-20 < best.min() < 3e-3 * best.max():
                axes.set_yscale("log")
            axes.set(xlabel=r"$\alpha = M / N$", ylabel=_AXIS_LABELS[error], xlim=(0, right))
        handles, labels = axes.get_legend_handles_labels()
        figure.legend(
            handles,
            labels,
            loc="outside lower center",
            ncols=3 if len(labels) > 4 else 4,
            frameon=False,
        )
        figure.suptitle(title)
    return figure


def _shade_hard_phase(axes: Axes, thresholds: theory.Thresholds, right: float) -> None:
    start, stop = thresholds.it, thresholds.algorithmic
    if start is None or start == stop or start >= right:
        return
    extent = f"from {start:.5g}" if stop is None else f"{start:.5g} to {stop:.5g}"
    axes.axvspan(start, stop or right, color=_HARD, alpha=0.35, lw=0, label=f"hard phase, {extent}")


def _draw_runs(axes: Axes, summary: pd.DataFrame, settings: Settings) -> None:
    settled = summary.converged == summary.runs
    seeds = f"{settings.seeds} seed{'s' * (settings.seeds > 1)}"
    for rows, face, label in (
        (summary[settled], _AMP, f"AMP, $N$ = {settings.n}, {seeds}"),
        (summary[~settled], "white", "AMP, some runs unconverged"),
    ):
        if len(rows):
            axes.errorbar(
                rows.index,
                rows.amp,
                rows.amp_error.fillna(0),
                fmt="o",
                color=_AMP,
                markerfacecolor=face,
                markersize=4.5,
                capsize=2,
                elinewidth=1,
                label=label,
                zorder=3,
            )

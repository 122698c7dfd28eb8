"""The figure of each method's error against its cost."""

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure

from train._sweeps.plots import STYLE, add_legend
from train._sweeps.table import Results

_COSTS = {"products": "products with $F$", "seconds": "seconds"}
_MOST_PANELS = 3


def plot_costs(results: Results) -> Figure:
    """At a few alphas. A line runs on to what the method costs with its tuning or training."""
    family, table, error = results.family, results.table, results.errors[1]
    alphas, best = np.sort(table.alpha.unique()), results.methods["bayes"].legend
    shown = alphas[np.unique(np.linspace(0, len(alphas) - 1, _MOST_PANELS).round().astype(int))]
    with rc_context(STYLE):  # type: ignore[arg-type]
        figure = Figure(figsize=(max(3.8 * len(shown), 8.6), 6.4), layout="constrained")
        panels = figure.subplots(len(_COSTS), len(shown), squeeze=False, sharey="col")
        for (row, column), axes in np.ndenumerate(panels):
            cost, here = list(_COSTS)[row], table[table.alpha == shown[column]]
            means = here.groupby("method", sort=False)[[error, cost, f"tuning_{cost}"]].mean()
            spreads = here.groupby("method")[error].sem().fillna(0)
            axes.axhline(means.loc["bayes", error], color="black", label=best)
            timed = means[means[error].notna() & (means[cost] > 0)]
            for name, (value, own, tuning) in timed.iterrows():
                label, mark = results.methods[name].legend, results.methods[name].style
                axes.errorbar(own, value, spreads[name], label=label, **mark)
                if tuning > 0:
                    axes.plot([own, own + tuning], [value] * 2, "|-", color=mark["color"], lw=0.8)
            axes.set(
                xlabel=f"{_COSTS[cost]}, for one instance", title=f"$\\alpha$ = {shown[column]:g}"
            )
            axes.set_xscale("log" if (means[cost] > 0).any() else "linear")
            axes.set_ylabel(family.error_labels[error] if column == 0 else "")
        add_legend(figure, "A line runs on to the cost with tuning or training.")
        figure.suptitle(family.title())
    return figure

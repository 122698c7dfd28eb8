"""SGD, samplers, AMP and a user's learners on the same data, beside the best possible."""

import dataclasses
import functools
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from matplotlib.figure import Figure

import torchamp as ta
from torchamp._storage.record import enrol
from train._families import family_of
from train._glm import summaries
from train._glm.contest import missing_jobs, trials_of
from train._glm.family import GLMFamily
from train._glm.instances import Contest
from train._glm.methods import METHODS, chosen_methods, users_methods
from train._glm.recipes import checked_learners, recipe_for
from train._glm.single_lines import figure_lines, single_rows
from train._sweeps import report
from train._sweeps.cost_plot import plot_costs
from train._sweeps.family import Format
from train._sweeps.jobs import run_sweep
from train._sweeps.output import open_output
from train._sweeps.plots import plot_curves
from train._sweeps.ranks import Ranks
from train._sweeps.settings import checked_settings
from train._sweeps.table import Results, Row, theory_rows

_FORMAT = Format(2, "An earlier release made it, with a plainer and weaker student.")
_COLUMNS = {
    **dict.fromkeys(["network_label_mse", "network_misclassification"], float),
    **dict.fromkeys(["products", "seconds", "tuning_products", "tuning_seconds"], float),
    "note": object,
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Comparison:
    """What `compare` found.

    Attributes:
        table: one row for each method, alpha and seed, as in results.csv.
        tuning: the validation error of each of SGD's trials, as in tuning.csv.
        figure, cost_figure: the errors against alpha, and against the cost.
        folder: where these were written.
    """

    table: pd.DataFrame
    tuning: pd.DataFrame
    figure: Figure
    folder: Path
    cost_figure: Figure | None = None


def compare(
    model: ta.GLM,
    *,
    n: int | None = None,
    alphas: Sequence[float] | None = None,
    seeds: int | None = None,
    methods: Sequence[str] | None = None,
    learners: Mapping[str, Callable[..., Any]] | None = None,
    student_k: int | None = None,
    loss: str | None = None,
    optimizer: str = "sgd",
    epochs: int = 200,
    batch_size: int | None = None,
    lrs: Sequence[float] | None = None,
    weight_decays: Sequence[float] | None = None,
    depth: int = 20,
    unrolled_steps: int | None = None,
    damping: float | None = None,
    max_steps: int | None = None,
    tol: float | None = None,
    device: torch.device | str = "cpu",
    dtype: torch.dtype | str = torch.float32,
    out: str | os.PathLike[str] | None = None,
    name: str = "compare",
) -> Comparison:
    """Run every method on the same samples, and score each in the same way on fresh ones.

    It prints a table, and writes it with figures and TensorBoard events. Called again on the same
    folder, also with more learners, alphas or seeds, it does only the runs that are missing, and
    reports all that the folder holds. Under `torch.distributed`, the ranks share the runs.

    Args:
        model: the teacher's, which AMP and the samplers also assume.
        n, alphas, seeds: by default n is 500, with 5 seeds, or 200 with 3 for over two hidden
            units; and the alphas span the thresholds.
        methods: any of "amp", "unrolled", "sgd", "ensemble", "wide", "langevin" and "annealing".
            By default, all that suit the model.
        learners: your own, by name. `fit(data)` gets one instance, and returns anything that
            `metrics.evaluate` takes. If it has an argument `log`, that is a `Monitor`'s. A name
            that the folder holds is not run again, even if its code has changed.
        student_k, loss, batch_size: as in `Student` and its `fit`. By default they suit the model.
        optimizer: "sgd", "momentum" or "adam".
        epochs: of SGD. The wide network and the samplers get an effort in proportion. One epoch
            means online learning, at a constant rate.
        lrs, weight_decays: the values to tune among. Given both, every pair gets all the epochs.
        depth, unrolled_steps: of the unrolled net, and of its training, by default 5.
        damping, max_steps, tol: for AMP.
        device, dtype: as in `GLM.sample`.
        out: the folder to write. It is refused while another run is using it.
        name: without `out`, the folder is runs/`name`, or the next free one after it.

    Returns:
        The tables and the figures.
    """
    if not isinstance(model, ta.GLM):
        layer = family_of(model).model.default_layer.__name__
        raise TypeError(f"compare is for a GLM. Use curve, which runs {layer} on this model.")
    family, own = GLMFamily(model), users_methods(learners)
    options = checked_learners(
        model,
        student_k=student_k,
        loss=loss,
        optimizer=optimizer,
        epochs=epochs,
        batch_size=batch_size,
        lrs=lrs,
        weight_decays=weight_decays,
        depth=depth,
        unrolled_steps=unrolled_steps,
    )
    wanted = chosen_methods(model, options, methods)
    settings = checked_settings(
        model,
        family.effort() | {"n": family.size_near(500 if model.unit_count <= 2 else 200)},
        n=n,
        grid=family.default_grid(6, 1.7) if alphas is None else alphas,
        seeds=seeds,
        device=device,
        dtype=dtype,
        damping=damping,
        max_steps=max_steps,
        tol=tol,
    )
    family.check(settings, settings.seeds + 1)
    with open_output(out, name, family, _FORMAT, vars(settings) | vars(options), METHODS) as output:
        Ranks().say(f"{family.title()}\n\n{report.format_watch(output.logdir)}\n")
        if output.caveat:  # it is only reported, with its own options and methods
            options = dataclasses.replace(options, **{k: output.settings[k] for k in vars(options)})
            held = {row.get("method") for row in output.rows}
            wanted = [method for method in wanted if method.name in held or methods is not None]
        contest = Contest(model, settings, options, recipe_for(model, settings.n, options), output)
        rows = run_sweep(missing_jobs(contest, wanted + own), output, "Methods and alphas")
        return _report(family, contest, rows)


def _report(family: GLMFamily, contest: Contest, rows: list[Row]) -> Comparison:
    _, settings, options, recipe, output = contest
    tuning = pd.DataFrame(trials_of("sgd", rows)).drop(columns="tuned", errors="ignore")
    grid = sorted({*settings.grid, *(row["alpha"] for row in rows)})
    rows = [row for row in rows if "seed" in row]  # the lines are worked out afresh
    rows += theory_rows(family, grid)
    rows += single_rows(contest, tuning.columns, grid)
    words = {"depth": options.depth, "loss": recipe.loss}
    methods = [method._replace(label=method.label.format(**words)) for method in METHODS]
    results = Results(family, methods, rows, _COLUMNS)
    lines = functools.partial(figure_lines, contest, tuning.columns)
    figure, costs = plot_curves(results, settings.n, output.caveat, lines), plot_costs(results)
    if Ranks().is_first:
        output.save_results(results)
        output.save_table("tuning", tuning)
        output.save_figure("compare", figure)
        output.save_figure("cost", costs)
        summaries.log_levels(results, contest)
        summaries.log_hyperparameters(results, contest)
        print(f"\n{report.format_results(results)}\n\n{summaries.format_tuning(tuning, contest)}")
        files = "compare.png, cost.png, results.csv and tuning.csv"
        print(report.format_files(files, output.logdir))
    return Comparison(
        table=results.table, tuning=tuning, figure=figure, folder=output.folder, cost_figure=costs
    )


enrol()

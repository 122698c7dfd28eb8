"""Which runs a comparison still lacks, and the jobs that do them."""

import collections
import functools
from collections.abc import Iterable, Sequence

from train._glm.instances import Contest, Instances, Stopwatch
from train._sweeps.jobs import Job
from train._sweeps.method import Method
from train._sweeps.search import Grid, search
from train._sweeps.table import Row

_FROM_TUNING = ("lr", "weight_decay", "tuning_products", "tuning_seconds")


def missing_jobs(contest: Contest, methods: Sequence[Method]) -> dict[str, Job]:
    """One for each `fit` and alpha, with the seeds that are missing as one batch."""
    done = {(row.get("method"), row["alpha"], row.get("seed")) for row in contest.output.rows}
    jobs: dict[str, Job] = {}
    for alpha in contest.settings.grid:
        groups = collections.defaultdict(list)
        for method in methods:
            every = range(contest.settings.seeds)
            if seeds := tuple(s for s in every if (method.name, alpha, s) not in done):
                groups[method.fit, seeds].append(method)
        for (_, seeds), group in groups.items():
            names = "+".join(method.name for method in group)
            key = f"{names},alpha={alpha!r},seeds={seeds[0]}-{seeds[-1]}x{len(seeds)}"
            jobs[key] = functools.partial(_run, contest, group, alpha, seeds)
    return jobs


def trials_of(name: str, rows: Iterable[Row]) -> list[Row]:
    """A row with no "method" is a trial, of the grid named in "tuned". Format 1 had only SGD's."""
    return [row for row in rows if "method" not in row and row.get("tuned", "sgd") == name]


def _run(contest: Contest, group: list[Method], alpha: float, seeds: Sequence[int]) -> list[Row]:
    method, names = group[0], [method.name for method in group]
    on, trials, best = Instances(contest, names, alpha, seeds), [], {}
    if method.grid is not None:
        grid = method.grid(on)
        # Seeds that are added later take the setting that the first ones chose.
        earlier = [
            row for row in trials_of(grid.name, contest.output.rows) if row["alpha"] == alpha
        ]
        trials = [] if earlier else _tune(grid, len(seeds))
        best = next(row for row in earlier + trials if row["chosen"])
    tuned = {key: best[key] for key in _FROM_TUNING if key in best}
    rows = [{"method": method.name, **row} for row in method.fit(on, best)]
    rows = [row | tuned if row["method"] in names else row for row in rows]
    return [{"alpha": alpha, **row} for row in trials + rows]


def _tune(grid: Grid, instances: int) -> list[Row]:
    """The trials. The chosen one carries the cost of them all, for one instance."""
    with Stopwatch() as watch:
        rows = search(grid.axes, grid.trial, grid.epochs, halves=grid.halves)
    products = grid.products * sum(row["epochs"] for row in rows)
    cost = {"tuning_products": products, "tuning_seconds": watch.seconds / instances}
    return [{"tuned": grid.name, **row, **(cost if row["chosen"] else {})} for row in rows]

"""The table of a sweep: one row for each method, alpha and seed."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

import torchamp as ta
from train._sweeps.events import ERRORS, overlap_means
from train._sweeps.family import Family
from train._sweeps.method import PREDICTIONS, Method, mark

Row = dict[str, Any]

# A run's status is the name of a `ta.Status`. These two are for rows that have none.
FAILED = "FAILED"  # a user's learner raised an error, or returned nonsense
UNSTABLE = "UNSTABLE"  # a prediction's replica-symmetric solution is unstable

_COLUMNS = {
    "seed": "Int64",
    **dict.fromkeys([*ERRORS, "overlap", "overlap_off_diagonal", "variance"], float),
    "steps": "Int64",
    "status": object,
    "lr": float,
    "weight_decay": float,
}
_USERS_COLOURS, _USERS_SHAPES = ("#332288", "#882255", "#999933", "#661100"), "X*<>hp"


class Results:
    """A sweep's table, with what its reports and figures need to know.

    Attributes:
        methods: by name, in the table's order. The predictions come first, and users' last.
        errors: the one on the weights, and the more telling of those on labels.
    """

    def __init__(
        self,
        family: Family,
        methods: Iterable[Method],
        rows: Sequence[Row],
        more_columns: Mapping[str, Any] = {},
    ) -> None:
        self.family, self.control = family, family.model.control_name
        self.errors = "mse", label_error(family.model)
        self.methods = PREDICTIONS | {method.name: method for method in methods}
        # A folder may hold learners that this call was not given, so all are known by name alone.
        users = sorted({row["method"] for row in rows} - set(self.methods))
        styles = itertools.cycle(_USERS_COLOURS), itertools.cycle(_USERS_SHAPES)
        for name, colour, shape in zip(users, *styles, strict=False):
            self.methods[name] = Method(name, name, mark(colour, shape, 6, 4))

        def place(row: Row) -> tuple[int, float, int]:
            return list(self.methods).index(row["method"]), row[self.control], row.get("seed", -1)

        columns = {"method": object, self.control: float, **_COLUMNS, **more_columns}
        self.table = pd.DataFrame(sorted(rows, key=place), columns=list(columns)).astype(columns)
        self.runs = self.table[~self.table.method.isin(PREDICTIONS)]

    def having(self, error: str) -> list[Method]:
        """The methods and predictions that have a value for this error."""
        return [self.methods[name] for name in self.table.dropna(subset=error).method.unique()]

    def measured(self, error: str) -> list[Method]:
        return [method for method in self.having(error) if method.name not in PREDICTIONS]

    def summary(self, method: Method, error: str) -> pd.DataFrame:
        """For each alpha: the mean over seeds, its standard error, and how many runs ended well."""
        runs = self.table[self.table.method == method.name].groupby(self.control)
        good = [ta.Status.CONVERGED.name] + [ta.Status.MAX_STEPS.name] * (not method.can_converge)
        return pd.DataFrame(
            {
                "value": runs[error].mean(),
                "error": runs[error].sem(),
                "good": runs.status.agg(lambda status: status.isin(good).sum()),
                "runs": runs.size(),
            }
        )


def label_error(model: Any) -> str:
    """The more telling of the two errors on labels."""
    return "misclassification" if model.has_classes else "label_mse"


def errors_of(source: Any, index: Any = ()) -> Row:
    """From a prediction or an evaluation, at one index of its batch."""
    values = {name: getattr(source, name) for name in (*ERRORS, "overlap")}
    found = {
        name: np.asarray(value.cpu() if isinstance(value, Tensor) else value)[index]
        for name, value in values.items()
        if value is not None
    }
    overlaps = overlap_means(found.pop("overlap")) if "overlap" in found else {}
    return overlaps | {name: float(value) for name, value in found.items()}


def as_network(errors: Row) -> Row:
    """The errors on labels, in the columns for a single network."""
    return {f"network_{name}": errors[name] for name in ERRORS if name != "mse" and name in errors}


def theory_rows(family: Family, grid: Sequence[float]) -> Iterator[Row]:
    for method, found in family.predictions(grid).items():
        for index, value in enumerate(grid):
            row = {"method": method, family.model.control_name: value, **errors_of(found, index)}
            if found.replicon is not None:  # a student with another model
                row |= {"variance": found.variance[index]}
                row |= {"status": UNSTABLE} if found.replicon[index] > 1 else {}
            yield row


def measured_row(model: Any, learner: Any, teacher: Tensor, seed: int, status: ta.Status) -> Row:
    """One run's outcome. It is scored on fresh test data, the same for every method."""
    row: Row = {"seed": seed, "status": status.name}
    if status is ta.Status.DIVERGED:
        return row
    if isinstance(learner, ta.Result) and learner.mean_variance is not None:
        row["variance"] = learner.mean_variance.item()
    return row | errors_of(ta.metrics.evaluate(model, learner, teacher, seed=seed))

"""A user's table, in standard units."""

import dataclasses
import hashlib
import math
from functools import cached_property
from typing import Any

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from torchamp._tabular.gaussian import Rows
from torchamp.operators import Standardised
from torchamp.operators._base import Operator
from torchamp.operators._column_moments import column_factors, column_moments, standardised_blocks
from torchamp.operators._dense import Dense
from torchamp.operators._intake import as_matrix, as_operator

_DENSE_UP_TO = 2**22  # entries; a larger sparse matrix stays sparse
_DOUBLE_UP_TO = 2**24  # entries; beyond, float32 halves the time
# Variances are stored in the table's units, and must stay well inside the range of float64.
_LARGEST_UNIT = 1e140
# Two estimates of error differ clearly beyond this many of their standard errors, sqrt(2 / M), and
# beyond this share of the labels' variance.
_CLEAR_DEVIATIONS, _CLEAR_SHARE = 3.0, 0.02


@dataclasses.dataclass(frozen=True, kw_only=True)
class Table:
    """F holds the columns that vary, (X - means) * factors, of mean 0 and mean square 1 / N.

    Continuous labels are (y - level) / unit, of mean 0 and variance 1. All averages are weighted.
    """

    F: Operator
    y: Tensor
    weights: Tensor  # how many samples each row counts as
    is_binary: bool  # or, with more classes, y holds their codes
    means: Tensor
    factors: Tensor
    level: float
    unit: float

    @cached_property
    def varies(self) -> Tensor:
        return self.factors > 0

    @cached_property
    def count(self) -> float:
        return float(self.weights.sum())

    @cached_property
    def log_odds(self) -> float:
        """The intercept while the weights are zero."""
        if not self.is_binary:
            return 0.0
        return math.log(self.weights[self.y > 0].sum() / self.weights[self.y < 0].sum())

    @cached_property
    def information(self) -> float:
        """What a sample says of its field while the weights are zero: p (1 - p) if binary."""
        return 0.25 / math.cosh(self.log_odds / 2) ** 2 if self.is_binary else 1.0

    @cached_property
    def targets(self) -> Tensor:
        """The labels with mean 0 and variance 1, binary ones too."""
        if not self.is_binary:
            return self.y
        return (self.y - math.tanh(self.log_odds / 2)) / math.sqrt(4 * self.information)

    @cached_property
    def dense(self) -> Tensor:
        return self.F.to_dense().double()

    @cached_property
    def rows(self) -> Rows:
        """For the targets, as if they were continuous labels."""
        return Rows(self.dense, self.targets, self.weights)

    def widened(self, values: np.ndarray) -> np.ndarray:
        """Values for the columns of F, with zeros put in for the constant columns."""
        filled = np.zeros((*values.shape[:-1], len(self.varies)))
        filled[..., self.varies.numpy()] = values
        return filled

    def error_of(self, predicted: Tensor) -> float:
        """The share of the labels' variance that these predictions of them leave."""
        variance = 4 * self.information if self.is_binary else 1
        return float(self.weights @ (self.y - predicted).square()) / self.count / variance

    def is_clearly_less(self, error: float, other: float) -> bool:
        return error * (1 + _CLEAR_DEVIATIONS * math.sqrt(2 / len(self.y))) + _CLEAR_SHARE < other


def prepare(X: Any, y: np.ndarray, sample_weight: Any, is_binary: bool) -> Table:
    """X is an array or a SciPy sparse matrix."""
    if scipy.sparse.issparse(X):
        X = X.toarray() if math.prod(X.shape) <= _DENSE_UP_TO else X.tocsr()
    X, y, counts = _weighted_rows(X, np.asarray(y, dtype=np.float64), sample_weight)
    if is_binary and np.ptp(y) == 0:
        raise ValueError("Only one class has any weight. Give some weight to rows of both classes.")
    X = X if X.dtype == np.float32 else X.astype(np.float64, copy=False)
    given, weights = as_matrix(X), torch.from_numpy(counts)
    given = given.cpu() if isinstance(given, Tensor) else given.to("cpu")
    means, deviations = column_moments(as_operator(given), weights)
    varies = deviations > 0

    labels, level, unit = torch.from_numpy(y.copy()), 0.0, 1.0
    if not is_binary:
        level, unit = map(float, column_moments(Dense(labels[:, None]), weights))
        labels = (labels - level) / (unit or 1)
    if unit:
        _check_units(unit, deviations)
    factors = column_factors(deviations, max(int(varies.sum()), 1))

    F: Operator
    if isinstance(given, Tensor) or not varies.any():
        dtype = torch.float64 if math.prod(X.shape) <= _DOUBLE_UP_TO else torch.float32
        F = Dense(values := weights.new_empty(len(y), int(varies.sum()), dtype=dtype))
        if isinstance(given, Tensor):
            for span, block in standardised_blocks(given, means, factors):
                values[span] = block if varies.all() else block[:, varies]
    else:
        kept = given if varies.all() else as_operator(as_matrix(X[:, varies.numpy()]))
        F = Standardised._by(kept.to("cpu", torch.float64), means[varies], factors[varies])
    return Table(
        F=F,
        y=labels,
        weights=weights,
        is_binary=is_binary,
        means=means,
        factors=factors,
        level=level,
        unit=unit,
    )


def _check_units(unit: float, deviations: Tensor) -> None:
    if not 1 / _LARGEST_UNIT < unit < _LARGEST_UNIT:
        raise ValueError(
            f"The labels vary by {unit:.3g}, so their variance is beyond float64. Put them in "
            "other units."
        )
    is_extreme = (deviations > 0) & ((unit / deviations).log().abs() > math.log(_LARGEST_UNIT))
    if is_extreme.any():
        column = int(is_extreme.nonzero()[0])
        raise ValueError(
            f"Column {column} (from 0) varies by {deviations[column]:.3g} and the labels by "
            f"{unit:.3g}, so the variance of its weight is beyond float64. Put it in other units."
        )


def _weighted_rows(X: Any, y: np.ndarray, given: Any) -> tuple[Any, np.ndarray, np.ndarray]:
    """A weight counts as that many copies of a row, and rows count once each or more on average."""
    weights = np.ones(len(y)) if given is None else checked_weights(given, len(y))
    if not weights.all():
        X, y, weights = X[weights > 0], y[weights > 0], weights[weights > 0]
    groups = _groups_of_copies(X, y)
    if groups is None:
        return X, y, weights * max(1, 1 / weights.mean())
    # Weights can fit so few rows exactly, and copies that agree would then prove that there is no
    # noise. So here copies only say how much a row matters next to the others.
    if given is not None or len(groups) < len(y):
        first = [rows[0] for rows in groups]
        X, y, weights = X[first], y[first], np.array([weights[rows].sum() for rows in groups])
    return X, y, weights / weights.mean()


def checked_weights(given: Any, m: int) -> np.ndarray:
    weights = np.array(given, dtype=np.float64)
    if weights.shape not in ((), (m,)):
        raise ValueError(
            f"sample_weight has the shape {weights.shape}. Give one weight for each of {m} rows."
        )
    if not (np.isfinite(weights) & (weights >= 0)).all():
        raise ValueError("sample_weight must be finite and not negative. Use 0 to leave a row out.")
    if not weights.any():
        raise ValueError("Every sample_weight is zero. Give some rows a positive weight.")
    return weights * np.ones(m)


def _groups_of_copies(X: Any, y: np.ndarray) -> list[list[int]] | None:
    """In an order that depends only on their values. None if there are over N + 1 groups."""
    groups: dict[tuple[float, bytes], list[int]] = {}
    repeats = len(np.unique(y)) < len(y)  # otherwise the labels tell the rows apart
    for row, label in enumerate(y):
        content = b""
        if repeats and isinstance(X, np.ndarray):
            content = X[row].tobytes()
        elif repeats:
            span = slice(*X.indptr[row : row + 2])
            content = X.indices[span].tobytes() + X.data[span].tobytes()
        groups.setdefault((label, hashlib.sha256(content).digest()), []).append(row)
        if len(groups) > X.shape[1] + 1:
            return None
    return [groups[key] for key in sorted(groups)]

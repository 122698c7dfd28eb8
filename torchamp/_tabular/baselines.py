"""The LASSO and ridge regression, as starts for a Bayesian fit and as yardsticks for it.

Both take the labels, binary ones too, as numbers of variance 1.
"""

import math
import warnings
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from torchamp._tabular.table import Table
from torchamp.operators._dense import Dense

# The LASSO's penalties, as shares of the least one that leaves every weight zero.
_PENALTIES = np.geomspace(0.85, 1e-5, 70)
# Its path ends once it has this many more nonzero weights than at its best point.
_PATIENCE = 25
# Each point gets this many sweeps over the columns, or as many more as this many multiplications
# pay for, since close columns need thousands.
_SWEEPS, _WORK = 100, 10**7
_MOST_FOR_GRAM = 1000  # columns of a tall table, up to which the sweeps use F^T F
# Ratios of the weights' variance to the noise that ridge regression tries, as powers of ten. The
# first grid finds the highest peak of the evidence, and each later one closes in on it.
_RATIOS, _GRID, _REFINEMENTS = (-6.0, 12.0), 129, 3
# The variance of one imagined weight, which keeps that of the weights from vanishing in pure noise.
IMAGINED_VARIANCE = 0.01


class Lasso(NamedTuple):
    weights: Tensor
    error: float

    def as_prior(self, table: Table) -> tuple[float, float]:
        """The density and slab that have its weights' second and fourth moments."""
        squares, n = self.weights.square(), len(self.weights)
        slab = float(squares @ squares / squares.sum()) if squares.any() else n / table.count
        return min(max(float(squares.sum()) / slab, 1) / n, 0.5), slab / table.information


def left_out_error(error: float, freedom: float, count: float) -> float:
    """On new rows, from that on the fitted ones, by generalised cross-validation."""
    return error / max(1 - (freedom + 1) / count, 1e-12) ** 2


def lasso(table: Table, most_active: int) -> Lasso:
    """The point of the LASSO's path that should predict best, up to so many nonzero weights."""
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import lasso_path

    F, (m, n), shares = table.F, table.F.shape, table.weights / table.count
    largest = float(F.multiply_transposed(shares * table.targets).abs().max())
    best = Lasso(shares.new_zeros(n), left_out_error(1, 0, table.count))
    problem, found = _lasso_problem(table), None
    sweeps = max(_SWEEPS, _WORK // (n * min(m, n)))
    # One penalty at a time, since the end of the path is by far the dearest, and seldom needed.
    for penalty in largest * _PENALTIES:
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            found = lasso_path(alphas=[penalty], coef_init=found, max_iter=sweeps, **problem)[1][
                :, 0
            ]
        weights = torch.tensor(found, dtype=torch.float64, device="cpu")
        active = int(weights.count_nonzero())
        # With over M / 2 weights, the estimate of the error is too rough to choose by.
        if active > m / 2 or active > best.weights.count_nonzero() + _PATIENCE:
            break
        fitted = float(shares @ (table.targets - F.multiply(weights)).square())
        if (error := left_out_error(fitted, active, table.count)) < best.error:
            best = Lasso(weights, error)
        if active >= most_active:
            break
    return best


def _lasso_problem(table: Table) -> dict[str, Any]:
    """The weighted table, as arguments of `lasso_path`."""
    F: Any = table.F
    y, weights = table.targets.numpy(), (table.weights / table.weights.mean()).numpy()
    if not isinstance(F, Dense):  # the solver centres a sparse table, which so stays sparse
        columns = F._inner._by_columns
        entries = columns.values(), columns.col_indices(), columns.crow_indices()
        X = scipy.sparse.csc_matrix(entries, shape=F.shape)
        return {"X": X, "y": y, "X_offset": F._left.numpy(), "X_scale": 1, "sample_weight": weights}
    roots, values = np.sqrt(weights), F.values.numpy()
    X = np.multiply(values, roots[:, None], order="F", dtype=values.dtype)
    y = (roots * y).astype(X.dtype)
    gram = X.T @ X if X.shape[1] < min(len(X), _MOST_FOR_GRAM) else False
    return {"X": X, "y": y, "precompute": gram, "Xy": y @ X, "check_input": False}


def ridge(table: Table) -> tuple[float, float]:
    """The variance of the weights, and the noise, at the highest peak of the evidence."""
    F, y, count, is_tall = table.rows.F, table.rows.y, table.count, table.rows.gram is not None
    values, basis = torch.linalg.eigh(table.rows.gram if is_tall else F @ F.T)
    is_mode = values > len(values) * torch.finfo(F.dtype).eps * values[-1]
    values, basis = values[is_mode], basis[:, is_mode]
    modes = (y @ F) @ basis / values.sqrt() if is_tall else y @ basis
    outside = y - (F @ (basis @ (modes / values.sqrt())) if is_tall else basis @ modes)

    low, high = _RATIOS
    for _ in range(_REFINEMENTS):
        ratios = torch.logspace(low, high, _GRID, dtype=F.dtype, device=F.device)
        gains = 1 + ratios[:, None] * values
        # The imagined weight counts as one more sample, in place of that which the mean took.
        misfit = outside @ outside + (modes.square() / gains).sum(-1) + IMAGINED_VARIANCE / ratios
        best = int((count * misfit.log() + gains.log().sum(-1) + ratios.log()).argmin())
        low, high = (math.log10(ratios[i]) for i in (max(best - 1, 0), min(best + 1, _GRID - 1)))
    noise = float(misfit[best]) / count
    return float(ratios[best]) * noise, noise

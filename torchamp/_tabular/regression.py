"""Linear and logistic regression on a real table, with every remedy chosen automatically."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchamp._core.arguments import as_choice, as_count
from torchamp._engine.result import Status
from torchamp._tabular import amp as table_amp
from torchamp._tabular import ep as table_ep

# Earlier releases defined these here, and pickles may name them.
from torchamp._tabular.amp import _Dense, _Sparse, _Steadied, _WithIntercept  # noqa: F401
from torchamp._tabular.baselines import Lasso, lasso
from torchamp._tabular.table import Belief, Table, prepare
from torchamp.channels import Logistic

PRIORS = ("auto", "sparse", "gaussian")
MAX_STEPS = 1000

_BLOCK_ENTRIES = 2**22
_FEWEST_ROWS = 20  # with fewer, estimates of the error are too rough to warn by


@dataclasses.dataclass(frozen=True, kw_only=True)
class LinearPosterior:
    """A Gaussian belief about the field, intercept + weights . x, in the table's own units.

    The weights have the covariance diag(spread) - known^T known. The field at the `centre` of the
    training set has the variance `centre_variance`, and is taken to be independent of them.
    """

    weights: np.ndarray
    deviations: np.ndarray  # of each weight
    intercept: float
    centre: np.ndarray
    centre_variance: float
    spread: np.ndarray
    known: np.ndarray
    noise: float  # of continuous labels
    density: float
    method: str
    steps: int
    status: str
    inclusion: np.ndarray | None = None  # the probability that each weight is not zero
    notes: tuple[str, ...] = ()  # what the user should be told

    def field(self, X: Any) -> np.ndarray:
        return np.asarray(X @ self.weights) + self.intercept

    def field_variance(self, X: Any) -> np.ndarray:
        parts = []
        for block in dense_blocks(X):
            centred = block - self.centre
            own = ((centred * np.sqrt(self.spread)) ** 2).sum(-1)  # in any units, no overflow
            parts.append(own - ((centred @ self.known.T) ** 2).sum(-1))
        return np.maximum(np.concatenate(parts), 0) + self.centre_variance

    def label_deviation(self, X: Any) -> np.ndarray:
        return np.sqrt(self.field_variance(X) + self.noise)

    def probabilities(self, X: Any) -> np.ndarray:
        """Of the labels -1 and 1, averaged over the posterior."""
        omega, V = (torch.from_numpy(part) for part in (self.field(X), self.field_variance(X)))
        return Logistic().predictive_probabilities(omega, V).numpy()


@torch.no_grad()
def regress(
    X: Any,
    y: np.ndarray,
    *,
    is_binary: bool,
    prior: str,
    max_steps: int = MAX_STEPS,
    tol: float | None = None,
    sample_weight: Any = None,
) -> LinearPosterior:
    """X is an array or a SciPy sparse matrix, and binary labels are -1 and 1. Both are finite."""
    prior, max_steps = as_choice("prior", prior, PRIORS), as_count("max_steps", max_steps)
    if tol is None:  # the scale of a classifier drifts long after its predictions have settled
        tol = 1e-3 if is_binary else 1e-4
    table = prepare(in_best_form(X), y, sample_weight, is_binary)
    if not table.varies.any() or not table.unit:
        return _in_table_units(table, _only_the_mean(table), ())

    by_ep = table_ep.suits(table)
    baseline = None if prior == "gaussian" else lasso(table, 200 if by_ep else 40)
    found, rival = (table_ep if by_ep else table_amp).fit(table, prior, baseline, max_steps, tol)
    if found is None:
        raise ArithmeticError(
            "AMP diverged on these data. Look for extreme values in the features, and transform or "
            "drop them."
        )
    return _in_table_units(table, found, _notes(table, found, baseline, rival))


def in_best_form(X: Any) -> Any:
    """A sparse matrix becomes an array if it is small, and otherwise CSR."""
    if not hasattr(X, "tocsr"):
        return X
    return X.toarray() if math.prod(X.shape) <= _BLOCK_ENTRIES else X.tocsr()


def _only_the_mean(table: Table) -> Belief:
    zeros = table.y.new_zeros(int(table.varies.sum()))
    return Belief(
        **dict.fromkeys(["mean", "variance", "inclusion", "centre", "spread"], zeros),
        known=zeros.new_zeros(0, len(zeros)),
        level=table.log_odds if table.is_binary else 0.0,
        level_variance=1 / table.count / (table.information if table.is_binary else 1),
        noise=0.0 if table.is_binary else 1.0,
        density=0.0,
        error=1.0,
        method="the mean",
        steps=0,
        status=Status.CONVERGED,
    )


def _notes(
    table: Table, found: Belief, baseline: Lasso | None, ridge_error: float
) -> tuple[str, ...]:
    if len(table.y) < _FEWEST_ROWS:
        return ()
    rivals = {
        "The LASSO": (baseline.error if baseline else math.inf, "Compare the two on other rows."),
        "Ridge regression": (ridge_error, "Try the Gaussian prior."),
    }
    return tuple(
        f"{name} seems to predict better than this fit: on new rows it should leave {error:.0%} "
        f"of the labels' variance unexplained, against {found.error:.0%}. {remedy}"
        for name, (error, remedy) in rivals.items()
        if table.is_clearly_less(error, found.error)
    )


def _in_table_units(table: Table, found: Belief, notes: tuple[str, ...]) -> LinearPosterior:
    def whole(values: Tensor) -> np.ndarray:
        """With zeros for the constant columns."""
        filled = np.zeros((*values.shape[:-1], len(table.varies)))
        filled[..., table.varies.numpy()] = values.numpy()
        return filled

    factors = table.factors[table.varies]
    scales = table.unit * factors
    weights = whole(scales * found.mean)
    centre = table.means.numpy() + whole(found.centre / factors)
    return LinearPosterior(
        weights=weights,
        deviations=whole(scales * found.variance.sqrt()),
        intercept=float(table.level + table.unit * found.level - centre @ weights),
        centre=centre,
        centre_variance=table.unit**2 * found.level_variance,
        spread=whole(scales.square() * found.spread),
        known=whole(scales * found.known),
        noise=table.unit**2 * found.noise,
        density=found.density,
        method=found.method,
        steps=found.steps,
        status=found.status.name,
        inclusion=whole(found.inclusion),
        notes=notes,
    )


def dense_blocks(X: Any) -> Iterator[np.ndarray]:
    rows, is_sparse = max(_BLOCK_ENTRIES // X.shape[1], 1), hasattr(X, "tocsr")
    X = X.tocsr() if is_sparse else X
    for first in range(0, X.shape[0], rows):
        block = X[first : first + rows]
        yield np.asarray(block.toarray() if is_sparse else block, dtype=np.float64)

"""What is learned from a table, and how it predicts. Estimators and model files store these."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from torchamp._engine.result import Result, Status
from torchamp.channels import Logistic

_BLOCK_ENTRIES = 2**22  # of new rows, that are made dense at once
_POINTS = 256  # of Sobol's sequence, each with its mirror image, for the mean of a softmax
_ROWS = 256  # whose points are held at once
# In place of an `ending`, where no column varies or the labels do not.
NO_RUN: dict[str, Any] = {"density": 0.0, "method": "the mean", "steps": 0, "status": "CONVERGED"}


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
    status: str  # the name of a `Status`
    inclusion: np.ndarray | None = None  # the probability that each weight is not zero
    notes: tuple[str, ...] = ()  # its doubts

    def field(self, X: Any) -> np.ndarray:
        return np.asarray(X @ self.weights) + self.intercept

    def field_variance(self, X: Any) -> np.ndarray:
        parts = []
        for block in _dense_blocks(X):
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


@dataclasses.dataclass(frozen=True, kw_only=True)
class ClassPosterior:
    """A Gaussian belief about the fields, intercept + weights x, in the table's own units.

    For x less the `centre` of the training set, they have the covariance
    |scales x|^2 spread - sum_j (known[j] . x)^2 gained[j]. If there is a `root`, of shape
    (directions, classes, N + 1), they also vary along each root[i] (x, 1).
    """

    weights: np.ndarray  # (classes, N), which sum to 0 over the classes
    deviations: np.ndarray
    inclusion: np.ndarray  # (N,): the probability that a feature matters to any class
    intercept: np.ndarray
    centre: np.ndarray
    scales: np.ndarray
    spread: np.ndarray
    known: np.ndarray
    gained: np.ndarray
    density: float
    method: str
    steps: int
    status: str  # the name of a `Status`
    notes: tuple[str, ...] = ()
    root: np.ndarray | None = None

    def field(self, X: Any) -> np.ndarray:
        return np.asarray(X @ self.weights.T) + self.intercept

    def probabilities(self, X: Any, doubt: np.ndarray | None = None) -> np.ndarray:
        """Averaged over the posterior. `doubt` is more variance for each row and class."""
        k, found, first = len(self.weights), [], 0
        with torch.device("cpu"):
            uniform = torch.quasirandom.SobolEngine(k, True, 0).draw(_POINTS, dtype=torch.float64)
        normal = torch.special.ndtri(uniform.clamp(min=1e-12))
        normal = torch.cat([normal, -normal])
        for block in _dense_blocks(X):
            for rows in np.array_split(block, math.ceil(len(block) / _ROWS)):
                centred, own = rows - self.centre, slice(first, first := first + len(rows))
                covariance = np.square(centred * self.scales).sum(-1)[:, None, None] * self.spread
                covariance -= np.tensordot(np.square(centred @ self.known.T), self.gained, 1)
                if self.root is not None:
                    moves = np.tensordot(np.c_[centred, np.ones(len(rows))], self.root, (1, 2))
                    covariance += moves.swapaxes(1, 2) @ moves
                covariance += 0 if doubt is None else doubt[own, :, None] * np.eye(k)
                values, basis = torch.linalg.eigh(torch.from_numpy(covariance))
                root = (basis * values.relu().sqrt()[:, None]) @ basis.mT
                fields = torch.from_numpy(self.field(rows))[:, None] + normal @ root
                found.append(fields.softmax(-1).mean(1).numpy())
        return np.concatenate(found)


def ending(run: Result, method: str, density: float) -> dict[str, Any]:
    """The fields in which either posterior says how it was found."""
    if run.status is Status.DIVERGED:
        raise ArithmeticError(
            "AMP diverged on these data. Look for extreme values in the features, and transform or "
            "drop them."
        )
    return {
        "density": density,
        "method": f"{method} with a {'sparse' if density < 1 else 'Gaussian'} prior",
        "steps": run.steps,
        "status": run.status.name,
        "notes": run.doubts,
    }


def _dense_blocks(X: Any) -> Iterator[np.ndarray]:
    rows, is_sparse = max(_BLOCK_ENTRIES // X.shape[1], 1), hasattr(X, "tocsr")
    X = X.tocsr() if is_sparse else X
    for first in range(0, X.shape[0], rows):
        block = X[first : first + rows]
        yield np.asarray(block.toarray() if is_sparse else block, dtype=np.float64)

"""Any covariance of a few units, as independent noises, one window, and a few shifts.

With each unit's deviation d chosen well, V / (d d^T) = 1 - (1 - lowest) e e^T + a small positive
rest. The direction e, in which the units are anticorrelated, is a window on independent units. The
rest is averaged by Gauss-Hermite rules. For a V that treats all units alike there is none.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from torchamp._core.gaussian_rules import hermite_grid

_FACTORINGS, _NEWTON_STEPS = 12, 6
_MOST_SHIFTS = 4096


class Split(NamedTuple):
    deviations: np.ndarray  # d, (K,)
    loadings: np.ndarray  # e, (K,)
    gamma: float  # 1 / lowest - 1
    shifts: np.ndarray  # in units of d, (count, K)
    chances: np.ndarray


def split_covariance(V: np.ndarray, tolerance: float) -> Split | None:
    """The one with the fewest shifts that was found. None if even that has too many."""
    best, fewest = None, _MOST_SHIFTS + 1
    for variances in _candidates(V):
        values, basis = _whitened(V, variances)
        if not values[0] > 0:
            continue
        excess = values[2:] / values[1] - 1
        # A rule of n nodes errs by about (s / (2 + s))^n on a shift of variance s.
        ratios = np.clip(excess / (2 + excess), tolerance**2, 0.999)
        counts = np.ceil(math.log(tolerance) / np.log(ratios)).astype(int)
        if math.prod(counts.tolist()) < fewest:
            best, fewest = (variances, values, basis, excess, counts), math.prod(counts.tolist())
        if fewest == 1:
            break
    if best is None:
        return None
    variances, values, basis, excess, counts = best
    nodes, chances = hermite_grid(counts.tolist())
    is_kept = chances > tolerance**1.5
    shifts = (nodes * excess.clip(min=0) ** 0.5) @ basis[:, 2:].T
    deviations, gamma = np.sqrt(variances * values[1]), values[1] / values[0] - 1
    return Split(deviations, basis[:, 0], gamma, shifts[is_kept], chances[is_kept])


def _whitened(V: np.ndarray, variances: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return np.linalg.eigh(V / np.sqrt(np.outer(variances, variances)))


def _candidates(V: np.ndarray) -> Iterator[np.ndarray]:
    """Guesses of d^2, up to a factor."""
    variances = V.diagonal()
    yield variances
    for _ in range(_FACTORINGS):  # what one common factor leaves of each variance
        values, basis = _whitened(V, variances)
        rest = values[1:].mean()
        variances = V.diagonal() + (rest - values[0]) * basis[:, 0] ** 2 * variances
    yield variances
    # Newton's method makes the second and third eigenvalues equal, which saves a direction.
    for _ in range(_NEWTON_STEPS):
        values, basis = _whitened(V, variances)
        second, third = basis[:, 1], basis[:, 2]
        slopes = np.stack([third**2 - second**2, second * third])
        move = np.linalg.lstsq(slopes, [math.log(values[2] / values[1]), 0], rcond=1e-6)[0]
        variances = variances * np.exp(move.clip(-0.5, 0.5))
        yield variances

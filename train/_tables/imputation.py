"""Filling missing cells from the other columns, and carrying the doubt into the fit.

The columns and the target are taken to be jointly Gaussian. Several completed tables are drawn
from that model's posterior, each is fitted, and Rubin's rules pool the fits. The target must take
part: a cell drawn without it is unrelated to it, which moves weight to correlated columns.
"""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import scipy.stats

_MOST_FEATURES = 200  # in the joint model, whose cost grows as the cube
_ROWS_FOR_EACH_FEATURE = 4  # with fewer, the draws would learn the target by heart
_FEWEST_DRAWS, _MOST_DRAWS = 5, 10
_MOST_STEPS_BETWEEN = 10  # two draws
_SKIPPED_DRAWS = 10  # while the chain forgets its start
_RIDGE = 1e-8  # added to each variance, so that equal columns leave the covariance invertible
_BLOCK_ENTRIES = 2**22


@dataclasses.dataclass(frozen=True, kw_only=True)
class JointModel:
    """Some features x, of which (x - centre) / scales is Gaussian with this `correlation`."""

    places: np.ndarray  # among all the features
    centre: np.ndarray
    scales: np.ndarray
    correlation: np.ndarray

    def fill(self, X: np.ndarray, gaps: np.ndarray, posterior: Any) -> np.ndarray:
        """Put each gap's conditional mean in X. Return the variance that this hides in a field.

        With the gaps' conditional covariance C, that is w^T C w + diag(C) . var(w).
        """
        Z = (X[:, self.places] - self.centre) / self.scales
        weights, deviations = (
            np.atleast_2d(part)[:, self.places].T * self.scales[:, None]
            for part in (posterior.weights, posterior.deviations)
        )
        doubt = np.zeros((len(X), weights.shape[1]))
        precision = np.linalg.inv(self.correlation)
        for rows, at, means, C in _conditionals(Z, gaps[:, self.places], precision):
            X[rows, self.places[at]] = self.centre[at] + self.scales[at] * means
            own = np.einsum("rii,ric->rc", C, deviations[at] ** 2)
            doubt[rows[:, 0]] = (weights[at] * (C @ weights[at])).sum(1) + own
        return doubt.reshape(len(X), *posterior.weights.shape[:-1])


def _conditionals(
    Z: np.ndarray, gaps: np.ndarray, precision: np.ndarray
) -> Iterator[tuple[np.ndarray, ...]]:
    """For rows with equally many gaps m: the rows, the gaps, their mean and their covariance C.

    With the precision P and the observed cells o, C = P[m, m]^-1 and the mean is -C P[m, o] z[o].
    """
    counts = gaps.sum(1)
    for count in np.unique(counts[counts > 0]):
        alike = np.flatnonzero(counts == count)
        for rows in np.array_split(alike, math.ceil(len(alike) * count**2 / _BLOCK_ENTRIES)):
            at = np.nonzero(gaps[rows])[1].reshape(-1, count)
            C = np.linalg.inv(precision[at[:, :, None], at[:, None]])
            pull = np.take_along_axis(np.where(gaps[rows], 0, Z[rows]) @ precision, at, 1)
            yield rows[:, None], at, -(C @ pull[..., None])[..., 0], C


def joint_features(
    X: np.ndarray, gaps: np.ndarray, targets: np.ndarray, columns: Sequence[slice]
) -> np.ndarray:
    """As many whole columns as their known rows can support, those nearest to the target first."""
    units = _standardised(targets)[0]
    nearness = [np.abs(units.T @ _standardised(X[:, column])[0]).max() for column in columns]
    places: list[int] = []
    fewest = len(X)
    for column in (columns[j] for j in np.argsort(nearness, kind="stable")[::-1]):
        known = min(fewest, int((~gaps[:, column].any(1)).sum()))
        width = len(places) + column.stop - column.start
        if width <= _MOST_FEATURES and (width + units.shape[1]) * _ROWS_FOR_EACH_FEATURE <= known:
            places, fewest = [*places, *range(column.start, column.stop)], known
    return np.sort(np.array(places, int))


def _standardised(values: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    centre, scales = values.mean(0), np.where(np.ptp(values, 0) > 0, values.std(0), 1)
    return (values - centre) / scales, centre, scales


def impute(
    X: np.ndarray, gaps: np.ndarray, targets: np.ndarray, places: np.ndarray, is_flagged: np.ndarray
) -> tuple[JointModel, list[np.ndarray]]:
    """The model of the features at `places`, and draws of their gaps, as X[gaps] lists them.

    This is Gibbs sampling: the mean and the precision given the whole table, then the gaps given
    those. X holds first guesses. `is_flagged` marks features whose gaps have an indicator of their
    own. The data cannot tell its weight from a shift of all those gaps, so their mean is held.
    """
    Z, centre, scales = _standardised(np.c_[X[:, places], targets])
    own = np.c_[gaps[:, places], np.zeros(targets.shape, bool)]
    n, share = len(Z), own.any(1).mean()
    # The more rows have gaps, the slower the chain and the more its draws differ.
    count = int(np.clip(100 * share, _FEWEST_DRAWS, _MOST_DRAWS)) if share else 0
    steps = math.ceil(3 / max(1 - share, 3 / _MOST_STEPS_BETWEEN))
    # What a regression of one column on the rest leaves. With n, each step would understate the
    # residuals, and they would shrink to nothing where few rows are whole.
    freedom = n - Z.shape[1]
    source, draws, moments = np.random.default_rng(0), [], []
    for step in range(steps * (_SKIPPED_DRAWS + count) if count else 0):
        mean, scatter = _moments(Z)
        precision = scipy.stats.wishart.rvs(freedom, np.linalg.inv(scatter), random_state=source)
        mean += _noise(np.linalg.inv(n * precision), source)
        for rows, at, means, C in _conditionals(Z - mean, own, precision):
            Z[rows, at] = mean[at] + means + _noise(C, source)
        for j in np.flatnonzero(is_flagged[places]):
            Z[own[:, j], j] -= Z[own[:, j], j].mean() - Z[~own[:, j], j].mean()
        if step >= steps * _SKIPPED_DRAWS and (step + 1) % steps == 0:
            draws.append((centre + scales * Z)[own])
            moments.append(_moments(Z))
    mean, scatter = (np.mean(part, 0) for part in zip(*moments or [_moments(Z)], strict=True))
    k = len(places)  # the target is unknown when predicting
    model = JointModel(
        places=places,
        centre=(centre + scales * mean)[:k],
        scales=scales[:k],
        correlation=scatter[:k, :k] / n,
    )
    return model, draws


def _moments(Z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    centred = Z - (mean := Z.mean(0))
    return mean, centred.T @ centred + _RIDGE * len(Z) * np.eye(len(mean))


def _noise(covariance: np.ndarray, source: np.random.Generator) -> np.ndarray:
    normal = source.standard_normal((*covariance.shape[:-1], 1))
    return (np.linalg.cholesky(covariance) @ normal)[..., 0]


def pooled(fits: Sequence[Any]) -> tuple[Any, np.ndarray]:
    """Rubin's rules: of m fits, the variance is within + (1 + 1 / m) between.

    The posterior keeps the first fit's covariance as the one within. The array holds that between,
    as offsets of each fit's weights and then its intercept, whose squares add up to it.
    """

    def stacked(name: str) -> np.ndarray:
        return np.array([getattr(fit, name) for fit in fits])

    m, offsets = (
        len(fits),
        np.concatenate([stacked("weights"), stacked("intercept")[..., None]], -1),
    )
    offsets = (offsets - offsets.mean(0)) * math.sqrt((1 + 1 / m) / (m - 1))
    variances = (stacked("deviations") ** 2).mean(0) + (offsets[..., :-1] ** 2).sum(0)
    means = {
        name: stacked(name).mean(0)
        for name in ("weights", "intercept", "inclusion", "density", "noise")
        if getattr(fits[0], name, None) is not None
    }
    return dataclasses.replace(fits[0], deviations=np.sqrt(variances), **means), offsets


def variance_between(offsets: np.ndarray, X: np.ndarray) -> np.ndarray:
    """Of each row's field, over the fits that `pooled` was given."""
    return np.sum([(X @ one[..., :-1].T + one[..., -1]) ** 2 for one in offsets], 0)

"""The sparse posterior as an average over supports, for columns that can stand in for each other.

There the posterior has several modes, and expectation propagation is sure of one, or swings between
them. Given the support the weights are Gaussian, so a Markov chain need only add, drop and swap
columns. It runs in continuous time: every jump is taken, and a support counts as long as it lasts.
"""

import functools
import math
from collections import defaultdict
from typing import NamedTuple

import numpy as np
from scipy.special import expit

Support = tuple[int, ...]

# A jump from a support of k columns works on k N numbers.
_MOST_COLUMNS, _MOST_NUMBERS, _CACHED_NUMBERS = 100, 2**17, 2**22
# The chain runs in legs, until two in a row agree.
_JUMPS, _MOST_LEGS = 400, 6
# The covariance is kept whole among this many columns, leaving out those that are this rare.
_MOST_CORRELATED, _RARE = 256, 1e-9
_ROUNDING = 1e-15  # of E x^2 - (E x)^2, as a share of either


class Average(NamedTuple):
    mean: np.ndarray
    variance: np.ndarray
    inclusion: np.ndarray
    spread: np.ndarray  # the covariance is diag(spread) - known^T known
    known: np.ndarray


class _State(NamedTuple):
    mean: np.ndarray  # of the weights in the support,
    covariance: np.ndarray
    moments: np.ndarray  # P(x != 0), E x and E x^2 for each weight, given the rest of the support
    stays: np.ndarray  # the chance that each column keeps its place against all others
    rates: np.ndarray  # cumulative, of flipping each column, and then of each swap


class _Leg(NamedTuple):
    visits: list[tuple[float, list[int], np.ndarray, np.ndarray]]  # share, support, its Gaussian
    mean: np.ndarray
    moments: np.ndarray
    end: Support


def is_affordable(count: float, n: int) -> bool:
    return count <= _MOST_COLUMNS and count * n <= _MOST_NUMBERS


class Chain:
    """For y = F x + N(0, noise), where each weight is N(0, slab) with the chance `density`."""

    def __init__(
        self, F: np.ndarray, y: np.ndarray, noise: float, density: float, slab: float
    ) -> None:
        self.F, self.noise, self.slab, n = F, noise, slab, F.shape[1]
        self.odds = math.log(density / (1 - density))
        self.squares, self.pulls = np.einsum("ij,ij->j", F, F) / noise, y @ F / noise
        rows = _CACHED_NUMBERS // n
        self._overlaps = functools.lru_cache(rows)(lambda j: F[:, j] @ F / noise)
        self.state = functools.lru_cache(int(rows / (density * n + 5)))(self._state)

    def average(self, support: Support) -> Average | None:
        """From the given start, with a fixed seed. None if the chain does not settle."""
        source = np.random.default_rng(0)
        last = self._leg(support, source)
        for _ in range(_MOST_LEGS - 1):
            before, last = last, self._leg(last.end, source)
            # Two draws from the posterior would differ by about 2 for each weight.
            gap = np.square(self.F @ (last.mean - before.mean)).sum() / self.noise
            if gap < last.moments[0].sum() + 1:
                return _summary(before, last)
        return None

    def _leg(self, support: Support, source: np.random.Generator) -> _Leg:
        times: dict[Support, float] = defaultdict(float)
        gaussians, moments = {}, np.zeros((3, n := len(self.pulls)))
        for draw in source.random(_JUMPS):
            state = self.state(support)
            times[support] += (time := 1 / state.rates[-1])
            gaussians[support] = state.mean, state.covariance
            moments += time * state.moments
            slot, column = divmod(int(state.rates.searchsorted(draw * state.rates[-1])), n)
            flipped = {column, support[slot - 1]} if slot else {column}
            support = tuple(sorted(flipped.symmetric_difference(support)))
        total, mean = sum(times.values()), np.zeros(n)
        visits = [(time / total, list(key), *gaussians[key]) for key, time in times.items()]
        for share, active, part, _ in visits:
            mean[active] += share * part
        return _Leg(visits, mean, moments / total, support)

    def _state(self, support: Support) -> _State:
        active, n = list(support), len(self.pulls)
        overlaps = np.array([self._overlaps(j) for j in active]).reshape(-1, n)
        covariance = np.linalg.inv(overlaps[:, active] + np.eye(len(active)) / self.slab)
        mean, own = covariance @ self.pulls[active], covariance.diagonal()
        shifts = covariance @ overlaps
        # Each weight's precision and pull if it were added, or in the support is added again.
        A = np.maximum(self.squares - (overlaps * shifts).sum(0), 0) + 1 / self.slab
        B = self.pulls - mean @ overlaps
        A[active], B[active] = 1 / own, mean / own
        gains = self._gain(A, B)
        chances = expit(self.odds + gains)
        moments = chances * np.array([np.ones(n), B / A, 1 / A + (B / A) ** 2])
        flips = chances.copy()
        flips[active] = expit(-self.odds - gains[active])

        # With column i gone, its place is drawn afresh from all that are free, itself included.
        swaps = self._gain(A + shifts**2 / own[:, None], B + shifts * (mean / own)[:, None])
        swaps[:, active] = -np.inf
        top = np.maximum(swaps.max(1), gains[active])
        swaps, stays = np.exp(swaps - top[:, None]), np.exp(gains[active] - top)
        totals = swaps.sum(1) + stays
        rates = np.concatenate([flips + 1e-200, (swaps / totals[:, None]).ravel()]).cumsum()
        return _State(mean, covariance, moments, stays / totals, rates)

    def _gain(self, A: np.ndarray, B: np.ndarray) -> np.ndarray:
        """ln of the factor by which a column raises the evidence."""
        return 0.5 * (B * B / A - np.log(A * self.slab))


def _summary(first: _Leg, second: _Leg) -> Average:
    visits, mean = first.visits + second.visits, (first.mean + second.mean) / 2
    moments, seen = (first.moments + second.moments) / 2, np.zeros(n := len(mean))
    for share, active, *_ in visits:
        seen[active] += share
    # The mean averages whole fits, so that it fits too. The variance also counts rare columns.
    variance = np.maximum(moments[2] - moments[1] ** 2, _ROUNDING * moments[2])

    kept = np.argsort(-seen)[: min(np.count_nonzero(seen > _RARE), _MOST_CORRELATED)]
    places = np.full(n, len(kept))  # all others share one place, which is then cut off
    places[kept] = range(len(kept))
    total = np.zeros((len(kept) + 1,) * 2)
    for share, active, part, covariance in visits:
        where, gap = places[active], np.append(-mean[kept], 0)
        gap[where] += part
        total += share / 2 * np.outer(gap, gap)
        total[np.ix_(where, where)] += share / 2 * covariance
    scales = np.sqrt(total.diagonal()[:-1])
    values, basis = np.linalg.eigh(total[:-1, :-1] / scales / scales[:, None])
    largest, spread, known = values.max(initial=0), variance.copy(), np.zeros((len(kept), n))
    spread[kept] = largest * scales**2
    known[:, kept] = np.sqrt(largest - values)[:, None] * basis.T * scales
    return Average(mean, variance, moments[0].clip(max=1), spread, known)

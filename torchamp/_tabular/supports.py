"""The sparse posterior as an average over supports, for columns that can stand in for each other.

There the posterior has several modes, and expectation propagation is sure of one, or swings between
them. Given the support the weights are Gaussian, so a Markov chain need only add, drop and swap
columns. It runs in continuous time: every jump is taken, and a support counts as long as it lasts.

The noise and the density are uncertain too. Held at their best values, they would make the chain
too sure of the columns that fit the noise. So Gibbs sampling draws them anew as it goes.
"""

import copy
import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple, Self

import numpy as np
from scipy.special import expit

Support = tuple[int, ...]

# A jump from a support of k columns works on k N numbers.
_MOST_COLUMNS, _MOST_NUMBERS, _CACHED_NUMBERS = 100, 2**17, 2**22
# The chain runs in legs, until two in a row agree. A leg draws the parameters so many times.
_JUMPS, _MOST_LEGS, _DRAWS = 400, 6, 8
# The covariance is kept whole among this many columns, leaving out those that are this rare.
_MOST_CORRELATED, _RARE = 256, 1e-9
_ROUNDING = 1e-15  # of E x^2 - (E x)^2, as a share of either


class Average(NamedTuple):
    mean: np.ndarray
    variance: np.ndarray
    inclusion: np.ndarray
    spread: np.ndarray  # the covariance is diag(spread) - known^T known
    known: np.ndarray
    noise: float


class Hyperprior(NamedTuple):
    """The density is Beta(1, 1 + imagined_zeros), and the noise has Jeffreys's prior."""

    imagined_zeros: float
    rows: float | None  # the degrees of freedom of the labels; None if their noise is known
    least_noise: float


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
    noise: float


def is_affordable(count: float, n: int) -> bool:
    return count <= _MOST_COLUMNS and count * n <= _MOST_NUMBERS


class Chain:
    """For y = F x + N(0, noise), where each weight is N(0, slab) with the chance `density`."""

    def __init__(
        self, F: np.ndarray, y: np.ndarray, noise: float, density: float, slab: float
    ) -> None:
        self.F, self.y, self.slab = F, y, slab
        self._squares, self._pulls = np.einsum("ij,ij->j", F, F), y @ F
        self._overlaps = functools.lru_cache(_CACHED_NUMBERS // F.shape[1])(lambda j: F[:, j] @ F)
        self._assume(noise, density)

    def average(self, support: Support, hyperprior: Hyperprior | None = None) -> Average | None:
        """From the given start, with a fixed seed. None if the chain does not settle."""
        legs = self._legs(support, hyperprior, np.random.default_rng(0))
        # The first leg only forgets the start.
        for before, last in itertools.pairwise(itertools.islice(legs, 1, 1 + _MOST_LEGS)):
            # Two draws from the posterior would differ by about 2 for each weight.
            gap = np.square(self.F @ (last.mean - before.mean)).sum() / last.noise
            if gap < last.moments[0].sum() + 1:
                return _summary(_pooled([before, last]))
        return None

    def _assume(self, noise: float, density: float) -> Self:
        n = len(self._pulls)
        self.noise, self.odds = noise, math.log(density / (1 - density))
        self.squares, self.pulls = self._squares / noise, self._pulls / noise
        self.state = functools.lru_cache(int(_CACHED_NUMBERS / n / (density * n + 5)))(self._state)
        return self

    def _legs(
        self, support: Support, hyperprior: Hyperprior | None, source: np.random.Generator
    ) -> Iterator[_Leg]:
        chain = self
        while True:
            parts = []
            for _ in range(_DRAWS):
                parts.append(part := chain._walk(support, source))
                drawn = source.choice(len(part.visits), p=[visit[0] for visit in part.visits])
                support = tuple(part.visits[drawn][1])
                if hyperprior is not None:
                    chain = chain._redrawn(support, hyperprior, source)
            yield _pooled(parts)

    def _redrawn(self, support: Support, prior: Hyperprior, source: np.random.Generator) -> Self:
        """With the noise and the density drawn from their laws given this support."""
        k, n, noise, state = len(support), len(self.pulls), self.noise, self.state(support)
        if prior.rows is not None:
            values, basis = np.linalg.eigh(state.covariance)
            x = state.mean + basis @ (values.clip(min=0) ** 0.5 * source.normal(size=k))
            misfit = np.square(self.y - self.F[:, list(support)] @ x).sum()
            noise = max(misfit / source.chisquare(prior.rows), prior.least_noise)
        return copy.copy(self)._assume(noise, source.beta(k + 1, n - k + 1 + prior.imagined_zeros))

    def _walk(self, support: Support, source: np.random.Generator) -> _Leg:
        times: dict[Support, float] = defaultdict(float)
        gaussians, moments = {}, np.zeros((3, n := len(self.pulls)))
        for draw in source.random(_JUMPS // _DRAWS):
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
        return _Leg(visits, mean, moments / total, self.noise)

    def _state(self, support: Support) -> _State:
        active, n = list(support), len(self.pulls)
        overlaps = np.array([self._overlaps(j) for j in active]).reshape(-1, n) / self.noise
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


def _pooled(legs: list[_Leg]) -> _Leg:
    visits = [(share / len(legs), *rest) for leg in legs for share, *rest in leg.visits]
    means = (np.mean(parts, 0) for parts in zip(*(leg[1:] for leg in legs), strict=True))
    return _Leg(visits, *means)  # type: ignore[arg-type]


def _summary(leg: _Leg) -> Average:
    (visits, mean, moments, noise), seen = leg, np.zeros(n := len(leg.mean))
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
        total += share * np.outer(gap, gap)
        total[np.ix_(where, where)] += share * covariance
    scales = np.sqrt(total.diagonal()[:-1])
    values, basis = np.linalg.eigh(total[:-1, :-1] / scales / scales[:, None])
    largest, spread, known = values.max(initial=0), variance.copy(), np.zeros((len(kept), n))
    spread[kept] = largest * scales**2
    known[:, kept] = np.sqrt(largest - values)[:, None] * basis.T * scales
    return Average(mean, variance, moments[0].clip(max=1), spread, known, float(noise))

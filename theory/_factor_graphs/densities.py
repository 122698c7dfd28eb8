"""Distributions of messages about one bit, on a grid.

With the true noise assumed, a log ratio of size L has the wrong sign with probability
1 / (1 + e^L). So a density is a weight for each size. A size between two bins is shared between
them so as to keep its entropy, which cancels the leading error of the grid.
"""

import functools
import math
from collections.abc import Mapping

import numpy as np
import scipy.sparse
from scipy.special import expit

CERTAIN = 700.0  # the size in the last bin
_BINS, _LARGEST, _EVEN_UP_TO = 160, 30.0, 1.0  # bins widen in proportion beyond the last number
# Near 0 the entropy is quadratic in the size, and the chance of an error linear. So there are more
# bins there, at these multiples of the first width.
_NEAR_ZERO = (1 / 32, 1 / 8, 1 / 4, 1 / 2, 3 / 4, 3 / 2, 5 / 2)
_NORMAL = np.linspace(-8, 8, 401)
_NORMAL_WEIGHTS = np.exp(-(_NORMAL**2) / 2) / np.exp(-(_NORMAL**2) / 2).sum()


def _entropy(size: np.ndarray) -> np.ndarray:
    """In bits."""
    return (np.logaddexp(0, -size) + size * expit(-size)) / math.log(2)


class Densities:
    """The rules of density evolution, for the sizes in a grid that runs from 0 to `CERTAIN`."""

    def __init__(self, sizes: np.ndarray) -> None:
        self.entropies = np.append(_entropy(sizes[:-1]), 0)
        self.useless, self.perfect = np.eye(len(sizes))[[0, -1]]
        left, right = sizes[:, None], sizes
        disagree = expit(left) * expit(-right) + expit(-left) * expit(right)
        chances = np.stack([1 - disagree, disagree])
        sums = np.stack([left + right, np.abs(left - right)])
        sums[:, -1] = sums[:, :, -1] = np.inf
        # The mse, misclassification and entropy of the sum of two messages, for each pair of bins.
        wrong = expit(-sums)
        scores = [4 * wrong * (1 - wrong), wrong, _entropy(sums.clip(max=2 * CERTAIN))]
        self.scores = (chances * np.stack(scores)).sum(1)

        self._pairs = np.triu_indices(len(sizes))
        parity = np.log1p(-disagree) - np.log(disagree)
        self._at_bit = self._table(sums, chances)
        self._at_check = self._table(parity[None], np.ones((1, *parity.shape)))

    def binned(self, sizes: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """A density for each row of sizes, (rows, bins)."""
        rows, bins = len(sizes), len(self.entropies)
        below, share = self._split(sizes)
        below += bins * np.arange(rows)[:, None]
        counts = np.bincount(below.ravel(), (weights * (1 - share)).ravel(), rows * bins)
        counts += np.bincount(below.ravel() + 1, (weights * share).ravel(), rows * bins)
        return counts.reshape(rows, bins)

    def channel(self, kind: str, noise: np.ndarray) -> np.ndarray:
        """What is received, for each noise, (noises, bins)."""
        noise = noise[:, None]
        if kind == "erasure":
            return noise * self.useless + (1 - noise) * self.perfect
        noise = noise.clip(min=1e-300)
        if kind == "flip":
            return self.binned(np.abs(np.log((1 - noise).clip(1e-300) / noise)), np.ones(1))
        return self.binned(np.abs(2 / noise + 2 / np.sqrt(noise) * _NORMAL), _NORMAL_WEIGHTS)

    def at_bit(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """The density of the sum of two log ratios."""
        return self._combined(self._at_bit, first, second)

    def at_check(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """That of the message about the parity of two bits."""
        return self._combined(self._at_check, first, second)

    def powers(self, density: np.ndarray, counts: Mapping[int, float], at_bit: bool) -> np.ndarray:
        """For each count, that many messages less one, combined. (counts, bins)."""
        combine, nothing = (self.at_bit, self.useless) if at_bit else (self.at_check, self.perfect)
        known = {0: nothing, 1: density}

        def power(count: int) -> np.ndarray:
            if count not in known:
                parts = (part for part in known if part and count - part in known)
                part = next(parts, count - 1 if count % 2 else count // 2)
                known[count] = combine(power(part), power(count - part))
            return known[count]

        return np.stack([power(count - 1) for count in counts])

    def _split(self, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The bin below each size, and the share that goes to the one above."""
        grid = self.entropies
        entropy = np.where(sizes < CERTAIN, _entropy(sizes.clip(max=CERTAIN)), 0)
        below = (np.searchsorted(-grid, -entropy) - 1).clip(0, len(grid) - 2)
        return below, ((grid[below] - entropy) / (grid[below] - grid[below + 1])).clip(0, 1)

    def _table(self, sizes: np.ndarray, chances: np.ndarray) -> scipy.sparse.csr_array:
        """From unordered pairs of bins to the bins of their outcomes."""
        first, second = self._pairs
        chances = chances[:, first, second] * np.where(first == second, 0.5, 1)
        below, share = self._split(sizes[:, first, second])
        rows = np.concatenate([below, below + 1])
        columns = np.broadcast_to(np.arange(len(first)), rows.shape)
        weights = np.concatenate([chances * (1 - share), chances * share])
        return scipy.sparse.csr_array((weights.ravel(), (rows.ravel(), columns.ravel())))

    def _combined(
        self, table: scipy.sparse.csr_array, first: np.ndarray, second: np.ndarray
    ) -> np.ndarray:
        left, right = self._pairs
        density = table @ (first[left] * second[right] + first[right] * second[left])
        density[density < 1e-100] = 0  # or products would be subnormal, and slow
        return density / density.sum()  # rounding in the total grows with each power


@functools.cache
def densities_for(kind: str) -> Densities:
    """Erasures need only two bins, and are then exact."""
    if kind == "erasure":
        return Densities(np.array([0, CERTAIN]))
    sizes = _EVEN_UP_TO * np.sinh(np.linspace(0, math.asinh(_LARGEST / _EVEN_UP_TO), _BINS - 1))
    return Densities(np.sort([*sizes, *(sizes[1] * np.array(_NEAR_ZERO)), CERTAIN]))

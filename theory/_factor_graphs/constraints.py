"""What a factor does to a population of beliefs, (q, size): edges between groups, and clauses.

Each kind has a signal, which grows with the number of factors and with their strength. The free
entropy is `baseline`, that of uniform beliefs, plus a part that depends on the beliefs alone, plus
`coupling`: the factors per variable, times E z ln z, where z is the weight that independent beliefs
give a factor, over its mean.
"""

import abc
import math
from typing import Any

import numpy as np
from scipy.special import xlogy

_BINS = 257


class Constraint(abc.ABC):
    """One kind of factor, as population dynamics sees it.

    Attributes:
        states, arity: of a variable, and of a factor.
        first_signal: as the power heard by a variable tends to 0, the signal of a fixed point tends
            to this, or if the uniform point is not fixed, to this times the power.
        is_quiet: whether the uniform point is fixed.
        memory: the factor by which a sweep shrinks the skewness of weak beliefs.
        saturation: the signal beyond which only the degree can grow.
        sweeps_per_table: how seldom `table` may be taken without adding to the error.
    """

    states: int
    arity: int
    first_signal: float
    sweeps_per_table: int
    is_quiet = True
    memory = 0.0
    saturation = 0.0

    @abc.abstractmethod
    def evidence(
        self, beliefs: np.ndarray, source: np.random.Generator
    ) -> tuple[np.ndarray, float]:
        """A weighted pool of messages, and the power that a variable hears for a unit of signal.

        The power is the sum of the chi-squared divergences of its messages from uniform.
        """

    @abc.abstractmethod
    def received(self, evidence: np.ndarray, signal: float, saturated: bool) -> tuple[Any, float]:
        """The messages at this signal, and the mean number that a variable gets."""

    @abc.abstractmethod
    def information(self, beliefs: np.ndarray, signal: float, source: np.random.Generator) -> float:
        """The sum of E z ln z over a variable's factors, with that variable's state fixed."""

    @abc.abstractmethod
    def table(self, beliefs: np.ndarray, source: np.random.Generator) -> np.ndarray:
        """All that `coupling` needs to know of the beliefs."""

    @abc.abstractmethod
    def coupling(self, table: np.ndarray, signal: np.ndarray) -> np.ndarray:
        """Linear in the tables, (points, columns)."""

    @abc.abstractmethod
    def certain_coupling(self, signal: np.ndarray) -> np.ndarray:
        """The same, for beliefs with no error."""

    @abc.abstractmethod
    def exponent(self, signal: np.ndarray) -> np.ndarray:
        """A small error falls as exp(-this): Chernoff's bound, given all other variables."""

    def baseline(self, signal: np.ndarray) -> np.ndarray:
        return 0 * signal


def divergence(beliefs: np.ndarray) -> float:
    """The mean chi-squared divergence from uniform, which is q - 1 times the overlap."""
    excess = (beliefs - 1 / len(beliefs)).ravel()
    return len(beliefs) * float(np.einsum("i,i->", excess, excess)) / beliefs.shape[1]


def _relative_entropy(excess: Any) -> Any:
    """(z ln z - z + 1) / (z - 1)^2, for z = 1 + excess."""
    is_small, z = np.abs(excess) < 1e-4, np.maximum(1 + excess, 0)
    return np.where(is_small, 0.5 - excess / 6, (xlogy(z, z) - excess) / (excess**2 + is_small))


class Edges(Constraint):
    """An edge passes on a belief p as 1 + contrast (q p - 1). The signal is degree * contrast^2.

    The contrast grows until edges lie only within groups, or only between them. From there on the
    degree grows instead, so a colouring has the `degree` 0.
    """

    arity, first_signal = 2, 1.0
    sweeps_per_table = 16

    def __init__(self, groups: int, degree: float, assortative: bool) -> None:
        self.states, self._degree = groups, degree
        self._extreme = 1.0 if assortative else -1 / (groups - 1)
        self.saturation = degree * self._extreme**2
        self.memory = abs(float(self._parts(1.0)[1]))
        # Crowded at both ends, where z can reach 0, and z ln z bends sharply.
        self._agreements = groups * np.sin(np.linspace(0, np.pi / 2, _BINS)) ** 2 - 1

    def _parts(self, signal: Any, saturated: bool = False) -> tuple[Any, Any]:
        """The degree and the contrast."""
        contrast = self._extreme + 0 * signal
        if self._degree and not saturated:
            contrast *= np.sqrt(np.minimum(signal / self.saturation, 1))
            return np.maximum(self._degree, signal / self._extreme**2), contrast
        return signal / self._extreme**2, contrast

    def evidence(
        self, beliefs: np.ndarray, source: np.random.Generator
    ) -> tuple[np.ndarray, float]:
        return beliefs, divergence(beliefs)

    def received(self, evidence: np.ndarray, signal: float, saturated: bool) -> tuple[Any, float]:
        degree, contrast = self._parts(signal, saturated)
        messages = contrast * self.states * evidence
        messages += 1 - contrast
        return np.abs(messages, out=messages), degree  # a zero may round to below it

    def information(self, beliefs: np.ndarray, signal: float, source: np.random.Generator) -> float:
        z, degree = self.received(beliefs, signal, saturated=False)
        return degree * xlogy(z, z).mean()

    def table(self, beliefs: np.ndarray, source: np.random.Generator) -> np.ndarray:
        """A histogram of w = q p . p' - 1, weighted by w^2, whose total is known exactly."""
        q, size = beliefs.shape
        others = beliefs[:, source.permutation(size)] - 1 / q
        turns = [np.einsum("ai,ai->i", beliefs, np.roll(others, turn, 0)) for turn in range(q)]
        w = q * np.concatenate(turns)
        place = np.arcsin(np.sqrt((w + 1).clip(0, q) / q)) * (2 * (_BINS - 1) / np.pi)
        below = place.astype(int).clip(0, _BINS - 2)
        above = w**2 * (place - below)
        weights = np.bincount(below, w**2 - above, _BINS) + np.bincount(below + 1, above, _BINS)
        return weights * divergence(beliefs) ** 2 / ((q - 1) * weights.sum() + 1e-300)

    def coupling(self, table: np.ndarray, signal: np.ndarray) -> np.ndarray:
        excess = self._parts(signal)[1][:, None] * self._agreements
        return signal / 2 * (table * _relative_entropy(excess)).sum(-1)

    def certain_coupling(self, signal: np.ndarray) -> np.ndarray:
        q, table = self.states, np.zeros(_BINS)
        table[[0, -1]] = (q - 1) / q, (q - 1) ** 2 / q
        return self.coupling(table, signal)

    def exponent(self, signal: np.ndarray) -> np.ndarray:
        (degree, contrast), q = self._parts(signal), self.states
        within, between = np.sqrt(np.maximum([1 + (q - 1) * contrast, 1 - contrast], 0))
        return degree * (within - between) ** 2 / q


class Clauses(Constraint):
    """A clause with t true literals has the weight tilt^t, or 0 for t = 0. The signal is alpha."""

    states, sweeps_per_table = 2, 3

    def __init__(self, k: int, tilt: float) -> None:
        self.arity, self._tilt, self.is_quiet = k, tilt, tilt != 1
        self._total = (1 + tilt) ** k - 1
        if self.is_quiet:
            correlation = ((1 + tilt) ** (k - 2) * (1 - tilt) ** 2 - 1) / self._total
            self.first_signal = 1 / (k * (k - 1) * correlation**2)
            self.memory = abs(correlation)
        else:
            self.first_signal = self._total**2 / k

    def _literals(
        self, beliefs: np.ndarray, count: int, source: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For random sets of literals: the weight of all their values, the chance that all are
        false, and the importance of the set.

        A clause matters most when its literals are false, which is rare. So half of the sets get
        signs that make them false, and count for less.
        """
        size = beliefs.shape[1]
        p = beliefs[0].take(source.integers(size, size=(count, size)))
        chance = p.copy()
        chance[:, size // 2 :] = 0.5
        false = np.abs(p - (source.random(p.shape) >= chance))
        none = false.prod(0)
        return (self._tilt + (1 - self._tilt) * false).prod(0), none, 2 / (1 + 2**count * none)

    def evidence(
        self, beliefs: np.ndarray, source: np.random.Generator
    ) -> tuple[np.ndarray, float]:
        every, none, importance = self._literals(beliefs, self.arity - 1, source)
        true, false = weights = importance * np.array([self._tilt * every, abs(every - none)])
        both = true + false
        return weights, self.arity * float(((true - false) ** 2 / both).sum() / both.sum())

    def received(self, evidence: np.ndarray, signal: float, saturated: bool) -> tuple[Any, float]:
        return evidence, self.arity * signal

    def information(self, beliefs: np.ndarray, signal: float, source: np.random.Generator) -> float:
        every, none, importance = self._literals(beliefs, self.arity - 1, source)
        both = np.array([self._tilt * every, every - none])
        return self.arity * signal * self._mean_z_log_z(both, importance)

    def table(self, beliefs: np.ndarray, source: np.random.Generator) -> np.ndarray:
        every, none, importance = self._literals(beliefs, self.arity, source)
        return np.array([self._mean_z_log_z(every - none, importance)])

    def _mean_z_log_z(self, weights: np.ndarray, importance: np.ndarray) -> float:
        excess = weights * 2**self.arity / self._total - 1
        return float((importance * excess**2 * _relative_entropy(excess)).mean())

    def coupling(self, table: np.ndarray, signal: np.ndarray) -> np.ndarray:
        return signal * table[..., 0]

    def certain_coupling(self, signal: np.ndarray) -> np.ndarray:
        k, tilt = self.arity, self._tilt
        true_literals = k * tilt * (1 + tilt) ** (k - 1) / self._total
        return signal * true_literals * math.log(tilt) - self.baseline(signal)

    def exponent(self, signal: np.ndarray) -> np.ndarray:
        satisfied = (1 + self._tilt) ** (self.arity - 1) - 1  # by the other literals
        return self.arity * signal * (1 - 2 * math.sqrt(self._tilt) * satisfied / self._total)

    def baseline(self, signal: np.ndarray) -> np.ndarray:
        return signal * math.log(self._total / 2**self.arity)

"""What the public functions need to know of a model, whatever its order parameters."""

import abc
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np


class Points(NamedTuple):
    """Values of the order parameters, one for each entry of the first axis."""

    overlap: np.ndarray
    error: np.ndarray  # rho - overlap
    free_entropy: np.ndarray
    phi_out: np.ndarray  # at a fixed point, d free_entropy / d alpha


@dataclasses.dataclass(frozen=True)
class Arc:
    """One branch of fixed points, which exists for alpha in [low, high].

    `jump` marks a stable arc that an unstable one separates from the stable arc before it.
    """

    low: float
    high: float
    at: Callable[[np.ndarray], Points]
    stable: bool = True
    jump: bool = False

    def covers(self, alpha: np.ndarray) -> np.ndarray:
        return (self.low <= alpha) & (alpha <= self.high)


class Landscape(abc.ABC):
    """The replica potential of one model.

    Attributes:
        arcs: every branch, from the least informed to the best.
        instability: where the symmetric fixed point turns unstable, if it has one.
        recovery: where the error first vanishes without a jump, if it does.
    """

    arcs: list[Arc]
    instability: float | None = None
    recovery: float | None = None

    @abc.abstractmethod
    def evolve(self, alpha: float, steps: int, overlap: Any) -> Points:
        """State evolution from `overlap`, or from AMP's default start if that is None."""

    @abc.abstractmethod
    def potential(self, alpha: float, overlap: np.ndarray) -> np.ndarray:
        """inf over mh of f(m, mh)."""

    @abc.abstractmethod
    def observables(self, points: Points) -> dict[str, Any]:
        """The fields of a `Prediction` other than alpha and the free entropy."""


def choose(arcs: Sequence[Arc], alpha: np.ndarray, *, best: bool) -> Points:
    """At each alpha, the stable arc with the highest free entropy, or else the first."""
    chosen: Points | None = None
    taken = np.zeros(alpha.shape, dtype=bool)
    for arc in arcs:
        where = np.flatnonzero(arc.stable & arc.covers(alpha) & (best | ~taken))
        if len(where) == 0:
            continue
        points = arc.at(alpha[where])
        if chosen is None:
            chosen = Points(*(np.zeros((len(alpha), *field.shape[1:])) for field in points))
        better = ~taken[where] | (points.free_entropy > chosen.free_entropy[where])
        for field, values in zip(chosen, points, strict=True):
            field[where[better]] = values[better]
        taken[where] = True
    if chosen is None or not taken.all():
        raise ValueError(f"alpha = {alpha[~taken][0]} is beyond the range solved for this model.")
    return chosen

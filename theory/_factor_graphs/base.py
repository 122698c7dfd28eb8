"""What the landscapes of all sparse graphs share.

The order parameter is a whole distribution of messages. Each model has a curve of them, one for
each fixed point, stable or not. `potential` is the Bethe free entropy along that curve, so its
stationary points are the fixed points.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scipy.optimize.elementwise import find_root

from theory._core.arguments import as_overlaps
from theory._core.landscape import Arc, Landscape, Points

# The strength that stands for no noise.
_NOISELESS = 1e300


class GraphLandscape(Landscape):
    def converted(self, value: Any) -> Any:
        if self.control_helps:
            return value
        inverse = np.where(value > 1 / _NOISELESS, 1 / np.maximum(value, 1e-308), _NOISELESS)
        return np.where(value < _NOISELESS, inverse, 0.0)[()]

    def threshold_at(self, strength: float) -> float | None:
        return float(self.converted(strength)) if 0 < strength < math.inf else None

    def observables(self, points: Points) -> dict[str, Any]:
        return points.observables(None, points.label_errors[:, 0])


def as_points(overlap: Any, error: Any, misclassification: Any, free_entropy: Any) -> Points:
    m, error, wrong, f = np.broadcast_arrays(overlap, error, misclassification, free_entropy)
    return Points(m, error, f, wrong[:, None])


def in_strengths(arcs: Sequence[Arc], strength_at: Callable[[float], float]) -> list[Arc]:
    """The same arcs, with their ends converted from signals to strengths.

    A curve may pass through signals that no strength gives. `strength_at` takes those to the
    nearer end of the range, and arcs that lie wholly out there are dropped.
    """
    moved = (dataclasses.replace(a, low=strength_at(a.low), high=strength_at(a.high)) for a in arcs)
    return [arc for arc in moved if arc.low < arc.high]


def mirrored(arcs: Sequence[Arc], mirror: Callable[[Any], Any]) -> list[Arc]:
    """The same fixed points at other strengths. `mirror` falls, and is its own inverse."""

    def on_arc(arc: Arc, strength: np.ndarray) -> Points:
        return arc.at(mirror(strength))

    return [
        dataclasses.replace(
            arc, low=mirror(arc.high), high=mirror(arc.low), at=functools.partial(on_arc, arc)
        )
        for arc in arcs
    ]


def potential_along(
    at: Callable[[np.ndarray, np.ndarray], Points],
    end: float,
    strength: float,
    overlap: np.ndarray,
) -> np.ndarray:
    """The free entropy of the points `at(t, strength)`, for t in [0, end], with these overlaps."""

    def points(t: np.ndarray) -> Points:
        return at(t.ravel(), np.full(t.size, strength))

    wanted = as_overlaps(overlap).ravel()
    least, most = points(np.array([0, end])).overlap
    found = find_root(
        lambda t, m: points(t).overlap.reshape(t.shape) - m, (0.0, end), args=(wanted,)
    )
    t = np.where(found.success, found.x, np.where(2 * wanted > least + most, end, 0))
    # No messages give less overlap than a code's channel does alone.
    values = np.where(wanted < least - 1e-12, -np.inf, points(t).free_entropy)
    return values.reshape(overlap.shape)

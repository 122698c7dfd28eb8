"""Planted XORSAT, in closed form. A bit is either known or not, and a share m of them is known.

    m = 1 - exp(-k alpha m^(k - 1)),    f / ln 2 = alpha (m^k - 1) - m - (1 - m) ln(1 - m)

The curve of fixed points runs along ln t, where t = -ln(1 - m) counts the constraints that force a
bit.
"""

import math
from typing import Any

import numpy as np
from scipy.special import xlogy

from theory._core.arguments import as_overlap, as_overlaps
from theory._core.curves import monotone_segments
from theory._core.landscape import Arc, Points, arcs_along, split_at
from theory._core.prior_side import NUDGE
from theory._factor_graphs.base import GraphLandscape, as_points

_LOG_FORCING = np.linspace(-30, 7, 400)  # from m = 1e-13 until 1 - m underflows


class XORSATLandscape(GraphLandscape):
    """`normalised` gives each constraint the mean weight 1, as the edges of a colouring have."""

    def __init__(self, k: int, normalised: bool = False) -> None:
        self._k, self._bits_lost = k, 0 if normalised else 1
        self.instability = 0.5 if k == 2 else None
        self.arcs = split_at(self.instability, Arc(0.0, math.inf, lambda a: self._at(0 * a, a)))
        self.arcs += arcs_along(
            monotone_segments(self._log_alpha, _LOG_FORCING, 1e-9),
            lambda log_t, alpha: self._at(np.exp(log_t), alpha),
            self.instability or math.inf,
            math.inf,
        )

    def evolve(self, strength: float, steps: int, overlap: Any) -> Points:
        m, t = (0.0 if overlap is None else as_overlap(overlap)) or NUDGE, np.empty(steps)
        for step in range(steps):
            t[step] = self._k * strength * m ** (self._k - 1)
            m = -math.expm1(-t[step])
        return self._at(t, strength)

    def potential(self, strength: float, overlap: np.ndarray) -> np.ndarray:
        m = as_overlaps(overlap)
        return self._free_entropy(m, 1 - m, strength)

    def _log_alpha(self, log_t: np.ndarray) -> np.ndarray:
        return log_t - math.log(self._k) - (self._k - 1) * np.log(-np.expm1(-np.exp(log_t)))

    def _at(self, t: np.ndarray, alpha: Any) -> Points:
        m, error = -np.expm1(-t), np.exp(-t)
        return as_points(m, error, error / 2, self._free_entropy(m, error, alpha))

    def _free_entropy(self, m: np.ndarray, error: np.ndarray, alpha: Any) -> np.ndarray:
        return math.log(2) * (alpha * (m**self._k - self._bits_lost) - m - xlogy(error, error))

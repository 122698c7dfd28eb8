"""The sign committee with Gaussian weights, as K grows with alpha / K fixed."""

import dataclasses
import functools
import math
from typing import Any

import numpy as np

from theory._core.arguments import as_array_in, as_overlap
from theory._core.channel_side import ChannelSide
from theory._core.curves import monotone_segments
from theory._core.label_averages import LabelAverages
from theory._core.landscape import Arc, Landscape, Points, arcs_along
from torchamp.channels import Sign


@dataclasses.dataclass(frozen=True)
class LargeCommittee:
    """The sign committee with Gaussian weights and very many units, as a model for theory alone.

    For it, `alpha` means alpha / K, and free entropies are per unit.

    `overlap` is q, the overlap of a unit with its own teacher. The sum of the units' signs is then
    Gaussian, with overlap gamma = (2 / pi)(1 - q + arcsin q), and::

        f / K = (q + ln(1 - q)) / 2 + (alpha / K) Phi_out(gamma)

    with the Phi_out of the perceptron. The plateau q = 0 is stable at every alpha / K.

    References:
        Aubin, Maillard, Barbier, Krzakala, Macris and Zdeborová, arXiv:1806.05451.

    >>> import theory
    >>> t = theory.thresholds(LargeCommittee())
    >>> round(t.spinodal, 5), round(t.it, 5), t.algorithmic
    (7.16924, 7.68022, None)
    """


@functools.cache
def large_committee_landscape() -> Landscape:
    return _LargeLandscape()


class _LargeLandscape(Landscape):
    """Parametrised by t = ln(q / (1 - q)), the logarithm of the conjugate overlap."""

    def __init__(self) -> None:
        self._sign = ChannelSide(LabelAverages(Sign()), 1.0)
        segments = monotone_segments(self._log_alpha, np.arange(-20, 60, 0.05), 1e-7)
        plateau = Arc(0.0, math.inf, lambda alpha: self._points(alpha, 0 * alpha))
        specialised = arcs_along(
            segments, lambda t, alpha: self._points(alpha, np.exp(t)), math.inf, math.inf
        )
        self.arcs = [plateau, *specialised]

    def evolve(self, alpha: float, steps: int, overlap: Any) -> Points:
        q = 1e-3 if overlap is None else as_overlap(overlap)
        conjugates = [np.array(q / max(1 - q, 1e-20))]
        for _ in range(steps):
            conjugates.append(alpha * self._gain(conjugates[-1]))
        return self._points(np.full(steps, alpha), np.array(conjugates[1:]))

    def potential(self, alpha: float, overlap: np.ndarray) -> np.ndarray:
        as_array_in("overlap", overlap, "[0, 1)")
        return self._points(np.array(alpha), overlap / (1 - overlap)).free_entropy

    def observables(self, points: Points) -> dict[str, Any]:
        unknown = _unknown_share(points.error)
        return points.observables(*self._sign.averages.label_errors(1 - unknown, unknown))

    def _gain(self, qh: np.ndarray) -> np.ndarray:
        """2 d Phi_out / d q."""
        q, error = qh / (1 + qh), 1 / (1 + qh)
        cosine, unknown = np.sqrt(error * (1 + q)), _unknown_share(error)
        slope = 2 / math.pi * q**2 / (cosine * (1 + cosine))
        return slope * np.exp(self._sign(1 - unknown, np.log(unknown)).log_fisher)

    def _log_alpha(self, t: np.ndarray) -> np.ndarray:
        return t - np.log(self._gain(np.exp(t)))

    def _points(self, alpha: np.ndarray, qh: np.ndarray) -> Points:
        q, error = qh / (1 + qh), 1 / (1 + qh)
        unknown = _unknown_share(error)
        phi = self._sign(1 - unknown, np.log(unknown)).phi
        return Points(q, error, 0.5 * (q - np.log1p(qh)) + alpha * phi)


def _unknown_share(error: np.ndarray) -> np.ndarray:
    """1 - gamma, from 1 - q."""
    return 2 / math.pi * (2 * np.arcsin(np.sqrt(error / 2)) - error)

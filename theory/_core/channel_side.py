"""The channel's half of state evolution: what a label says about z, given omega."""

import math
from typing import NamedTuple

import numpy as np
import torch

from theory._core.arguments import float64
from theory._core.interpolant import Interpolant
from theory._core.label_averages import LabelAverages

# Below this relative V, omega cannot be told from a kink to eight digits.
_SMALLEST_VARIANCE = 1e-16
# Near a kink, a score of order 1 / sqrt(noise) is a difference of terms of order 1 / sqrt(V). So
# under a loud noise the table ends where V is this share of it, or at most the second share of rho.
_UNDER_THE_NOISE, _SMALL = 1e-17, 1e-6


class Observed(NamedTuple):
    log_fisher: np.ndarray  # ln E g^2, so that mh = alpha exp(log_fisher)
    phi: np.ndarray  # Phi_out


class ChannelSide:
    """E g^2 and Phi_out for any m in [0, rho].

    Attributes:
        is_blind: whether E g^2 vanishes at m = 0.
        exponent: p in E g^2 ~ V^-p as V vanishes. It is 0 for a smooth likelihood, 1/2 for one
            that jumps, and 1 for noiseless continuous labels.
    """

    def __init__(self, averages: LabelAverages, rho: float) -> None:
        self.averages, self.rho, channel = averages, rho, averages.channel
        m = float64([0.0, 0.9 * rho])
        first, later = self.averages.fisher_and_entropy(m, rho - m)[0].tolist()
        if later * rho < 1e-20:
            raise ValueError(
                f"The labels of {channel} say nothing about a field of variance {rho}."
            )
        self.is_blind = first < 1e-14 * later

        drowned = min(_UNDER_THE_NOISE / (later * rho), _SMALL) if channel.labels is None else 0
        start = math.log(max(_SMALLEST_VARIANCE, channel.smallest_variance, drowned))
        if self.averages.is_rough:
            edges, tolerance = [start, -10.0, -4.0, -1.0, 0.0], 1e-4
        else:
            edges = [start, *(e for e in (-24.0, -14.0, -8.0, -4.0, -1.5) if e > start + 1), 0.0]
            tolerance = 1e-8 if channel.smallest_variance else 1e-10
        self._table = Interpolant(self._tabulate, edges, tolerance)
        self.exponent = round(2 * (self._table(start)[0] - self._table(start + 1)[0])) / 2

    def __call__(self, m: np.ndarray, log_V: np.ndarray) -> Observed:
        """V = rho - m comes separately, since either may be too small to recover from the other."""
        x = log_V - math.log(self.rho)
        log_fisher, phi = self._table(x)
        # Beyond the table, follow the power law, and integrate d Phi / d V = -E g^2 / 2.
        depth, p = np.maximum(self._table.start - x, 0), self.exponent
        scale = 0.5 * self.rho * np.exp(np.where(depth > 0, log_fisher + self._table.start, 0))
        phi = phi + scale * (depth if p == 1 else np.expm1((p - 1) * depth) / (p - 1))
        if p > 0:
            log_fisher = log_fisher + p * depth
        if self.is_blind:
            with np.errstate(divide="ignore"):
                log_fisher = log_fisher + np.log(m / self.rho)
        return Observed(log_fisher, phi)

    def _tabulate(self, x: np.ndarray) -> np.ndarray:
        """At x = ln(V / rho). The zero of a blind channel at m = 0 is divided out."""
        known, unknown = torch.from_numpy(-np.expm1(x)), torch.from_numpy(np.exp(x))
        fisher, phi = self.averages.fisher_and_entropy(self.rho * known, self.rho * unknown)
        if self.is_blind:
            fisher = fisher / known
        return torch.stack([fisher.clamp(min=1e-300).log(), phi]).numpy()

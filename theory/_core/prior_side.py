"""The prior's half of state evolution: learning x from r = x + N(0, 1 / mh)."""

import math
from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize.elementwise import find_root
from torch import Tensor

from theory._core.arguments import float64
from theory._core.interpolant import Interpolant
from theory._core.quadrature import both_sides, integrate
from torchamp.priors import Prior

_OFFSETS = both_sides(2.5, 5, 9, 15, 30)
# Once neighbouring atoms are this many standard deviations apart, the error is below 1e-36.
_RESOLVED = 26.0
_FINE_FROM, _FINE_STEP = -12, 0.025
# ln(mh variance), along which fixed points are traced. Nothing happens where it is coarse.
LOG_PRECISIONS = np.concatenate(
    [np.arange(-80, _FINE_FROM), np.arange(_FINE_FROM, 40, _FINE_STEP), np.arange(40, 121)]
)
# A prior's rare values start to show at about mh reach = 1. The fine steps begin this far below.
_LEAD = 6
# Started exactly at a symmetric point, state evolution would stay there.
NUDGE = 1e-6


class Denoised(NamedTuple):
    overlap: np.ndarray
    log_mse: np.ndarray
    information: np.ndarray  # between x and r, which is mh rho / 2 - Phi_X


class PriorSide:
    """The overlap, error and mutual information for any mh >= 0."""

    _rarity = 1.0  # reach / variance, where the reach is E (x - mean)^2 in the farthest component

    def __init__(self, prior: Prior) -> None:
        self._prior = prior
        self.mean, self.variance = (float(moment) for moment in prior.mean_and_variance())
        self.mean *= not prior.has_zero_mean()  # rounding would swamp a small overlap
        self.rho = self.mean**2 + self.variance
        self._centres, self._spreads = float64(prior.quadrature_landmarks()).T
        self.is_discrete = not self._spreads.any()
        if self.is_discrete:
            self._gap = self._smallest_gap()
            self._largest = (_RESOLVED / self._gap) ** 2
        else:
            self._largest = prior.largest_precision / self.variance

        # A sparse prior's values stand out from the noise long before mh reaches 1 / variance.
        self._reach = float(((self._centres - self.mean).square() + self._spreads).max())
        self._rarity = self._reach / self.variance
        stop = math.log1p(self._largest * self._reach)
        edges = [0, *(edge for edge in (1, 2.5, 5, 9, 15, 24) if edge < stop - 0.5)]
        tolerance = 1e-10 if prior.largest_precision > 1e12 else 1e-8
        self._table = Interpolant(self._tabulate, [*edges, stop], tolerance)
        self._information = Interpolant(self._slope, self._table.edges, tolerance).integral()

    @property
    def log_precisions(self) -> np.ndarray:
        """The values of ln mh along which to trace fixed points."""
        first = min(_FINE_FROM, -_LEAD - math.ceil(math.log(self._rarity)))
        fine = np.arange(first, _FINE_FROM - _FINE_STEP / 2, _FINE_STEP)
        below = LOG_PRECISIONS[first > LOG_PRECISIONS]
        above = LOG_PRECISIONS[LOG_PRECISIONS >= _FINE_FROM]
        return np.concatenate([below, fine, above]) - math.log(self.variance)

    def __call__(self, mh: np.ndarray) -> Denoised:
        learned, log_mse, information = self.centred(mh)
        return Denoised(self.mean**2 + learned, log_mse, information)

    def log_boost(self, mh: np.ndarray) -> np.ndarray | float:
        """ln of the precision that the labels must give, over the one that the prior sees."""
        return 0.0

    def precision_for(self, V: np.ndarray) -> np.ndarray:
        """The mh at which the error is V, or an end of its range if there is none."""
        low, high = LOG_PRECISIONS[[0, -1]] - math.log(self.variance)
        t = find_root(
            lambda t, target: np.maximum(self(np.exp(t)).log_mse, -800) - target,
            (low, high),
            args=(np.log(np.maximum(V, 1e-300)),),
        )
        return np.exp(np.where(t.success, t.x, np.where(V > 0, low, high)))

    def centred(self, mh: np.ndarray) -> Denoised:
        """With the overlap counted from the square of the mean."""
        inside = np.minimum(mh, self._largest)
        x = np.log1p(inside * self._reach)
        log_gain, information = self._table(x)[0], self._information(x)[0] / self._rarity
        if self.is_discrete:
            log_gain = log_gain + (mh - inside) * self._gap**2 / 8
        else:
            # The error now falls as 1 / mh, and d information / d mh is half the error.
            beyond = np.log(np.maximum(mh / self._largest, 1))
            information = information + 0.5 * np.exp(-log_gain) * beyond
        with np.errstate(divide="ignore"):
            log_odds = np.log(mh * self.variance) + log_gain
        learned = self.variance * np.exp(-np.logaddexp(0, -log_odds))
        log_mse = math.log(self.variance) - np.logaddexp(0, log_odds)
        return Denoised(learned, log_mse, np.where(mh > 0, information, 0))

    def _smallest_gap(self) -> float:
        return float(self._centres.unique().diff().min())

    def _tabulate(self, x: np.ndarray) -> np.ndarray:
        """At x = ln(1 + mh reach): ln gain, where 1 / mse = 1 / variance + gain mh.

        The gain is 1 for a Gaussian, and gives both the overlap and the error to full relative
        accuracy, at either end.
        """
        mh = torch.from_numpy(np.expm1(x) / self._reach)
        mse, learned = self._averages(mh)
        return (learned / (mse * mh * self.variance)).log()[None].numpy()

    def _slope(self, x: np.ndarray) -> np.ndarray:
        """rarity d information / dx, from d information / d mh = mse / 2.

        As a difference of two entropies, a sparse prior's information would be lost in rounding.
        """
        return 0.5 * np.exp(x) / (1 + np.exp(self._table(x)) * np.expm1(x) / self._rarity)

    def _terms(self, mh: Tensor, r: Tensor, owner: Tensor) -> Tensor:
        """The density of r, alone and times the two quantities of `_averages`."""
        A = mh[owner, None]
        mean, variance = self._prior.denoise(A, A * r)
        density = self._prior.log_noisy_density(A, A * r).clamp(min=-1e4).exp()
        return density * torch.stack([torch.ones_like(r), variance, (mean - self.mean).square()])

    def _averages(self, mh: Tensor) -> tuple[Tensor, Tensor]:
        """The error, and the variance of the estimate."""
        deviations = (self._spreads + 1 / mh[:, None]).sqrt()
        edges = (self._centres[:, None] + deviations[..., None] * _OFFSETS).flatten(1)
        mass, mse, learned = integrate(lambda r, owner: self._terms(mh, r, owner), edges, 1e-6)
        if (mass - 1).abs().max() > 1e-5:
            raise ValueError(
                f"Averages over {self._prior} miss part of its mass. Its log_partition must be "
                "normalised and agree with its sample; run torchamp.checks on it."
            )
        return mse, learned

"""Complex signals: the averages that differ from those of a real model.

A complex weight or sample counts twice. Everything here is per real component, so that the formulas
for real models hold, and the landscape doubles the free entropy at the end.
"""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from theory._core.arguments import as_float, float64
from theory._core.label_averages import ROUGH_TOLERANCE, LabelAverages
from theory._core.prior_side import PriorSide
from theory._core.quadrature import both_sides, integrate
from torchamp.channels import Abs, Channel, ComplexQuantiser, Linear

_RADII = float64([0, 1, 2, 3.5, 6, 10, 20])  # in standard deviations
_BULK = 6.5


class ComplexPriorSide(PriorSide):
    """The phase is uniform, so the average runs over the modulus r alone."""

    def _averages(self, mh: Tensor) -> tuple[Tensor, Tensor]:
        edges = ((self._spreads + 1 / mh[:, None]).sqrt()[..., None] * _RADII).flatten(1)
        _, mse, learned = integrate(lambda r, owner: r * self._terms(mh, r, owner), edges, 1e-6)
        return 2 * math.pi * mse, 2 * math.pi * learned


class PartAverages(LabelAverages):
    """The two parts of a field are rounded separately, each as by a real channel."""

    def __init__(self, channel: ComplexQuantiser) -> None:
        super().__init__(channel.part)

    def label_errors(self, m: np.ndarray, V: np.ndarray) -> tuple[np.ndarray, None]:
        return super().label_errors(m, V)[0], None


class ComplexAverages(LabelAverages):
    """Only the modulus of omega matters."""

    def __init__(self, channel: Channel) -> None:
        super().__init__(channel)
        # With noise, the score of Abs is itself a quadrature.
        if isinstance(channel, Abs) and as_float("noise", channel.noise):
            self.is_rough, self._tolerance = True, ROUGH_TOLERANCE

    def _label_edges(self, omega: Tensor, V: Tensor) -> Tensor:
        if not self.is_rough:
            return super()._label_edges(omega, V)
        noise = as_float("noise", self.channel.noise)
        edges = omega.abs() + (0.5 * V + noise).sqrt() * both_sides(6)
        return edges.clamp(min=-5 * math.sqrt(noise))

    def over_field(
        self,
        function: Callable[[Tensor, Tensor], Tensor],
        m: Tensor,
        V: Tensor,
        negligible: float = 0,
    ) -> Tensor:
        if isinstance(self.channel, Linear):
            return super().over_field(function, m, V, negligible)
        deviation = m.clamp(min=1e-40).sqrt()[:, None]

        def integrand(v: Tensor, owner: Tensor) -> Tensor:
            density = 2 * v * torch.exp(-v.square())
            return density * function(deviation[owner] * v + 0j, V[owner, None])

        if self.is_rough:  # the noise has smoothed the corner at zero
            return integrate(integrand, _RADII[[0, 2, 4]].expand(len(m), -1), self._tolerance)
        decades = math.ceil(float((deviation[:, 0] * V.rsqrt()).max().clamp(min=1).log10()))
        near_zero = (
            V.sqrt()[:, None] / deviation * 2 * 10 ** torch.arange(decades + 1, device="cpu")
        )
        edges = torch.cat([_RADII.expand(len(m), -1), near_zero], -1).clamp(max=_BULK)
        return integrate(integrand, edges, self._tolerance, negligible)

    def fisher_and_entropy(self, m: Tensor, V: Tensor) -> tuple[Tensor, Tensor]:
        fisher, phi = super().fisher_and_entropy(m, V)
        if not isinstance(self.channel, Linear):
            return fisher, 0.5 * phi
        # The linear channel was averaged as a real one, whose noise has twice the variance.
        return fisher, phi + 0.5 * self.parts * math.log(2)

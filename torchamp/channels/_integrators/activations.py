"""The activations of a soft committee, and what quadrature needs to know of each."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchamp._core.gaussian_rules import hermite_projection
from torchamp._core.normal import LOG_SQRT_2PI, cdf
from torchamp._core.tracing import kept

DEGREES = 24  # of a Hermite series
# The smaller rule is exact to 1e-9 while the field's deviation spans at most this many bends.
_FEW_NODES, _MANY_NODES, _GENTLE = 56, 240, 1.6


class Activation(NamedTuple):
    value: Callable[[Tensor], Tensor]
    slope: Callable[[Tensor, Tensor], Tensor]  # of z, with any corner rounded over a width
    steepest: float
    sharpness: float  # the inverse width of its bend, as a quadrature rule feels it
    is_odd: bool

    @property
    def has_kink(self) -> bool:
        return not self.is_odd

    def bandwidth(self, gain: np.ndarray) -> np.ndarray:
        """The highest frequency in exp(i gain value(z)), apart from any kink."""
        return self.steepest * gain + self.is_odd * self.sharpness**2 * (4 + 2 * np.cbrt(gain))

    def nodes_for(self, deviation: float) -> int:
        """Of the rule in `hermite_series`, for fields with at most this deviation."""
        return _FEW_NODES if self.has_kink or self.sharpness * deviation <= _GENTLE else _MANY_NODES

    def hermite_series(self, omega: Tensor, deviation: Tensor, nodes: int) -> tuple[Tensor, Tensor]:
        """The orthonormal coefficients of value(omega + deviation t), and its variance."""
        if self.has_kink:
            return _relu_series(omega, deviation)
        t, projection = _hermite_rule(nodes, omega.device)
        values = self.value(torch.addcmul(omega[..., None], deviation[..., None], t))
        series = values @ projection
        return series, (values - series[..., :1]).square() @ projection[:, 0]


def _relu_series(omega: Tensor, deviation: Tensor) -> tuple[Tensor, Tensor]:
    """Coefficient n is deviation^n E relu^(n) / sqrt(n!), and relu'' is a point mass."""
    u = omega / deviation
    density, above, below = torch.exp(-0.5 * u.square() - LOG_SQRT_2PI), cdf(u), cdf(-u)
    terms = [u * above + density, above, density * math.sqrt(0.5), -u * density / math.sqrt(6)]
    for n in range(4, DEGREES + 1):
        terms.append(-(u * terms[-1] + (n - 3) / math.sqrt(n - 1) * terms[-2]) / math.sqrt(n))
    variance = above + u * (u * above * below + density * (below - above)) - density.square()
    return deviation[..., None] * torch.stack(terms, -1), deviation.square() * variance.relu()


@kept(4)
def _hermite_rule(nodes: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Nodes, and the matrix from values there to orthonormal Hermite coefficients."""
    t = torch.linspace(-9, 9, nodes, dtype=torch.float64, device=device)
    return t, hermite_projection(t, DEGREES)


ACTIVATIONS = {
    "erf": Activation(
        lambda z: torch.erf(z * math.sqrt(0.5)),
        lambda z, _: 2 * torch.exp(-0.5 * z.square() - LOG_SQRT_2PI),
        0.8,
        1.0,
        True,
    ),
    "tanh": Activation(torch.tanh, lambda z, _: 1 - z.tanh().square(), 1.0, 1.5, True),
    "relu": Activation(torch.relu, lambda z, width: torch.sigmoid(z / width), 1.0, 4.0, False),
}

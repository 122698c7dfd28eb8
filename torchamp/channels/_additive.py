"""Channels y = activation(z) + sqrt(noise) w."""

import abc
import copy
import math

import torch
from torch import Tensor

from torchamp._core.arguments import Parameter, as_float, as_noise, constant, is_zero
from torchamp._core.normal import cdf, log_density, truncated
from torchamp._core.random import normal_like
from torchamp._core.ranges import POSITIVE
from torchamp.channels._base import JointChannel
from torchamp.channels._evidence import Evidence, gaussian, probit, sign_of
from torchamp.channels._integrators import modulus

# Where a quadrature over labels has its edges, in standard deviations.
_EDGES = (0.0, 2.5, 5.0, 9.0, -2.5, -5.0, -9.0)


class Additive(JointChannel):
    parameter_ranges = {"noise": POSITIVE}
    _em_closed_forms = ("noise",)

    def __init__(self, noise: Parameter = 0.0) -> None:
        super().__init__()
        self.noise = as_noise(noise)

    @abc.abstractmethod
    def _activation(self, z: Tensor) -> Tensor: ...

    @abc.abstractmethod
    def _activation_moments(self, omega: Tensor, V: Tensor) -> tuple[Tensor, Tensor]: ...

    def sample(self, z: Tensor, generator: torch.Generator | None = None) -> Tensor:
        clean = self._activation(z)
        return clean + constant(self.noise, z).sqrt() * normal_like(clean, generator)

    def predictive_moments(self, omega: Tensor, V: Tensor) -> tuple[Tensor, Tensor]:
        mean, variance = self._activation_moments(omega, V)
        return mean, variance + constant(self.noise, omega)

    def predictive_edges(self, omega: Tensor, V: Tensor) -> Tensor:
        deviation = (V + as_float("noise", self.noise)).sqrt()
        return self._activation(omega) + deviation * constant(_EDGES, omega)


class Linear(Additive):
    """y = z + sqrt(noise) w: regression and compressed sensing. For complex z, w is complex too.

    Args:
        noise: a variance. w is a standard normal.

    >>> Linear(noise=1.0).score(torch.tensor(2.0), torch.tensor(0.0), torch.tensor(1.0))
    (tensor(1.), tensor(-0.5000))
    """

    _takes_complex = True

    def is_sign_symmetric(self) -> bool:
        return type(self) is not Linear and super().is_sign_symmetric()

    def _activation(self, z: Tensor) -> Tensor:
        return z

    def _activation_moments(self, omega: Tensor, V: Tensor) -> tuple[Tensor, Tensor]:
        return torch.broadcast_tensors(omega, V)

    def _evidence(self, y: Tensor, omega: Tensor, V: Tensor) -> Evidence:
        return gaussian(y, omega, V + constant(self.noise, omega))

    def _em_terms(self, name: str, y: Tensor, omega: Tensor, V: Tensor) -> tuple[Tensor, Tensor]:
        return self._em_terms_for_field_noise(constant(self.noise, omega), y, omega, V)


class Rectifier(Additive):
    """An activation that is z for z > 0, and is never negative."""

    kinks = (0.0,)

    def predictive_edges(self, omega: Tensor, V: Tensor) -> Tensor:
        edges = super().predictive_edges(omega, V)
        # Labels stop at zero, as sharply as the noise allows.
        wall = (math.sqrt(as_float("noise", self.noise)) * constant(_EDGES, V)).expand_as(edges)
        lowest = edges.amin(-1, keepdim=True).clamp(min=wall.min())
        return torch.cat([edges, wall], -1).clamp(min=lowest)

    def _positive_part(self, y: Tensor, omega: Tensor, V: Tensor) -> Evidence:
        """What z > 0 contributes to Z_out, when there is noise."""
        noise = constant(self.noise, omega)
        scale = ((V + noise) * V).rsqrt() * noise.rsqrt()
        inside = probit(scale * (noise * omega + V * y), scale * noise)
        return gaussian(y, omega, V + noise).times(inside)

    def _em_terms(self, name: str, y: Tensor, omega: Tensor, V: Tensor) -> tuple[Tensor, Tensor]:
        """E (y - activation(z))^2, which is noise (1 + 2 d ln Z / d ln noise)."""
        noise, step, sides = constant(self.noise, omega).double(), 1e-3, []
        wide = y.double(), omega.to(torch.promote_types(omega.dtype, torch.float64)), V.double()
        for factor in math.exp(step), math.exp(-step):
            other = copy.copy(self)
            vars(other)["noise"] = factor * noise
            sides.append(other.log_partition(*wide))
        return (noise * (1 + (sides[0] - sides[1]) / step)).to(y), torch.ones_like(y)

    def _check_labels(self, y: Tensor) -> None:
        if is_zero(self.noise):
            self._refuse(y, y < 0, "Without noise no label is negative; set noise > 0")


class Abs(Rectifier):
    """y = |z| + sqrt(noise) w: phase retrieval, real or complex.

    Args:
        noise: a variance. w is a standard normal.

    References:
        Maillard, Loureiro, Krzakala and Zdeborová, arXiv:2006.05228.

    >>> Abs().sample(torch.tensor([-2.0, 0.5]))
    tensor([2.0000, 0.5000])
    """

    _takes_complex = True

    def _activation(self, z: Tensor) -> Tensor:
        return z.abs()

    def _activation_moments(self, omega: Tensor, V: Tensor) -> tuple[Tensor, Tensor]:
        if omega.is_complex():
            return modulus.moments(omega, V)
        distance, deviation = omega.abs(), V.sqrt()
        # E|z| exceeds |omega| by twice the mean of the part that crosses zero.
        crossing = truncated(-distance / deviation)
        excess = 2 * deviation * crossing.log_mass.exp() * crossing.mean
        return distance + excess, V - excess * (2 * distance + excess)

    def _evidence(self, y: Tensor, omega: Tensor, V: Tensor) -> Evidence:
        if omega.is_complex():
            noise = None if is_zero(self.noise) else constant(self.noise, omega)
            return modulus.evidence(y, omega, V, noise)
        side = sign_of(omega)
        distance = side * omega
        if not is_zero(self.noise):
            mirrored = self._positive_part(y, -distance, V).reflected(-torch.ones_like(side))
            return self._positive_part(y, distance, V).plus(mirrored).reflected(side)
        odds = 2 * y * distance / V
        wrong, right = torch.sigmoid(-odds), torch.sigmoid(odds)
        # Two forms of y tanh(odds / 2) - distance: the first cancels when the odds are small.
        pull = torch.where(
            odds > 1, (y - distance) - 2 * y * wrong, y * torch.tanh(0.5 * odds) - distance
        )
        return Evidence(
            log_density(y - distance, V) - right.log(),
            side * pull / V,
            ((2 * y * wrong / V) * (2 * y * right) - 1) / V,
        )


class ReLU(Rectifier):
    """y = max(z, 0) + sqrt(noise) w.

    Args:
        noise: a variance. w is a standard normal.

    >>> ReLU().sample(torch.tensor([-2.0, 0.5]))
    tensor([0.0000, 0.5000])
    """

    @property
    def label_atoms(self) -> tuple[float, ...]:
        return (0.0,) if is_zero(self.noise) else ()

    def _activation(self, z: Tensor) -> Tensor:
        return z.relu()

    def _activation_moments(self, omega: Tensor, V: Tensor) -> tuple[Tensor, Tensor]:
        u = omega * V.rsqrt()
        active = truncated(u)
        mass = active.log_mass.exp()
        variance = mass * (active.variance + (cdf(-u) * active.mean) * active.mean)
        return V.sqrt() * mass * active.mean, V * variance

    def _evidence(self, y: Tensor, omega: Tensor, V: Tensor) -> Evidence:
        inactive = probit(-omega * V.rsqrt(), -V.rsqrt())
        if is_zero(self.noise):
            return gaussian(y, omega, V).where(y > 0, inactive)
        inactive = inactive.scaled(log_density(y, constant(self.noise, omega)))
        return self._positive_part(y, omega, V).plus(inactive)

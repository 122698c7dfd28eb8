"""Measurements that are rounded to a few levels, as by an analogue-to-digital converter."""

import math

import torch
from torch import Tensor

from torchamp._core.arguments import Parameter, as_count, as_noise, as_number, constant
from torchamp._core.random import normal_like
from torchamp._core.ranges import POSITIVE
from torchamp.channels._base import JointChannel
from torchamp.channels._evidence import Evidence, probit, sign_of
from torchamp.channels._thresholds import door_evidence

_MOST_BITS = 8
# A label may miss its level by this share of a step, having been stored with a few digits.
_SLACK = 1e-3


class _Levels(JointChannel):
    parameter_ranges = {"noise": POSITIVE}
    _em_closed_forms = ("noise",)

    def __init__(self, bits: int, step: float = 1.0, noise: Parameter = 0.0) -> None:
        super().__init__()
        self.bits, self.step = as_count("bits", bits), as_number("step", step, "(0, inf)")
        if bits > _MOST_BITS:
            raise ValueError(
                f"bits must be at most {_MOST_BITS}, got {bits}. So fine a rounding is Linear with "
                "a noise of step^2 / 12."
            )
        self.noise = as_noise(noise)
        self._levels = tuple(self.step * (cell + (1 - 2**bits) / 2) for cell in range(2**bits))

    def _cuts(self) -> tuple[float, ...]:
        return tuple(level + self.step / 2 for level in self._levels[:-1])

    def _rounded(self, values: Tensor) -> Tensor:
        cells = torch.bucketize(values.contiguous(), constant(self._cuts(), values))
        return constant(self._levels, values)[cells]

    def _of_real(self, y: Tensor, omega: Tensor, V: Tensor) -> Evidence:
        """V includes the noise. The two outer cells reach to infinity."""
        slope, last_cut = sign_of(y) * V.rsqrt(), self._cuts()[-1]
        outer = probit(slope * (omega - sign_of(y) * last_cut), slope)
        if self.bits == 1:
            return outer
        inner = door_evidence(constant(self.step / 2, omega), -torch.ones_like(y), omega - y, V)
        return outer.where(y.abs() > last_cut, inner)

    def _em_terms(self, name: str, y: Tensor, omega: Tensor, V: Tensor) -> tuple[Tensor, Tensor]:
        return self._em_terms_for_field_noise(constant(self.noise, omega), y, omega, V)

    def _check_labels(self, y: Tensor) -> None:
        parts = torch.view_as_real(y) if y.is_complex() else y[..., None]
        is_off = ((self._rounded(parts) - parts).abs() > _SLACK * self.step).any(-1)
        levels = f"{self._levels[0]:g} to {self._levels[-1]:g}"
        self._refuse(y, is_off, f"Its levels run from {levels}, in steps of {self.step:g}")


class Quantiser(_Levels):
    """z + sqrt(noise) w, rounded to the nearest of 2^bits levels, `step` apart and centred on 0.

    Args:
        bits: from 1 to 8.
        step: the distance between two levels.
        noise: a variance. w is a standard normal.

    >>> Quantiser(2).sample(torch.tensor([-7.0, -0.2, 1.1]))
    tensor([-1.5000, -0.5000,  1.5000])
    """

    def __init__(self, bits: int, step: float = 1.0, noise: Parameter = 0.0) -> None:
        super().__init__(bits, step, noise)
        self.labels = self._levels

    @property
    def kinks(self) -> tuple[float, ...]:
        return self._cuts()

    def sample(self, z: Tensor, generator: torch.Generator | None = None) -> Tensor:
        return self._rounded(z + constant(self.noise, z).sqrt() * normal_like(z, generator))

    def _evidence(self, y: Tensor, omega: Tensor, V: Tensor) -> Evidence:
        return self._of_real(y, omega, V + constant(self.noise, omega))


class ComplexQuantiser(_Levels):
    """Each part of the complex z + sqrt(noise) w, rounded as by `Quantiser`. E |w|^2 is 1.

    Args:
        bits, step, noise: as in `Quantiser`. The bits are for each part.

    >>> ComplexQuantiser(1, step=2.0).sample(torch.tensor([0.3 - 4j]))
    tensor([1.-1.j])
    """

    _takes_complex = _needs_complex = True

    @property
    def part(self) -> Quantiser:
        """The real channel from sqrt(2) Re z to sqrt(2) Re y."""
        return Quantiser(self.bits, math.sqrt(2) * self.step, self.noise)

    def sample(self, z: Tensor, generator: torch.Generator | None = None) -> Tensor:
        z = z + 0j
        noisy = z + constant(self.noise, z).sqrt() * normal_like(z, generator)
        return torch.view_as_complex(self._rounded(_parts(noisy)))

    def is_sign_symmetric(self) -> bool:
        return False

    def predictive_moments(self, omega: Tensor, V: Tensor) -> tuple[Tensor, Tensor]:
        levels, half = constant(self._levels, omega), (V + constant(self.noise, omega)) / 2
        probs = self._of_real(levels, _parts(omega)[..., None], half[..., None, None]).log_z.exp()
        means = probs @ levels
        variance = (probs * (levels - means[..., None]).square()).sum((-2, -1))
        return torch.view_as_complex(means), variance

    def _evidence(self, y: Tensor, omega: Tensor, V: Tensor) -> Evidence:
        half = (V + constant(self.noise, omega)) / 2
        log_z, g, dg = self._of_real(_parts(y), _parts(omega), half[..., None])
        # g = d ln Z / d conj(omega), and dg = d g / d omega.
        return Evidence(log_z.sum(-1), torch.complex(*g.unbind(-1)) / 2, dg.sum(-1) / 4)


def _parts(values: Tensor) -> Tensor:
    values = values + 0j
    return torch.stack([values.real, values.imag], -1)

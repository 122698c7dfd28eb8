"""Complex signals: those with a uniform phase, and constellations.

A variance is then E |x|^2, and `denoise` takes the weight exp(2 Re(conj(B) x) - A |x|^2). With
those conventions every formula of AMP stays as it is.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from torchamp._core.arguments import (
    FLOAT64,
    Parameter,
    as_count,
    as_parameter,
    as_tensors,
    constant,
)
from torchamp._core.ranges import FRACTION, POSITIVE
from torchamp._core.units import squared_modulus
from torchamp.priors._base import Prior
from torchamp.priors._mixtures import Discrete, _Mixture


class _Circular(_Mixture):
    """Centred components, each with independent real and imaginary parts."""

    complex_valued = True

    def _posterior(self, A: Tensor, B: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        probs, _, variances = self.gaussian_components(B)
        axis = (-1, *[1] * max(A.dim(), B.dim()))
        probs, variances = probs.view(axis), variances.view(axis)
        posterior = variances / (1 + A * variances)
        log_weights = probs.log() + posterior * squared_modulus(B) - torch.log1p(A * variances)
        return torch.zeros_like(A), log_weights, posterior * B, posterior

    def log_partition(self, A: Tensor, B: Tensor) -> Tensor:
        return self._posterior(*as_tensors(A, B))[1].logsumexp(0)

    def log_noisy_density(self, A: Tensor, B: Tensor) -> Tensor:
        return super().log_noisy_density(A, B + 0j)


class ComplexGaussian(_Circular):
    """x is complex normal, with E |x|^2 = variance.

    Args:
        variance: shared equally between the real and the imaginary part.

    >>> ComplexGaussian().denoise(torch.tensor(1.0), torch.tensor(1j))
    (tensor(0.+0.5000j), tensor(0.5000))
    """

    parameter_ranges = {"variance": POSITIVE}

    def __init__(self, variance: Parameter = 1.0) -> None:
        super().__init__()
        self.variance = as_parameter("variance", variance, "(0, inf)")

    def gaussian_components(self, like: Tensor = FLOAT64) -> tuple[Tensor, Tensor, Tensor]:
        one = constant((1.0,), like)
        return one, 0 * one, constant(self.variance, like) * one


class ComplexGaussBernoulli(_Circular):
    """x is complex normal with probability `density`, and otherwise 0.

    Args:
        density: the share of weights that are nonzero, in (0, 1].
        variance: E |x|^2 of a weight that is nonzero.

    >>> ComplexGaussBernoulli(0.1).sample([3]).dtype
    torch.complex128
    """

    parameter_ranges = {"density": FRACTION, "variance": POSITIVE}

    def __init__(self, density: Parameter, variance: Parameter = 1.0) -> None:
        super().__init__()
        self.density = as_parameter(
            "density", density, "(0, 1]", "It is the fraction of nonzero weights."
        )
        self.variance = as_parameter("variance", variance, "(0, inf)")

    def gaussian_components(self, like: Tensor = FLOAT64) -> tuple[Tensor, Tensor, Tensor]:
        density, slab = constant(self.density, like), constant((0.0, 1.0), like)
        return torch.stack([1 - density, density]), 0 * slab, slab * constant(self.variance, like)


class QAM(Prior):
    """A square grid of `order` points, all equally likely, with E |x|^2 = 1.

    Args:
        order: a square, such as 4, 16 or 64.

    Attributes:
        part: the real prior of sqrt(2) Re x, and of sqrt(2) Im x. The two are independent.

    >>> QAM(16).nearest(torch.tensor(1 - 0.2j)) * 10**0.5
    tensor(3.-1.j)
    """

    complex_valued = True
    parameter_ranges = {}

    def __init__(self, order: int = 16) -> None:
        super().__init__()
        self.order, side = order, math.isqrt(as_count("order", order, 4))
        if side**2 != order:
            raise ValueError(f"order must be a square, such as 4, 16 or 64; got {order}.")
        unit = math.sqrt(3 / (order - 1))
        self.part = Discrete(
            [unit * level for level in range(1 - side, side, 2)], [1 / side] * side
        )

    def denoise(self, A: Tensor, B: Tensor) -> tuple[Tensor, Tensor]:
        A, B = as_tensors(A, B)
        means, variances = self.part.denoise(A[..., None], _scaled_parts(B))
        mean = torch.complex(*means.unbind(-1)) if B.is_complex() else means[..., 0]
        return mean / math.sqrt(2), variances.mean(-1)

    def log_partition(self, A: Tensor, B: Tensor) -> Tensor:
        A, B = as_tensors(A, B)
        return self.part.log_partition(A[..., None], _scaled_parts(B)).sum(-1)

    def log_noisy_density(self, A: Tensor, B: Tensor) -> Tensor:
        A, B = as_tensors(A, B)
        return self.part.log_noisy_density(A[..., None], _scaled_parts(B)).sum(-1) + math.log(2)

    def sample(self, shape: Sequence[int], generator: torch.Generator | None = None) -> Tensor:
        return torch.view_as_complex(self.part.sample((*shape, 2), generator)) / math.sqrt(2)

    def nearest(self, estimate: Tensor) -> Tensor:
        """Round an estimate to the grid.

        Args:
            estimate: complex weights, such as `result.mean`.

        Returns:
            The nearest symbol to each entry.
        """
        levels = constant(self.part.values, estimate)
        chosen = torch.bucketize(_scaled_parts(estimate), (levels[1:] + levels[:-1]) / 2)
        return torch.view_as_complex(levels[chosen]) / math.sqrt(2)


class QPSK(QAM):
    """x = (+-1 +- i) / sqrt(2).

    >>> QPSK().denoise(torch.tensor(1.0), torch.tensor(9 + 0j))
    (tensor(0.7071+0.j), tensor(0.5000))
    """

    def __init__(self) -> None:
        super().__init__(4)


def _scaled_parts(values: Tensor) -> Tensor:
    imaginary = values.imag if values.is_complex() else torch.zeros_like(values)
    return math.sqrt(2) * torch.stack([values.real, imaginary], -1)

"""The Laplace prior, whose posterior is two truncated Gaussians back to back."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torchamp._core.arguments import Parameter, as_float, as_parameter, as_tensors, constant
from torchamp._core.normal import LOG_SQRT_2PI, Truncated, truncated
from torchamp._core.ranges import POSITIVE
from torchamp.priors._base import Prior


class Laplace(Prior):
    """P_X(x) = exp(-|x| / scale) / (2 scale), whose variance is 2 scale^2.

    Args:
        scale: E |x|.

    >>> Laplace(scale=1.0).denoise(torch.tensor(0.0), torch.tensor(0.0))
    (tensor(0.), tensor(2.))
    """

    parameter_ranges = {"scale": POSITIVE}
    largest_precision = 1e16
    _em_closed_forms = ("scale",)

    def __init__(self, scale: Parameter = 1.0) -> None:
        super().__init__()
        self.scale = as_parameter("scale", scale, "(0, inf)")

    def _halves(self, A: Tensor, B: Tensor) -> tuple[Tensor, Truncated, Tensor]:
        """sqrt(A), then the law of sqrt(A) |x| and the log weight for x > 0 and for x < 0."""
        A, B = as_tensors(A, B)
        rate = 1 / constant(self.scale, B)
        # This far below rate^2, A no longer shows in the result, and zero cannot be divided by.
        root = torch.maximum(A, 0.01 * torch.finfo(B.dtype).eps * rate.square()).sqrt()
        u = torch.stack([(B - rate) / root, (-B - rate) / root])
        half = truncated(u)
        # ln(Phi(u) / phi(u)), from whichever side has no cancellation.
        log_ratio = torch.where(
            u < 0,
            -half.hazard.clamp(min=0.5).log(),
            half.log_mass + 0.5 * u.square() + LOG_SQRT_2PI,
        )
        return root, half, log_ratio + torch.log(0.5 * rate / root)

    def denoise(self, A: Tensor, B: Tensor) -> tuple[Tensor, Tensor]:
        root, half, log_weights = self._halves(A, B)
        weights = log_weights.softmax(0)
        parts = weights * half.mean
        gap = half.mean.sum(0)
        variance = (weights * half.variance).sum(0) + (weights * gap).prod(0)
        return (parts[0] - parts[1]) / root, variance / root.square()

    def log_partition(self, A: Tensor, B: Tensor) -> Tensor:
        return self._halves(A, B)[2].logsumexp(0)

    def sample(self, shape: Sequence[int], generator: torch.Generator | None = None) -> Tensor:
        pair = torch.empty((2, *shape), dtype=torch.float64, device="cpu").exponential_(
            generator=generator
        )
        return as_float("scale", self.scale) * (pair[0] - pair[1])

    def _em_terms(self, name: str, A: Tensor, B: Tensor) -> tuple[Tensor, Tensor]:
        root, half, log_weights = self._halves(A, B)
        return (log_weights.softmax(0) * half.mean).sum(0) / root, torch.ones_like(B)

    def log_noisy_density(self, A: Tensor, B: Tensor) -> Tensor:
        rate = 1 / constant(self.scale, B)
        log_mass = self._halves(A, B)[1].log_mass
        exponent = rate * (0.5 * rate - torch.stack([B, -B])) / A
        sharp = (log_mass + exponent).logsumexp(0) + torch.log(0.5 * rate)
        # This form cancels at small A, and the general one at large A.
        return torch.where(rate.square() < A, sharp, super().log_noisy_density(A, B))

    def quadrature_landmarks(self) -> list[tuple[float, float]]:
        return [(0.0, 0.0), (0.0, 2 * as_float("scale", self.scale) ** 2)]

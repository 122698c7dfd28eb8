"""The messages of a sparse superposition code."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from torchamp._core.arguments import FLOAT64, as_count, as_tensors, constant
from torchamp.priors._base import Prior


class Sections(Prior):
    """In each run of `size` weights, one is 1 and the rest are 0. N is a multiple of `size`.

    With `Linear(noise)` this is a code of rate log2(size) / (alpha size) bits for each use of a
    channel whose signal-to-noise ratio is 1 / (size noise).

    Args:
        size: of a section, at least 2.

    References:
        Barbier and Krzakala, arXiv:1503.08040.

    >>> Sections(2).denoise(torch.tensor(1.0), torch.tensor([0.0, 0.0, 1.0, -1.0]))[0]
    tensor([0.5000, 0.5000, 0.8808, 0.1192])
    """

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = as_count("size", size, 2)

    def denoise(self, A: Tensor, B: Tensor) -> tuple[Tensor, Tensor]:
        probs = self._log_weights(A, B).softmax(-1)
        # For the likeliest entry, 1 - p would round to zero long before the variance does.
        is_top = probs > 0.5
        rest = torch.where(is_top, (~is_top * probs).sum(-1, keepdim=True), 1 - probs)
        return probs.flatten(-2), (probs * rest).flatten(-2)

    def log_partition(self, A: Tensor, B: Tensor) -> Tensor:
        # That of each section, shared equally among its weights.
        log_weights = self._log_weights(A, B)
        whole = log_weights.logsumexp(-1, keepdim=True) - math.log(self.size)
        return (whole / self.size).expand_as(log_weights).flatten(-2)

    def sample(self, shape: Sequence[int], generator: torch.Generator | None = None) -> Tensor:
        *batch, n = shape
        self._check_size(n)
        chosen = torch.randint(
            self.size, (*batch, n // self.size), generator=generator, device="cpu"
        )
        return torch.nn.functional.one_hot(chosen, self.size).flatten(-2).double()

    def _log_weights(self, A: Tensor, B: Tensor) -> Tensor:
        A, B = as_tensors(A, B)
        exponent = torch.atleast_1d(B - 0.5 * A)
        self._check_size(exponent.shape[-1])
        return exponent.unflatten(-1, (-1, self.size))

    def _whole_size(self, n: int) -> int:
        return n + -n % self.size

    def mean_and_variance(self, like: Tensor = FLOAT64) -> tuple[Tensor, Tensor]:
        share = constant(1 / self.size, like)
        return share, share * (1 - share)

    def quadrature_landmarks(self) -> list[tuple[float, float]]:
        return [(0.0, 0.0), (1.0, 0.0)]

    def is_sign_symmetric(self) -> bool:
        return False

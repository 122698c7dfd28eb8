"""The LASSO's penalty, in the place of a prior."""

import torch
from torch import Tensor

from torchamp._core.arguments import FLOAT64, Parameter, as_parameter, as_tensors, constant
from torchamp._core.ranges import POSITIVE
from torchamp.priors._base import Prior


class L1(Prior):
    """Soft thresholding, for use with `Linear(noise)`.

    AMP then minimises |y - F x|^2 / (2 noise) + penalty |x|_1.
    That is scikit-learn's `Lasso` with alpha = penalty * noise / M. The "variance" of a result is
    the slope of its estimate and not an error, and there are no teachers to draw.

    Args:
        penalty: positive. `theory.best_penalty` gives the best.

    References:
        Donoho, Maleki and Montanari, arXiv:0911.4219.

    >>> L1(penalty=1.0).denoise(torch.tensor(2.0), torch.tensor([0.5, 3.0]))
    (tensor([0., 1.]), tensor([0.0000, 0.5000]))
    """

    parameter_ranges = {"penalty": POSITIVE}
    is_penalty = True

    def __init__(self, penalty: Parameter) -> None:
        super().__init__()
        self.penalty = as_parameter("penalty", penalty, "(0, inf)")

    def denoise(self, A: Tensor, B: Tensor) -> tuple[Tensor, Tensor]:
        A, B = as_tensors(A, B)
        penalty = constant(self.penalty, B)
        slope = (B.abs() > penalty) / A.clamp(min=torch.finfo(A.dtype).tiny ** 0.5)
        return slope * (B - B.clamp(-penalty, penalty)), slope

    def mean_and_variance(self, like: Tensor = FLOAT64) -> tuple[Tensor, Tensor]:
        # Those of the Laplace law with this penalty.
        return like.new_zeros(()), 2 / constant(self.penalty, like).square()

"""A noisy matrix or tensor, checked once as it comes in."""

import dataclasses
import functools
import numbers
from typing import Any

import torch

from torchamp._core.arguments import as_number
from torchamp._core.tensors import as_inputs, as_tensor
from torchamp._engine.origins import Sketch, sketch
from torchamp._low_rank.lazy import LazySpiked
from torchamp.operators._base import Operator
from torchamp.operators._dense import Dense
from torchamp.operators._intake import as_operator


@dataclasses.dataclass(frozen=True)
class SpikedData:
    """Y, of shape (*batch, N, N), (*batch, M, N) or (*batch, N, N, N). A float Y is not copied.

    Args:
        noise: the variance of the noise, in the units of the prior. Y itself may then be in any
            units. By default Y is taken to be in the prior's units, and the noise is measured.
        observed: a boolean mask of the entries that are known. Or their fraction, if Y is already
            zero elsewhere.

    >>> Y = torch.tensor([[0.0, 2.0], [2.0, torch.nan]])
    >>> SpikedData(Y, observed=Y.isfinite()).observed
    0.75
    """

    Y: Any  # a tensor, unless it was sampled with lazy=True
    noise: float | None = None
    observed: Any = 1.0

    def __post_init__(self) -> None:
        if self.noise is not None:
            object.__setattr__(self, "noise", as_spiked_noise(self.noise))
        if (
            isinstance(self.Y, LazySpiked)
            and isinstance(self.observed, float)
            and self.observed == 1
        ):
            return
        Y, observed = as_tensor("Y", self.Y), self.observed
        if Y.dim() < 2 or 0 in Y.shape or min(Y.shape[-2:]) < 2:
            raise ValueError(f"Y must be a matrix or tensor, at least 2 x 2; got {tuple(Y.shape)}.")
        if not isinstance(observed, numbers.Real):
            mask = as_tensor("observed", observed).to(Y.device)
            if mask.dtype != torch.bool or mask.shape != Y.shape:
                raise ValueError(
                    f"observed must be a fraction, or a boolean mask of shape {tuple(Y.shape)}; "
                    f"got {mask.dtype} of shape {tuple(mask.shape)}."
                )
            Y, observed = Y.masked_fill(~mask, 0), int(mask.count_nonzero()) / mask.numel()
        try:
            object.__setattr__(self, "Y", as_inputs("Y", Y))
        except ValueError as error:
            raise ValueError(f"{error} Or mark the known entries with observed=.") from None
        object.__setattr__(self, "observed", as_number("observed", observed, "(0, 1]"))

    @functools.cached_property
    def _sketch(self) -> Sketch:
        return sketch(*((self.Y, self.Y.left) if isinstance(self.Y, LazySpiked) else (self.Y,)))

    @property
    def _matrix(self) -> Operator:
        return as_operator(self.Y)

    def to(self, *args: Any, **kwargs: Any) -> "SpikedData":
        """Move the data to another device or precision, with the arguments of `Tensor.to`.

        Returns:
            New data, of the same class.
        """
        return dataclasses.replace(self, Y=self.Y.to(*args, **kwargs))


def as_spiked_noise(noise: Any) -> float:
    return as_number("noise", noise, "(0, inf)", "It is a variance.")


def as_spiked_data(data: object) -> SpikedData:
    if not isinstance(data, SpikedData):
        raise TypeError(f"data must be a SpikedData(Y), got {type(data).__name__}.")
    return data


@torch.no_grad()
def require_symmetric(Y: Any, order: int, advice: str) -> None:
    """In its last `order` axes. Two products find an asymmetry without a transposed copy."""
    n = Y.shape[-1]
    if isinstance(Y, LazySpiked):
        if Y.is_symmetric and order == 2:
            return
        raise ValueError(
            f"This lazy Y is not symmetric in {order} axes. Sample it from this model."
        )
    if Y.dim() < order or Y.shape[-order:] != (n,) * order:
        raise ValueError(f"Y must end in {order} equal axes, got {tuple(Y.shape)}. {advice}")
    if Y.is_meta:
        return
    probe = torch.linspace(1, 2, n, dtype=Y.dtype, device=Y.device)
    rows = Dense(Y.flatten(-order, -2))
    right = rows.multiply(probe.expand(*rows.shape[:-2], n)).view(Y.shape[:-1])
    left = probe @ Y if order == 3 else rows.multiply_transposed(probe.expand(Y.shape[:-1]))
    # With the last two axes swapped, and for a tensor the first two as well.
    for other in [left] if order == 2 else [left, right.mT]:
        gap = (right - other).abs()
        if gap.max() > 1e3 * torch.finfo(Y.dtype).eps * right.abs().max():
            where = [int(i) for i in torch.unravel_index(gap.argmax(), gap.shape)]
            raise ValueError(f"Y is not symmetric: look at Y{where}. {advice}")

"""A training set, checked once as it comes in."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchamp._core.tensors import as_tensor, require_finite
from torchamp._engine.origins import Sketch, sketch
from torchamp.operators._base import Operator, in_precision
from torchamp.operators._dense import Dense
from torchamp.operators._intake import as_matrix, as_operator
from torchamp.operators._real_parts import RealParts, stacked
from torchamp.operators._sharded import Sharded


@dataclasses.dataclass(frozen=True)
class GLMData:
    """Inputs F and labels y, given as tensors or arrays. A float F is never copied.

    Args:
        F: (M, N), which a batch shares, or (*batch, M, N). Its dtype and device are those of
            the whole run. It may also be a memory map, a sparse matrix, a SciPy
            `LinearOperator`, or any of `torchamp.operators`.
        y: (M,), or for a batch (*batch, M).

    >>> GLMData([[0.5, 1.0], [2.0, -1.0]], [1, -1]).y
    tensor([ 1., -1.], dtype=torch.float64)
    """

    F: Tensor | Operator
    y: Tensor

    def __post_init__(self) -> None:
        F = as_matrix(self.F)
        if isinstance(self.y, Tensor) and self.y.device != F.device:
            raise ValueError(f"F is on {F.device} but y is on {self.y.device}; move one of them.")
        y = in_precision(as_tensor("y", self.y, allow_complex=True), F)
        shape = tuple((F._local if isinstance(F, Operator) else F).shape)
        m, is_shared = shape[-2], len(shape) == 2
        if y.numel() == 0 or (y.shape[-1:] != (m,) if is_shared else y.shape != shape[:-1]):
            expected = f"({m},) or (*batch, {m})" if is_shared else str(shape[:-1])
            raise ValueError(
                f"F has shape {shape}{' on this rank' * (shape != F.shape)}, so y must have shape "
                f"{expected}, with samples along its last axis; got {tuple(y.shape)}. Squeeze or "
                "transpose it if need be."
            )
        require_finite("y", y)
        object.__setattr__(self, "F", F)
        object.__setattr__(self, "y", y)

    @property
    def batch_shape(self) -> torch.Size:
        return self.y.shape[:-1]

    @functools.cached_property
    def _sketch(self) -> Sketch:
        return sketch(self.F, self.y)

    @property
    def _matrix(self) -> Operator:
        return as_operator(self.F)

    @property
    def _largest_over_ranks(self) -> Callable[[Tensor], Tensor] | None:
        """If several processes share the data, a function that takes a maximum over them."""
        return self.F._largest if isinstance(self.F, Sharded) else None

    def to(self, *args: Any, **kwargs: Any) -> "GLMData":
        """Move the data to another device or precision, with the arguments of `Tensor.to`.

        Returns:
            New data. A complex matrix stays complex.
        """
        F = _moved(self.F, *args, **kwargs)
        return GLMData(F, in_precision(self.y, F))

    def as_real(self) -> "GLMData":
        """Split complex linear measurements of a real signal into their two parts.

        Returns:
            Real data with twice as many rows. The noise keeps its variance, E |y - F x|^2.
        """
        F = as_operator(self.F)
        if not (F.dtype.is_complex and self.y.is_complex()) or F._local is not F:
            raise TypeError(
                "as_real is for a complex F with complex labels, before any sharding; got "
                f"{F.dtype} and {self.y.dtype}."
            )
        return GLMData(RealParts(F), stacked(self.y))


def as_data(data: object) -> GLMData:
    if not isinstance(data, GLMData):
        raise TypeError(f"data must be a GLMData(F, y), got {type(data).__name__}.")
    return data


def as_new_inputs(
    value: Any, batch: tuple[int, ...], n: int, like: Tensor, may_be_complex: bool = False
) -> Tensor | Operator:
    """Inputs to predict on. Their own batch axes, if any, are the last ones of `batch`."""
    F = as_matrix(value._local if isinstance(value, Operator) else value)
    shape = tuple(F.shape)
    if shape[-1] != n or batch[len(batch) + 2 - len(shape) :] != shape[:-2]:
        allowed = f"(M, {n})" + (f" or ({', '.join(map(str, batch))}, M, {n})" if batch else "")
        raise ValueError(f"New inputs must have shape {allowed}, one row each; got {shape}.")
    if F.dtype.is_complex and not (like.is_complex() or may_be_complex):
        raise TypeError("These inputs are complex, and the model is real; pass real ones.")
    return _moved(F, like)


def _moved(F: Tensor | Operator, *args: Any, **kwargs: Any) -> Tensor | Operator:
    """A complex matrix stays complex."""
    moved = as_operator(F).to(*args, **kwargs)
    return moved.values if isinstance(moved, Dense) else moved

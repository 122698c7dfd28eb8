"""A training set, checked once as it comes in."""

import dataclasses
import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor

PRECISIONS = (torch.float32, torch.float64)


@dataclasses.dataclass(frozen=True)
class GLMData:
    """Inputs F and labels y, given as tensors or arrays. A float F is never copied.

    F has shape (M, N) and y has shape (M,). For a batch, y is (*batch, M), and F is either (M, N),
    shared by all, or (*batch, M, N). The dtype and device of F are those of the whole run.

    >>> GLMData(np.eye(3), [1, -1, 1]).y
    tensor([ 1., -1.,  1.], dtype=torch.float64)
    """

    F: Tensor
    y: Tensor

    def __post_init__(self) -> None:
        F = as_inputs("F", self.F)
        if isinstance(self.y, Tensor) and self.y.device != F.device:
            raise ValueError(f"F is on {F.device} but y is on {self.y.device}; move one of them.")
        y = as_real_tensor("y", self.y).to(F)
        if F.dim() < 2 or F.numel() == 0:
            raise ValueError(
                f"F must have shape (M, N) or (*batch, M, N), with one row for each sample and "
                f"no empty axis; got {tuple(F.shape)}."
            )
        m = F.shape[-2]
        if y.numel() == 0 or (y.shape[-1:] != (m,) if F.dim() == 2 else y.shape != F.shape[:-1]):
            expected = f"({m},) or (*batch, {m})" if F.dim() == 2 else str(tuple(F.shape[:-1]))
            raise ValueError(
                f"F has shape {tuple(F.shape)}, so y must have shape {expected}, with samples "
                f"along its last axis; got {tuple(y.shape)}. Squeeze or transpose it if need be."
            )
        require_finite("y", y)
        object.__setattr__(self, "F", F)
        object.__setattr__(self, "y", y)

    def to(self, *args: Any, **kwargs: Any) -> "GLMData":
        """The same data on another device or in another precision, as by `Tensor.to`."""
        return GLMData(self.F.to(*args, **kwargs), self.y.to(*args, **kwargs))


def as_real_tensor(name: str, value: Any) -> Tensor:
    if not isinstance(value, Tensor):
        if hasattr(value, "toarray"):
            raise TypeError(f"{name} is sparse; pass {name}.toarray().")
        if np.ma.is_masked(value):
            raise ValueError(f"{name} has masked entries; drop or fill those samples.")
        array = np.asarray(value)
        if array.dtype.kind not in "biufc":
            raise TypeError(f"{name} must hold numbers, got {array.dtype}; encode it first.")
        if any(stride < 0 for stride in array.strides) or not array.dtype.isnative:
            array = array.astype(array.dtype.newbyteorder("="), order="C")
        with warnings.catch_warnings():
            # The data are never written to, so a read-only array is safe to share.
            warnings.filterwarnings("ignore", message=".*not writable.*")
            value = torch.as_tensor(array)
    if value.is_complex():
        raise TypeError(f"{name} is complex, and this model is real; pass real data.")
    if value.layout != torch.strided:
        raise TypeError(f"{name} is sparse; pass {name}.to_dense().")
    return value


def as_inputs(name: str, value: Any) -> Tensor:
    """A finite float32 or float64 tensor."""
    F = as_real_tensor(name, value)
    if not F.is_floating_point():
        F = F.float()
    if F.dtype not in PRECISIONS:
        raise TypeError(f"{name} is {F.dtype}, which is too coarse for AMP; pass it as float32.")
    require_finite(name, F)
    return F


def as_new_inputs(value: Any, batch: tuple[int, ...], n: int) -> Tensor:
    """Inputs to predict on. Their own batch axes, if any, are the last ones of `batch`."""
    F = as_inputs("F", value)
    if F.dim() < 2 or F.shape[-1] != n or batch[len(batch) + 2 - F.dim() :] != F.shape[:-2]:
        allowed = f"(M, {n})" + (f" or ({', '.join(map(str, batch))}, M, {n})" if batch else "")
        raise ValueError(
            f"New inputs must have shape {allowed}, one row each; got {tuple(F.shape)}."
        )
    return F


def require_finite(name: str, tensor: Tensor) -> None:
    # Row sums find a bad entry without a mask the size of the tensor.
    rows = torch.atleast_2d(tensor.detach())
    if rows.is_meta or (finite := rows.sum(-1).isfinite()).all():
        return
    row = (~finite).nonzero()[0].tolist()
    entries = rows[tuple(row)]
    column = int(entries.abs().nan_to_num(torch.inf, torch.inf).argmax())
    index = [*row, column][rows.dim() - tensor.dim() :]
    raise ValueError(
        f"{name}{index} is {entries[column].item()}. Entries must be finite and far from "
        "overflow; drop or fill those samples."
    )

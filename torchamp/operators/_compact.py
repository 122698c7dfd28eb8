"""F in 8 or 16 bits."""

import copy
import functools
import os
from typing import Any, Self

import torch
from torch import Tensor

from torchamp._core.devices import allocated
from torchamp._core.tensors import as_tensor, require_entries, require_finite, require_matrix
from torchamp.operators._base import Operator, Product
from torchamp.operators._dense import Dense, row_blocks

INTEGERS = {8: torch.int8, 16: torch.int16}
_TINY = torch.finfo(torch.float32).tiny  # the scale of a row of zeros


class Compact(Operator):
    """A matrix stored as integers, F_ij = scale_i values_ij. Products accumulate in float32.

    Args:
        F: real entries, (*batch, M, N), which are rounded a block at a time, each row on its own
            scale. Or int8 or int16 entries, such as a memory map, which are used without a copy.
        bits: 8 or 16. By default those of integer entries, and otherwise 16.
        scale: for integer entries: one number, or one for each row. By default 1.
        file: a new .npy file to hold the rounded entries, in place of memory.

    Attributes:
        values, scale: as above, of shapes (*batch, M, N) and (*batch, M).
        rounding_error: the norm of the change in F, relative to that of F. It acts on the fields as
            a noise of variance rounding_error^2 E z^2, which `GAMP` and `VAMP` allow for.

    >>> F = torch.randn(300, 200, generator=torch.Generator().manual_seed(0))
    >>> small = Compact(F, bits=8)
    >>> small.values.dtype, round(small.rounding_error, 3)
    (torch.int8, 0.007)
    """

    def __init__(
        self,
        F: Any,
        bits: int | None = None,
        *,
        scale: Any = None,
        file: str | os.PathLike[str] | None = None,
    ) -> None:
        require_entries(F, "Compact")
        F = as_tensor("F", F).detach()
        require_matrix(F)
        self.shape, self.dtype, self.device = F.shape, torch.float32, F.device
        is_integer = F.dtype in INTEGERS.values()
        storage = (
            F.dtype if bits is None and is_integer else integer_type(16 if bits is None else bits)
        )
        if F.dtype == storage and file is None:
            self.values, self.rounding_error = F, 0.0
            self.scale = _as_scale(1.0 if scale is None else scale, F)
            return
        if scale is not None:
            raise ValueError(
                "scale describes int8 or int16 entries that are used as they are. These will be "
                "rounded, which chooses the scale: leave it out."
            )
        with allocated(F.shape, storage, F.device, file) as self.values:
            self.scale, self.rounding_error = _round(F, self.values)

    def to_dense(self) -> Tensor:
        """Form the matrix.

        Returns:
            The entries that the integers stand for.
        """
        return self.values.to(self.dtype).mul_(self.scale[..., None])

    def _place(self, device: torch.device, precision: torch.dtype) -> Self:
        return self._with(self.values.to(device), self.scale.to(device, precision))

    def __getitem__(self, rows: slice) -> "Compact":
        """A slice along the first axis, without a copy."""
        if not isinstance(rows, slice):
            raise TypeError(f"A Compact takes one slice, got {rows!r}; index its to_dense().")
        return self._with(self.values[rows], self.scale[rows])

    def __repr__(self) -> str:
        return f"Compact(shape={tuple(self.shape)}, bits={8 * self.values.element_size()})"

    def _with(self, values: Tensor, scale: Tensor) -> Self:
        other = copy.copy(self)
        vars(other).pop("_norms", None)
        other.values, other.scale = values, scale
        other.shape, other.dtype, other.device = values.shape, scale.dtype, scale.device
        return other

    def _times(self, rows: Tensor, transpose: bool, backend: str) -> Tensor:
        integers, scale = Dense(self.values), self.scale[..., None, :]
        if transpose:
            return Product.apply(scale * rows, integers, True, backend)
        return scale * Product.apply(rows, integers, False, backend)

    def _squared_times(self, rows: Tensor, transpose: bool) -> Tensor:
        integers, square = Dense(self.values), self.scale[..., None, :].square()
        if transpose:
            return integers._squared_times(square * rows, True)
        return square * integers._squared_times(rows, False)

    @functools.cached_property
    def _norms(self) -> Tensor:
        """Kept, since they cost as much as several steps."""
        with torch.inference_mode(False):
            return super()._row_squares()

    def _row_squares(self) -> Tensor:
        return self._norms

    @property
    def _rounding(self) -> float:  # type: ignore[override]
        return self.rounding_error and self.rounding_error**2 * float(self._norms.mean())

    def _backend_for(self, backend: str) -> str:
        return Dense(self.values)._backend_for(backend)

    def _for_kernels(self, backend: str, *operands: Tensor) -> tuple[Tensor, Tensor] | None:
        is_compiled = Dense(self.values)._is_compiled(backend, *operands)
        return (self.values, self.scale) if is_compiled else None

    def _for_triton(self, backend: str, *operands: Tensor) -> tuple[Tensor, Tensor] | None:
        is_served = Dense(self.values)._is_in_triton(backend, *operands)
        return (self.values, self.scale) if is_served else None


def integer_type(bits: Any) -> torch.dtype:
    if bits not in tuple(INTEGERS):
        raise ValueError(f"bits must be 8 or 16, got {bits!r}. Leave it out for full precision.")
    return INTEGERS[bits]


def _as_scale(value: Any, F: Tensor) -> Tensor:
    scale = as_tensor("scale", value).detach().to(F.device, torch.float32)
    if scale.shape not in ((), F.shape[:-1]):
        raise ValueError(
            f"scale must be one number, or have shape {tuple(F.shape[:-1])} with one for each row; "
            f"got {tuple(scale.shape)}."
        )
    require_finite("scale", scale)
    return scale.expand(F.shape[:-1]).contiguous()


def _round(F: Tensor, values: Tensor) -> tuple[Tensor, float]:
    """Fill `values`, and return each row's scale and the relative error."""
    largest = torch.iinfo(values.dtype).max
    scale = torch.empty(F.shape[:-1], dtype=torch.float32, device=F.device)
    error, power = torch.zeros(2, dtype=torch.float64, device=F.device)
    for span in row_blocks(F):
        block = F[..., span, :].float()
        require_finite("F", block, first_row=span.start)
        step = (block.abs().amax(-1, keepdim=True) / largest).clamp(min=_TINY)
        exact = block / step
        rounded = exact.round()
        values[..., span, :], scale[..., span] = rounded, step[..., 0]
        weights = step[..., 0].double().square()
        error += (weights * (rounded - exact).square().sum(-1)).sum()
        power += (weights * exact.square().sum(-1)).sum()
    return scale, 0.0 if F.is_meta else (error / power).nan_to_num(0).sqrt().item()

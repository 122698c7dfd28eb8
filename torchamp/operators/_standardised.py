"""F with its columns centred and rescaled, without a copy."""

import copy
from typing import Any, Self

import torch
from torch import Tensor

from torchamp._core.tensors import require_entries
from torchamp.operators._base import Operator
from torchamp.operators._column_moments import (
    CANCELLATION,
    column_factors,
    column_moments,
    standardised_blocks,
    standardised_entries,
)
from torchamp.operators._dense import Dense
from torchamp.operators._intake import as_matrix, as_operator
from torchamp.operators._sparse import Sparse


class Standardised(Operator):
    """The matrix (F_ij - means_j) * factors_j, whose columns have mean 0 and mean square 1 / N.

    The prior then describes the weights of the standardised columns; those of the original ones are
    `factors * weights`. To keep the model as it is, give F itself to `solve`.

    Args:
        F: a real matrix, in any form that `GLMData` takes. A sparse one stays sparse.
        centre: take off the means. Columns that are constant, up to rounding, become zero.
        rescale: give the columns one size.

    >>> Standardised(torch.tensor([[1.0], [5.0]])).to_dense()
    tensor([[-1.],
            [ 1.]])
    """

    # For a sparse F, whose entries `_inner` holds rescaled: the means that are left to take off.
    _left: Tensor | None = None

    def __init__(self, F: Any, *, centre: bool = True, rescale: bool = True) -> None:
        require_entries(F, "Standardised")
        inner = as_operator(as_matrix(F))
        if inner.dtype.is_complex or inner._local is not inner:
            raise TypeError(f"Only a real matrix on one rank can be standardised, got {inner!r}.")
        m, n = inner.shape[-2:]
        means, sizes = column_moments(inner, torch.ones(m, dtype=inner.dtype, device=inner.device))
        if not centre:
            means, sizes = torch.zeros_like(means), torch.hypot(means, sizes)
        self._hold(inner, means, column_factors(sizes, n) if rescale else torch.ones_like(means))

    @classmethod
    def _by(cls, F: Operator, means: Tensor, factors: Tensor) -> Self:
        """With means and factors that are known already."""
        self = cls.__new__(cls)
        self._hold(F, means, factors)
        return self

    def _hold(self, F: Operator, means: Tensor, factors: Tensor) -> None:
        self.shape, self.dtype, self.device = F.shape, F.dtype, F.device
        self._inner, self.means, self.factors = F, means, factors
        if isinstance(F, Sparse):
            self._inner, self._left = standardised_entries(F, means, factors)

    def _place(self, device: torch.device, precision: torch.dtype) -> Self:
        self._inner = copy.copy(self._inner)._place(device, precision)
        self.means, self.factors = (t.to(device, precision) for t in (self.means, self.factors))
        self._left = None if self._left is None else self._left.to(device, precision)
        self.dtype, self.device = precision, device
        return self

    def _times(self, rows: Tensor, transpose: bool, backend: str) -> Tensor:
        if self._left is not None:
            return Centred(self._inner, self._left)._times(rows, transpose, backend)
        centred, factors = Centred(self._inner, self.means), self.factors[..., None, :]
        if transpose:
            return factors * centred._times(rows, True, backend)
        return centred._times(factors * rows, False, backend)

    def _squared_times(self, rows: Tensor, transpose: bool) -> Tensor:
        if self._left is not None:
            return Centred(self._inner, self._left)._squared_times(rows, transpose)
        if isinstance(self._inner, Dense):
            # Standardised before they are squared, so that no mean or unit can swamp the result.
            out = rows.new_zeros(*rows.shape[:-1], self.shape[-1 if transpose else -2])
            for span, block in standardised_blocks(self._inner.values, self.means, self.factors):
                if transpose:
                    out += Dense(block)._squared_times(rows[..., span], True)
                else:
                    out[..., span] = Dense(block)._squared_times(rows, False)
            return out
        centred, squares = Centred(self._inner, self.means), self.factors[..., None, :].square()
        if transpose:
            return squares * centred._squared_times(rows, True)
        return centred._squared_times(squares * rows, False)


class Centred(Operator):
    """F less the given column means, (*batch, N)."""

    def __init__(self, F: Operator, means: Tensor) -> None:
        self._inner, self._means = F, means[..., None, :]
        self.shape, self.dtype, self.device = F.shape, F.dtype, F.device

    def _times(self, rows: Tensor, transpose: bool, backend: str) -> Tensor:
        product = self._inner._times(rows, transpose, backend)
        if transpose:
            return product - self._means * rows.sum(-1, keepdim=True)
        return product - (self._means * rows).sum(-1, keepdim=True)

    def _squared_times(self, rows: Tensor, transpose: bool) -> Tensor:
        F, means = self._inner, self._means
        if transpose:
            rest = means * (means * rows.sum(-1, keepdim=True) - 2 * F._times(rows, True, "auto"))
        else:
            weighted = means * rows
            rest = (means * weighted).sum(-1, keepdim=True) - 2 * F._times(weighted, False, "auto")
        whole = F._squared_times(rows, transpose)
        # What is left of a constant column is rounding error, of either sign.
        is_real = (whole + rest).abs() > CANCELLATION * torch.finfo(self.dtype).eps * whole.abs()
        return is_real * (whole + rest)

    @property
    def _local(self) -> Operator:
        local = self._inner._local
        return self if local is self._inner else Centred(local, self._means[..., 0, :])

    def _own(self, whole: Tensor, axis: int) -> Tensor:
        return self._inner._own(whole, axis)

    def _whole(self, own: Tensor, axis: int) -> Tensor:
        return self._inner._whole(own, axis)

    def _summed(self, *parts: Tensor) -> tuple[Tensor, ...]:
        return self._inner._summed(*parts)


def column_means(F: Operator) -> Tensor:
    m = F.shape[-2]
    return F._times(F._ones(m), True, "auto")[..., 0, :] / m

"""A sparse F."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from torchamp._core.tensors import as_inputs, require_matrix
from torchamp._core.tracing import complex_type
from torchamp.operators._base import Operator, Product


class Sparse(Operator):
    """A matrix that stays sparse. `GLMData` wraps one in this by itself.

    Args:
        F: a SciPy or torch sparse matrix, (M, N).

    >>> Sparse(torch.eye(3).to_sparse()).multiply(torch.tensor([1.0, 2.0, 3.0]))
    tensor([1., 2., 3.])
    """

    def __init__(self, F: Any) -> None:
        if not is_sparse(F):
            raise TypeError(f"Expected a sparse matrix, got {type(F).__name__}; pass it as it is.")
        require_matrix(F)
        if len(F.shape) != 2:
            raise ValueError(f"A sparse F must be one matrix, (M, N); got {tuple(F.shape)}.")
        with _quietly():
            if not isinstance(F, Tensor):
                F = F.tocoo()
                where = torch.from_numpy(np.stack([F.row, F.col]))
                F = torch.sparse_coo_tensor(where, F.data, F.shape, device="cpu")
            F = F.detach().to_sparse_coo().coalesce()
            if not (finite := F.values().isfinite()).all():
                first = int(finite.byte().argmin())
                raise ValueError(
                    f"F{F.indices()[:, first].tolist()} is {F.values()[first].item()}. Entries "
                    "must be finite; drop or fill those samples."
                )
            F = F.to(as_inputs("F", F.values(), allow_complex=True).dtype)
            self._by_rows, self._by_columns = F.to_sparse_csr(), F.t().conj().to_sparse_csr()
        self.shape, self.dtype, self.device = F.shape, F.dtype, F.device

    def _place(self, device: torch.device, precision: torch.dtype) -> Self:
        self.dtype = complex_type(precision) if self.dtype.is_complex else precision
        self.device = device
        self._by_rows = self._by_rows.to(device, self.dtype)
        self._by_columns = self._by_columns.to(device, self.dtype)
        return self

    def _times(self, rows: Tensor, transpose: bool, backend: str) -> Tensor:
        if rows.requires_grad and torch.is_grad_enabled():
            return Product.apply(rows, self, transpose, backend)
        return _apply(self._by_columns if transpose else self._by_rows, rows)

    def _squared_times(self, rows: Tensor, transpose: bool) -> Tensor:
        F = self._by_columns if transpose else self._by_rows
        with _quietly():
            squares = F.values().abs().square()
            layout = F.crow_indices(), F.col_indices()
            return _apply(torch.sparse_csr_tensor(*layout, squares, F.shape, device=F.device), rows)


def is_sparse(F: Any) -> bool:
    return F.layout != torch.strided if isinstance(F, Tensor) else hasattr(F, "tocoo")


def _apply(F: Tensor, rows: Tensor) -> Tensor:
    return (F @ rows[0])[None] if len(rows) == 1 else (F @ rows.mT.contiguous()).mT


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="Sparse (CSR tensor support|invariant checks)")
        yield

"""What AMP asks of F."""

import abc
from typing import Any

import torch
from torch import Tensor

BACKENDS = ("auto", "torch", "numba")


class Operator(abc.ABC):
    """A matrix of shape (*batch, M, N), known through its products.

    Vectors come as rows, (*batch, count, length), so that both products run along the memory of F.
    `dtype` and `device` are those of the run.
    """

    shape: torch.Size
    dtype: torch.dtype
    device: torch.device

    @abc.abstractmethod
    def _times(self, rows: Tensor, transpose: bool, backend: str) -> Tensor:
        """F, or F^T, times each row."""

    @abc.abstractmethod
    def _squared_times(self, rows: Tensor, transpose: bool) -> Tensor:
        """The same with every entry of F squared."""

    @abc.abstractmethod
    def to(self, *args: Any, **kwargs: Any) -> "Operator":
        """On another device, or for a run in another precision, as by `Tensor.to`."""

    def _row_squares(self) -> Tensor:
        """The squared norm of each row."""
        return self._squared_times(self._ones(self.shape[-1]), False)[..., 0, :]

    def _column_squares(self) -> Tensor:
        return self._squared_times(self._ones(self.shape[-2]), True)[..., 0, :]

    def _ones(self, length: int) -> Tensor:
        return torch.ones(*self.shape[:-2], 1, length, dtype=self.dtype, device=self.device)

    def _for_kernels(self, backend: str, *operands: Tensor) -> tuple[Tensor, Tensor] | None:
        """The stored entries and each row's scale, if the compiled kernels should read them."""
        return None

    # The rest matters only where several processes each hold some of the rows.

    @property
    def _local(self) -> "Operator":
        """The rows that this process holds."""
        return self

    def _own(self, whole: Tensor, axis: int) -> Tensor:
        """This process's part of a tensor that has an entry for every row."""
        return whole

    def _whole(self, own: Tensor, axis: int) -> Tensor:
        """The inverse of `_own`."""
        return own

    def _summed(self, *parts: Tensor) -> tuple[Tensor, ...]:
        """Over all processes."""
        return parts


class Linear(torch.autograd.Function):
    """A product whose gradient is the transposed product, so that autograd stores nothing of F."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, F: Operator, transpose: bool, backend: str) -> Tensor:
        ctx.adjoint = F, not transpose, backend
        return F._times(rows, transpose, backend)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return Linear.apply(gradient.contiguous(), *ctx.adjoint), None, None, None


def is_recorded(*tensors: Tensor) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)

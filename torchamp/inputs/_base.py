"""What a model asks of the law of its inputs."""

import abc
from typing import Any

import torch
from torch import Tensor

from torchamp._core.tensors import as_tensor, require_finite

# Rounding may leave a covariance asymmetric, or an eigenvalue negative, by this share of its norm.
_ROUNDING = {torch.float64: 1e-10, torch.float32: 1e-5}
_BLOCK_ENTRIES = 2**22


class Inputs(abc.ABC):
    """A law of rows, each made from independent standard normal numbers. It is kept in float64."""

    def nearest_size(self, n: int) -> int:
        """Round a size to one that these inputs can have.

        Args:
            n: the number of columns of F that is wanted.

        Returns:
            The nearest possible number.
        """
        return n

    def fingerprint(self) -> list[float]:
        """Tell apart two laws with the same `repr`, so that the theory may cache its results.

        Returns:
            Numbers that change with anything that `repr` does not show.
        """
        stored = [value.flatten() for value in vars(self).values() if isinstance(value, Tensor)]
        return [float(t @ t.new_ones(len(t)).cumsum(0).cos()) for t in stored]

    def _check_size(self, n: int) -> None:
        if (size := self.nearest_size(n)) != n:
            raise ValueError(f"{self} cannot describe inputs of size {n}; take n = {size}.")

    def _width(self, n: int) -> int:
        """How many normal numbers make a row."""
        return n

    def _teacher_size(self, n: int) -> int:
        return n

    @abc.abstractmethod
    def _rows(self, normal: Tensor) -> tuple[Tensor, Tensor]:
        """Those that the teacher sees, and those that a learner does."""

    def _fields(
        self, truth: Tensor, columns: Tensor, count: int, source: torch.Generator
    ) -> tuple[Tensor, ...]:
        """Those of the teacher's columns and of a learner's, on `count` new inputs."""
        width, found = self._width(columns.shape[-2]), []
        rows = max(_BLOCK_ENTRIES // width, 1)
        for first in range(0, count, rows):
            normal = standard_normal(min(rows, count - first), width, source, torch.float32)
            pairs = zip(self._rows(normal), (truth, columns), strict=True)
            found.append([seen.double() @ weights for seen, weights in pairs])
        return tuple(torch.cat(part, -2) for part in zip(*found, strict=True))


class Complex(Inputs):
    """White complex rows, with E |F_ij|^2 = 1 / N, for a prior that is real.

    >>> import torchamp as ta
    >>> model = ta.GLM(ta.priors.Gaussian(), ta.channels.Abs(), inputs=Complex())
    >>> teacher, data = model.sample(n=10, alpha=2.0, seed=0)
    >>> teacher.dtype, data.F.dtype
    (torch.float32, torch.complex64)
    """

    def _width(self, n: int) -> int:
        return 2 * n

    def _rows(self, normal: Tensor) -> tuple[Tensor, Tensor]:
        rows = torch.complex(*normal.chunk(2, -1)) * normal.shape[-1] ** -0.5
        return rows, rows

    def __repr__(self) -> str:
        return "Complex()"


def standard_normal(count: int, width: int, source: torch.Generator, dtype: torch.dtype) -> Tensor:
    return torch.randn(count, width, generator=source, dtype=dtype, device="cpu")


def joint_fields(parts: list[Tensor], count: int, source: torch.Generator, dtype: Any) -> Any:
    """Each part's products with `count` rows of standard normal numbers, without drawing those."""
    mixing = torch.linalg.qr(torch.cat(parts, -1), mode="r").R
    normal = standard_normal(count, mixing.shape[-2], source, dtype)
    return (normal @ mixing.to(dtype)).split([part.shape[-1] for part in parts], -1)


def as_array(name: str, value: Any, axes: tuple[int, ...], form: str) -> tuple[Tensor, float]:
    """A copy in float64, and the relative error that its first precision may have left."""
    given = as_tensor(name, value).detach().cpu()
    if given.dim() not in axes or given.numel() == 0:
        raise ValueError(f"{name} must be {form}; got the shape {tuple(given.shape)}.")
    array = given.to(torch.float64, copy=True)
    require_finite(name, array)
    return array, _ROUNDING[torch.float64 if given.dtype == torch.float64 else torch.float32]


def decomposed(name: str, matrix: Tensor, rounding: float) -> tuple[Tensor, Tensor]:
    """The eigenvalues and eigenvectors of a covariance, once it is found to be one."""
    if matrix.shape[0] != matrix.shape[1]:
        raise ValueError(
            f"{name} must be square, got {tuple(matrix.shape)}. From samples X, pass "
            "X.T @ X / len(X)."
        )
    if (matrix - matrix.T).abs().max() > rounding * torch.linalg.matrix_norm(matrix):
        raise ValueError(f"{name} is not symmetric. From a factor L, pass L @ L.T.")
    values, basis = torch.linalg.eigh(matrix)
    return nonnegative(name, values, rounding), basis


def nonnegative(name: str, values: Tensor, rounding: float) -> Tensor:
    if not values.any():
        raise ValueError(f"{name} is zero, so the inputs would say nothing.")
    if values.min() < -rounding * values.max():
        raise ValueError(
            f"{name} is not positive semi-definite: it has the eigenvalue {values.min():.3g}. If "
            "that is an error of estimation, set the negative eigenvalues to 0."
        )
    # What is left of a zero must not pass for a direction that can be learned.
    return values * (values > -4 * values.min().clamp(max=0))

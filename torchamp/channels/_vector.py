"""What channels with a K-dimensional field share."""

import abc
import functools
from typing import Self

import torch
from torch import Tensor

from torchamp._core.arguments import as_count
from torchamp._core.precision import full_precision
from torchamp._core.tracing import is_readable
from torchamp.channels._base import JointChannel
from torchamp.channels._evidence import Evidence
from torchamp.channels._integrators.blocks import Accuracy, grouped, in_groups
from torchamp.channels._integrators.factors import Table


class VectorChannel(JointChannel):
    """Computes in float64, in blocks of rows. With K = 1 it has the shapes of a scalar channel."""

    _backend = "auto"
    # Below this many rows times units, a whole run takes less time than loading a kernel.
    _least_kernel_work = 2**13

    def __init__(self, k: int, most: int) -> None:
        super().__init__()
        self.k = as_count("k", k)
        if self.k > most:
            raise ValueError(f"{type(self).__name__} supports k up to {most}, got {k}.")

    @abc.abstractmethod
    def _grouped(self, y: Tensor, omega: Tensor, V: Tensor, accuracy: Accuracy) -> Evidence:
        """Shapes are as in `in_groups`."""

    def log_partition_and_score(
        self, y: Tensor, omega: Tensor, V: Tensor, *, tails: bool = True
    ) -> tuple[Tensor, Tensor, Tensor]:
        return self._evidence(y, omega, V, tails)

    def _takes_tables(self, rows: int, groups: int, omega: Tensor) -> bool:
        """Whether `_tabulated` pays for so many rows, in so many groups that each share a V."""
        return False

    def _table(self, y: Tensor, omega: Tensor, V: Tensor, dtype: torch.dtype) -> Table | None:
        """For flat rows and one V, if the `Factors` can be made before omega is known."""
        return None

    def _tabulated(
        self, y: Tensor, omega: Tensor, V: Tensor, dtype: torch.dtype, kernel: str
    ) -> tuple[Evidence, Tensor] | None:
        """For flat rows and one V, from `Factors` in this precision; and the rows to trust."""
        raise NotImplementedError

    def _kernel_for(self, rows: int, omega: Tensor) -> str:
        if self._backend != "auto":
            return self._backend if omega.is_cpu or self._backend != "numba" else "torch"
        if rows * self.k < self._least_kernel_work:
            return "torch"
        return "numba" if omega.is_cpu else "torch"

    def _served_by(self, backend: str) -> Self:
        return self if backend == self._backend else self._with(_backend=backend)

    def _evidence(self, y: Tensor, omega: Tensor, V: Tensor, tails: bool = True) -> Evidence:
        if self.k == 1:
            log_z, g, dg = self._exact(y, omega[..., None], V[..., None, None], tails)
            return Evidence(log_z, g[..., 0], dg[..., 0, 0])
        # A table is sized by V, which a device would have to stop to show.
        if not (is_readable(y, omega, V) and (omega.is_cpu or self._backend == "triton")):
            return self._exact(y, omega, V, tails)
        shape, (labels, fields, covariances) = grouped(self.k, y, omega, V)
        rows = labels.numel()
        is_finite = rows > 0 and (labels.sum() + fields.sum() + covariances.sum()).isfinite()
        if not (is_finite and self._takes_tables(rows, len(labels), omega)):
            return self._exact(y, omega, V, tails)
        kernel = self._kernel_for(rows, omega)
        groups = zip(labels, fields, covariances, strict=True)
        with full_precision(omega):
            found = [self._by_tables(*group, omega.dtype, kernel, tails) for group in groups]
        parts = found[0] if len(found) == 1 else map(torch.cat, zip(*found, strict=True))
        return Evidence(*(part.reshape((*shape, *part.shape[1:])) for part in parts))

    def _by_tables(
        self,
        y: Tensor,
        omega: Tensor,
        V: Tensor,
        dtype: torch.dtype,
        kernel: str,
        tails: bool = True,
    ) -> Evidence:
        """Rows too unlikely for a table go to a finer one, and then to the exact method."""
        if (outcome := self._tabulated(y, omega, V, dtype, kernel)) is None:
            return self._exact(y, omega, V, tails)
        found, is_trusted = outcome
        if not (tails and len(rare := (~is_trusted).nonzero()[:, 0])):
            return found
        if dtype == torch.float32:
            better = self._by_tables(y[rare], omega[rare], V, torch.float64, kernel, tails)
        else:
            better = self._exact(y[rare], omega[rare], V, tails)
        for whole, part in zip(found, better, strict=True):
            whole[rare] = part
        return found

    def _exact(self, y: Tensor, omega: Tensor, V: Tensor, tails: bool) -> Evidence:
        accuracy = Accuracy(omega.dtype == torch.float64, tails)
        return in_groups(functools.partial(self._grouped, accuracy=accuracy), self.k, y, omega, V)

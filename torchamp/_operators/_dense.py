"""A dense F, served by compiled kernels where they pay and by plain torch elsewhere."""

import torch
from torch import Tensor

from torchamp._operators._score_table import tabulate
from torchamp._parameters import full_precision
from torchamp._units import Units
from torchamp.channels import Channel

BACKENDS = ("auto", "torch", "numba")

# Below this many entries a whole run takes less time than loading the kernels.
_LARGE = 2**24
# Beyond this many columns the BLAS, which also blocks for the cache, is the faster.
_MOST_COLUMNS = 64
_BLOCK_ENTRIES = 2**20


class Dense:
    """F of shape (*batch, M, N). Vectors may have more batch axes in front, which share it."""

    def __init__(self, F: Tensor, units: Units, backend: str = "auto") -> None:
        self.F, self.units, self.backend = F, units, backend

    def multiply(self, a: Tensor) -> Tensor:
        """F a."""
        return self._product(a, transpose=False)

    def multiply_transposed(self, g: Tensor) -> Tensor:
        """F^T g."""
        return self._product(g, transpose=True)

    def sweep(
        self,
        a: Tensor,
        offset: Tensor,
        channel: Channel,
        y: Tensor,
        V: Tensor,
        scale: Tensor,
        backward: Tensor | None = None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """g, dg = channel.score(y, F a - offset, V), and F^T g. `scale` is `entry_variance()`.

        A row's score depends on that row alone. So, given a table of the score, a kernel can add
        the row's share of F^T g while the row is still in the cache, and F is read only once.
        A `backward` matrix takes the place of F in the second product.
        """
        table, second = None, self
        if backward is not None:
            second = Dense(backward.to(self.F), self.units, self.backend)
        elif a.dim() == 1 and a.dtype == torch.float32 and self._is_compiled(a, offset, y, V):
            reach = 6 * (scale * a.square().mean()).sqrt() + offset.abs().max()
            table = tabulate(channel, V, reach.item())
        if table is None:
            g, dg = channel.score(y, self.multiply(a) - offset, V)
            return g, dg, second.multiply_transposed(g)

        from torchamp._operators import _kernels

        omega, g, dg, field, skipped = _kernels.sweep(self.F, a, offset, y, table)
        if len(skipped):  # where the table is not accurate, read the rows again
            g[skipped], dg[skipped] = channel.score(y[skipped], omega[skipped], V)
            field += _kernels.combine_rows(self.F, skipped, g[None, skipped])[0]
        return g, dg, field

    def entry_variance(self) -> Tensor:
        """N times the mean square entry, for each matrix: 1 in the library's convention."""
        return torch.linalg.vector_norm(self.F, dim=-1).square().mean(-1)

    def multiply_squared(self, v: Tensor) -> Tensor:
        """(F * F) v, a block of rows at a time, for v of shape (*batch, N, columns)."""
        # Allocated first: small results kept between large temporaries would fragment the heap.
        out = v.new_empty(*v.shape[:-2], self.F.shape[-2], v.shape[-1])
        with full_precision(self.F):
            for rows in self._blocks():
                out[..., rows, :] = self.F[..., rows, :].square() @ v
        return out

    def column_variances(self) -> Tensor:
        """The mean square entry of each column."""
        total = torch.zeros_like(self.F[..., 0, :])
        for rows in self._blocks():
            total += self.F[..., rows, :].square().sum(-2)
        return total / self.F.shape[-2]

    def _blocks(self) -> list[slice]:
        m = self.F.shape[-2]
        rows = max(_BLOCK_ENTRIES * m // max(self.F.numel(), 1), 1)
        return [slice(first, first + rows) for first in range(0, m, rows)]

    def _is_compiled(self, *operands: Tensor) -> bool:
        F = self.F
        wanted = self.backend == "numba" or (
            self.backend == "auto" and F.shape[-2] * F.shape[-1] >= _LARGE
        )
        recorded = torch.is_grad_enabled() and any(t.requires_grad for t in (F, *operands))
        return wanted and F.device.type == "cpu" and self._is_row_major() and not recorded

    def _is_row_major(self) -> bool:
        return self.F[(0,) * (self.F.dim() - 2)].is_contiguous()

    def _product(self, vectors: Tensor, transpose: bool) -> Tensor:
        # With the vectors as rows, both products run along the memory of F.
        rows = self.units.columns(vectors).mT
        # Vectors that share a matrix become more rows, so that it is read once for them all.
        own = self.F.dim() - 2
        sharing = tuple(range(rows.dim() - 2 - own))
        folded = tuple(own + axis for axis in sharing)
        rows = rows.movedim(sharing, folded)
        shape = rows.shape[:-1]
        rows = rows.flatten(own, -2).contiguous()

        if self._is_compiled(rows) and rows.shape[-2] <= _MOST_COLUMNS:
            from torchamp._operators import _kernels

            kernel = _kernels.multiply_transposed if transpose else _kernels.multiply
            pairs = zip(
                self.F.reshape(-1, *self.F.shape[-2:]), rows.view(-1, *rows.shape[-2:]), strict=True
            )
            product = torch.stack([kernel(matrix, operand) for matrix, operand in pairs])
        else:
            with full_precision(self.F):
                product = rows @ (self.F if transpose else self.F.mT)
        product = product.reshape(*shape, product.shape[-1]).movedim(folded, sharing)
        return self.units.vectors(product.mT)

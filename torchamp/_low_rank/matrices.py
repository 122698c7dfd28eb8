"""Spiked matrices, symmetric and rectangular."""

import torch
from torch import Tensor

from torchamp._core.arguments import as_number
from torchamp._core.precision import full_precision
from torchamp._low_rank.data import require_symmetric
from torchamp._low_rank.model import LowRankModel
from torchamp.channels import Channel
from torchamp.priors import Prior

_BLOCK_ROWS = 256  # changing it changes the instance that a seed gives


class SpikedMatrix(LowRankModel):
    """The spiked Wigner model, Y_ij = x_i . x_j / sqrt(N) + sqrt(noise) Z_ij for i < j.

    The teacher has the shape (N,), or (N, rank). Y is symmetric, and its diagonal is ignored.

    Args:
        prior: the law of each entry of x.
        rank: the number of components.
        channel: if given, Y_ij ~ channel(gain x_i . x_j / sqrt(N)). The gain makes the data worth
            as much as Gaussian ones with that noise, and is 1 if `SpikedData` is given no noise.

    References:
        Lesieur, Krzakala and Zdeborová, J. Stat. Mech. 073403 (2017).

    >>> from torchamp import priors
    >>> teacher, data = SpikedMatrix(priors.Rademacher()).sample(n=100, noise=0.5, seed=0)
    >>> teacher.shape, data.Y.shape
    (torch.Size([100]), torch.Size([100, 100]))
    """

    def __init__(self, prior: Prior, rank: int = 1, channel: Channel | None = None) -> None:
        super().__init__([prior], rank, channel)
        self.prior = prior

    def _fill(
        self, Y: Tensor, signals: list[Tensor], noise: float, source: torch.Generator
    ) -> None:
        (x,), n = signals, len(Y)
        for first in range(0, n, _BLOCK_ROWS):
            rows = slice(first, first + _BLOCK_ROWS)
            with full_precision(x):
                upper = self._observe(x[rows] @ x[first:].T / n**0.5, noise, source).triu_(1)
            Y[rows, first:] = upper
            Y[first:, rows] += upper.T

    def _check(self, Y: Tensor) -> None:
        require_symmetric(Y, 2, "Pass (Y + Y.T) / 2, or use the rectangular SpikedWishart.")


class SpikedWishart(LowRankModel):
    """The rectangular model, Y = u v^T / sqrt(N) + sqrt(noise) Z, with M = aspect N rows.

    Teachers and estimates stack u on top of v, and `split` parts them. Errors are means over both.

    Args:
        row_prior, column_prior: the laws of the entries of u and of v.
        aspect: M / N.
        rank, channel: as in `SpikedMatrix`.

    References:
        Lesieur, Krzakala and Zdeborová, J. Stat. Mech. 073403 (2017).

    >>> from torchamp import priors
    >>> model = SpikedWishart(priors.Gaussian(), priors.GaussBernoulli(0.1), aspect=2)
    >>> teacher, data = model.sample(n=100, noise=0.5, seed=0)
    >>> data.Y.shape, [len(part) for part in model.split(teacher)]
    (torch.Size([200, 100]), [200, 100])
    """

    _prior_names = ("row_prior", "column_prior")

    def __init__(
        self,
        row_prior: Prior,
        column_prior: Prior,
        aspect: float = 1.0,
        rank: int = 1,
        channel: Channel | None = None,
    ) -> None:
        super().__init__([row_prior, column_prior], rank, channel)
        self.row_prior, self.column_prior = row_prior, column_prior
        self.aspect = as_number("aspect", aspect, "(0, inf)", "It is M / N.")

    def split(self, stacked: Tensor) -> tuple[Tensor, ...]:
        """Part a teacher, or a posterior mean, into its two factors.

        Returns:
            u and v.
        """
        return self._parts(stacked, self._columns_in(stacked))

    def _columns_in(self, stacked: Tensor) -> int:
        total = super()._columns_in(stacked)
        return round(total / (1 + self.aspect))

    def data_shape(self, n: int) -> tuple[int, ...]:
        return max(round(self.aspect * n), 2), n

    def _fill(
        self, Y: Tensor, signals: list[Tensor], noise: float, source: torch.Generator
    ) -> None:
        u, v = signals
        for block, rows in zip(Y.split(_BLOCK_ROWS), u.split(_BLOCK_ROWS), strict=True):
            with full_precision(u):
                block.copy_(self._observe(rows @ v.T / len(v) ** 0.5, noise, source))

    def _check(self, Y: Tensor) -> None:
        m, n = Y.shape[-2:]
        if round((m + n) / (1 + self.aspect)) != n:
            raise ValueError(
                f"Y is {m} x {n}, but the model has aspect {self.aspect:g}. Build it with "
                f"aspect={m}/{n}, or transpose Y."
            )

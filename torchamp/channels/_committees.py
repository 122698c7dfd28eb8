"""Channels that see only the signs of K hidden units."""

import math

import numpy as np
import torch
from torch import Tensor

from torchamp._core.arguments import constant
from torchamp._core.units import per_member
from torchamp.channels._evidence import Evidence, probit, sign_of
from torchamp.channels._integrators.blocks import Accuracy, grouped, mixed, rescaled
from torchamp.channels._integrators.counting import count_evidence
from torchamp.channels._integrators.counting_table import counting_factors
from torchamp.channels._integrators.factors import Rows, Table, evaluate
from torchamp.channels._integrators.quadrants import FLATTEST, agreement, quadrant_evidence
from torchamp.channels._symmetry import best_assignment
from torchamp.channels._vector import VectorChannel

# A table is trusted with labels that are likelier than this, and pays from so many rows on.
_RARE = {torch.float32: 0.01, torch.float64: 1e-6}
_LEAST_ROWS = 100


class _SignUnits(VectorChannel):
    kinks = (0.0,)

    def _standardised(self, V: Tensor) -> tuple[Tensor, Tensor]:
        """1 / sqrt(V_ll), of shape (groups, 1, K), and the mean correlation between units."""
        slope, k = V.diagonal(dim1=-2, dim2=-1).rsqrt()[:, None], self.k
        along = (slope @ V @ slope.mT).flatten() / k
        if k == 1:
            return slope, torch.zeros_like(along)
        return slope, (along.clamp(FLATTEST, k - (k - 1) * FLATTEST) - 1) / (k - 1)


class Committee(_SignUnits):
    """The committee machine: y = sign(sum_l sign(z_l)). With even k, a tie gives y = 0.

    omega and g have shape (..., k), and V and dg (..., k, k). For k > 2 the score uses each unit's
    own variance and the mean correlation between units.

    Args:
        k: hidden units, up to 31.

    References:
        Aubin, Maillard, Barbier, Krzakala, Macris and Zdeborová, arXiv:1806.05451.

    >>> Committee(2).sample(torch.tensor([[0.3, 1.0], [0.3, -1.0]]))
    tensor([1., 0.])
    """

    def __init__(self, k: int) -> None:
        super().__init__(k, most=31)
        self.labels = (-1.0, 1.0) if k % 2 else (-1.0, 0.0, 1.0)

    def sample(self, z: Tensor, generator: torch.Generator | None = None) -> Tensor:
        return sign_of(self._units.columns(z)).sum(-1).sign()

    def _rough_probabilities(self, omega: Tensor, V: Tensor) -> Tensor:
        if self.k != 2:
            return super()._rough_probabilities(omega, V)
        shape, (_, fields, covariances) = grouped(2, omega[..., 0], omega, V)
        against, in_favour = agreement(fields, *self._standardised(covariances), precise=False)
        return torch.stack([against, 1 - against - in_favour, in_favour], -1).view(*shape, 3)

    def _takes_tables(self, rows: int, groups: int, omega: Tensor) -> bool:
        has_kernel = self._kernel_for(rows, omega) != "torch"
        return self.k > 2 and has_kernel and (rows >= _LEAST_ROWS * groups or groups == 1)

    def _table(self, y: Tensor, omega: Tensor, V: Tensor, dtype: torch.dtype) -> Table | None:
        slope, correlation = self._standardised(V[None].double())
        r = correlation.item()
        if not math.isfinite(r):
            return None
        factors = counting_factors(slope.flatten() / math.sqrt(1 - r), r / (1 - r), dtype)
        rows = Rows(omega, sign_of(y), (y == 0).long(), y)
        return factors and Table(factors, rows, math.log(_RARE[dtype]))

    def _tabulated(
        self, y: Tensor, omega: Tensor, V: Tensor, dtype: torch.dtype, kernel: str
    ) -> tuple[Evidence, Tensor] | None:
        if (table := self._table(y, omega, V, dtype)) is None:
            return None
        found = evaluate(table.factors, table.rows, kernel)
        return found, found.log_z > table.least_log_z

    def _grouped(self, y: Tensor, omega: Tensor, V: Tensor, accuracy: Accuracy) -> Evidence:
        slope, r = self._standardised(V)
        side, tie = sign_of(y), y == 0
        if self.k == 2:
            signs = torch.stack([side, torch.where(tie, -side, side)])
            return quadrant_evidence(omega, slope, r, signs, tie, accuracy)
        slope = side[..., None] * slope * (1 - r).rsqrt()[:, None, None]
        count = self.k // 2 + y.abs()
        return rescaled(
            count_evidence(slope * omega, r / (1 - r), count, tie, accuracy.precise), slope
        )

    def best_symmetry(self, overlap: np.ndarray, signs: bool) -> np.ndarray:
        return best_assignment(overlap, np.ones_like(overlap))


class Parity(_SignUnits):
    """The parity machine: y = prod_l sign(z_l), with shapes as in `Committee`.

    For k > 2 the score ignores correlations between units, which vanish by symmetry.

    Args:
        k: hidden units, up to 31.

    >>> Parity(2).sample(torch.tensor([[-0.3, -1.0], [0.3, -1.0]]))
    tensor([ 1., -1.])
    """

    labels = (-1.0, 1.0)

    def __init__(self, k: int) -> None:
        super().__init__(k, most=31)

    def sample(self, z: Tensor, generator: torch.Generator | None = None) -> Tensor:
        return sign_of(self._units.columns(z)).prod(-1)

    def _grouped(self, y: Tensor, omega: Tensor, V: Tensor, accuracy: Accuracy) -> Evidence:
        slope, r = self._standardised(V)
        if self.k == 2:
            signs = torch.stack([y, torch.ones_like(y)])
            return quadrant_evidence(omega, slope, r, signs, y != 0, accuracy)

        # Add one unit at a time to the evidence for each value of the product so far.
        sides = constant((1.0, -1.0), y)
        unit = probit((slope * omega)[..., None] * sides, slope[..., None] * sides)
        g = torch.diag_embed(unit.g.mT).transpose(-3, -2)
        own = Evidence(
            unit.log_z, g, torch.diag_embed(torch.diag_embed(unit.dg.mT).transpose(-3, -2))
        )
        total = Evidence(*(part[:, :, 0] for part in own))
        for index in range(1, self.k):
            pairs = zip(total, (part[:, :, index] for part in own), strict=True)
            total = mixed(Evidence(*(torch.stack([a + b, a + b.flip(2)], 2) for a, b in pairs)))
        return Evidence(
            *(torch.where(per_member(y > 0, p[:, :, 0]), p[:, :, 0], p[:, :, 1]) for p in total)
        )

    def best_symmetry(self, overlap: np.ndarray, signs: bool) -> np.ndarray:
        move = best_assignment(overlap, np.where(signs & (overlap < 0), -1.0, 1.0))
        if np.prod(move.sum(0)) < 0:  # only pairs of units may change sign
            move[:, np.argmin((move * overlap).sum(0))] *= -1
        return move

"""Random constraints on bits, drawn so that a hidden assignment satisfies them."""

import abc
import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from torchamp._core.arguments import as_count, as_number
from torchamp._factor_graphs import ensembles
from torchamp._factor_graphs.factors import Clause, Factors, Parity
from torchamp._factor_graphs.graph import FactorGraph
from torchamp._factor_graphs.model import GraphModel


class _Formula(GraphModel, abc.ABC):
    k: int

    def sample(
        self,
        n: int,
        alpha: float,
        seed: int | None = None,
        *,
        batch: int | Sequence[int] = (),
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> tuple[Tensor, FactorGraph]:
        """Draw bits, and constraints that they satisfy.

        Args:
            n, alpha: the number of bits, and of constraints for each bit.
            seed, batch, device, dtype: as in `GLM.sample`.

        Returns:
            The bits, one-hot, (*batch, N, 2), and the graph.
        """
        count = round(as_count("n", n, self.k) * as_number("alpha", alpha, "[0, inf)"))
        draw = self._draw((n, self.k * count), seed, batch, device, dtype)
        bits = torch.from_numpy(draw.source.integers(2, size=(*draw.batch, n)))
        rows = ensembles.subsets(draw.source, n, math.prod(draw.batch) * count, self.k)
        variables = torch.from_numpy(rows).view(*draw.batch, count, self.k)
        seen = bits.gather(-1, variables.flatten(-2)).view(variables.shape)
        fields = draw.tensor(-math.log(2)).expand(*draw.batch, n, 2)
        factors = [self._satisfied(variables, seen, draw.source)]
        return self._one_hot(bits, draw), FactorGraph(fields, factors)

    @abc.abstractmethod
    def _satisfied(self, variables: Tensor, seen: Tensor, source: np.random.Generator) -> Factors:
        """Constraints on these variables, whose hidden values are `seen`."""


class PlantedXORSAT(_Formula):
    """Each constraint gives the parity of k hidden bits: y = x_1 + ... + x_k mod 2.

    From k = 3 on, BP never leaves its start, at any alpha. `graphs.satisfy` uses elimination.

    Args:
        k: the number of bits in a constraint.

    References:
        Mézard, Ricci-Tersenghi and Zecchina, J. Stat. Phys. 111, 505.
    """

    def __init__(self, k: int = 3) -> None:
        super().__init__()
        self.k = as_count("k", k, 2)
        self._is_symmetric = k % 2 == 0
        self._usual_start = "random" if k == 2 else "uniform"

    def extra_repr(self) -> str:
        return f"k={self.k}"

    def _satisfied(self, variables: Tensor, seen: Tensor, source: np.random.Generator) -> Factors:
        return Parity(variables, seen.sum(-1) % 2)


class PlantedSAT(_Formula):
    """Each clause has k literals, of which the hidden bits make at least one true.

    Args:
        k: the number of literals in a clause.
        quiet: a clause with t true literals is drawn with the weight `tilt` ** t, where
            (1 + tilt) ** (k - 1) (1 - tilt) = 1. A literal is then true half the time, so counting
            signs reveals nothing. Otherwise `tilt` is 1, and the signs give the solution away.

    References:
        Krzakala, Mézard and Zdeborová, arXiv:1203.5521.

    >>> round(PlantedSAT(3).tilt, 6)
    0.618034
    """

    _usual_damping = 0.3

    def __init__(self, k: int = 3, quiet: bool = True) -> None:
        from scipy.optimize import brentq

        super().__init__()
        self.k, self.quiet = as_count("k", k, 2), bool(quiet)
        if quiet and k == 2:
            raise ValueError("No tilt makes 2-SAT quiet. Use quiet=False, or a larger k.")
        self.tilt = brentq(lambda t: (1 + t) ** (k - 1) * (1 - t) - 1, 0.5, 1) if quiet else 1.0
        self._usual_start = "random" if quiet else "uniform"
        self._has_false_mirror = self.quiet

    def extra_repr(self) -> str:
        return f"k={self.k}" + ("" if self.quiet else ", quiet=False")

    def _satisfied(self, variables: Tensor, seen: Tensor, source: np.random.Generator) -> Factors:
        from scipy.special import comb

        counts = np.arange(1, self.k + 1)
        weights = comb(self.k, counts) * self.tilt**counts
        true = source.choice(counts, (*seen.shape[:-1], 1), p=weights / weights.sum())
        # The variables of a clause come in random order, so the first ones may be the true ones.
        is_true = torch.from_numpy(counts <= true)
        return Clause(variables, seen.bool() ^ is_true, self.tilt)

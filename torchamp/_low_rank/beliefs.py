"""What the data say of one factor, and what follows from that and its prior."""

from typing import Any, NamedTuple

from torch import Tensor

from torchamp._core.normal import gauss_legendre
from torchamp._core.units import Units
from torchamp._low_rank.model import LowRankModel
from torchamp.priors import Prior

_NODES = 16


class Belief(NamedTuple):
    """Each row has the law P_X(x) exp(B . x - x . A x / 2). Rows share A, or have one each."""

    prior: Prior
    units: Units
    A: Tensor
    B: Tensor

    def moments(self) -> tuple[Tensor, Tensor]:
        return self.units.denoise(self.prior, self.A, self.B)

    def scores(self, mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
        """For each row, d ln Z / d ln(amplitude of the signal), and what knowing x would reveal.

        They are a . B - I and I = tr A (a a^T + v). Under the model the first has mean zero, and a
        variance of at most the second.
        """
        units, a = self.units, LowRankModel._signal(self.prior, mean)
        support = units.columns(a * self.B).sum(-1)
        claimed = (self.A * (units.outer(a) + variance)).reshape(*support.shape, -1).sum(-1)
        return support - claimed, claimed

    def scaled(self, factors: Tensor) -> "Belief":
        """About x, if this one is about `factors` x. They broadcast against (*batch, rows, K)."""
        factors = self.units.vectors(factors)
        return self._replace(A=self.units.outer(factors) * self.A, B=factors * self.B)

    def log_odds_of(self, signs: Tensor) -> Tensor:
        """Of the mirror image with these signs, (K,), against this belief. Shape (*batch,)."""
        prior, units, A, B = self
        if units.k > 1 or type(prior).log_partition is not Prior.log_partition:
            image = self.scaled(signs[None])
            return (units.log_partition(prior, *image[2:]) - units.log_partition(prior, A, B)).sum(
                -1
            )
        # The mean is d ln Z / dB. Pairs of nodes cancel all that is symmetric in the prior.
        nodes, weights = gauss_legendre(_NODES, B)
        ahead, behind = (prior.denoise(A[..., None], t * B[..., None])[0] for t in (nodes, -nodes))
        return -(B * ((ahead + behind) * weights).sum(-1)).sum(-1)


def beliefs_of(model: LowRankModel, state: Any, n: int) -> list[Belief]:
    """One for each factor."""
    is_shared = state.A.shape != state.variance.shape
    precisions = model._parts(state.A, 1 if is_shared else n, 2)
    sides = zip(model.priors, precisions, model._parts(state.B, n), strict=True)
    return [Belief(prior, model._units, A, B) for prior, A, B in sides]

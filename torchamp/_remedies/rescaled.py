"""The slow drift of an estimate's length, under labels that reveal little but its direction.

With `Sign` only the prior sets the length, while each step holds the weights near their last values
with the much larger precision A. So the length takes about |a|^2 / 2v steps to relax: thousands,
for a sparse teacher that is known well. A step of Newton's method goes most of that way at once.
"""

from typing import Any

import torch
from torch import Tensor

from torchamp._core.tracing import may_ask
from torchamp._core.units import Units, per_member
from torchamp._engine.states import by_dimension
from torchamp._engine.step import Step, Wrapper
from torchamp.channels import Channel

# An update is a drift if this share of its square lies along the estimate,
_RADIAL = 0.8
# and it would take more than this many undamped steps to die away.
_SLOW = 10.0
# The most that the logarithm of the length may change at once.
_LONGEST = 0.2


class LengthInformation:
    """Fisher's, on the logarithm of each unit's length.

    A free weight gives 2 if it is Gaussian, and 1 under Laplace's law. A few of them may give much
    less by chance, so each counts for at least `least`.
    """

    def __init__(self, units: Units, channel: Channel, least: float) -> None:
        self.units, self.channel, self.least = units, channel, least

    def per_weight(self, state: Any, data: Any) -> Tensor:
        return self._of_the_prior(state) + self._of_the_labels(state, data)

    def _of_the_prior(self, state: Any) -> Tensor:
        a, A = state.mean, state.A
        score = state.B * a - self._diagonal(A, self.units.outer(a) + state.variance)
        free = _mean(self.units, self._diagonal(A, state.variance))
        return torch.maximum(_mean(self.units, score.square()), self.least * free)

    def _of_the_labels(self, state: Any, data: Any) -> Tensor:
        """It is 0 for `Sign` without noise."""
        (g, dg), F = self.channel.score(data.y, state.omega, state.V), data._matrix
        score = g * state.omega + self._diagonal(state.V, self.units.outer(g) + dg)
        return (
            F._summed(score.square().sum(-1 - len(self.units.shape), keepdim=True))[0] / F.shape[-1]
        )

    def _diagonal(self, left: Tensor, right: Tensor) -> Tensor:
        """That of the product of two symmetric matrices."""
        return left * right if self.units.k == 1 else (left * right).sum(-1)


class Rescaled(Wrapper[Any]):
    """A shortcut that stretches each unit's weights, and all that is measured in them."""

    def __init__(self, inner: Step[Any], units: Units, channel: Channel) -> None:
        super().__init__(inner)
        self.units, self.information = units, LengthInformation(units, channel, least=2)

    def shortcut(self, state: Any, data: Any) -> Any:
        state, units = self.inner.shortcut(state, data), self.units
        a, update = state.mean, state._update
        along, size = _mean(units, a * update), _mean(units, a.square())
        is_radial = along.square() > _RADIAL * size * _mean(units, update.square())
        # Ranks must all sum over their rows, or none.
        if may_ask(a) and data._largest_over_ranks is None and not is_radial.any():
            return state
        with torch.no_grad():
            stiffness = self.information.per_weight(state, data)
            steps = _mean(units, a * units.apply(state.A, a)) / stiffness
            remaining = steps * along / (size * per_member(1 - state._damping, size))
            is_drift = is_radial & (steps > _SLOW)
            factor = torch.where(is_drift, remaining.clamp(-_LONGEST, _LONGEST), 0).exp()
        square = units.outer(factor)
        factors = {1: factor, -1: 1 / factor, 2: square, -2: 1 / square}
        return by_dimension(lambda field, power: field * factors[power], state)


def _mean(units: Units, vectors: Tensor) -> Tensor:
    """Over the weights, for each unit."""
    return vectors.mean(-1 - len(units.shape), keepdim=True)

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


class Rescaled(Wrapper[Any]):
    """A shortcut that stretches each unit's weights, and all that is measured in them."""

    def __init__(self, inner: Step[Any], units: Units, channel: Channel) -> None:
        super().__init__(inner)
        self.units, self.channel = units, channel

    def shortcut(self, state: Any, data: Any) -> Any:
        state, units = self.inner.shortcut(state, data), self.units
        a, update = state.mean, state._update
        along, size = self._mean(a * update), self._mean(a.square())
        is_radial = along.square() > _RADIAL * size * self._mean(update.square())
        # Ranks must all sum over their rows, or none.
        if may_ask(a) and data._largest_over_ranks is None and not is_radial.any():
            return state
        with torch.no_grad():
            stiffness = self._of_the_prior(state) + self._of_the_labels(state, data)
            steps = self._mean(a * units.apply(state.A, a)) / stiffness
            remaining = steps * along / (size * per_member(1 - state._damping, size))
            is_drift = is_radial & (steps > _SLOW)
            factor = torch.where(is_drift, remaining.clamp(-_LONGEST, _LONGEST), 0).exp()
        square = units.outer(factor)
        factors = {1: factor, -1: 1 / factor, 2: square, -2: 1 / square}
        return by_dimension(lambda field, power: field * factors[power], state)

    def _of_the_prior(self, state: Any) -> Tensor:
        """The Fisher information per weight that it has on each unit's log length."""
        a, A = state.mean, state.A
        score = state.B * a - self._diagonal(A, self.units.outer(a) + state.variance)
        # Each free weight of a Gaussian gives 2. A few of them may give much less by chance.
        free = self._mean(self._diagonal(A, state.variance))
        return torch.maximum(self._mean(score.square()), 2 * free)

    def _of_the_labels(self, state: Any, data: Any) -> Tensor:
        """The same for the labels. It is 0 for `Sign` without noise."""
        (g, dg), F = self.channel.score(data.y, state.omega, state.V), data._matrix
        score = g * state.omega + self._diagonal(state.V, self.units.outer(g) + dg)
        return (
            F._summed(score.square().sum(-1 - len(self.units.shape), keepdim=True))[0] / F.shape[-1]
        )

    def _mean(self, vectors: Tensor) -> Tensor:
        """Over the weights, for each unit."""
        return vectors.mean(-1 - len(self.units.shape), keepdim=True)

    def _diagonal(self, left: Tensor, right: Tensor) -> Tensor:
        """That of the product of two symmetric matrices."""
        return left * right if self.units.k == 1 else (left * right).sum(-1)

"""Mirror images: changes of sign that the data cannot see, but the prior can.

AMP settles on whichever image it happens to approach. The data's share of the free entropy is the
same for all of them, so their odds are those of the prior's share, sum_i ln Z(A, B_i).
"""

import abc
from typing import Any

from torch import Tensor

from torchamp._core.tracing import may_ask
from torchamp._engine.step import Step, Wrapper


class Mirrored(Wrapper[Any]):
    """Turns each member's messages to their likeliest image. A family says what its images are.

    Args:
        mirrors: a stack of them, whose first changes nothing.
        least_odds: the log odds that it takes to turn, for all members or for each.
    """

    def __init__(self, inner: Step[Any], mirrors: Tensor, least_odds: Tensor | float) -> None:
        super().__init__(inner)
        self.mirrors, self.least_odds = mirrors, least_odds

    def messages(self, state: Any, data: Any) -> Any:
        new = self.inner.messages(state, data)
        odds, index = self.log_odds(new).max(0)
        index = index * (odds > self.least_odds)
        if may_ask(index) and not index.any():
            return new
        chosen = self.mirrors.index_select(0, index.flatten())
        return self.reflected(new, chosen.view(*index.shape, 1, *self.mirrors.shape[1:]))

    @abc.abstractmethod
    def log_odds(self, state: Any) -> Tensor:
        """Of each image against the present one, (images, *batch)."""

    @abc.abstractmethod
    def reflected(self, state: Any, mirror: Tensor) -> Any:
        """The state as seen in each member's mirror, which has the shape (*batch, 1, ...)."""

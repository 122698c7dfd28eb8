"""Y cannot tell x from -x. Only a lopsided prior can, and AMP may grow into the wrong one."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchamp._engine.states import by_dimension
from torchamp._engine.step import Step
from torchamp._low_rank.beliefs import Belief, beliefs_of
from torchamp._low_rank.groups import Groups
from torchamp._low_rank.model import LowRankModel
from torchamp._remedies.mirrored import Mirrored

# The log odds at which a run turns to its mirror image, if its start had no sign to go by;
LIKELIER = 1.0
# and those that settle a sign: about 50 to 1.
DECISIVE = 4.0
# A mirror image that adds less than this share to the claimed error is the same answer.
_MATERIAL = 0.5


class MirroredFactors(Mirrored):
    """A mirror holds a sign for each component, which it gives to every factor."""

    def __init__(self, inner: Step[Any], model: LowRankModel, state: Any, n: int) -> None:
        images = _images(beliefs_of(model, state, n))
        super().__init__(inner, torch.cat([images[:1].abs(), images]), state._least_odds)
        self.model, self.n = model, n

    def log_odds(self, state: Any) -> Tensor:
        beliefs = beliefs_of(self.model, state, self.n)
        odds = [_log_odds(beliefs, signs) for signs in self.mirrors[1:]]
        return torch.stack([torch.zeros_like(odds[0]), *odds]).detach()

    def reflected(self, state: Any, mirror: Tensor) -> Any:
        signs = self.model._units.vectors(mirror)
        pairs = self.model._units.outer(signs)
        return by_dimension(lambda field, power: field * (signs if power % 2 else pairs), state)


def is_undecided(beliefs: Sequence[Belief]) -> Tensor:
    """Whether some mirror image is far from the estimate, and not clearly less likely."""
    units, found = beliefs[0].units, []
    for signs in _images(beliefs):
        is_open = _log_odds(beliefs, signs) > -DECISIVE
        for belief in beliefs:
            (mean, variance), image = belief.moments(), belief.scaled(signs[None]).moments()[0]
            # A mixture of the two in equal parts has a quarter of their distance as its variance.
            added = units.mean_square(mean - image) / 4
            found.append(is_open & (added > _MATERIAL * units.size(units.average(variance))))
    return torch.stack(found).any(0)


def _images(beliefs: Sequence[Belief]) -> Tensor:
    """Each row has the signs of one. Components turn one at a time, and groups all together."""
    like, k = beliefs[0].B, beliefs[0].units.k
    if isinstance(beliefs[0].prior, Groups):
        return -like.new_ones(1, k)
    return 1 - 2 * torch.eye(k, dtype=like.dtype, device=like.device)


def _log_odds(beliefs: Sequence[Belief], signs: Tensor) -> Tensor:
    return torch.stack([belief.log_odds_of(signs) for belief in beliefs]).sum(0)

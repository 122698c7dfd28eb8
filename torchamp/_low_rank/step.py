"""The equations of AMP for spiked models. `LowRankAMP` states them."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchamp._engine.step import Step
from torchamp._low_rank.beliefs import Belief, beliefs_of
from torchamp._low_rank.model import LowRankModel
from torchamp._low_rank.observations import Observations


class PlainLowRank(Step[Any]):
    """The messages to one factor, `own`, from the other. A symmetric model's is its own other."""

    sends = ("A", "B", "_memory")

    def __init__(self, model: LowRankModel, seen: Observations, own: int) -> None:
        self.model, self.seen, self.own = model, seen, own

    def messages(self, state: Any, data: Any) -> Any:
        model, n, own = self.model, self.seen.n, self.own
        beliefs, memories = beliefs_of(model, state, n), list(model._parts(state._memory, n))
        other = len(beliefs) - 1 - own
        if other > own:  # the columns, whose messages are new
            a, v = beliefs[other].moments()
        else:
            a, v = model._parts(state.mean, n)[0], model._parts(state.variance, n, 2)[0]
        a = model._signal(model.priors[other], a)
        A, B = self.seen.message(a, v, memories[own], transpose=own == 1)
        beliefs[own], memories[other] = beliefs[own]._replace(A=A, B=B), a
        return dataclasses.replace(
            state,
            A=stack(model, [belief.A for belief in beliefs], 2),
            B=stack(model, [belief.B for belief in beliefs]),
            _memory=stack(model, memories),
            _observations=self.seen,
        )

    def estimate(self, state: Any, data: Any) -> Any:
        return with_moments(self.model, state, beliefs_of(self.model, state, self.seen.n))


def with_moments(model: LowRankModel, state: Any, beliefs: Sequence[Belief]) -> Any:
    means, variances = zip(*(belief.moments() for belief in beliefs), strict=True)
    return dataclasses.replace(state, mean=stack(model, means), variance=stack(model, variances, 2))


def stack(model: LowRankModel, parts: Sequence[Tensor], axes: int = 1) -> Tensor:
    """The inverse of `model._parts`."""
    return (
        parts[0] if len(parts) == 1 else torch.cat(list(parts), -1 - axes * len(model._units.shape))
    )

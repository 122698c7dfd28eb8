"""The part of every field that comes from the columns' means.

With F = F0 + 1 means^T, each field is (F0 x)_mu + s, where s = means . x is common to all rows. AMP
runs on F0. The one number s gets a Newton step from the labels, and then acts on x as one more
sample.
"""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from torchamp._engine.states import dimension
from torchamp._remedies.floored import LEAST_CURVATURE
from torchamp.operators._products import Products


@dataclasses.dataclass(frozen=True, kw_only=True)
class Common:
    """The belief about s, and the score of its sample. Each has the shape (*batch, 1)."""

    mean: Tensor = dimension(1)
    variance: Tensor = dimension(2)
    score: Tensor = dimension(-1)


def start(means: Tensor, mean: Tensor, variance: Tensor) -> Common:
    expected, spread = _predicted(means, mean, variance)
    return Common(mean=expected, variance=spread, score=torch.zeros_like(expected))


def update(state: Any, F: Products) -> tuple[Common, Tensor, Tensor]:
    """The new belief, the rows' scores once s has moved, and -dg for s's own sample.

    `state` holds the new messages of the centred matrix, and the old belief.
    """
    old, (_, power, precision) = state._common, state._fit
    expected, V = _predicted(state._means, state.mean, state.variance)
    omega = expected - V * old.score
    (slope,) = F.F._summed(state.g.sum(-1, keepdim=True))
    # The sum of -dg over the rows, kept positive as A is.
    curvature = torch.maximum(precision, LEAST_CURVATURE * power).sum(-1, keepdim=True)
    curvature = curvature * (F.n / power.shape[-1]) / state._scale[..., None]

    shrink = 1 / (1 + V * curvature)
    score = shrink * (slope + curvature * (old.mean - omega))
    new = Common(mean=omega + V * score, variance=shrink * V, score=score)
    return new, state.g - curvature / F.m * (new.mean - old.mean), shrink * curvature


def _predicted(means: Tensor, mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
    return (means * mean).sum(-1, keepdim=True), (means.square() * variance).sum(-1, keepdim=True)

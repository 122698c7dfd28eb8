"""A channel's score as a table, so that one compiled kernel serves every channel."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchamp._parameters import constant
from torchamp.channels import Channel, Linear

_KNOTS_PER_KINK = 513
_MOST_LABELS = 8


class ScoreTable(NamedTuple):
    """Row i has g = curve[i] evaluated at omega - origin[i], by cubic Hermite interpolation."""

    knots: Tensor  # (knots,), increasing
    values: Tensor  # (curves, knots)
    slopes: Tensor  # (curves, knots)
    curve: Tensor  # (M,)
    origin: Tensor  # (M,)


def tabulate(channel: Channel, y: Tensor, V: Tensor, reach: Tensor) -> ScoreTable | None:
    """The score for |omega| up to `reach`, or None if it is not a few functions of one variable."""
    if isinstance(channel, Linear):
        labels, curve, origin = y.new_zeros(1), torch.zeros_like(y, dtype=torch.int64), y
        # Knots as close as the residuals are small: the line between them extends exactly.
        knots = V.sqrt() * constant((-1.0, 1.0), y)
    elif channel.labels is not None and len(channel.labels) <= _MOST_LABELS:
        labels, origin = constant(channel.labels, y), torch.zeros_like(y)
        curve = (y[:, None] == labels).byte().argmax(-1)
        # The score bends within sqrt(V) of a kink, and is nearly straight farther away.
        steps = torch.linspace(-1, 1, _KNOTS_PER_KINK, dtype=y.dtype, device=y.device)
        spread = V.sqrt() * torch.sinh(steps * torch.asinh(1 + reach * V.rsqrt()))
        knots = (constant(channel.kinks or (0.0,), y)[:, None] + spread).unique()
    else:
        return None
    values, slopes = channel.score(labels[:, None], knots, V)
    if not (values.isfinite().all() and slopes.isfinite().all() and len(knots) > 1):
        return None
    return ScoreTable(knots, values.contiguous(), slopes.contiguous(), curve, origin)

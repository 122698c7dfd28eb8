"""A channel's score as a table, so that one compiled kernel serves every channel."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchamp.channels import Channel, Linear

_STEPS = np.linspace(-1, 1, 257)
_MOST_LABELS = 8
_TOLERANCE = 1e-6  # a few roundings of float32


class ScoreTable(NamedTuple):
    """Cubic Hermite interpolation in omega, with one curve for each label, in float64.

    With no labels there is one curve, in omega - y.
    """

    labels: np.ndarray
    knots: np.ndarray
    values: np.ndarray  # (curves, knots)
    slopes: np.ndarray  # (curves, knots)
    trusted: np.ndarray  # (curves, knots + 1): for each cell, and for the line beyond either end


def tabulate(channel: Channel, V: Tensor, reach: float) -> ScoreTable | None:
    """The score for |omega| up to `reach`, or None if it is not a few functions of one variable."""
    is_linear = isinstance(channel, Linear)
    if not (is_linear or 0 < len(channel.labels or ()) <= _MOST_LABELS):
        return None
    labels, deviation = np.array(channel.labels or (), dtype=float), V.item() ** 0.5
    # The score bends within sqrt(V) of a kink, and is nearly straight farther away.
    steps = _STEPS[[0, -1]] if is_linear else _STEPS
    spread = deviation * np.sinh(steps * np.arcsinh(4 + reach / deviation))
    knots = np.unique(np.add.outer(channel.kinks or (0.0,), spread))

    width = np.diff(knots)
    points = torch.from_numpy(np.concatenate([knots, knots[:-1] + width / 2]))
    y = torch.from_numpy(np.zeros(1) if is_linear else labels)
    g, dg = channel.score(y[:, None], points, V.double())
    if g.requires_grad or not (g + dg).isfinite().all():
        return None
    values, midway = np.split(g.numpy(), [len(knots)], 1)
    slopes = dg.numpy()[:, : len(knots)]

    # An interpolant is at its worst midway between knots. Since E g^2 = -E dg, dg sets the scale.
    guess = (values[:, :-1] + values[:, 1:]) / 2 - width * np.diff(slopes) / 8
    trusted = np.full((len(y), len(knots) + 1), is_linear)
    scale = np.abs(midway) + np.median(np.abs(slopes).max(0)) ** 0.5
    trusted[:, 1:-1] = np.abs(guess - midway) <= _TOLERANCE * scale
    return ScoreTable(labels, knots, values.copy(), slopes.copy(), trusted)

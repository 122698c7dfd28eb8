"""One read of F for a step on the CPU.

A kernel takes each row's score from a table. The few rows for which that is not accurate get theirs
from the channel, and are read again. So a poor table costs time, and never accuracy.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchamp._kernels import dense, unit_sweep
from torchamp.channels import Channel, Linear
from torchamp.channels._vector import VectorChannel

_STEPS = np.linspace(-1, 1, 257)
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


def sweep_on_host(
    stored: tuple[Tensor, Tensor],
    a: Tensor,
    offset: Tensor,
    channel: Channel,
    y: Tensor,
    V: Tensor,
    reach: Tensor,
) -> tuple[Tensor, ...] | None:
    """omega, g, dg and F^T g for one unit, with |omega| up to about `reach`; or None."""
    if (table := _tabulate(channel, V, reach.item())) is None:
        return None
    found = dense.sweep(*stored, a, offset, y, table)
    return _completed(stored, found, lambda rows, omega: channel.score(y[rows], omega, V))


def sweep_units_on_host(
    stored: tuple[Tensor, Tensor], a: Tensor, offset: Tensor, channel: Channel, y: Tensor, V: Tensor
) -> tuple[Tensor, ...] | None:
    """The same for several units that share V, if the channel has a table of its own."""
    is_own_score = getattr(channel.score, "__func__", None) is VectorChannel.score
    if not (isinstance(channel, VectorChannel) and is_own_score and unit_sweep.suits(*a.shape)):
        return None
    if len(V) > 1 or (table := channel._table(y, -offset, V[0], a.dtype)) is None:
        return None
    omega, *_ = found = unit_sweep.sweep(*stored, a, table)
    if not omega.sum().isfinite():  # which a table would hide
        return None

    def finer(rows: Tensor, omega: Tensor) -> tuple[Tensor, ...]:
        return channel._by_tables(y[rows], omega, V[0], torch.float64, "numba")[1:]

    return _completed(stored, found, finer)


def _completed(
    stored: tuple[Tensor, Tensor],
    found: tuple[Tensor, ...],
    score: Callable[[Tensor, Tensor], tuple[Tensor, ...]],
) -> tuple[Tensor, ...]:
    """With the rows that the kernel skipped, whose g and dg come from `score(rows, omega)`."""
    (F, scales), (omega, g, dg, field, rows) = stored, found
    if len(rows):
        g[rows], dg[rows] = mended = score(rows, omega[rows])
        weights = scales[rows] * mended[0].reshape(len(rows), -1).T
        field += dense.combine_rows(F, rows, weights).T.view_as(field)
    return omega, g, dg, field


def _tabulate(channel: Channel, V: Tensor, reach: float) -> ScoreTable | None:
    """The score for |omega| up to `reach`, or None if it is not finite or needs a gradient."""
    is_linear = isinstance(channel, Linear)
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

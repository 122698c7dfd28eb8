"""One read of F for a step on a GPU. Every shape is fixed, and nothing waits for the device.

The kernel guesses each score from a table. The channel then gives the true ones, and the few rows
that were guessed wrong are read again. So a poor table costs time, and never accuracy.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from torchamp._core.arguments import constant
from torchamp._core.tracing import is_recorded
from torchamp.channels import Channel
from torchamp.operators._dense import product_in_triton

_KNOTS = 1025
_TOLERANCE = 2e-6  # a few roundings of float32


class GridTable(NamedTuple):
    """The score in u = (omega - centre) / deviation, at knots evenly spaced in asinh(u)."""

    curves: Tensor  # which one each row follows, (rows,)
    centres: Tensor  # (rows,)
    grid: Tensor  # the deviation, and the spacing
    values: Tensor  # (curves, knots)
    slopes: Tensor  # over one spacing, likewise


def sweep_on_device(
    stored: tuple[Tensor, Tensor],
    a: Tensor,
    offset: Tensor,
    channel: Channel,
    y: Tensor,
    V: Tensor,
    reach: Tensor,
) -> tuple[Tensor, ...] | None:
    """omega, g, dg and F^T g, for |omega| up to about `reach`. None if it cannot be done."""
    (F, scales), table = stored, _tabulate(channel, y, V, reach)
    if is_recorded(table.values):
        return None
    from torchamp._kernels import gpu

    omega, guess, field = gpu.run("sweep", F, scales, a, offset, table)
    g, dg = channel.score(y, omega, V)
    corrections = torch.where(_is_wrong(guess, g), scales * (g - guess), 0)
    return omega, g, dg, field + product_in_triton(F, corrections[None], True)[0]


def _is_wrong(guess: Tensor, g: Tensor) -> Tensor:
    return ~((g - guess).abs() <= _TOLERANCE * (g.abs() + g.square().mean().sqrt()))


def _tabulate(channel: Channel, y: Tensor, V: Tensor, reach: Tensor) -> GridTable:
    """The score bends within sqrt(V) of a kink, and is nearly straight farther away."""
    deviation, labels = V.double().sqrt(), constant(channel.labels or (0.0,), y)
    centre = 0.0 if channel.labels is None else (*channel.kinks, 0.0)[0]
    spacing = torch.asinh(4 + (reach + abs(centre)) / deviation) / (_KNOTS // 2)
    s = spacing * (torch.arange(_KNOTS, device=V.device) - _KNOTS // 2)
    g, dg = channel.score(labels.double()[:, None], centre + deviation * s.sinh(), V.double())
    return GridTable(
        curves=(y[:, None] == labels).int().argmax(-1).int(),
        centres=y if channel.labels is None else torch.full_like(y, centre),
        grid=torch.cat([deviation, spacing]).float(),
        values=g.float().nan_to_num(0, 0, 0),
        slopes=(dg * deviation * s.cosh() * spacing).float().nan_to_num(0, 0, 0),
    )

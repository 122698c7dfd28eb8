"""The chance that one of K independent fields is the largest.

Given the winner's field t, the others need only stay below it, each by itself. So Z_out is one
integral, of a density times K - 1 distribution functions, and that integrand is log-concave.
"""

import math

import torch
from torch import Tensor

from torchamp._core.arguments import constant
from torchamp._core.tracing import worked_out_once
from torchamp.channels._evidence import Evidence
from torchamp.channels._integrators.blocks import outer
from torchamp.channels._integrators.class_noise import Normal, NormalPlusGumbel

Noise = Normal | NormalPlusGumbel

_NEWTON_STEPS = 6
# Nodes, and how many of the peak's widths they reach to its left, for float64 and for float32.
RULES = {True: (48, 6.6), False: (24, 5.5)}


@worked_out_once
def _rule(precise: bool) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Nodes, in widths from the peak, and their log weights.

    It is the trapezoid rule in s, for s + 0.35 e^(0.7 s). The right tail is the long one, since
    there a single unit decides.
    """
    count, reach = RULES[precise]
    spacing = 2 * reach / (count - 1)
    steps = [spacing * index - reach for index in range(count)]
    stretches = [0.35 * math.exp(0.7 * s) for s in steps]
    nodes = (s + stretch - 0.35 for s, stretch in zip(steps, stretches, strict=True))
    return tuple(nodes), tuple(math.log(spacing * (1 + 0.7 * stretch)) for stretch in stretches)


def _nodes(centre: Tensor, width: Tensor, precise: bool) -> tuple[Tensor, Tensor]:
    """From (groups, rows, 1, 1) to values of t, (groups, rows, nodes, 1), and their log weights."""
    nodes, log_weights = (constant(part, centre)[:, None] for part in _rule(precise))
    return centre + width * nodes, (width.log() + log_weights)[..., 0]


def one_label(noise: Noise, omega: Tensor, wins: Tensor, precise: bool) -> Evidence:
    """For the label that `wins` marks. It and omega are (groups, rows, K)."""
    omega, wins = omega[:, :, None], wins[:, :, None]
    with torch.no_grad():
        # The integrand rises here, and its slope is convex, so Newton's method cannot overshoot.
        behind = torch.where(wins, omega, omega - noise.deviation * (3 + noise.deviation))
        t = (wins * omega).sum(-1, keepdim=True)
        t = t if isinstance(noise, Normal) else behind.amax(-1, keepdim=True)
        for _ in range(_NEWTON_STEPS):
            _, slope, bend = (part.sum(-1, keepdim=True) for part in noise.race(t - omega, wins))
            t = t + slope / bend
    t, log_weights = _nodes(t, bend.rsqrt(), precise)
    value, slope, bend = noise.race(t - omega, wins)
    log_weights = log_weights + value.sum(-1)
    shares, winner = log_weights.softmax(-1)[..., None], wins[:, :, 0].to(omega.dtype)

    # Only differences matter, so the winner's derivatives are minus the sum of the others'.
    slope = slope * ~wins
    pulls = winner[:, :, None] * slope.sum(-1, keepdim=True) - slope
    g, bend = (shares * pulls).sum(-2), (shares * bend).sum(-2) * (1 - winner)
    spread, crossed = pulls - g[:, :, None], outer(winner, bend)
    diagonal = torch.diag_embed(bend + winner * bend.sum(-1, keepdim=True))
    dg = (shares * spread).mT @ spread + crossed + crossed.mT - diagonal
    return Evidence(log_weights.logsumexp(-1), g, dg)


def all_labels(
    noise: Noise, omega: Tensor, precise: bool, with_information: bool
) -> tuple[Tensor, ...]:
    """One rule serves every label. It follows the law of the largest field, prod_l F_l."""
    omega = omega[:, :, None]
    with torch.no_grad():
        t = (omega - noise.deviation).amax(-1, keepdim=True)
        for _ in range(_NEWTON_STEPS):  # towards the level 1 / e, from below
            value, slope, _ = (part.sum(-1, keepdim=True) for part in noise.distribution(t - omega))
            t = t - (value + 1) / slope
    t, log_weights = _nodes(t, 1 / slope, precise)
    value, slope, _ = noise.distribution(t - omega)
    weighted = (log_weights + value.sum(-1)).exp()[..., None] * slope
    probs = weighted.sum(-2)
    total = probs.sum(-1, keepdim=True)
    if not with_information:
        return (probs / total,)
    ties = weighted.mT @ slope / total[..., None]  # -d P(y) / d omega_l, off the diagonal
    ties = ties - torch.diag_embed(ties.diagonal(dim1=-2, dim2=-1))
    jacobian = torch.diag_embed(ties.sum(-1)) - ties
    probs = probs / total
    return probs, jacobian.mT @ (jacobian / probs.clamp(min=1e-100)[..., None])

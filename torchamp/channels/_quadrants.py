"""The chance that two correlated Gaussian units fall in a quadrant, or in it or its opposite."""

import math

import torch
from torch import Tensor

from torchamp._normal import LOG_SQRT_2PI, cdf, gauss_legendre
from torchamp.channels._counting import count_evidence
from torchamp.channels._evidence import Evidence
from torchamp.channels._vector import Accuracy, mixed, outer, peek, rescaled

# The quick formula has absolute accuracy only, so it is not used for events rarer than this.
_RARE = 1e-5


def quadrant_evidence(
    u: Tensor, r: Tensor, signs: Tensor, both: Tensor, accuracy: Accuracy
) -> Evidence:
    """For z ~ N(u, [[1, r], [r, 1]]) to have `signs`, or, where `both`, those or their opposites.

    u and signs are (groups, rows, 2); both is (groups, rows); r is (groups,).
    """
    x, turn = signs * u, signs.prod(-1)
    own_r, precise = turn * r[:, None], accuracy.precise
    if not u.is_cpu:  # picking out the rare rows would stall the device
        flat = _accurate(x.flatten(0, 1), own_r.flatten(), both.flatten(), precise)
        return rescaled(Evidence(*(part.unflatten(0, both.shape) for part in flat)), signs)

    evidence = _quick(x, own_r, turn * _correlation_term(u, r, precise), both)
    if not accuracy.tails:
        return rescaled(evidence, signs)
    rare = evidence.log_z < math.log(_RARE)
    for rows in (rare & (own_r > 0), rare & (own_r <= 0)):  # each sign has a rule of its own
        if rows.any():
            mended = zip(
                evidence, _accurate(x[rows], own_r[rows], both[rows], precise), strict=True
            )
            evidence = Evidence(*(whole.index_put((rows,), part) for whole, part in mended))
    return rescaled(evidence, signs)


def _correlation_term(u: Tensor, r: Tensor, precise: bool) -> Tensor:
    """P(z > 0) less its value at r = 0. Its derivative in r is the density at the corner."""
    end = r.atanh()[:, None, None]
    nodes, weights = gauss_legendre(math.ceil((5 + 12 * peek(end.abs(), 1)) * (1 + precise / 2)), u)
    features = torch.stack([u.square().sum(-1), u.prod(-1)], -1)
    stretch = torch.cosh(end * nodes)
    exponents = features @ torch.cat([-0.5 * stretch**2, stretch * torch.sinh(end * nodes)], 1)
    return (exponents.clamp(min=-200).exp() @ (end * weights / stretch).mT)[..., 0] / (2 * math.pi)


def _quick(x: Tensor, r: Tensor, correlation_term: Tensor, both: Tensor) -> Evidence:
    z = cdf(x).prod(-1) + correlation_term + both * (cdf(-x).prod(-1) + correlation_term)
    z = z.clamp(min=1e-12)[..., None]
    r, both = r[..., None], both[..., None].to(x.dtype)
    stretch = (1 - r.square()).rsqrt()
    other = (x.flip(-1) - r * x) * stretch  # the other unit's margin, when this one is at zero
    density = torch.exp(-0.5 * x.square() - LOG_SQRT_2PI) / z
    g = density * ((1 + both) * cdf(other) - both)
    corner = (1 + both) * stretch * density * torch.exp(-0.5 * other.square() - LOG_SQRT_2PI)
    second = torch.diag_embed(-x * g - r * corner) + torch.diag_embed(corner).flip(-1)
    return Evidence(z[..., 0].log(), g, second - outer(g, g))


def _accurate(x: Tensor, r: Tensor, both: Tensor, precise: bool) -> Evidence:
    """For flat rows, each with its own r."""
    slope = (
        torch.stack([torch.ones_like(x), -torch.ones_like(x)], 1) * (1 - r).rsqrt()[:, None, None]
    )
    two = x.new_full((len(x), 2), 2)
    quadrants = count_evidence(slope * x[:, None], r / (1 - r), two, two < 0, precise)
    unused = torch.stack([torch.zeros_like(both), ~both], -1)
    return mixed(rescaled(quadrants, slope).scaled(torch.where(unused, -math.inf, 0.0)))

"""Many one-dimensional integrals at once, each refined only where it needs to be.

SciPy's adaptive rules share one subdivision among all the integrands of a call. Here each has its
kinks in other places, so the panels of all integrals go into one flat list.
"""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from theory._core.arguments import float64
from torchamp._core.normal import LOG_SQRT_2PI, gauss_legendre

_BULK = 8.5  # the reach of an average over a normal number
_ORDER = 16
_NODES, _WEIGHTS = gauss_legendre(_ORDER, float64(0))
# Maps values at the nodes to the mean and to the two highest Legendre coefficients.
_DEGREES = [0, _ORDER - 2, _ORDER - 1]
_PROJECTION = _WEIGHTS[:, None] * torch.from_numpy(
    np.polynomial.legendre.legvander(2 * _NODES.numpy() - 1, _ORDER - 1)[:, _DEGREES]
    * (2 * np.array(_DEGREES) + 1)
)
_MOST_ROUNDS = 40
_MOST_PANELS = 200  # for each integral, on average
_BLOCK_PANELS = 4096  # evaluated together, to stay in the cache


def integrate(
    integrand: Callable[[Tensor, Tensor], Tensor],
    edges: Tensor,
    tolerance: float,
    negligible: float = 0.0,
) -> Tensor:
    """Integrals, (components, integrals), between the unsorted `edges`, (integrals, edges).

    `integrand(x, owner)` maps nodes (panels, order), and the integral that each panel belongs to,
    to values (components, panels, order). A panel is accepted once its highest Legendre
    coefficients are below `tolerance` relative to the whole integral. Where the integrand is smooth
    the error is then about the square of that.
    """
    edges = edges.sort(-1).values
    count = len(edges)
    owner, column = (edges.diff() > 0).nonzero(as_tuple=True)
    left, width = edges[owner, column], edges.diff()[owner, column]

    total = size = edges.new_zeros(())
    for rounds_left in reversed(range(_MOST_ROUNDS)):
        x = left[:, None] + width[:, None] * _NODES
        blocks = zip(x.split(_BLOCK_PANELS), owner.split(_BLOCK_PANELS), strict=True)
        moments = torch.cat([integrand(*block) @ _PROJECTION for block in blocks], 1)
        if not moments.isfinite().all():
            raise ArithmeticError(
                "The prior or the channel returned NaN or inf inside an average. "
                "Run torchamp.checks on it."
            )
        value, roughness = width * moments[..., 0], width * moments[..., 1:].abs().sum(-1)
        zeros = edges.new_zeros(len(value), count)
        scale = (size + zeros.index_add(1, owner, value.abs()))[:, owner] + negligible
        rough = (roughness > tolerance * scale + 1e-290).any(0)
        if rounds_left == 0 or rough.sum() > _MOST_PANELS * count:
            # Rounding noise cannot be refined away, and is harmless while it is small.
            if (roughness > 1e3 * tolerance * scale + 1e-290).any():
                raise ArithmeticError(
                    "An average over the prior or the channel does not converge. Declare the "
                    "channel's kinks, and run torchamp.checks on it."
                )
            rough = torch.zeros_like(rough)
        value = value * ~rough
        total = total + zeros.index_add(1, owner, value)
        size = size + zeros.index_add(1, owner, value.abs())
        if not rough.any():
            break
        half = width[rough] / 2
        left = torch.cat([left[rough], left[rough] + half])
        width, owner = half.repeat(2), owner[rough].repeat(2)
    return total


def normal_average(
    function: Callable[[Tensor, Tensor], Tensor],
    features: Tensor,
    tolerance: float,
    negligible: float,
    *,
    bulk: tuple[float, ...] = (3.5,),
    is_even: bool = False,
) -> Tensor:
    """E function(v, owner) for v ~ N(0, 1), by `integrate`.

    Panels end at each integral's `features`, and at the distances from zero in `bulk`.
    """

    def integrand(v: Tensor, owner: Tensor) -> Tensor:
        return torch.exp(-0.5 * v.square() - LOG_SQRT_2PI) * function(v, owner)

    edges = torch.cat([both_sides(*bulk, _BULK).expand(len(features), -1), features], -1)
    edges = edges.clamp(0 if is_even else -_BULK, _BULK)
    return (1 + is_even) * integrate(integrand, edges, tolerance, negligible)


def around(kinks: tuple[float, ...], variance: Tensor, spread: Tensor) -> Tensor:
    """Edges about each kink, at every scale from sqrt(variance) up to the spread of the field."""
    widest = float((spread.abs() * variance.rsqrt()).max().clamp(min=1))
    decades = (9 * 10.0**j for j in range(max(math.ceil(math.log10(widest)), 1)))
    offsets = variance.sqrt()[:, None, None] * both_sides(3, *decades)
    return (float64(kinks)[:, None] + offsets).flatten(1)


def both_sides(*distances: float) -> Tensor:
    """Zero, and each distance with either sign."""
    return float64([0.0, *distances, *(-d for d in distances)])

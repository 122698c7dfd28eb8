"""A hidden layer's part of state evolution.

From below, omega ~ N(0, m) is known and z ~ N(omega, V). The unit is x ~ channel(z), and from above
it is seen as r = x + N(0, 1 / A). The averages run over omega and r, on panels that follow every
scale of the integrand. The rule is fixed, not adaptive, so that Newton's method sees no jitter.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from theory._core.arguments import float64
from theory._core.quadrature import both_sides
from torchamp._core.gaussian_rules import legendre_panels
from torchamp._core.normal import log_density

# Edges of the panels, in standard deviations: of omega or r, of z near a kink, and of the turn
# from one label to the next.
_BULK = both_sides(2, 4.5, 8.5)
_NEAR_KINK = both_sides(1.5, 3.5, 7)
_TURN = both_sides(2.5, 7, 20)
_LADDER = 4.0  # the ratio of successive edges, from a kink's own scale up to that of omega
# A greater A would change nothing, but r could no longer resolve it. These are A gap^2 for labels,
# whose error is then below 1e-22, and A E x^2 for a continuous unit.
_SHARP_LABELS, _SHARP = 400.0, 1e19
_EXACT_ORDER, _ROUGH_ORDER = 10, 5
_BLOCK = 4096  # pairs (omega, r) that go through a nested quadrature together


class Passed(NamedTuple):
    overlap: float  # E (posterior mean of x)^2
    error: float
    fisher: float  # E g^2, so that the layer below gets A = growth fisher
    entropy: float  # A error / 2, less the information between x and r given omega


class HiddenSide:
    def __init__(self, layer: Any, rho: float) -> None:
        """`rho` is E x^2 of this layer."""
        self.layer, self.growth, self.is_rough = layer, layer.growth, not layer.is_exact
        self.is_even, self._is_odd = layer.is_even(), layer.is_odd()
        self._kinks = float64(layer.channel.kinks)
        self._labels = float64(layer.channel.labels or ()).sort().values
        gaps, sharp = self._labels.diff(), 1 / max(1 / _SHARP, layer.smallest_variance / 1e3)
        self._largest = _SHARP_LABELS / float(gaps.min()) ** 2 if len(gaps) else sharp / rho
        self._order = _ROUGH_ORDER if self.is_rough else _EXACT_ORDER

    def __call__(self, m: float, V: float, A: float) -> Passed:
        A = min(A, self._largest)
        omega, omega_weights = self._fields(m, V)
        unknown, precision = float64(V), float64(A)
        r, r_weights = legendre_panels(self._message_edges(omega, unknown, A), self._order)
        rows = max(_BLOCK // r.shape[-1], 1) if self.is_rough else len(omega)
        blocks = zip(omega[:, None].split(rows), r.split(rows), strict=True)
        found = [self.layer.posterior(fields, unknown, precision, seen) for fields, seen in blocks]
        log_z, g, _, mean, variance = (torch.cat(parts) for parts in zip(*found, strict=True))

        weights = r_weights * log_z.exp() * math.sqrt(A / (2 * math.pi))
        mass = weights.sum(-1)
        if not abs(omega_weights @ mass - 1) < (0.05 if self.is_rough else 1e-4):
            raise ArithmeticError(
                f"Averages over the hidden layer {self.layer.channel} miss part of its mass. "
                "Declare its kinks and label_atoms, and run torchamp.checks on it."
            )
        terms = torch.stack([mean.square(), variance, g.square(), log_z + 0.5 * (1 + A * variance)])
        sums = torch.where(weights > 0, weights * terms, 0).sum(-1)
        return Passed(*(sums @ (omega_weights / mass.clamp(min=1e-300))).tolist())

    def _fields(self, m: float, V: float) -> tuple[Tensor, Tensor]:
        """Nodes in omega, with weights that sum to 1."""
        deviation, width = math.sqrt(m), math.sqrt(V)
        end, nearest = deviation * float(_BULK.max()), width * float(_NEAR_KINK.max())
        rungs = max(math.ceil(math.log(deviation / nearest, _LADDER)), 0)
        ladder = both_sides(*(nearest * _LADDER**rung for rung in range(1, rungs + 1)))
        near_kinks = self._kinks[:, None] + torch.cat([width * _NEAR_KINK, ladder])
        edges = torch.cat([deviation * _BULK, near_kinks.flatten()])
        edges = edges.clamp(0 if self.is_even or self._is_odd else -end, end)
        omega, weights = legendre_panels(_thinned(edges[None], min(deviation, width)), self._order)
        weights = weights[0] * log_density(omega[0], float64(m)).exp()
        return omega[0], weights / weights.sum()

    def _message_edges(self, omega: Tensor, V: Tensor, A: float) -> Tensor:
        centres, variances = self.layer.landmarks(omega, V)
        edges = (centres[..., None] + (variances + 1 / A).sqrt()[..., None] * _BULK).flatten(1)
        finest = A**-0.5
        if len(self._labels) and (gaps := self._labels.diff()).max() * A**0.5 > 1:
            # Nearly all of a small error arises halfway between two labels.
            turns = (self._labels[:-1] + gaps / 2)[:, None] + _TURN / (A * gaps[:, None])
            turns = turns.flatten().clamp(edges.min(), edges.max())
            edges = torch.cat([edges, turns.expand(len(omega), -1)], -1)
            finest = min(finest, 2 / float(A * gaps.max()))
        return _thinned(edges, finest)


def _thinned(edges: Tensor, spacing: float) -> Tensor:
    """Each row sorted, with at most one edge in each cell of this size. The last one pads it."""
    edges = edges.sort(-1).values
    cells = ((edges - edges[:, :1]) / spacing + 0.3).floor()  # round offsets stay off the borders
    is_first = torch.cat([torch.ones_like(cells[:, :1]), cells.diff()], -1) > 0
    is_kept = is_first & (cells < cells[:, -1:])
    kept = torch.where(is_kept, edges, edges[:, -1:]).sort(-1).values
    return kept[:, : int(is_kept.sum(-1).max()) + 1]

"""Taking the scales of rows and columns out of a matrix: F = diag(r) F' diag(c).

VAMP needs generic singular vectors, which uneven scales spoil. So it runs on F', for x' = c x and
z' = z / r. The scales are found by Sinkhorn's iteration. Means and common factors would swamp the
norms that it evens out, so the strongest few singular directions are left out of those.
"""

import math

import torch
from torch import Tensor

from torchamp._core.random import Stream, generator
from torchamp._core.tracing import real_type
from torchamp._core.units import Units, squared_modulus
from torchamp.operators._base import Operator
from torchamp.operators._custom import Custom

_ROUNDS, _POWER_STEPS = 3, 2
# At most this many directions are left out, and one for every so many rows or columns.
_MOST_DIRECTIONS, _LINES_PER_DIRECTION = 8, 16
# Where entries cannot be read, this many random vectors give each scale to about 4%.
_PROBES = 256
# A norm is good to this many roundings of what it was before the directions were left out.
_ROUNDINGS = 30
# Squared norms of k Gaussian entries spread by sqrt(2 / k). Up to this many times that is chance.
_CHANCE = 2.0
# A row of zeros has a known field. Its variance is this share of the others', so that it has one.
_EMPTY_ROW = 1e-6


class Scales:
    """The unit of each weight, or of each field, in F over that in F'. Here all are 1.

    A `field` is measured in some `power` of that unit, as in `states.dimension`.
    """

    def applied(self, field: Tensor, power: int) -> Tensor:
        """From the units of F' to those of F."""
        return field

    def removed(self, field: Tensor, power: int) -> Tensor:
        """From the units of F to those of F'."""
        return field

    def shared(self, matrices: Tensor, power: int) -> Tensor:
        """The one precision or variance that F' gives to all."""
        return matrices


class Uneven(Scales):
    """`unit`, (*batch, length), is 0 for a row or column of zeros. F' leaves those out."""

    def __init__(self, unit: Tensor, units: Units) -> None:
        self.units, self.length = units, unit.shape[-1]
        self.kept = (unit > 0).reshape(-1, self.length).any(0).nonzero()[:, 0]
        self.unit = unit.where(unit > 0, 1)[..., self.kept]

    def applied(self, field: Tensor, power: int) -> Tensor:
        axis, factor = self._axis_and_factor(power)
        scaled, shape = field * factor, list(torch.broadcast_shapes(field.shape, factor.shape))
        shape[axis] = self.length
        empty = _EMPTY_ROW * field if power == 2 else scaled.new_zeros(())
        return empty.to(scaled).expand(shape).index_copy(axis, self.kept, scaled)

    def removed(self, field: Tensor, power: int) -> Tensor:
        axis, factor = self._axis_and_factor(power)
        return field.index_select(axis, self.kept) / factor

    def shared(self, matrices: Tensor, power: int) -> Tensor:
        return self.units.average(self.removed(matrices, power))

    def _axis_and_factor(self, power: int) -> tuple[int, Tensor]:
        axes = len(self.units.shape) * (1 if power % 2 else 2)
        return -1 - axes, (self.unit**power).view(*self.unit.shape, *(1,) * axes)


class Evened(Operator):
    """F', given r and 1 / c. Either is None if it is 1 throughout."""

    def __init__(
        self, F: Operator, of_rows: Tensor | None, of_columns: Tensor | None, units: Units
    ) -> None:
        given = of_rows, of_columns
        self.rows, self.columns = (Scales() if u is None else Uneven(u, units) for u in given)
        # Products take each unit's vector by itself, along the last axis.
        self._sides = [Scales() if u is None else Uneven(u[..., None, :], Units()) for u in given]
        sizes = zip(self._sides, F.shape[-2:], strict=True)
        m, n = (len(side.kept) if isinstance(side, Uneven) else size for side, size in sizes)
        self._inner, self.shape = F, torch.Size((*F.shape[:-2], m, n))
        self.dtype, self.device = F.dtype, F.device

    def _times(self, rows: Tensor, transpose: bool, backend: str) -> Tensor:
        (target, source), power = (self._sides[::-1], -1) if transpose else (self._sides, 1)
        product = self._inner._times(source.applied(rows, power), transpose, backend)
        return target.removed(product, power)


def balanced(F: Operator, units: Units, with_rows: bool) -> Evened:
    """Scales that differ only by chance are left in, and so are the rows' unless `with_rows`."""
    if F.device.type == "meta":
        return Evened(F, None, None, units)
    (r, c), (m, n) = squared_scales(F), F.shape[-2:]
    entries = min(m, n, _PROBES) if isinstance(F, Custom) else min(m, n)
    of_rows, of_columns = (
        part if (spread_of(squares) > _CHANCE * math.sqrt(2 / entries)).any() or 0 in part else None
        for squares, part in ((r, r.sqrt()), (c, inverse_root(c)))
    )
    return Evened(F, of_rows if with_rows else None, of_columns, units)


@torch.no_grad()
def squared_scales(F: Operator) -> tuple[Tensor, Tensor]:
    """r^2 and c^2, each with the mean 1."""
    r, c = (F._ones(size)[..., 0, :] for size in F.shape[-2:])
    for _ in range(_ROUNDS):
        r = _norms(F, inverse_root(r), inverse_root(c), transpose=False)
        c = _norms(F, inverse_root(c), inverse_root(r), transpose=True)
    return r, c


def spread_of(squares: Tensor) -> Tensor:
    """Their deviation over their mean."""
    return squares.std(-1, correction=0) / squares.mean(-1)


def inverse_root(squares: Tensor) -> Tensor:
    return torch.where(squares > 0, squares.rsqrt(), 0)


def _norms(F: Operator, own: Tensor, other: Tensor, transpose: bool) -> Tensor:
    """The squared norms of the rows of F diag(other), less the strongest directions of F'.

    With `transpose`, the same for F^T. `own` holds the factors of those rows, as known so far.
    """

    def times(vectors: Tensor) -> Tensor:
        return F._on_columns(other[..., None] * vectors, transpose)

    def random(count: int) -> Tensor:
        source = generator(0, Stream.PROBE)
        drawn = torch.randn(other.shape[-1], count, generator=source, device="cpu")
        return drawn.to(F.device, F.dtype).expand(*other.shape, count)

    count = min(_MOST_DIRECTIONS, math.ceil(min(F.shape[-2:]) / _LINES_PER_DIRECTION))
    strongest = random(count)
    for _ in range(_POWER_STEPS):
        image = torch.linalg.qr(own[..., None] * times(strongest)).Q
        back = other[..., None] * F._on_columns(own[..., None] * image, not transpose)
        strongest = torch.linalg.qr(back).Q

    if isinstance(F, Custom):
        probes = random(_PROBES)
        norms = squared_modulus(times(probes - strongest @ (strongest.mH @ probes))).mean(-1)
    else:
        whole = F._on_columns(other.square()[..., None], transpose, squared=True)[..., 0]
        least = _ROUNDINGS * torch.finfo(real_type(F.dtype)).eps * whole
        norms = torch.maximum(whole - squared_modulus(times(strongest)).sum(-1), least)
    return norms / norms.mean(-1, keepdim=True)

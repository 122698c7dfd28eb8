"""Averages over a new input, of which a student sees one field and the teacher another."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from theory._core.label_averages import ROUGH_TOLERANCE, is_rough, sums_over_labels
from theory._core.quadrature import around, both_sides, normal_average
from torchamp.channels import Channel, Linear

_NEGLIGIBLE = 1e-24

# Of the label, the student's field, the teacher's score given that, and the problem's index.
Terms = Callable[[Tensor, Tensor, Tensor, Tensor], list[Tensor]]


class FieldPairs(NamedTuple):
    """One problem in each entry. With v standard normal, the student's field is offset + norm v.

    Given that, the teacher's is N(shift + along v, unknown).
    """

    norm: Tensor
    along: Tensor
    unknown: Tensor
    offset: Tensor
    shift: Tensor

    def over_field(
        self,
        channel: Channel,
        function: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor],
        bends: Tensor,
    ) -> Tensor:
        """E function(the student's field, the teacher's mean, its variance, the problem).

        `bends`, (problems, any), are values of the student's field at which it changes quickly.
        """

        def given_v(v: Tensor, owner: Tensor) -> Tensor:
            norm, along, unknown, offset, shift = (part[owner, None] for part in self)
            return function(offset + norm * v, shift + along * v, unknown, owner)

        def in_v(values: Tensor, centre: Tensor, slope: Tensor) -> Tensor:
            return (values - centre[:, None]) / torch.where(slope == 0, 1e-100, slope)[:, None]

        kinks = in_v(around(channel.kinks, self.unknown, self.along), self.shift, self.along)
        features = torch.cat([kinks, in_v(bends, self.offset, self.norm)], -1)
        return normal_average(given_v, features, tolerance_for(channel), _NEGLIGIBLE)

    def over_labels(
        self,
        channel: Channel,
        terms: Terms,
        bends: Tensor,
        label_bends: Callable[[Tensor, Tensor], Tensor] | None = None,
    ) -> Tensor:
        """E of each of the terms. `label_bends(field, problem)` is like `bends`, for the label."""

        def given_fields(omega: Tensor, mean: Tensor, V: Tensor, owner: Tensor) -> Tensor:
            problems = owner.repeat_interleave(omega.shape[-1])
            field, mean, V = (part.expand_as(omega).reshape(-1, 1) for part in (omega, mean, V))

            def of_label(y: Tensor, rows: Tensor, _: Tensor, g: Tensor, __: Tensor) -> list[Tensor]:
                return terms(y, field[rows], g, problems[rows])

            def edges(mean: Tensor, V: Tensor) -> Tensor:
                own = channel.predictive_edges(mean, V)
                more = own[:, :0] if label_bends is None else label_bends(field, problems)
                return torch.cat([own, more.clamp(*own.aminmax(dim=-1, keepdim=True))], -1)

            rule = edges, tolerance_for(channel), _NEGLIGIBLE
            return sums_over_labels(channel, of_label, mean, V, *rule)[1].view(-1, *omega.shape)

        return self.over_field(channel, given_fields, bends)


def tolerance_for(channel: Channel) -> float:
    """Of a panel, whose error is then about the square."""
    return ROUGH_TOLERANCE if is_rough(channel) else 1e-5


class LinearPart(NamedTuple):
    """Labels as mean + slope (z - shift) + the rest, which is all that the square loss sees."""

    mean: Tensor
    slope: Tensor
    unexplained: Tensor  # the variance of the rest


def linear_part(channel: Channel, rho: float, shifts: Tensor) -> LinearPart:
    """For z ~ N(shift, rho), with each of the shifts."""
    ones = torch.ones_like(shifts)
    if isinstance(channel, Linear):
        return LinearPart(shifts, ones, channel.predictive_moments(shifts, 0 * ones)[1])
    along = math.sqrt(rho / 2) * ones

    def moments(v: Tensor, omega: Tensor, V: Tensor, _: Tensor) -> Tensor:
        mean, variance = channel.predictive_moments(omega, V)
        return torch.stack([mean, v * mean, mean.square() + variance])

    pairs = FieldPairs(ones, along, along.square(), 0 * ones, shifts)
    mean, product, power = pairs.over_field(
        channel, moments, both_sides(2, 5).expand(len(ones), -1)
    )
    slope = product / along
    return LinearPart(mean, slope, (power - mean.square() - rho * slope.square()).relu())

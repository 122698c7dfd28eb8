"""The law of the noise on each class's field: normal, or normal plus Gumbel.

Arguments have the shape (groups, rows, nodes, K), and each group and unit has its own deviation.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from torchamp._core.arguments import constant
from torchamp._core.normal import LOG_SQRT_2PI, cdf
from torchamp._core.tracing import may_ask

# Below this many deviations, where Phi is 1e-198, ln Phi goes on as a parabola.
_DEEP = -30.0
# The convolution runs over the normal part while its deviation is below this, and otherwise over
# the Gumbel part, so that the integrand is always smooth on the scale of these nodes.
_NARROW = 0.8
_NORMAL_NODES = tuple(0.4 * i for i in range(-30, 21))
_GUMBEL_NODES = tuple(0.45 * i for i in range(-10, 47))
_KNOTS = 160
TABLE_COST = _KNOTS  # as a number of direct evaluations
DIRECT_COST = len(_GUMBEL_NODES)  # in temporary entries


class LogCurve(NamedTuple):
    """The logarithm of a function, its derivative, and minus its second derivative."""

    value: Tensor
    slope: Tensor
    bend: Tensor


class Normal:
    def __init__(self, deviation: Tensor) -> None:
        """`deviation` is (groups, K)."""
        self.deviation = deviation[:, None, None]

    def distribution(self, u: Tensor) -> LogCurve:
        return _log_cdf(u, self.deviation)

    def race(self, u: Tensor, wins: Tensor) -> LogCurve:
        """The density for the unit that `wins`, and the distribution function for the rest."""
        precision, rest = self.deviation**-2, self.distribution(u)
        value = -0.5 * precision * u.square() - (self.deviation.log() + LOG_SQRT_2PI)
        density = value, -precision * u, precision
        return LogCurve(*(torch.where(wins, a, b) for a, b in zip(density, rest, strict=True)))


class NormalPlusGumbel:
    """With deviation s, F(u) = E exp(-exp(s w - u)), and F'(u) = exp(s^2 / 2 - u) F(u - s^2)."""

    def __init__(self, deviation: Tensor, is_tabulated: bool) -> None:
        self.deviation = deviation[:, None, None]
        self._table = _Table(self.deviation) if is_tabulated else None

    def distribution(self, u: Tensor) -> LogCurve:
        return _convolved(u, self.deviation) if self._table is None else self._table(u)

    def race(self, u: Tensor, wins: Tensor) -> LogCurve:
        shift = wins * self.deviation.square()
        value, slope, bend = self.distribution(u - shift)
        return LogCurve(value + (0.5 * shift - wins * u), slope - wins.to(u.dtype), bend)


def _log_cdf(x: Tensor, deviation: Tensor) -> LogCurve:
    """ln Phi(x / deviation), as a function of x."""
    u = x / deviation
    near = u.clamp(_DEEP, -_DEEP)
    value = cdf(near).log()
    slope = torch.exp(-0.5 * near.square() - LOG_SQRT_2PI - value)
    curve = _continued(LogCurve(value, slope, slope * (near + slope)), (_DEEP - u).relu())
    return LogCurve(curve.value, curve.slope / deviation, curve.bend / deviation.square())


def _lowest(deviation: Tensor) -> Tensor:
    """No likely value of the largest field is this far below any one of them."""
    return -(deviation.square() + 8 * deviation + 4)


def _convolved(u: Tensor, deviation: Tensor) -> LogCurve:
    near, is_narrow = torch.maximum(u, _lowest(deviation)), deviation < _NARROW
    arguments = near[..., None], deviation[..., None]
    if may_ask(is_narrow) and (is_narrow.all() or not is_narrow.any()):
        found = (_over_normal if is_narrow.all() else _over_gumbel)(*arguments)
    else:
        pairs = zip(_over_normal(*arguments), _over_gumbel(*arguments), strict=True)
        found = LogCurve(*(torch.where(is_narrow, *pair) for pair in pairs))
    return _continued(found, near - u)


def _over_normal(u: Tensor, deviation: Tensor) -> LogCurve:
    w = constant(_NORMAL_NODES, u)
    rate = torch.exp(deviation.clamp(max=_NARROW) * w - u.clamp(min=-20))
    return _mixture((-0.5 * w.square()).log_softmax(0), LogCurve(-rate, rate, rate))


def _over_gumbel(u: Tensor, deviation: Tensor) -> LogCurve:
    gumbel, spread = constant(_GUMBEL_NODES, u), deviation.clamp(min=_NARROW)
    return _mixture((-gumbel - torch.exp(-gumbel)).log_softmax(0), _log_cdf(u - gumbel, spread))


def _mixture(log_weights: Tensor, terms: LogCurve) -> LogCurve:
    logs = log_weights + terms.value
    shares = logs.softmax(-1)
    slope = (shares * terms.slope).sum(-1)
    bend = (shares * (terms.bend - (terms.slope - slope[..., None]).square())).sum(-1)
    return LogCurve(logs.logsumexp(-1), slope, bend.relu())


def _continued(curve: LogCurve, below: Tensor) -> LogCurve:
    """As a parabola, this far to the left."""
    value, slope, bend = curve
    return LogCurve(value - below * (slope + 0.5 * bend * below), slope + bend * below, bend)


class _Table:
    """Quintic Hermite interpolation of ln F, between knots that are evenly spaced in asinh(u)."""

    def __init__(self, deviation: Tensor) -> None:
        fixed = deviation.detach()
        self._unit = (1 + fixed.square()).sqrt()
        self._low, self._high = _lowest(fixed), 9 * fixed + 28
        self._first = torch.asinh(self._low / self._unit)
        self._spacing = (torch.asinh(self._high / self._unit) - self._first) / _KNOTS
        places = torch.arange(_KNOTS + 1, device=fixed.device)[:, None]
        knots = self._unit * torch.sinh(self._first + self._spacing * places)
        value, slope, bend = _convolved(knots, deviation)

        width = knots.diff(dim=2)
        left, right = (..., slice(-1), slice(None)), (..., slice(1, None), slice(None))
        # What the parabola at the left knot misses at the right one, in units of the cell.
        gap = value[right] - value[left] - width * (slope[left] - 0.5 * width * bend[left])
        turn = width * (slope[right] - slope[left] + width * bend[left])
        curl = width.square() * (bend[left] - bend[right])
        self._cells = (
            knots[left],
            value[left],
            slope[left],
            -0.5 * bend[left],
            (10 * gap - 4 * turn + 0.5 * curl) / width**3,
            (-15 * gap + 7 * turn - curl) / width**4,
            (6 * gap - 3 * turn + 0.5 * curl) / width**5,
        )

    def __call__(self, u: Tensor) -> LogCurve:
        near = u.clamp(self._low, self._high)
        place = (torch.asinh(near.detach() / self._unit) - self._first) / self._spacing
        index = place.nan_to_num(0).long().clamp(0, _KNOTS - 1).flatten(1, 2)
        knot, *terms = (cells[:, 0].gather(1, index).view(u.shape) for cells in self._cells)
        x, value = near - knot, terms.pop()
        slope = half_bend = torch.zeros_like(x)
        for term in reversed(terms):  # Horner's rule, with two derivatives
            half_bend = torch.addcmul(slope, half_bend, x)
            slope, value = torch.addcmul(value, slope, x), torch.addcmul(term, value, x)
        return _continued(LogCurve(value, slope.relu(), (-2 * half_bend).relu()), (near - u).relu())

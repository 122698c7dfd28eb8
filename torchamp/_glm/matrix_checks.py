"""How F departs from what GAMP assumes: independent entries of mean zero and one variance."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchamp import inputs, priors
from torchamp._core.precision import full_precision
from torchamp._core.random import Stream, generator
from torchamp._core.tracing import may_ask
from torchamp._core.units import Units, squared_modulus
from torchamp._glm.balance import inverse_root, spread_of
from torchamp._glm.model import GLM
from torchamp.operators._base import Operator
from torchamp.operators._dense import Dense
from torchamp.operators._products import Products

# The relative spread of row or column variances that one shared variance can stand for,
_UNEVEN = 0.3
# and the share of the mean below which a column is as good as zero.
_FAINT = 0.01
# Columns whose scales are all within this ratio weigh alike in a row, which spares a pass over F.
_ALIKE = 1.3
# How far the spectrum's top may pass the Marchenko-Pastur edge, or its second moment fall short.
_HIGHEST, _FLATTEST = 1.2, 0.85
_POWER_STEPS = 3
# The quick look takes this many runs of adjacent rows: one row in so many, within these totals.
_RUNS, _SHARE, _FEWEST_ROWS, _MOST_ROWS = 8, 24, 64, 320
# It passes a matrix whose statistics lie within this many standard errors of a Gaussian one's.
_STANDARD_ERRORS = 3.5

_CHOICE = "or let solve(model, data) choose the layer."
_OFF_CENTRE = f"The columns of F do not have mean zero: use GAMP(model, centre=True), {_CHOICE}"
_UNEVEN_SCALES = (
    "The rows or columns of F differ in scale, or some are zero: use "
    f"{{}}(model, variances='coordinate'), {_CHOICE}"
)
_CORRELATED = (
    "The columns of F are correlated, and GAMP assumes independent entries: use VAMP(model), "
    f"{_CHOICE}"
)


class Departures(NamedTuple):
    """Each is a mask of the members whose matrix departs in this way, beyond chance."""

    off_centre: Tensor
    uneven: Tensor
    correlated: Tensor  # a common mean counts too
    flat: Tensor  # the rows or columns are closer to orthogonal than random ones are


@torch.no_grad()
def departures(F: Operator, backend: str = "auto") -> Departures:
    """In nine passes over F."""
    plain, (m, n) = Products(F, Units(), backend), F.shape[-2:]
    rows, columns = F._row_squares(), F._column_squares()
    uneven = has_uneven_columns(columns, m) | is_uneven(rows, n)
    # The rest is judged with those scales taken out, so that they hide nothing.
    right = inverse_root(columns * n / m)
    if may_ask(right) and (right.amax(-1) < _ALIKE * right.amin(-1)).all():
        left = inverse_root(rows * right.square().mean(-1, keepdim=True))
    else:
        left = inverse_root(plain.multiply_squared(right.square()))

    # A common mean, or correlations, lift an eigenvalue of F^T F above the Marchenko-Pastur edge.
    alpha, edge, fewer = m / n, (1 + math.sqrt(m / n)) ** 2, min(m, n)
    sums = squared_modulus(right * plain.multiply_transposed(left))
    # One constant column is no more than a large column.
    off_centre = sums.sum(-1) / m - sums.amax(-1) / m > 2 * edge + 20 / n
    probe = torch.randn(n, generator=generator(0, Stream.PROBE), device="cpu").to(rows)
    probe, growths = (probe / probe.norm()).expand_as(columns), []
    for _ in range(_POWER_STEPS):
        probe = right * plain.multiply_transposed(left.square() * plain.multiply(right * probe))
        growths.append(probe.norm(dim=-1))
        probe = probe / growths[-1][..., None]
    correlated = growths[-1] / edge > _HIGHEST + 10 / fewer
    # Under Marchenko and Pastur's law, the second step grows by sqrt(4th moment / 2nd).
    usual = math.sqrt((1 + 6 * alpha + 6 * alpha**2 + alpha**3) / (1 + alpha))
    flat = growths[1] / usual < _FLATTEST - 2 / math.sqrt(fewer)
    return Departures(off_centre, uneven, correlated, flat)


@torch.no_grad()
def looks_ordinary(F: Operator) -> bool:
    """A quick look, in one pass over a stored F. If it says no, `departures` has the last word.

    The cosine of two of n-dimensional ordinary rows has mean 0 and variance 1 / n. Column means
    shift the first, and correlations raise the second. Some of the rows are enough to tell.
    """
    m, n = F.shape[-2:]
    if not isinstance(F, Dense) or min(m, n) < _FEWEST_ROWS:
        return False
    length = min(max(m // _SHARE, _FEWEST_ROWS), _MOST_ROWS) // _RUNS
    runs = F.values[..., : m - m % _RUNS, :].unflatten(-2, (_RUNS, -1))
    some, k = runs[..., :length, :].flatten(-3, -2), _RUNS * length
    with full_precision(some):
        gram = (some @ some.mH).real
    factors = gram.diagonal(0, -2, -1).rsqrt()
    cosines = gram * factors[..., None] * factors[..., None, :]
    pairs, parts = k * (k - 1) / 2, 1 + F.dtype.is_complex
    mean, square = ((t.sum((-2, -1)) - k) / (2 * pairs) for t in (cosines, cosines.square()))
    surprise = (mean * math.sqrt(parts * n * pairs)).abs()
    surprise = surprise.maximum((parts * n * square - 1).abs() * math.sqrt(pairs / 2))
    columns = squared_modulus(some).sum(-2)
    is_even = (spread_of(columns).square() < 2 / k + _UNEVEN**2) & ~_has_faint(columns)
    return bool(((surprise < _STANDARD_ERRORS) & is_even & ~is_uneven(F._row_squares(), n)).all())


def matrix_doubts(F: Products, is_centred: bool, is_evened: bool) -> dict[str, Tensor]:
    """Those of GAMP. If a run `is_evened`, by variances for each coordinate, scales are free."""
    if F.F._is_lazy:
        return {}
    found = departures(F.F, F.backend)
    off_centre = found.off_centre & (not is_centred)
    return {
        _OFF_CENTRE: off_centre,
        _UNEVEN_SCALES.format("GAMP"): found.uneven & (not is_evened),
        _CORRELATED: found.correlated & ~off_centre,
    }


def column_doubts(model: GLM, F: Products) -> dict[str, Tensor]:
    """Those of VAMP with shared variances. It takes any spectrum, but not uneven columns."""
    law = model.inputs
    if not isinstance(law, inputs.Gaussian):
        return {_UNEVEN_SCALES.format("VAMP"): has_uneven_columns(F.F._column_squares(), F.m)}
    if isinstance(model.prior, priors.Gaussian) and model.unit_count == 1:
        return {}  # the mean is right on any matrix, and `VAMP.result` mends the variances
    variances = law._diagonal(law._eigen(F.n)[0]).to(F.F.device)
    return {_UNEVEN_SCALES.format("VAMP"): has_uneven_columns(variances, math.inf)}


def has_uneven_columns(squares: Tensor, m: float) -> Tensor:
    return is_uneven(squares, m) | (_has_faint(squares) & (m >= 20))


def is_uneven(squares: Tensor, entries: float) -> Tensor:
    """For sums of the squares of so many entries."""
    return spread_of(squares) > _UNEVEN + 4 / math.sqrt(entries)


def _has_faint(squares: Tensor) -> Tensor:
    return squares.amin(-1) < _FAINT * squares.mean(-1)

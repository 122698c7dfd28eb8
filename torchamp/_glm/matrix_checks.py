"""How F departs from what GAMP assumes: independent entries of mean zero and one variance."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchamp import inputs, priors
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
# How far the spectrum's top may pass the Marchenko-Pastur edge, after so many power steps,
_HIGHEST, _POWER_STEPS = 1.2, 3
# and by what share its width may differ from that law's.
_RESHAPED = 0.08
# A remedy costs only time, so means and scales get theirs at this share of what GAMP can stand.
WORTH_A_REMEDY = 0.6
# The quick look takes one row or column in so many, and at least the second number. The products of
# its rows cost at most so many operations for each entry of F. They come in runs of neighbours.
_SHARE, _FEWEST, _WORK, _RUNS = 32, 48, 6, 8
# It passes a matrix whose statistics lie within this many standard errors of a Gaussian one's.
_STANDARD_ERRORS = 3.5

_CHOICE = "or let solve(model, data) choose the layer."
_OFF_CENTRE = f"The columns of F do not have mean zero: use GAMP(model, centre=True), {_CHOICE}"
_TYPICAL_SIZE = 1000  # at which to judge a law of inputs that has no size of its own
_UNEVEN_SCALES = (
    "The rows or columns of F differ in scale, or some are zero: use "
    f"{{}}(model, variances='coordinate'), {_CHOICE}"
)
_CORRELATED = (
    "The columns of F are correlated, and GAMP assumes independent entries: use VAMP(model), "
    f"{_CHOICE}"
)


class Departures(NamedTuple):
    """For each member, each departure in units of the most that GAMP can stand, with chance."""

    off_centre: Tensor
    uneven: Tensor
    correlated: Tensor  # a common mean counts too
    reshaped: Tensor  # the spectrum is wider or flatter than Marchenko and Pastur's


@torch.no_grad()
def departures(F: Operator, backend: str = "auto", probes: int = 1) -> Departures:
    """In nine passes over F. `reshaped` needs about 8 random `probes`, and the rest only one."""
    plain, (m, n) = Products(F, Units(), backend), F.shape[-2:]
    rows, columns = F._row_squares(), F._column_squares()
    uneven = torch.maximum(column_unevenness(columns, m), unevenness(rows, n))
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
    off_centre = (sums.sum(-1) - sums.amax(-1)) / m / (2 * edge + 20 / n)
    probe = torch.randn(probes, n, generator=generator(0, Stream.PROBE), device="cpu").to(rows)
    probe, right, weights = probe.T, right[..., None], left.square()[..., None]
    lengths = [torch.linalg.vector_norm(probe, dim=-2, keepdim=True)]
    for _ in range(_POWER_STEPS):
        image = F._on_columns(right * probe / lengths[-1], False, backend)
        probe = right * F._on_columns(weights * image, True, backend)
        lengths.append(torch.linalg.vector_norm(probe, dim=-2, keepdim=True))
    second, last = (lengths[step].mean((-2, -1)) for step in (2, _POWER_STEPS))
    correlated = last / (edge * (_HIGHEST + 10 / fewer))
    # Under that law, the second step grows by the root of its fourth moment over its second.
    usual = math.sqrt((1 + 6 * alpha + 6 * alpha**2 + alpha**3) / (1 + alpha))
    reshaped = (second / usual - 1).abs() / (_RESHAPED + 1 / math.sqrt(fewer) + 8 / fewer)
    return Departures(off_centre, uneven, correlated, reshaped)


@torch.no_grad()
def looks_ordinary(F: Operator) -> bool:
    """A quick look at part of a stored F. If it says no, `departures` has the last word.

    The cosine of two ordinary rows has mean 0 and variance 1 / N. Column means shift the first, and
    correlations change the second. Some rows are enough to tell that, and to show the scales of the
    columns; and some columns show the scales of the rows.
    """
    m, n = F.shape[-2:]
    if not isinstance(F, Dense) or min(m, n) < _FEWEST:
        return False
    length, width = (max(min(size // _SHARE, math.isqrt(_WORK * size)), _FEWEST) for size in (m, n))
    runs = F.values[..., : m - m % _RUNS, :].unflatten(-2, (_RUNS, -1))
    some = runs[..., : length // _RUNS, :].flatten(-3, -2)
    sums = (
        (some @ some.mH).real,
        squared_modulus(some).sum(-2),
        torch.linalg.vector_norm(F.values[..., :width], dim=-1).square(),
    )
    gram, columns, rows = (part.numpy(force=True) for part in sums)  # NumPy's calls cost less
    with np.errstate(all="ignore"):  # a row of zeros gives NaN, which passes no test
        k, factors = gram.shape[-1], gram.diagonal(0, -2, -1) ** -0.5
        cosines = gram * factors[..., None] * factors[..., None, :]
        pairs, dimension = k * (k - 1) / 2, n * (1 + F.dtype.is_complex)
        mean, square = ((t.sum((-2, -1)) - k) / (2 * pairs) for t in (cosines, cosines**2))
        is_ordinary = abs(mean) < _STANDARD_ERRORS / math.sqrt(dimension * pairs)
        is_ordinary &= abs(dimension * square - 1) < _STANDARD_ERRORS * math.sqrt(2 / pairs)
        for squares, entries in (columns, k), (rows, width):
            relative = squares * (squares.shape[-1] / squares.sum(-1, keepdims=True))
            spread = (relative**2).sum(-1) / squares.shape[-1] - 1 - 2 / entries  # squared
            is_ordinary &= (spread < (WORTH_A_REMEDY * _UNEVEN) ** 2) & (relative.min(-1) > _FAINT)
    return bool(is_ordinary.all())


def matrix_doubts(F: Products, is_centred: bool, is_evened: bool) -> dict[str, Tensor]:
    """Those of GAMP. If a run `is_evened`, by variances for each coordinate, scales are free."""
    if F.F._is_lazy:
        return {}
    found = departures(F.F, F.backend)
    off_centre = (found.off_centre > 1) & (not is_centred)
    return {
        _OFF_CENTRE: off_centre,
        _UNEVEN_SCALES.format("GAMP"): (found.uneven > 1) & (not is_evened),
        _CORRELATED: (found.correlated > 1) & ~off_centre,
    }


def column_doubts(model: GLM, F: Products) -> dict[str, Tensor]:
    """Those of VAMP with shared variances. It takes any spectrum, but not uneven columns."""
    if isinstance(model.inputs, inputs.Gaussian):
        is_uneven = torch.tensor(has_uneven_inputs(model, F.n), device=F.F.device)
    else:
        is_uneven = column_unevenness(F.F._column_squares(), F.m) > 1
    return {_UNEVEN_SCALES.format("VAMP"): is_uneven}


def has_uneven_inputs(model: GLM, n: int = _TYPICAL_SIZE) -> bool:
    """Whether the model itself says that VAMP needs a variance for each column."""
    law = model.inputs
    if not isinstance(law, inputs.Gaussian):
        return False
    if isinstance(model.prior, priors.Gaussian) and model.unit_count == 1:
        return False  # the mean is right on any matrix, and `VAMP.result` mends the variances
    return bool(column_unevenness(law._diagonal(law._eigen(law.nearest_size(n))[0]), math.inf) > 1)


def column_unevenness(squares: Tensor, m: float) -> Tensor:
    has_faint = (squares.amin(-1) < _FAINT * squares.mean(-1)) & (m >= 20)
    return unevenness(squares, m).masked_fill(has_faint, math.inf)


def unevenness(squares: Tensor, entries: float) -> Tensor:
    """Of sums of the squares of so many entries, in units of what one variance can stand for."""
    return spread_of(squares) / (_UNEVEN + 4 / math.sqrt(entries))

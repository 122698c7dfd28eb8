"""Whether the data suit the model, before a run, and whether its answer holds, after it."""

import math

import torch
from torch import Tensor

from torchamp._glm import GLM
from torchamp._products import Products
from torchamp._random import Stream, generator
from torchamp._tensors import require_finite
from torchamp._units import Units, per_member
from torchamp.operators._dense import Dense

# Under the model, E g^2 = -E dg. A ratio beyond this means that the labels contradict the estimate.
MISFIT = 10.0
# Labels this many times larger or smaller than the model's own are in the wrong units.
_WRONG_UNITS = 10.0
# A fit is judged no more finely than this relative variance: the data may have been rounded.
_FIT_RESOLUTION = 1e-9
# The relative spread of row or column variances that one shared variance can stand for.
_UNEVEN = 0.3


def matrix_scale(F: Products) -> Tensor:
    """N times the variance of the entries, taken as exactly 1 if it is within chance of that."""
    scale = F.F._row_squares().mean(-1)
    chance = math.sqrt(2 / (F.m * F.n))
    return torch.where((scale - 1).abs() < min(6 * chance, 0.5), 1, scale)


@torch.no_grad()
def check_data(model: GLM, F: Products, y: Tensor, scale: Tensor) -> None:
    """Raise if F is unusable, or if the model could not have produced y."""
    require_finite("y", y)
    if not ((scale > 1e-20) & (scale < 1e20)).all():
        if isinstance(F.F, Dense):
            require_finite("F", F.F.values)
        raise ValueError("F is zero, or its entries are extreme. Scale them to variance 1 / N.")
    model.channel._check_labels(y)
    if model.channel.labels is None and y.shape[-1] >= 20:
        _check_label_size(model, F.n, y, scale)


def _check_label_size(model: GLM, n: int, y: Tensor, scale: Tensor) -> None:
    def typical(y: Tensor) -> Tensor:  # a quantile, since noise may have heavy tails
        return y.abs().kthvalue(math.ceil(0.9 * y.shape[-1]), -1).values

    source, shape = generator(0, Stream.PROBE), model._units.shape
    z = torch.randn(1024, *shape, generator=source, dtype=torch.float64)
    try:
        powers = model.prior.sample((16_384,), source).square()
        rho = float(model._rho())
        # The power of a short, sparse teacher may be far from its mean, or even zero.
        slack = 6 * float(powers.std()) / math.sqrt(n) + rho * float(not powers.any())
        bounds = max(rho - slack, 0) * float(scale.min()), (rho + slack) * float(scale.max())
        smallest, largest = (typical(model.channel.sample(b**0.5 * z, source)) for b in bounds)
    except NotImplementedError:  # without samplers the model has no scale to compare with
        return
    size = typical(y).cpu()
    low, high = min(smallest, largest), max(smallest, largest)
    wrong = (size > _WRONG_UNITS * high) | (size < low / _WRONG_UNITS)
    if wrong.any():
        raise ValueError(
            f"The labels have a typical size of {size[wrong][0]:.3g}, where this model gives "
            f"{low:.3g} to {high:.3g}. Rescale y, or set the prior's variance and the noise to "
            "match."
        )


def misfit(units: Units, power: Tensor, curvature: Tensor, slack: Tensor | float = 0.0) -> Tensor:
    """`power`, mean(g g^T), over `curvature`, -mean(dg). It is near 1 while the model holds."""
    expected = units.size(curvature.detach()).abs() + slack + torch.finfo(power.dtype).tiny
    return (units.size(power.detach()) / expected).nan_to_num(math.inf)


def doubts(
    model: GLM,
    F: Products,
    y: Tensor,
    *,
    mean: Tensor,
    variance: Tensor,
    score: Tensor,
    scale: Tensor,
) -> dict[str, Tensor]:
    """Each reason to distrust a final estimate, with the members that it applies to."""
    units, rho = model._units, model._rho(y)
    error = units.average(variance)
    V = per_member(scale, error) * error
    omega = F.multiply(mean) - units.apply(V, score)
    V = model._off_zero(V + units.identity(_FIT_RESOLUTION * rho * scale))
    g, dg = model.channel.score(y, omega, V)
    # Where little is learned both sides are near zero, and their ratio is noise.
    slack = 0.1 / (rho * scale)
    contradicted = misfit(units, units.gram(g, g), -units.average(dg), slack) > MISFIT
    # An estimate that is certain and fits every label is right, whatever the matrix.
    exact = ~contradicted & (units.size(error) < 1e-6 * rho)

    suspected = {} if exact.all() else _matrix_doubts(F, scale)
    found = {reason: members & ~exact for reason, members in suspected.items()}
    found[
        "The estimate does not fit the labels as well as the model says it should. If some "
        "labels may be wrong or noisy, give the channel a flip rate or more noise."
    ] = contradicted
    return found


def _matrix_doubts(F: Products, scale: Tensor) -> dict[str, Tensor]:
    """Departures from independent entries of mean zero and one variance, beyond chance."""
    m, n, rows = F.m, F.n, F.F._row_squares()
    unit = rows.mean(-1)

    def is_uneven(variances: Tensor, entries: int) -> Tensor:
        relative = variances / variances.mean(-1, keepdim=True)
        spread = (relative - 1).square().mean(-1).sqrt()
        return spread > _UNEVEN + 4 / math.sqrt(entries)

    columns = F.F._column_squares() / m
    # A common mean, or correlations, lift a singular value above the Marchenko-Pastur edge.
    plain = Products(F.F, Units(), F.backend)
    offsets = plain.multiply_transposed(torch.ones_like(rows)).square().sum(-1) / (m * unit)
    edge = (1 + math.sqrt(m / n)) ** 2
    probe = torch.randn(n, generator=generator(0, Stream.PROBE), device="cpu").to(rows)
    probe = probe.expand_as(columns)
    for _ in range(3):
        probe = probe / probe.norm(dim=-1, keepdim=True)
        probe = plain.multiply_transposed(plain.multiply(probe)) / unit[..., None]
    stretch = probe.norm(dim=-1) / edge

    off_centre = offsets > 2 * edge + 20 / n
    uneven = is_uneven(columns, m) | is_uneven(rows, n)
    if m >= 20:
        uneven |= columns.amin(-1) < 0.01 * columns.mean(-1)
    found = {
        "The columns of F do not have mean zero: centre them.": off_centre,
        "The rows or columns of F differ in scale: normalise them, and drop any that are zero.": (
            uneven
        ),
        "The columns of F are correlated, and AMP assumes independent entries: whiten F.": (
            (stretch > 1.2 + 10 / min(m, n)) & ~off_centre & ~uneven
        ),
    }
    return {reason: members.expand_as(scale) for reason, members in found.items()}

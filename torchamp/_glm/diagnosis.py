"""Whether the data suit the model, before a run, and whether its answer holds, after it."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from torchamp._core.random import Stream, generator
from torchamp._core.tensors import require_finite
from torchamp._core.units import per_member, squared_modulus
from torchamp._engine.amp_layer import AMPState
from torchamp._engine.fit import CONTRADICTED, misfit
from torchamp._glm.model import GLM
from torchamp.channels import Channel
from torchamp.operators._dense import Dense
from torchamp.operators._products import Products
from torchamp.priors import L1

# Labels this many times larger or smaller than the model's own are in the wrong units.
_WRONG_UNITS = 10.0
# A fit is judged no more finely than this relative variance: the data may have been rounded.
_FIT_RESOLUTION = 1e-9
# How closely a LASSO's forces must balance, relative to its penalty.
_BALANCE = 0.05


def matrix_scale(F: Products) -> Tensor:
    """N times the variance of the entries, taken as exactly 1 if it is within chance of that."""
    scale = F.F._row_squares().mean(-1)
    chance = math.sqrt(2 / (F.m * F.n))
    return torch.where((scale - 1).abs() < min(6 * chance, 0.5), 1, scale)


@torch.no_grad()
def check_data(model: GLM, F: Products, y: Tensor, scale: Tensor, is_plain: bool) -> None:
    """Raise if F is unusable, or if the model could not have produced y."""
    require_finite("y", y)
    if not ((scale > 1e-20) & (scale < 1e20)).all():
        if isinstance(F.F, Dense):
            require_finite("F", F.F.values)
        raise ValueError("F is zero, or its entries are extreme. Scale them to variance 1 / N.")
    model.channel._check_labels(y)
    if is_plain and model.channel.labels is None and y.shape[-1] >= 20:
        _check_label_size(model, F.n, y, scale)


def _check_label_size(model: GLM, n: int, y: Tensor, scale: Tensor) -> None:
    def typical(y: Tensor) -> Tensor:  # a quantile, since noise may have heavy tails
        return y.abs().kthvalue(math.ceil(0.9 * y.shape[-1]), -1).values

    source, shape = generator(0, Stream.PROBE), model._units.shape
    z = torch.randn(
        1024, *shape, generator=source, dtype=model._field_type(torch.float64), device="cpu"
    )
    size = typical(y).max().cpu()  # a batch has one unit, and some members may be dark
    try:
        rho = float(model.prior.second_moment())
        usual = float(typical(model.channel.sample((rho * float(scale.mean())) ** 0.5 * z, source)))
        if usual / _WRONG_UNITS <= float(size) <= _WRONG_UNITS * usual:
            return
        powers = squared_modulus(model.prior._drawn((model.prior._whole_size(16_384),), source))
        # The power of a short, sparse teacher may be far from its mean, or even zero.
        slack = 6 * float(powers.std()) / math.sqrt(n) + rho * float(not powers.any())
        bounds = max(rho - slack, 0) * float(scale.min()), (rho + slack) * float(scale.max())
        smallest, largest = (typical(model.channel.sample(b**0.5 * z, source)) for b in bounds)
    except NotImplementedError:  # without samplers the model has no scale to compare with
        return
    low, high = min(smallest, largest), max(smallest, largest)
    if not low / _WRONG_UNITS <= size <= _WRONG_UNITS * high:
        raise ValueError(
            f"The labels have a typical size of {size:.3g}, where this model gives "
            f"{low:.3g} to {high:.3g}. Rescale y, or set the prior's variance and the noise to "
            "match."
        )


def doubts(
    model: GLM,
    F: Products,
    y: Tensor,
    state: AMPState,
    scale: Tensor,
    omega: Tensor,
    V: Tensor,
    error: Tensor,
    matrix_doubts: Callable[[], dict[str, Tensor]],
) -> dict[str, Tensor]:
    """Each reason to distrust a final estimate, with the members that it applies to.

    y, omega and V cover this process's rows. `error` is the variance per weight that is left.
    """
    units, power = model._units, state._rho * scale
    if isinstance(model.prior, L1):
        exact = _is_optimal(model.prior, model.channel, F, y, state.mean)
        found = {"The estimate does not minimise the LASSO's cost. Lower tol.": ~exact}
    else:
        V = units.invertible(V + units.identity(_FIT_RESOLUTION * power), 0 * state._rho)
        g, dg = model.channel._served_by(F.backend).score(y, omega, V)
        # Rows count by their variance, so that an empty one cannot drown the rest.
        weights = V / V.mean(-1, keepdim=True) if units.k == 1 else torch.ones_like(power)
        share = per_member(weights, dg) * y.shape[-1] / F.m
        sums = units.average(share * units.outer(g)), -units.average(share * dg)
        # Where little is learned both sides are near zero, and their ratio is noise.
        observed, expected = F.F._summed(*sums)
        contradicted = misfit(units, observed, expected, slack=0.1 / power) > CONTRADICTED
        # An estimate that is certain and fits every label is right, whatever the matrix.
        exact = ~contradicted & (error < 1e-6 * state._rho)
        found = {
            "The estimate does not fit the labels as well as the model says it should. If some "
            "labels may be wrong or noisy, give the channel a flip rate or more noise, or let "
            "EM(layer) learn them.": contradicted
        }
    suspected = {} if exact.all() else matrix_doubts()
    return {reason: members & ~exact for reason, members in suspected.items()} | found


def _is_optimal(prior: L1, channel: Channel, F: Products, y: Tensor, mean: Tensor) -> Tensor:
    """Whether the pull of the labels balances the penalty, which settles a convex problem."""
    fitted = F.local().multiply(mean)
    g = channel.score(y, fitted, torch.zeros_like(fitted))[0]
    pull = F.multiply_transposed(F.whole(g)) / prior.penalty
    imbalance = torch.where(mean == 0, pull.abs() - 1, (pull - mean.sign()).abs())
    return imbalance.amax(-1) < _BALANCE

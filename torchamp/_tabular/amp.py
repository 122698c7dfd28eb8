"""Regression on a table too large for expectation propagation: GAMP or VAMP, with EM."""

import math
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchamp._core.arguments import Parameter, as_parameter, constant
from torchamp._core.ranges import REAL
from torchamp._core.units import Units
from torchamp._engine import loop
from torchamp._engine.em import EM
from torchamp._engine.result import Result, Status
from torchamp._glm.data import GLMData
from torchamp._glm.gamp import GAMP
from torchamp._glm.layer import GLMLayer
from torchamp._glm.matrix_checks import matrix_doubts
from torchamp._glm.model import GLM
from torchamp._glm.spectrum import Decomposed, fixed, is_small
from torchamp._glm.vamp import VAMP
from torchamp._tabular.baselines import IMAGINED_VARIANCE, Lasso
from torchamp._tabular.ep import inclusion
from torchamp._tabular.gaussian import known_from
from torchamp._tabular.table import Belief, Table
from torchamp.channels import Linear, Logistic
from torchamp.channels._evidence import Evidence
from torchamp.operators import Custom
from torchamp.operators._dense import Dense, row_blocks
from torchamp.operators._intake import as_operator
from torchamp.operators._products import Products
from torchamp.priors import GaussBernoulli, Gaussian

# The LASSO gives a second start if it leaves less than this many times the first one's error.
_CLOSE = 1.1
# With correlated columns, a fit that leaves this share of the variance may have missed a contrast.
_MOSTLY_NOISE = 0.3
_HUGE_SLAB, _LOW_NOISE = 1e4, 0.01  # the start that finds one
# A later start gets as many steps as the first took, and at least these, to get ahead.
_TRIAL_STEPS = 60
# Correlations are worked out within these numbers of weights, multiplications and stored entries.
_MOST_CORRELATED, _MOST_WORK, _MOST_KNOWN = 2000, 1e11, 2**24


class _Outcome(NamedTuple):
    result: Result
    state: Any
    method: str
    error: float


def fit(
    table: Table, prior: str, lasso: Lasso | None, max_steps: int, tol: float
) -> tuple[Belief | None, float]:
    """The belief that should predict best; and infinity, since ridge's error is not known."""
    data, weights = _data(table), table.weights / table.weights.mean()

    def model(density: float, variance: float, noise: float) -> GLM:
        channel = _WithIntercept(table.log_odds, weights) if table.is_binary else Linear(noise)
        if density == 1:
            return GLM(_Dense(variance=variance), channel)
        return GLM(_Sparse(density, variance=variance), channel)

    def solve(layer: GLMLayer[Any], rival: _Outcome | None = None) -> _Outcome:
        return _solve(table, data, layer, max_steps, tol, rival)

    densities = {"auto": (0.3, 1.0), "sparse": (0.3,), "gaussian": (1.0,)}[prior]
    for layer in _layers(data, [model(d, 1 if d == 1 else 2, 0.3) for d in densities]):
        if (best := solve(layer)).result.status is Status.CONVERGED:
            break
    if lasso is not None and lasso.weights.any() and lasso.error < _CLOSE * best.error:
        guess = model(*lasso.as_prior(table), max(lasso.error, 1e-4))
        start = (lasso.weights / table.information**0.5).to(data.y.dtype)
        same_kind = GAMP if isinstance(layer, GAMP) else VAMP
        second = solve(same_kind(guess, start=start), best)
        if isinstance(layer, GAMP) and second.result.status is not Status.CONVERGED:
            second = solve(VAMP(guess, start=start), best)
        best = _better(best, second)
    # A few close columns pass GAMP's checks. If the table is tall, VAMP can afford to look.
    is_tall = table.F.shape[0] > table.F.shape[1]
    is_behind = lasso is not None and table.is_clearly_less(lasso.error, best.error)
    if is_behind or ((isinstance(layer, VAMP) or is_tall) and best.error > _MOSTLY_NOISE):
        best = _better(best, solve(VAMP(model(densities[0], _HUGE_SLAB, _LOW_NOISE)), best))
    return (None if best.result.status is Status.DIVERGED else _belief(table, best)), math.inf


def _layers(data: GLMData, models: list[GLM]) -> Iterator[GLMLayer[Any]]:
    """From the quickest to the steadiest."""
    if not is_small(as_operator(data.F)):
        doubts = matrix_doubts(Products(data.F, Units()), is_centred=False, is_evened=False)
        if not any(doubts.values()):
            yield GAMP(models[0])
    for model in models:
        yield VAMP(model)
    yield VAMP(models[-1], damping=0.7)


def _solve(
    table: Table,
    data: GLMData,
    layer: GLMLayer[Any],
    max_steps: int,
    tol: float,
    rival: _Outcome | None,
) -> _Outcome:
    is_sparse = isinstance(layer.model.prior, GaussBernoulli)
    learn = ["prior.variance", "channel.mean" if table.is_binary else "channel.noise"]
    learn += ["prior.density"] * is_sparse
    method = f"{type(layer).__name__} with a {'sparse' if is_sparse else 'Gaussian'} prior"
    trial = max(rival.result.steps, _TRIAL_STEPS) if rival else None

    def outcome() -> _Outcome:
        result, state = run.result(), run.state._inner
        if result.status is Status.DIVERGED:
            return _Outcome(result, state, method, math.inf)
        # omega is each row's field as the other rows predict it.
        if table.is_binary:
            model: Any = result.model
            omega = state._omega + model.channel.mean
            chances = Logistic().predictive_probabilities(omega, state._V)
            return _Outcome(result, state, method, table.error_of(2 * chances[:, 1] - 1))
        return _Outcome(result, state, method, float((data.y - state._omega).square().mean()))

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", loop.ConvergenceWarning)  # the status is returned
        run, steps = loop._begin(EM(layer, learn), data, max_steps, tol, False)
        for step, _ in enumerate(steps):
            if rival and step == trial and outcome().error >= rival.error:
                return rival
        return outcome()


def _better(first: _Outcome, second: _Outcome) -> _Outcome:
    return min(first, second, key=lambda it: (it.result.status is not Status.CONVERGED, it.error))


def _data(table: Table) -> GLMData:
    """Centred samples have one degree of freedom less, which EM would take for a lack of noise.

    So a reflection moves that direction into the first sample, which is then dropped.
    """
    F, (m, n), y = table.F, table.F.shape, table.y.to(table.F.dtype)
    if table.is_binary:
        return GLMData(fixed(F.values) if isinstance(F, Dense) else F, y)
    roots = (table.weights / table.weights.mean()).sqrt().to(y)
    shares = roots[1:] * roots[0] / (roots[0] + math.sqrt(m))

    def reflect(z: Tensor) -> Tensor:
        return roots[1:] * z[..., 1:] - shares * z[..., :1]

    def transposed(z: Tensor) -> Tensor:
        first = -(shares * z).sum(-1, keepdim=True)
        return F.multiply_transposed(torch.cat([first, roots[1:] * z], -1))

    if isinstance(F, Dense):  # in place, since the table may fill the memory
        rows = F.values[1:].mul_(roots[1:, None]).addr_(shares, F.values[0], alpha=-1)
        return GLMData(fixed(rows), reflect(y))
    reflected = Custom(lambda x: reflect(F.multiply(x)), transposed, (m - 1, n), dtype=F.dtype)
    return GLMData(reflected, reflect(y))


def _belief(table: Table, found: _Outcome) -> Belief:
    result, state = found.result, found.state
    model: Any = result.model
    mean, variance = result.mean.double(), result.variance.double()
    is_sparse, slab = isinstance(model.prior, GaussBernoulli), float(model.prior.variance)
    density, chances = 1.0, torch.ones_like(mean)
    if is_sparse:
        density = float(model.prior.density)
        chances = inclusion(state._precision.double(), state._field.double(), density, slab)[0]

    # Continuous labels' rows carry their weights already.
    noise, level = 0.0, 0.0
    if table.is_binary:
        curvature = -model.channel.score(table.y.to(state._V), state._omega, state._V)[1].double()
        precisions = (curvature / (1 - curvature * state._V).clamp(min=1e-3)).clamp(min=1e-12)
        level, level_variance = float(model.channel.mean), 1 / max(float(curvature.sum()), 1e-3)
    else:
        noise = float(model.channel.noise)
        precisions, level_variance = (
            mean.new_full(state._omega.shape, 1 / noise),
            noise / len(table.y),
        )

    spread, known = variance, mean.new_zeros(0, len(mean))
    spectrum = getattr(state, "_spectrum", None)
    if not is_sparse and isinstance(spectrum, Decomposed):
        spread, known = _from_decomposition(state, spectrum)
        variance = (spread - known.square().sum(0)).clamp(min=0)
    elif (likely := chances > 0.5).any():
        spread, known = _among(table, likely, variance, slab, precisions)
        # Doubt that a weight is there at all comes on top.
        doubt = mean.square() * (1 / chances.clamp(min=0.5) - 1)
        included = chances * (spread - known.square().sum(0)).clamp(min=0) + doubt
        variance = torch.where(likely & bool(len(known)), included, variance)
    return Belief(
        mean=mean,
        variance=variance,
        inclusion=chances,
        spread=spread,
        known=known,
        centre=torch.zeros_like(mean),
        level=level,
        level_variance=level_variance,
        noise=noise,
        density=density,
        error=found.error,
        method=found.method,
        steps=result.steps,
        status=result.status,
    )


def _from_decomposition(state: Any, spectrum: Decomposed) -> tuple[Tensor, Tensor]:
    """`spread` and `known` for the Gaussian prior."""
    spread, noise = state._guess_variance.double(), state._target_variance.double()
    signal = spread * spectrum.values
    known = (spread * signal / (noise + signal)).sqrt()[:, None] * spectrum.right.values
    return spread.expand(len(state.mean)), known


def _among(
    table: Table, likely: Tensor, variance: Tensor, slab: float, precisions: Tensor
) -> tuple[Tensor, Tensor]:
    """`spread` and `known`, with the likely weights' correlations. The rest add to the noise."""
    (m, n), count = table.F.shape, int(likely.sum())
    if count > _MOST_CORRELATED or m * count**2 > _MOST_WORK or count * n > _MOST_KNOWN:
        return variance, variance.new_zeros(0, n)
    precisions = 1 / (1 / precisions + variance[~likely].sum() / n)
    gram = variance.new_zeros(count, count)
    if isinstance(table.F, Dense):
        F = table.F.values[m - len(precisions) :]  # as `_data` left it
        for span in row_blocks(F):
            block = F[span][:, likely].double()
            gram += block.T @ (precisions[span, None] * block)
    else:
        if not table.is_binary:
            precisions = precisions[0] * table.weights / table.weights.mean()
        for row, column in enumerate(likely.nonzero()):
            entries = table.F.multiply(torch.zeros_like(variance).index_fill(0, column, 1))
            gram[row] = table.F.multiply_transposed(precisions * entries)[likely]
    spread, known = variance.masked_fill(likely, slab), variance.new_zeros(count, n)
    known[:, likely] = known_from(gram, spread[likely])
    return spread, known


class _Steadied:
    """Adds weak hyperpriors to EM, as imagined weights.

    Without them, separable classes would drive the variance up for ever, and pure noise down.
    """

    def _em_terms(self, name: str, A: Tensor, B: Tensor) -> tuple[Tensor, Tensor]:
        above, below = super()._em_terms(name, A, B)  # type: ignore[misc]
        value, count = (0.5, 2) if name == "density" else (IMAGINED_VARIANCE, 1)
        return above + value * count / B.shape[-1], below + count / B.shape[-1]


class _Sparse(_Steadied, GaussBernoulli):
    pass


class _Dense(_Steadied, Gaussian):
    pass


class _WithIntercept(Logistic):
    parameter_ranges = {"mean": REAL}
    _em_closed_forms = ("mean",)
    _copies: Tensor | None = None  # of each row

    def __init__(self, mean: Parameter, copies: Tensor) -> None:
        super().__init__()
        self.mean = as_parameter("mean", mean)
        self._copies = None if (copies == 1).all() else copies

    def _evidence(self, y: Tensor, omega: Tensor, V: Tensor) -> Evidence:
        log_z, g, dg = super()._evidence(y, omega + constant(self.mean, omega), V)
        # Before the first step, a layer may also try the channel on labels of its own.
        if self._copies is None or g.shape != self._copies.shape:
            return Evidence(log_z, g, dg)
        # The Gaussian that stands for the label is taken w times: w / (1 - (w - 1) V dg).
        copies = self._copies.to(g)
        gain = copies / (1 - (copies - 1) * V * dg)
        return Evidence(copies * log_z, gain * g, gain * dg)

    def _em_terms(self, name: str, y: Tensor, omega: Tensor, V: Tensor) -> tuple[Tensor, Tensor]:
        """A step of Newton's method."""
        g, dg = self.score(y, omega, V)
        return g - constant(self.mean, omega) * dg, -dg

"""Regression on a table too large for expectation propagation: GAMP or VAMP, with EM."""

import dataclasses
import functools
import itertools
import math
from typing import Any

import torch
from torch import Tensor

from torchamp._engine.em import EM
from torchamp._engine.loop import solve_quietly
from torchamp._engine.restarts import best_run
from torchamp._engine.result import Result, Status
from torchamp._glm.data import GLMData
from torchamp._glm.gamp import GAMP
from torchamp._glm.model import GLM
from torchamp._glm.spectrum import Decomposed, fixed, is_small
from torchamp._glm.twins import twins_of
from torchamp._glm.vamp import VAMP
from torchamp._tabular.baselines import Lasso
from torchamp._tabular.ep import inclusion
from torchamp._tabular.gaussian import known_from
from torchamp._tabular.parts import _Dense, _Sparse, _WithIntercept
from torchamp._tabular.posteriors import LinearPosterior, ending
from torchamp._tabular.table import Table
from torchamp.channels import Linear, Logistic
from torchamp.operators import Custom
from torchamp.operators._dense import Dense, row_blocks
from torchamp.operators._intake import as_operator

MOST_ACTIVE = 40  # nonzero weights of the LASSO that gives a start
# The first start: the density for each kind of prior, the slab, and the noise.
_DENSITIES, _SLAB, _NOISE = {"auto": (0.3, 1.0), "sparse": (0.3,), "gaussian": (1.0,)}, 2.0, 0.3
_STEADY = 0.7  # the damping of the last resort
# The LASSO gives a second start if it leaves less than this many times the first one's error.
_CLOSE = 1.1
# With correlated columns, a fit that leaves this share of the variance may have missed a contrast.
_MOSTLY_NOISE = 0.3
_HUGE_SLAB, _LOW_NOISE = 1e4, 0.01  # the start that finds one
# A later start gets as many steps as the first took, and at least these, to get ahead.
_TRIAL_STEPS = 60
_POSSIBLE_TWIN = 0.05  # the inclusion from which a twin of another column counts in the covariance
# Correlations are worked out within these numbers of weights, multiplications and stored entries.
_MOST_CORRELATED, _MOST_WORK, _MOST_KNOWN = 2000, 1e11, 2**24


def fit(
    table: Table, prior: str, lasso: Lasso | None, max_steps: int, tol: float
) -> tuple[LinearPosterior, float, float]:
    """The posterior in standard units, its error on new rows, and infinity for ridge's."""
    data, limits = _data(table), dict[str, Any](max_steps=max_steps, tol=tol)
    error = functools.partial(_error, table, data)

    def score(run: Result) -> tuple[bool, float]:
        return _has_converged(run), -error(run)

    def challenge(layer: GAMP | VAMP, best: Result) -> Result:
        """The run of a later start; or `best`, if that start is still behind after its trial."""
        trial = min(max(best.steps, _TRIAL_STEPS), max_steps)
        run = solve_quietly(_learning(layer), data, max_steps=trial, tol=tol)
        if run.status is not Status.MAX_STEPS or trial == max_steps:
            return run
        if error(run) >= error(best):
            return best
        rest = solve_quietly(run.layer, data, state=run.state, max_steps=max_steps - trial, tol=tol)
        return dataclasses.replace(rest, steps=trial + rest.steps)

    # From the quickest layer to the steadiest.
    models = [_model(table, d, 1 if d == 1 else _SLAB, _NOISE) for d in _DENSITIES[prior]]
    layers: list[GAMP | VAMP] = [*map(VAMP, models), VAMP(models[-1], damping=_STEADY)]
    if isinstance(chosen := models[0].layer_for(data), GAMP):
        layers.insert(0, chosen)
    best = best_run(map(_learning, layers), data, score=score, is_enough=_has_converged, **limits)
    kind = type(best.layer.layer)

    if lasso is not None and lasso.weights.any() and lasso.error < _CLOSE * error(best):
        guess = _model(table, *lasso.as_prior(table), max(lasso.error, 1e-4))
        start = (lasso.weights / table.information**0.5).to(data.y.dtype)
        second = challenge(kind(guess, start=start), best)
        if kind is GAMP and not _has_converged(second):
            second = challenge(VAMP(guess, start=start), best)
        best = max(best, second, key=score)
    # A few close columns pass GAMP's checks. If the table is tall, VAMP can afford to look.
    may_be_close = kind is VAMP or table.F.shape[0] > table.F.shape[1]
    is_behind = lasso is not None and table.is_clearly_less(lasso.error, error(best))
    if is_behind or (may_be_close and error(best) > _MOSTLY_NOISE):
        guess = _model(table, _DENSITIES[prior][0], _HUGE_SLAB, _LOW_NOISE)
        best = max(best, challenge(VAMP(guess), best), key=score)
    return _posterior(table, data, best), error(best), math.inf


def _has_converged(run: Result) -> bool:
    return run.status is Status.CONVERGED


def _model(table: Table, density: float, slab: float, noise: float) -> GLM:
    prior = _Dense(variance=slab) if density == 1 else _Sparse(density, variance=slab)
    if table.is_binary:
        return GLM(prior, _WithIntercept(table.log_odds, table.weights / table.weights.mean()))
    return GLM(prior, Linear(noise))


def _learning(layer: GAMP | VAMP) -> EM:
    model = layer.model
    of_channel = "channel.noise" if isinstance(model.channel, Linear) else "channel.mean"
    is_sparse = isinstance(model.prior, _Sparse)
    return EM(layer, ["prior.variance", of_channel, *["prior.density"] * is_sparse])


def _error(table: Table, data: GLMData, run: Result) -> float:
    """On new rows, from omega, which is each row's field as the other rows predict it."""
    if run.status is Status.DIVERGED:
        return math.inf
    state = run.state._inner
    if not table.is_binary:
        return float((data.y - state.omega).square().mean())
    chances = Logistic().predictive_probabilities(state.omega + run.model.channel.mean, state.V)
    return table.error_of(2 * chances[:, 1] - 1)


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


def _posterior(table: Table, data: GLMData, run: Result) -> LinearPosterior:
    model, state = run.model, run.state._inner
    density, slab = float(getattr(model.prior, "density", 1)), float(model.prior.variance)
    about = ending(run, type(run.layer.layer).__name__, density)
    mean, variance = run.mean.double(), run.variance.double()
    chances = inclusion(state.A.double(), state.B.double(), density, slab)[0]
    is_twin = torch.zeros_like(chances, dtype=torch.bool)
    for columns, A, B in twins_of(model, state, data):
        chances[columns], is_twin[columns] = _joint_inclusion(A, B, density, slab), True

    if table.is_binary:
        curvature = -model.channel.score(data.y, state.omega, state.V)[1].double()
        precisions = (curvature / (1 - curvature * state.V).clamp(min=1e-3)).clamp(min=1e-12)
        noise, level_variance = 0.0, 1 / max(float(curvature.sum()), 1e-3)
    else:  # whose rows carry their weights already
        noise = float(model.channel.noise)
        precisions, level_variance = mean.new_full(data.y.shape, 1 / noise), noise / len(table.y)

    spread, known = variance, mean.new_zeros(0, len(mean))
    if density == 1 and is_small(F := as_operator(data.F)):
        modes, spread = Decomposed(F, "auto"), torch.full_like(mean, slab)
        gains = slab * precisions.mean() * modes.values
        known = (slab * gains / (1 + gains)).sqrt()[:, None] * modes.right.values
        variance = (spread - known.square().sum(0)).clamp(min=0)
    elif (likely := chances > torch.where(is_twin, _POSSIBLE_TWIN, 0.5)).any():
        spread, known = _among(table, likely, variance, slab, precisions)
        # Doubt that a weight is there at all comes on top.
        doubt = mean.square() * (1 / chances.clamp(min=0.5) - 1)
        included = chances * (spread - known.square().sum(0)).clamp(min=0) + doubt
        variance = torch.where(likely & ~is_twin & bool(len(known)), included, variance)
    return LinearPosterior(
        weights=mean.numpy(),
        deviations=variance.sqrt().numpy(),
        inclusion=chances.numpy(),
        spread=spread.numpy(),
        known=known.numpy(),
        centre=torch.zeros_like(mean).numpy(),
        intercept=float(model.channel.mean) if table.is_binary else 0.0,
        centre_variance=level_variance,
        noise=noise,
        **about,
    )


def _joint_inclusion(A: Tensor, B: Tensor, density: float, slab: float) -> Tensor:
    """P(x != 0) for each of a few weights with one message, by summing over their supports."""
    supports = B.new_tensor(list(itertools.product((0, 1), repeat=len(B))))
    precision = A * supports[:, :, None] * supports[:, None] + torch.diag(1 / slab + 0 * B)
    pull = supports * B
    logs = (
        (pull * torch.linalg.solve(precision, pull[..., None])[..., 0]).sum(-1) - precision.logdet()
    ) / 2
    count = supports.sum(-1)
    logs += torch.xlogy(count, density) + torch.xlogy(len(B) - count, 1 - density)
    return logs.softmax(0) @ supports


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

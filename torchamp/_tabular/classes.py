"""Multinomial logistic regression on a real table: by EP if it is small, or else VAMP with EM."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchamp._core.arguments import as_choice, as_count
from torchamp._engine.em import EM
from torchamp._engine.loop import solve_quietly
from torchamp._engine.restarts import best_run
from torchamp._engine.result import Result, Status
from torchamp._glm.data import GLMData
from torchamp._glm.model import GLM
from torchamp._glm.spectrum import Decomposed, fixed, is_small
from torchamp._glm.vamp import VAMP
from torchamp._glm.vamp_units import mode_covariances
from torchamp._tabular import class_ep
from torchamp._tabular.parts import _Readout, _Rows
from torchamp._tabular.posteriors import NO_RUN, ClassPosterior, ending
from torchamp._tabular.regression import MAX_STEPS, PRIORS
from torchamp._tabular.table import Table, prepare
from torchamp.operators._dense import Dense
from torchamp.operators._intake import as_operator

_TOLERANCE, _EP_TOLERANCE = 3e-3, 5e-4
# Each prior gets this damping, for this many steps. With less damping, digits oscillate.
_DAMPING, _TRIAL_STEPS = 0.6, 200
_STEADY = 0.85  # the damping of the last resort
# With prior="auto", the sparse prior must predict each left-out label this much better, in nats.
_DECISIVE = 0.01
_TALL = 4  # rows for each column, beyond which "auto" does not try it
_FEW = 0.05  # the sparse prior starts with at most this many features for each row
# Shares of the fields' variance to try, and the nats by which a smaller one must predict better.
_SHARES, _CLEARLY_BETTER = (1.0, 0.7, 0.5, 0.35, 0.25), 3.0


@torch.no_grad()
def classify(
    X: Any,
    codes: np.ndarray,
    *,
    prior: str,
    max_steps: int = MAX_STEPS,
    tol: float | None = None,
    sample_weight: Any = None,
) -> ClassPosterior:
    """X is an array or a SciPy sparse matrix, and each of the codes 0, 1, ... has some weight."""
    prior, max_steps = as_choice("prior", prior, PRIORS), as_count("max_steps", max_steps)
    table = prepare(X, codes, sample_weight, is_binary=True)
    levels = torch.bincount(table.y.long(), table.weights).log()
    levels -= levels.mean()
    if not table.varies.any():
        return _only_the_shares(table, levels.numpy())
    m, n = table.F.shape
    few = min(_FEW * m / n, 0.5)
    usual = (1.0,) if m > _TALL * n else (1.0, few)
    densities = {"auto": usual, "sparse": (few,), "gaussian": (1.0,)}[prior]
    fit = _by_ep if class_ep.suits(table, len(levels)) else _by_vamp
    return fit(table, levels, densities, max_steps, tol)


def _by_ep(
    table: Table, levels: Tensor, densities: tuple[float, ...], max_steps: int, tol: float | None
) -> ClassPosterior:
    def score(run: Result) -> tuple[bool, float]:
        fit = run.layer.left_out_fit(run.state, table) / table.count
        return run.status is Status.CONVERGED, fit - _DECISIVE * (run.state.density < 1)

    layers = (class_ep.ClassEP(table, len(levels), density) for density in densities)
    limits: Any = {"max_steps": max_steps, "tol": tol or _EP_TOLERANCE}
    run = best_run(layers, table, score=score, is_enough=lambda _: False, **limits)
    about, state, basis = ending(run, "EP", run.state.density), run.state, run.layer.basis

    count = state.mean.numel()
    root = torch.linalg.cholesky(state.covariance.reshape(count, count)).view(*state.mean.shape, -1)
    share = _calibration(functools.partial(run.layer.left_out_fit, state, table))
    factors, centre = table.factors.numpy(), table.means.numpy()
    mean, root = (state.mean @ basis.T).T.numpy(), (basis @ root).permute(2, 1, 0).numpy()
    weights, of_weights = (factors * table.widened(part[..., :-1]) for part in (mean, root))
    return dataclasses.replace(
        _only_the_shares(table, mean[:, -1] - weights @ centre),
        weights=weights,
        deviations=np.linalg.norm(of_weights, axis=0),
        inclusion=table.widened(state.inclusion.numpy()),
        centre=centre,
        root=share**0.5 * np.concatenate([of_weights, root[..., -1:]], -1),
        **about,
    )


def _by_vamp(
    table: Table, levels: Tensor, densities: tuple[float, ...], max_steps: int, tol: float | None
) -> ClassPosterior:
    F, n, channel, tol = (
        table.F,
        table.F.shape[1],
        _Readout(levels, table.weights),
        tol or _TOLERANCE,
    )
    data = GLMData(fixed(F.values) if isinstance(F, Dense) else F, table.y.to(F.dtype))

    def layer(density: float, damping: float) -> EM:
        model = GLM(_Rows(density, variance=1 / density), channel)
        vamp = VAMP(
            model, damping=damping, start=data.y.new_zeros(n, channel.k), start_variance=1.0
        )
        return EM(vamp, ["channel.readout", *["prior.density"] * (density < 1)])

    def score(run: Result) -> tuple[bool, float]:
        fit = _left_out_fit(table, run) / table.count - _DECISIVE * (run.model.prior.density < 1)
        return run.status is Status.CONVERGED, fit

    layers = [layer(density, _DAMPING) for density in densities]
    limits: Any = {"max_steps": min(max_steps, _TRIAL_STEPS), "tol": tol}
    best = best_run(layers, data, score=score, is_enough=lambda _: False, **limits)
    if best.status is not Status.CONVERGED:
        best = solve_quietly(layer(densities[0], _STEADY), data, max_steps=max_steps, tol=tol)
    return _in_table_units(table, data, best)


def _left_out_fit(table: Table, run: Result, share: float = 1.0) -> float:
    """The sum of ln P(a label | the other rows), if its fields had this share of their variance."""
    state = run.state._inner
    log_z = run.model.channel.log_partition(table.y.to(state.V), state.omega, share * state.V)
    return float(log_z.nan_to_num(-1e30).sum())


def _calibration(left_out_fit: Callable[[float], float]) -> float:
    """The share of the fields' variance with which the left-out labels are best predicted.

    It is 1 if the model holds. Real classes often cluster, and are then surer than it thinks.
    """
    fits = [left_out_fit(share) for share in _SHARES]
    return _SHARES[np.argmax(fits)] if max(fits) > fits[0] + _CLEARLY_BETTER else 1.0


def _only_the_shares(table: Table, levels: np.ndarray) -> ClassPosterior:
    k, zeros = len(levels), np.zeros(len(table.varies))
    return ClassPosterior(
        weights=np.zeros((k, len(zeros))),
        deviations=np.zeros((k, len(zeros))),
        inclusion=zeros,
        centre=zeros,
        scales=zeros,
        intercept=levels,
        spread=np.zeros((k, k)),
        known=np.zeros((0, len(zeros))),
        gained=np.zeros((0, k, k)),
        **NO_RUN,
    )


def _in_table_units(table: Table, data: GLMData, run: Result) -> ClassPosterior:
    state, prior, channel = run.state._inner, run.model.prior, run.model.channel
    about, mean = ending(run, "VAMP", prior.density), run.mean.double()
    inclusion = prior.posterior(state.A[0].double(), state.B.double())[1]
    variances = channel._visible(run.variance.double()).diagonal(dim1=-2, dim2=-1)
    spread = state.V[0].double()  # that of a typical row, unless each mode is known
    known, gained = mean.new_zeros(0, len(mean)), mean.new_zeros(0, *spread.shape)
    if is_small(F := as_operator(data.F)):
        modes, spread = Decomposed(F, "auto"), state.S[0].double()
        known = modes.right.values.double()
        gained = spread - mode_covariances(modes, spread, state.L.double())
    spread, gained = channel._visible(spread), channel._visible(gained)
    if prior.density == 1 and len(known):
        variances = spread.diag() - known.square().T @ gained.diagonal(dim1=-2, dim2=-1)

    (log_gain, *levels), share = (
        channel.readout,
        _calibration(functools.partial(_left_out_fit, table, run)),
    )
    factors, centre = math.exp(log_gain) * table.factors.numpy(), table.means.numpy()
    weights = factors * table.widened((mean.T - mean.mean(-1)).numpy())
    levels = math.hypot(1, math.exp(log_gain)) * (np.array(levels) - np.mean(levels))
    return ClassPosterior(
        weights=weights,
        deviations=factors * table.widened(variances.T.relu().sqrt().numpy()),
        inclusion=table.widened(inclusion.numpy()),
        intercept=levels - weights @ centre,
        centre=centre,
        scales=factors,
        spread=share * spread.numpy(),
        known=factors * table.widened(known.numpy()),
        gained=share * gained.numpy(),
        **about,
    )

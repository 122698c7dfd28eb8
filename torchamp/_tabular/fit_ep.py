"""Regression on a table of moderate size: expectation propagation, from several starts."""

import heapq
import math

from torchamp._engine.loop import solve_quietly
from torchamp._engine.restarts import best_run
from torchamp._engine.result import Result, Status
from torchamp._glm.spectrum import is_small
from torchamp._tabular.baselines import Lasso, ridge
from torchamp._tabular.ep import EPState, first_state
from torchamp._tabular.ep_remedies import EP, imagined_zeros, least_noise
from torchamp._tabular.posteriors import LinearPosterior, ending
from torchamp._tabular.supports import Average, Chain, Hyperprior, is_affordable
from torchamp._tabular.table import Table

MOST_ACTIVE = 200  # nonzero weights of the LASSO that gives a start
# Multiplications in a step, about a tenth of a second's worth.
_MOST_WORK = 1e9
# Every start runs until it is this close to rest, or for this many steps. Only the best go on.
_TRIAL_TOL, _TRIAL_STEPS = 1e-2, 40
_PATIENCE = 80  # further steps, after which the supports of a run that still moves are sampled
# One start supposes this many weights for each row, and this noise.
_FEW, _LOW_NOISE = 0.1, 0.01
# Evidence, in nats, by which the Gaussian prior must win. It cannot say which columns matter.
_DECISIVE = 2.0
# Away from rest the evidence swings, so the least of this many steps is taken.
_MEMORY = 8
# Supports are sampled if the others would take a column's place this much more often than EP says.
_OVERLOOKED = 0.02


def suits(table: Table) -> bool:
    m, n = table.F.shape
    # Continuous labels need F^T F only once.
    work = n**3 if m > n and not table.is_binary else m * n * min(m, n)
    return work <= _MOST_WORK and is_small(table.F)


def fit(
    table: Table, prior: str, lasso: Lasso | None, max_steps: int, tol: float
) -> tuple[LinearPosterior, float, float]:
    """The posterior in standard units, its error on new rows, and that of ridge regression."""
    brief = min(_TRIAL_STEPS, max(max_steps // 2, 1))
    trials = [
        solve_quietly(EP(start), table, max_steps=brief, tol=max(_TRIAL_TOL, tol))
        for start in _starts(table, lasso)
    ]
    gaussian, leaders = trials[0].state, heapq.nlargest(2, trials[prior == "sparse" :], key=_merit)
    # The best may lose evidence on its way to rest, and then the next one gets its turn.
    best = best_run(
        [EP(trial.state) for trial in leaders],
        table,
        score=_merit,
        is_enough=lambda run: _merit(run) >= _merit(leaders[-1]),
        max_steps=min(_PATIENCE, max(max_steps - brief, 1)),
        tol=tol,
    )
    if prior == "auto" and table.is_clearly_less(gaussian.error, best.state.error):
        best = solve_quietly(EP(gaussian), table, max_steps=max(max_steps - brief, 1), tol=tol)
    average, left = _over_supports(best, table), max_steps - len(best.state.evidences)
    if average is None and best.status is Status.MAX_STEPS and left > 0:
        best = solve_quietly(EP(best.state), table, max_steps=left, tol=tol)
        average = _over_supports(best, table)
        # If it never comes to rest, the Gaussian prior will do instead, unless it is clearly worse.
        will_do = prior == "auto" and not table.is_clearly_less(best.state.error, gaussian.error)
        if will_do and average is None and best.status is not Status.CONVERGED:
            best = solve_quietly(EP(gaussian), table, max_steps=left, tol=tol)
    return _posterior(table, best, average), best.state.error, gaussian.error


def _starts(table: Table, lasso: Lasso | None) -> list[EPState]:
    """Ridge regression's; and for the sparse prior, the LASSO's, that one, and one of low noise."""
    (m, n), unit = table.F.shape, 1 / table.information  # from the targets' variance to the field's
    variance, noise = ridge(table)
    starts = [first_state(table, 1.0, unit * variance, noise, unit * variance)]
    if lasso is None:
        return starts
    density, slab = lasso.as_prior(table)
    starts.append(first_state(table, density, slab, lasso.error / 2, unit * lasso.weights.square()))
    if 2 * m > n:
        starts.append(first_state(table, 0.5, 2 * unit * variance, noise, unit * variance))
    if 2 * n > m:
        density = min(_FEW * m / n, 0.25)
        starts.append(first_state(table, density, unit / density, _LOW_NOISE, unit))
    return starts


def _merit(run: Result) -> float:
    if run.status is Status.DIVERGED:
        return -math.inf
    recent = run.state.evidences[-1 if run.status is Status.CONVERGED else -_MEMORY :]
    return min(recent) - _DECISIVE * (run.state.density == 1)


def _over_supports(run: Result, table: Table) -> Average | None:
    """The average over supports, from the run's prior and labels, where EP cannot be trusted."""
    state, chances = run.state, run.state.inclusion.numpy()
    # A run that was cut short has not yet learned its prior.
    swings = run.status is Status.MAX_STEPS and len(state.evidences) > _PATIENCE
    is_ready = state.density < 1 and (swings or run.status is Status.CONVERGED)
    if not is_ready or not is_affordable(chances.sum(), len(chances)):
        return None
    q = state.gaussian
    chain = Chain(q.rows.F.numpy(), q.rows.y.numpy(), q.noise, state.density, state.slab)
    support = tuple((chances > 0.5).nonzero()[0].tolist())
    overlooked = chances[list(support)] - chain.state(support).stays
    if not (swings or (overlooked > _OVERLOOKED).any()):
        return None
    rows = None if table.is_binary else max(table.count - 1, 1)
    return chain.average(
        support, Hyperprior(imagined_zeros(table), rows, least_noise(state, table))
    )


def _posterior(table: Table, run: Result, average: Average | None) -> LinearPosterior:
    state, method = run.state, "EP" if average is None else "EP and sampling"
    about, q = ending(run, method, state.density), state.gaussian
    about["steps"] = len(state.evidences)  # with those of its trial
    if average is None:
        parts = state.mean, state.variance, state.inclusion, q.spread, q.known()
        average = Average._make([*(part.numpy() for part in parts), q.noise])
    else:
        about["status"] = Status.CONVERGED.name  # the chain has settled, whatever EP did
    return LinearPosterior(
        weights=average.mean,
        deviations=average.variance**0.5,
        inclusion=average.inclusion,
        spread=average.spread,
        known=average.known,
        centre=q.rows.centre.numpy(),
        intercept=q.rows.level - q.rows.centre.numpy() @ average.mean,
        centre_variance=average.noise / q.rows.total,
        noise=0.0 if table.is_binary else average.noise,
        **about,
    )

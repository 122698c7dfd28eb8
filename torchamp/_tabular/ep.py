"""Regression by expectation propagation: VAMP with a variance for each weight and each row.

Each weight's prior, and each binary label, is replaced by a Gaussian "site", chosen so that the
marginal has the mean and variance that the true factor would give it. That asks nothing of F, and
gives the evidence, by which several starts are compared.
"""

import dataclasses
import math
from collections import deque
from typing import Any

import torch
from torch import Tensor

from torchamp._engine.result import Status
from torchamp._glm.spectrum import is_small
from torchamp._tabular.baselines import IMAGINED_VARIANCE, Lasso, left_out_error, ridge
from torchamp._tabular.gaussian import Rows, Solution
from torchamp._tabular.supports import Chain, is_affordable
from torchamp._tabular.table import Belief, Table
from torchamp.channels import Logistic

# Multiplications in a step, about a tenth of a second's worth.
_MOST_WORK = 1e9
# Every start runs until it is this close to rest, or for this many steps. Only the best goes on.
_TRIAL_TOL, _TRIAL_STEPS = 1e-2, 40
# One start supposes this many weights for each row, and this noise.
_FEW, _LOW_NOISE = 0.1, 0.01
# Evidence, in nats, by which the Gaussian prior must win. It cannot say which columns matter.
_DECISIVE = 2.0
# The share of its move that a site takes. It falls when the move turns back, and recovers slowly.
_FASTEST, _SLOWEST, _BRAKE, _RECOVERY = 0.7, 0.02, 0.5, 1.2
_ROW_PACE = 0.8
_NEGLIGIBLE = 1e-14  # a squared move over the variance, below which its sign is rounding error
# The power of a weight's inclusion that limits the variance of its site.
_SURENESS = 8
# Imagined zero weights over N / M, unless the table is tall: few rows vouch for few weights.
_SCEPTICISM = 10.0
# Supports are sampled if the others would take a column's place this much more often than EP says,
# or if EP is still moving after this many steps.
_OVERLOOKED, _PATIENCE = 0.02, 80
# Away from rest the evidence swings, so the least of this many steps is taken.
_MEMORY = 8
# Floors that keep the factorisation accurate: the noise over the signal summed over the rows, a
# site's variance over that which its column alone would leave, and a binary label's precision.
_LEAST_NOISE, _LEAST_SPREAD, _LEAST_PRECISION = 1e-13, 1e-7, 1e-6
# No variance changes by more than this factor in a step.
_LARGEST_CHANGE = 4.0
# The slab has one imagined weight of this many squared standard errors, so that a column is not
# "included" with a weight that no one could tell from zero.
_VISIBLE = 10.0


@dataclasses.dataclass(frozen=True)
class _Start:
    density: float  # 1 is the Gaussian prior
    slab: float  # the variance of the nonzero weights
    noise: float
    spread: Tensor | float  # the weights' first variances


def suits(table: Table) -> bool:
    m, n = table.F.shape
    # Continuous labels need F^T F only once.
    work = n**3 if m > n and not table.is_binary else m * n * min(m, n)
    return work <= _MOST_WORK and is_small(table.F)


def fit(
    table: Table, prior: str, lasso: Lasso | None, max_steps: int, tol: float
) -> tuple[Belief | None, float]:
    """The best belief with the given prior, and the error of ridge regression."""
    F = table.F.to_dense().double()
    rows = Rows(F, table.targets, table.weights)
    runs = [_Run(table, F, rows, start) for start in _starts(table, rows, lasso)]
    for run in runs:
        run.advance(min(_TRIAL_STEPS, max_steps), max(_TRIAL_TOL, tol))
    gaussian, allowed = runs[0], runs[prior == "sparse" :]

    def merit(run: _Run) -> float:
        is_calm = run.change <= max(_TRIAL_TOL, tol)
        return (run.evidence if is_calm else min(run.history)) - _DECISIVE * (run is gaussian)

    # A run may lose evidence on its way to rest, and then the next one gets its turn.
    sampled: set[_Run] = set()
    while allowed := [run for run in allowed if math.isfinite(run.evidence)]:
        best = max(allowed, key=merit)
        if (
            best.is_sparse
            and best not in sampled
            and (best.change <= tol or best.steps >= _PATIENCE)
        ):
            sampled.add(best)
            if found := _over_supports(best, tol):
                return found, gaussian.error()
        if best.change <= tol or best.steps >= max_steps:
            # After a fair trial, one that is at rest will do instead, unless it is clearly worse.
            error = best.error()
            settled = [run for run in allowed if run.change <= tol and best.steps >= _PATIENCE]
            settled = [run for run in settled if not table.is_clearly_less(error, run.error())]
            return max(settled, key=merit, default=best).belief(tol), gaussian.error()
        best.advance(min(best.steps + _TRIAL_STEPS, max_steps), tol)
    return None, math.inf


def _over_supports(run: "_Run", tol: float) -> Belief | None:
    """The average over supports, with the run's prior and labels, where EP cannot be trusted."""
    chances, rows = run.inclusion.numpy(), run.solution.rows
    if not is_affordable(chances.sum(), len(chances)):
        return None
    chain = Chain(rows.F.numpy(), rows.y.numpy(), run.solution.noise, run.density, run.slab)
    support = tuple((chances > 0.5).nonzero()[0].tolist())
    overlooked = chances[list(support)] - chain.state(support).stays
    if run.change <= tol and not (overlooked > _OVERLOOKED).any():
        return None
    if (average := chain.average(support)) is None:
        return None
    arrays: dict[str, Any] = {k: torch.from_numpy(v) for k, v in average._asdict().items()}
    method = "EP and sampling with a sparse prior"
    return dataclasses.replace(run.belief(tol), **arrays, method=method, status=Status.CONVERGED)


def _starts(table: Table, rows: Rows, lasso: Lasso | None) -> list[_Start]:
    """Ridge regression's; and for the sparse prior, the LASSO's, that one, and one of low noise."""
    (m, n), unit = rows.F.shape, 1 / table.information  # from the targets' variance to the field's
    variance, noise = ridge(rows.F, rows.y, table.count)
    starts = [_Start(1.0, unit * variance, noise, unit * variance)]
    if lasso is None:
        return starts
    density, slab = lasso.as_prior(table)
    starts.append(_Start(density, slab, lasso.error / 2, unit * lasso.weights.square()))
    if 2 * m > n:
        starts.append(_Start(0.5, 2 * unit * variance, noise, unit * variance))
    if 2 * n > m:
        density = min(_FEW * m / n, 0.25)
        starts.append(_Start(density, unit / density, _LOW_NOISE, unit))
    return starts


class _Run:
    def __init__(self, table: Table, F: Tensor, rows: Rows, start: _Start) -> None:
        self.table, self.F, self.rows = table, F, rows
        self.density, self.slab, self.is_sparse = start.density, start.slab, start.density < 1
        self.noise = 1.0 if table.is_binary else start.noise
        self.guess = self.move = self.mean = F.new_zeros(F.shape[1])
        self.spread, self.pace = self.guess + start.spread, self.guess + _FASTEST
        self.steps, self.change, self.evidence = 0, math.inf, -math.inf
        self.history: deque[float] = deque(maxlen=_MEMORY)
        if table.is_binary:  # the sites exp(pulls z - precisions z^2 / 2), about a constant field
            self.precisions = torch.full_like(table.y, table.information)
            self.pulls = table.information * table.log_odds + table.information**0.5 * table.targets

    def advance(self, max_steps: int, tol: float) -> None:
        while self.steps < max_steps and self.change > tol:
            self.steps += 1
            try:
                self._step()
            except torch.linalg.LinAlgError:
                self.evidence = math.nan
            if not math.isfinite(self.evidence):
                return
            self.history.append(self.evidence)

    def _step(self) -> None:
        table, n = self.table, len(self.guess)
        if table.is_binary:
            self.rows = Rows(self.F, self.pulls / self.precisions, table.weights * self.precisions)
        else:
            signal = table.count * float(self.spread.mean())
            self.noise = max(self.noise, _LEAST_NOISE * signal)
        self.spread = self.spread.clamp(min=_LEAST_SPREAD * self.noise * n / self.rows.total)
        self.solution = found = Solution(self.rows, self.guess, self.spread, self.noise)

        before = self.mean
        self.evidence = found.log_z + self._update_weights(found)
        size = float(self.mean @ self.mean + self.variance.sum())
        moves = (self.mean - before).square().sum() + (self.mean - found.mean).square().sum()
        self.change = math.sqrt(float(moves) / size)
        if table.is_binary:
            self.evidence += self._update_labels(found) - 0.5 * math.log(self.rows.total)
            return
        self.evidence -= 0.5 * (table.count - 1) * math.log(self.noise)
        if not self.is_sparse:  # it starts at its answer
            self.change = 0.0
            return
        # MacKay's rule, which has the fixed point of EM and gets there sooner.
        noise = _tamed(found.misfit / max(table.count - 1 - found.freedom, 1e-12), self.noise)
        self.noise = max(noise, _LEAST_NOISE * signal)
        # A wide site pulls against the labels, and would overshoot if they alone grew weaker.
        self.spread = self.spread * (self.noise / found.noise)
        self.change = max(self.change, math.log(self.noise / found.noise) ** 2)

    def _update_weights(self, found: Solution) -> float:
        """New sites and prior. Returns what the true prior adds to the old sites' evidence."""
        A, B, n = found.A, found.B, len(self.guess)
        variance = self.slab / (1 + A * self.slab)  # if the weight is not zero
        mean = variance * B
        if self.is_sparse:
            self.inclusion, log_z = inclusion(A, B, self.density, self.slab)
            gained = float((log_z - _log_overlap(A, B, self.guess, self.spread)).sum())
            imagined = _VISIBLE * n / (self.table.count * self.table.information)
        else:
            self.inclusion, gained, imagined = torch.ones_like(A), 0.0, IMAGINED_VARIANCE
        self.mean = self.inclusion * mean
        self.variance = self.inclusion * (variance + (1 - self.inclusion) * mean.square())

        freedom = float(self.inclusion @ (A * variance))
        slab = _tamed((float(self.mean @ mean) + imagined) / (freedom + 1), self.slab)
        if not self.is_sparse:
            self.slab, self.spread = slab, torch.full_like(A, slab)
            return gained
        # A weight in two minds would need a site of negative variance, and even a wide one sets
        # correlated columns swinging. So only a weight that is surely there gets all of the slab.
        widest = self.inclusion**_SURENESS * self.slab + self.variance
        spread = torch.minimum(self.variance / (1 - A * self.variance).clamp(min=1e-100), widest)
        move = self.mean - found.mean
        turns_back = move * self.move < -_NEGLIGIBLE * found.variance
        pace = self.pace * torch.where(turns_back, _BRAKE, _RECOVERY)
        self.move, self.pace = move, pace.clamp(_SLOWEST, _FASTEST)
        # It is the marginal's mean and variance that are damped, and the site follows from them.
        old, new = (1 - self.pace) / (1 + A * self.spread), self.pace / (1 + A * spread)
        self.spread = (old * self.spread + new * spread) / (old + new)
        mean = found.mean + self.pace * move
        self.guess = mean + self.spread * (A * mean - B)
        # Two imagined weights, one zero and one not, keep the density inside (0, 1).
        count = max(self.table.count, _SCEPTICISM)
        total = n + 2 + (2 * n > count) * _SCEPTICISM * n / count
        self.slab, self.density = slab, (float(self.inclusion.sum()) + 1) / total
        return gained

    def _update_labels(self, found: Solution) -> float:
        """The same for binary labels. A row of weight w stands for w copies that share a site."""
        mean, variance = found.fields()
        weights, precisions = self.table.weights, self.precisions
        own = weights.clamp(max=1)
        V = variance / (1 - own * precisions * variance).clamp(min=_LEAST_PRECISION)
        omega = mean + V * own * (precisions * mean - self.pulls)
        log_z, g, dg = Logistic().log_partition_and_score(self.table.y, omega, V)
        self.chances = log_z.exp()  # of each label, had it been left out
        gaps, widths = omega - self.pulls / precisions, 1 + precisions * V
        gained = weights @ (log_z + 0.5 * (widths.log() + precisions * gaps.square() / widths))

        new = (-dg / (1 + dg * V).clamp(min=_LEAST_PRECISION)).clamp(min=_LEAST_PRECISION)
        self.pulls = torch.lerp(self.pulls, new * (omega + V * g) + g, _ROW_PACE)
        self.precisions = torch.lerp(precisions, new, _ROW_PACE)
        # The intercept may still be moving when the weights are at rest.
        moves = weights @ (omega + V * g - mean).square()
        size = weights @ (mean.square() + variance)
        self.change = max(self.change, math.sqrt(moves / size))
        return float(gained)

    def error(self) -> float:
        table = self.table
        if not math.isfinite(self.evidence):
            return math.inf
        if table.is_binary:
            return table.error_of(table.y * (2 * self.chances - 1))
        found = self.solution
        return left_out_error(found.misfit / table.count, found.freedom, table.count)

    def belief(self, tol: float) -> Belief:
        found, rows = self.solution, self.solution.rows
        return Belief(
            mean=self.mean,
            variance=self.variance,
            inclusion=self.inclusion,
            spread=found.spread,
            known=found.known(),
            centre=rows.centre,
            level=rows.level,
            level_variance=found.noise / rows.total,
            noise=0.0 if self.table.is_binary else found.noise,
            density=self.density,
            error=self.error(),
            method=f"EP with a {'sparse' if self.is_sparse else 'Gaussian'} prior",
            steps=self.steps,
            status=Status.CONVERGED if self.change <= tol else Status.MAX_STEPS,
        )


def inclusion(A: Tensor, B: Tensor, density: float, slab: float) -> tuple[Tensor, Tensor]:
    """P(x != 0) and ln Z, for the sparse prior times exp(B x - A x^2 / 2)."""
    odds = math.log(density / (1 - density)) + _log_overlap(A, B, 0.0, slab)
    return odds.sigmoid(), math.log1p(-density) - torch.nn.functional.logsigmoid(-odds)


def _log_overlap(A: Tensor, B: Tensor, mean: Tensor | float, variance: Tensor | float) -> Tensor:
    """ln E exp(B x - A x^2 / 2), for a Gaussian x."""
    width = 1 + A * variance
    return 0.5 * ((variance * B.square() + mean * (2 * B - A * mean)) / width - width.log())


def _tamed(new: float, old: float) -> float:
    return min(max(new, old / _LARGEST_CHANGE), old * _LARGEST_CHANGE)

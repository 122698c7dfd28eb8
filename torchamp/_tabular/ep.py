"""Expectation propagation: VAMP with a variance for each weight and each row."""

import dataclasses
import math
from typing import Any

import torch
from torch import Tensor

from torchamp._engine.layer import Layer
from torchamp._tabular.baselines import left_out_error
from torchamp._tabular.gaussian import Rows, Solution
from torchamp._tabular.table import Table
from torchamp.channels import Logistic

# The least precision of a binary label's site, and the least share of a variance that it leaves.
_LEAST_PRECISION = 1e-6


@dataclasses.dataclass(frozen=True, kw_only=True)
class EPState:
    # The model: a weight is N(0, slab) with the chance `density`, and otherwise 0.
    density: float
    slab: float
    noise: float  # 1 for binary labels, whose sites hold their own
    # The sites, N(x; guess, spread) and for binary labels exp(pulls z - precisions z^2 / 2).
    guess: Tensor
    spread: Tensor
    pulls: Tensor
    precisions: Tensor
    # What the last step found.
    mean: Tensor
    variance: Tensor
    inclusion: Tensor  # P(x != 0)
    gaussian: Any = None  # the `Solution` for its sites
    mismatch: float = 0.0  # of that solution's means with the true factors', relative to their size
    error: float = math.inf  # as in `Table.error_of`, on rows that are left out
    evidences: tuple[float, ...] = ()  # ln P(y), up to a constant, at each step so far
    # For the damping of each weight's site.
    move: Tensor | float = 0.0
    pace: Tensor | float = 1.0


class PlainEP(Layer[EPState]):
    """One step of expectation propagation on a `Table`. It asks nothing of F.

    Each weight's prior, and each binary label, is replaced by a Gaussian site. The posterior q is
    then Gaussian. A site is renewed so that q has the moments which the true factor would give::

        exp(B x - A x^2 / 2) ~ q(x) / site(x)         N(z; omega, V) ~ q(z) / site(z),  z = F x
        a, v = prior.denoise(A, B)                    g, dg = channel.score(y, omega, V)
        spread = v / (1 - A v)                        precision = -dg / (1 + V dg)
        guess = a + spread (A a - B)                  pull = precision (omega + V g) + g

    References:
        Minka, Expectation propagation for approximate Bayesian inference, arXiv:1301.2294.
    """

    def __init__(self, start: EPState) -> None:
        super().__init__()
        self.start = start

    def init(self, data: Table) -> EPState:
        return self.start

    def forward(self, state: EPState, data: Table) -> EPState:
        rows = data.rows
        if data.is_binary:
            rows = Rows(data.dense, state.pulls / state.precisions, data.weights * state.precisions)
        q = Solution(rows, state.guess, state.spread, state.noise)
        weights, from_weights, weights_mismatch = _match_weights(state, q)
        labels, from_labels, labels_mismatch = _match_labels(state, q, data)
        return dataclasses.replace(
            state,
            **weights,
            **labels,
            gaussian=q,
            mismatch=max(weights_mismatch, labels_mismatch),
            evidences=(*state.evidences, q.log_z + from_weights + from_labels),
        )

    def change(self, old: EPState, new: EPState, data: Table) -> Tensor:
        if not math.isfinite(sum(new.evidences[-1:])):
            return new.mean.new_tensor(math.inf)
        moved = _relative(new.mean - old.mean, new.mean, new.variance)
        change = max(math.hypot(moved, new.mismatch), math.log(new.noise / old.noise) ** 2)
        return new.mean.new_tensor(change)


def first_state(
    table: Table, density: float, slab: float, noise: float, spread: Tensor | float
) -> EPState:
    """Sites of this spread about weights of zero, and the labels' sites at a constant field."""
    zeros, information = table.y.new_zeros(table.F.shape[1]), table.information
    return EPState(
        density=density,
        slab=slab,
        noise=1.0 if table.is_binary else noise,
        guess=zeros,
        spread=zeros + spread,
        pulls=information * table.log_odds + information**0.5 * table.targets,
        precisions=torch.full_like(table.y, information),
        mean=zeros,
        variance=zeros + slab,
        inclusion=zeros + density,
    )


def _match_weights(state: EPState, q: Solution) -> tuple[dict[str, Any], float, float]:
    """The state's new fields; what the true prior adds to the sites' evidence; and the mismatch."""
    A, B = q.A, q.B
    chances, log_z = inclusion(A, B, state.density, state.slab)
    width = state.slab / (1 + A * state.slab)  # the variance of a weight that is not zero
    a, v = chances * width * B, chances * (width + (1 - chances) * (width * B).square())
    fields = {"mean": a, "variance": v, "inclusion": chances}
    if state.density == 1:  # a Gaussian prior is its own site
        return fields, 0.0, 0.0
    spread = v / (1 - A * v)
    fields |= {"spread": spread, "guess": a + spread * (A * a - B)}
    evidence = float((log_z - _log_overlap(A, B, state.guess, state.spread)).sum())
    return fields, evidence, _relative(a - q.mean, a, v)


def _match_labels(state: EPState, q: Solution, table: Table) -> tuple[dict[str, Any], float, float]:
    """The same for the labels. A row of weight w stands for w copies that share a site."""
    if not table.is_binary:  # Gaussian noise is its own site
        error = left_out_error(q.misfit / table.count, q.freedom, table.count)
        return {"error": error}, -0.5 * (table.count - 1) * math.log(q.noise), 0.0
    (mean, variance), pulls, precisions = q.fields(), state.pulls, state.precisions
    own = table.weights.clamp(max=1)
    V = variance / (1 - own * precisions * variance).clamp(min=_LEAST_PRECISION)
    omega = mean + V * own * (precisions * mean - pulls)
    log_z, g, dg = Logistic().log_partition_and_score(table.y, omega, V)
    new = (-dg / (1 + dg * V).clamp(min=_LEAST_PRECISION)).clamp(min=_LEAST_PRECISION)
    error = table.error_of(table.y * (2 * log_z.exp() - 1))
    fields = {"precisions": new, "pulls": new * (omega + V * g) + g, "error": error}

    gaps, widths = omega - pulls / precisions, 1 + precisions * V
    gained = table.weights @ (log_z + 0.5 * (widths.log() + precisions * gaps.square() / widths))
    mismatch = _relative(omega + V * g - mean, mean, variance, table.weights)
    return fields, float(gained) - 0.5 * math.log(q.rows.total), mismatch


def inclusion(A: Tensor, B: Tensor, density: float, slab: float) -> tuple[Tensor, Tensor]:
    """P(x != 0) and ln Z, for the prior times exp(B x - A x^2 / 2)."""
    present = math.log(density) + _log_overlap(A, B, 0.0, slab)
    log_z = torch.logaddexp(present, present.new_tensor(-density).log1p())
    return (present - log_z).exp(), log_z


def _log_overlap(A: Tensor, B: Tensor, mean: Tensor | float, variance: Tensor | float) -> Tensor:
    """ln E exp(B x - A x^2 / 2), for a Gaussian x."""
    width = 1 + A * variance
    return 0.5 * ((variance * B.square() + mean * (2 * B - A * mean)) / width - width.log())


def _relative(move: Tensor, mean: Tensor, variance: Tensor, weights: Tensor | float = 1) -> float:
    """The size of a move, over the root mean square of what moved."""
    return math.sqrt((weights * move.square()).sum() / (weights * (mean.square() + variance)).sum())

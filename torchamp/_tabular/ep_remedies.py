"""What expectation propagation needs on a real table: floors, damping, and learned parameters."""

from dataclasses import replace

import torch

from torchamp._tabular.baselines import IMAGINED_VARIANCE
from torchamp._tabular.ep import EPState, PlainEP
from torchamp._tabular.table import Table


class EP(PlainEP):
    """The plain step, with its remedies in order."""

    def forward(self, state: EPState, data: Table) -> EPState:
        old = _floored(state, data)
        new = super().forward(old, data)
        if data.is_binary:
            new = _labels_damped(old, new)
        if new.density < 1:
            new = _weights_damped(old, _narrowed(new))
        new = _prior_learned(new, data)
        return new if data.is_binary else _noise_learned(new, data)


# The least noise, over the signal summed over the rows; and the least spread of a site, over the
# variance that its column alone would leave.
_LEAST_NOISE, _LEAST_SPREAD = 1e-13, 1e-7


def _floored(state: EPState, table: Table) -> EPState:
    """Keep the factorisation accurate."""
    noise = state.noise if table.is_binary else max(state.noise, least_noise(state, table))
    alone = noise * len(state.spread) / float(table.weights @ state.precisions)
    return replace(state, noise=noise, spread=state.spread.clamp(min=_LEAST_SPREAD * alone))


def least_noise(state: EPState, table: Table) -> float:
    return _LEAST_NOISE * table.count * float(state.spread.mean())


SURENESS = 8  # the power of a weight's inclusion that limits the spread of its site


def _narrowed(state: EPState) -> EPState:
    """Let only a weight that is surely there have a site as wide as the slab.

    One in two minds would need a negative spread, and even a wide one sets correlated columns
    swinging.
    """
    widest = state.inclusion**SURENESS * state.slab + state.variance
    return replace(state, spread=state.spread.where(state.spread >= 0, widest).minimum(widest))


# The share of its move that a site takes. It falls when the move turns back, and recovers slowly.
_FASTEST, _SLOWEST, _BRAKE, _RECOVERY = 0.7, 0.02, 0.5, 1.2
_NEGLIGIBLE = 1e-14  # a squared move over the variance, below which its sign is rounding error
_LABELS_PACE = 0.8  # their likelihood is log-concave, so one pace serves


def _weights_damped(old: EPState, new: EPState) -> EPState:
    """Damp each marginal's mean and variance at its own pace. The site follows from them."""
    q = new.gaussian
    move = new.mean - q.mean
    turns_back = move * old.move < -_NEGLIGIBLE * q.variance
    pace = (old.pace * torch.where(turns_back, _BRAKE, _RECOVERY)).clamp(_SLOWEST, _FASTEST)
    kept, taken = (1 - pace) / (1 + q.A * old.spread), pace / (1 + q.A * new.spread)
    mean, spread = q.mean + pace * move, (kept * old.spread + taken * new.spread) / (kept + taken)
    return replace(
        new, guess=mean + spread * (q.A * mean - q.B), spread=spread, move=move, pace=pace
    )


def _labels_damped(old: EPState, new: EPState) -> EPState:
    pulls = old.pulls.lerp(new.pulls, _LABELS_PACE)
    return replace(new, pulls=pulls, precisions=old.precisions.lerp(new.precisions, _LABELS_PACE))


# The slab has one imagined weight of this many squared standard errors, so that a column is not
# "included" with a weight that no one could tell from zero.
VISIBLE = 10.0
# Imagined zero weights over N / M, unless the table is tall: few rows vouch for few weights.
_SCEPTICISM = 10.0
_LARGEST_CHANGE = 4.0  # of the slab or the noise in one step, as a factor


def _prior_learned(state: EPState, table: Table) -> EPState:
    """MacKay's rule, slab = |x|^2 / (the weights that the data fix), which outruns that of EM."""
    q, n, is_sparse = state.gaussian, len(state.mean), state.density < 1
    width = state.slab / (1 + q.A * state.slab)
    squares, freedom = float(state.mean @ (width * q.B)), float(state.inclusion @ (q.A * width))
    imagined = VISIBLE * n / (table.count * table.information) if is_sparse else IMAGINED_VARIANCE
    slab = tamed((squares + imagined) / (freedom + 1), state.slab)
    if not is_sparse:
        return replace(state, slab=slab, spread=torch.full_like(q.A, slab))
    # Two imagined weights, one zero and one not, keep the density inside (0, 1).
    total = n + 2 + imagined_zeros(table)
    return replace(state, slab=slab, density=(float(state.inclusion.sum()) + 1) / total)


def imagined_zeros(table: Table) -> float:
    n, count = table.F.shape[1], max(table.count, _SCEPTICISM)
    return (2 * n > count) * _SCEPTICISM * n / count


def _noise_learned(state: EPState, table: Table) -> EPState:
    """The same rule: noise = |y - F x|^2 / (the rows that the weights leave free)."""
    q = state.gaussian
    noise = tamed(q.misfit / max(table.count - 1 - q.freedom, 1e-12), q.noise)
    noise = max(noise, least_noise(state, table))
    # A wide site pulls against the labels, and would overshoot if they alone grew weaker.
    return replace(
        state, noise=noise, spread=state.spread * (noise / q.noise if state.density < 1 else 1)
    )


def tamed(new: float, old: float) -> float:
    return min(max(new, old / _LARGEST_CHANGE), old * _LARGEST_CHANGE)

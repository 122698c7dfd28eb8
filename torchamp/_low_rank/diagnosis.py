"""Reasons to doubt where AMP ended on a spiked model: the data must be such as the model draws."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from torchamp._low_rank.beliefs import Belief
from torchamp._low_rank.mirrors import is_undecided
from torchamp._low_rank.model import LowRankModel
from torchamp._low_rank.observations import Observations
from torchamp._low_rank.residuals import Residuals, rests_on_one_row

# How far the data may support an estimate less, or more, than the model says they should.
_SURPRISE = 1.5
# The signal's amplitude may be off by this share, and by so many standard errors.
_AMPLITUDE, _DEVIATIONS = 0.1, 4.5
# In the total score, for each component. It covers an estimate made of a few rows, or of none.
_SLACK = 30

_EM = "ta.EM(ta.LowRankAMP(model))"
_DISAGREES = (
    "The estimate does not agree with the model. Check the noise and the prior's scale, and "
    f"subtract any mean that the model does not have; or let {_EM} learn them."
)
_UNEVEN = (
    "Some rows or columns of Y are far louder than the rest, or it has outliers, and either can "
    f"pass for a spike. Let {_EM} learn the noise of each."
)
_STRUCTURED = (
    "Beside the estimate, Y is not white noise. Its noise may be correlated, or it may need a "
    f"higher rank. If it is in other units than the prior, or has a mean, use {_EM}."
)
_MIRRORED = (
    "The estimate's mirror image is about as likely, since the prior is nearly symmetric. "
    "Trust it only up to its sign."
)


def doubts(
    model: LowRankModel, seen: Observations, beliefs: Sequence[Belief], may_be_mirrored: bool
) -> dict[str, Tensor]:
    units, moments = model._units, [belief.moments() for belief in beliefs]
    signals, variances, spikes = [], [], []
    for side, (prior, (mean, variance)) in enumerate(zip(model.priors, moments, strict=True)):
        signal, variance = seen.entering(side, model._signal(prior, mean), variance)
        signals.append(signal)
        variances.append(variance)
        spikes.append(rests_on_one_row(prior, units.columns(mean)))
    residuals = Residuals(seen, signals, variances)
    found = {
        _DISAGREES: _is_surprising(model, beliefs[-1], *moments[-1])
        | _has_another_amplitude(beliefs, moments, seen.bending(signals), model.order),
        _UNEVEN: residuals.is_uneven() | torch.stack(spikes).any(0),
        _STRUCTURED: residuals.has_structure(),
    }
    return found | {_MIRRORED: is_undecided(beliefs)} if may_be_mirrored else found


def _is_surprising(model: LowRankModel, belief: Belief, mean: Tensor, variance: Tensor) -> Tensor:
    """Under the model, E[a . B] = tr(A E[a a^T + v]), and E[a a^T + v] is the prior's own."""
    units, a = model._units, model._signal(belief.prior, mean)
    scores, claims = belief.scores(mean, variance)
    n, claimed, support = scores.shape[-1], claims.mean(-1), (scores + claims).mean(-1)
    # A sparse teacher's own norm strays far from its mean.
    powers = units.columns(units.diagonal(units.outer(a) + variance)).mean(-1)
    chance = 6 * powers.std(-1) / math.sqrt(n)
    slack = _SLACK * units.k / n + 6 * (claimed / n).sqrt()
    return (
        (support > _SURPRISE * claimed + slack)
        | (claimed > _SURPRISE * support + slack)
        | (powers.mean(-1) > _SURPRISE * units.size(model.second_moments(a)[-1]) + chance)
    )


def _has_another_amplitude(
    beliefs: Sequence[Belief], moments: Sequence[tuple[Tensor, Tensor]], bending: Tensor, order: int
) -> Tensor:
    """Rao's score test. The signal's amplitude is the product of its factors', so errors add."""
    shift, error, slack = [], [], []
    for belief, (mean, variance) in zip(beliefs, moments, strict=True):
        scores = belief.scores(mean, variance)[0]
        information = 1 + scores.shape[-1] * scores.var(-1)
        shift.append(scores.sum(-1) / information)
        error.append(1 / information)
        slack.append(_SLACK * belief.units.k / information)
    misfit, squared_error, least = (torch.stack(part).sum(0) for part in (shift, error, slack))
    # Each pair of an entry's indices correlates two scores, and is never equal, which loses 1 / N.
    pairs = math.comb(order, 2)
    chance = _DEVIATIONS * (pairs * squared_error).sqrt() + least + pairs / scores.shape[-1]
    return misfit.abs() > torch.maximum(chance, _AMPLITUDE + bending)

"""Safeguards for the search for a sparse teacher, which has too few weights to be typical.

Near the estimate 0, an even channel reveals little but the teacher's norm. If that differs by
chance from the prior's, A = -alpha mean(dg) reacts to the gap, and the posterior's norm to A, with
a gain of about alpha Var(x^2) / (2 rho^2). For a sparse prior this is far above 1, so the variance
collapses before the teacher is found. State evolution, where the gap is 0, does not see it. So the
norm is kept to what the labels allow, and a run that loses its way all the same starts again.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchamp._core.arguments import constant
from torchamp._core.tracing import may_ask
from torchamp._core.units import Units, squared_modulus
from torchamp._engine.step import Step
from torchamp._glm.model import GLM
from torchamp._glm.state import Search, error_of
from torchamp._remedies.restarted import Restarted
from torchamp.channels import Channel
from torchamp.priors import Discrete, Prior

# E x^4 / (E x^2)^2, which is 3 for a Gaussian, from which a prior needs the safeguards.
_HEAVY_TAILED = 4.5
# The teacher's E x^2 is looked for among these multiples of the prior's.
_MULTIPLES = tuple(2 ** (i / 6) for i in range(-18, 19))
# Those within this much log likelihood of the best are plausible: three standard errors,
_PLAUSIBLE = 4.5
# and so is anything within this factor of it.
_LATITUDE = 1.2
# The search is over once the error per weight is below this share of E x^2.
_FOUND = 0.02
_BISECTIONS = 7
# An estimate is lost if it claims an error below the first share of E x^2, with the second misfit,
_SURE, _CONTRADICTED = 0.1, 30.0
# or if it has found nothing, and has swung back so often that its damping has risen to this,
_RESTLESS = 0.65
# or has travelled this far. Under state evolution the squared updates add up to E x^2 at most.
_FARTHEST = 5.0
_MOST_RESTARTS = 20
# The overlap that a new start claims, as a share of the prior's variance. Smaller ones fall
# back to where the last search stuck.
_PUSH = 0.2


@torch.no_grad()
def begin(model: GLM, y: Tensor, scale: Tensor, rho: Tensor, dtype: torch.dtype) -> Search | None:
    """None for a model that needs no safeguards. `dtype` is that of the fields."""
    channel = model.channel
    if channel.k > 1 or model.prior.is_penalty:
        return None
    # Under any discrete labels, atoms too may be pinned before they are right.
    may_pin = model.has_classes and isinstance(model.prior, Discrete)
    if not (may_pin or channel.is_sign_symmetric()):
        return None
    if type(channel).log_partition is Channel.log_partition or not _is_heavy_tailed(model.prior):
        return None
    zero = torch.zeros_like(y, dtype=dtype)
    norms = rho * constant(_MULTIPLES, rho)
    evidence = torch.stack(
        [channel.log_partition(y, zero, (scale * norm)[..., None]).sum(-1) for norm in norms], -1
    )
    most, index = evidence.max(-1, keepdim=True)
    is_plausible, best = evidence >= most - _PLAUSIBLE, norms.take(index)
    lowest = torch.where(is_plausible, norms, best / _LATITUDE).amin(-1, keepdim=True)
    highest = torch.where(is_plausible, norms, best * _LATITUDE).amax(-1, keepdim=True)
    return Search(
        lowest=torch.where(is_plausible[..., :1], 0, lowest),
        highest=torch.where(is_plausible[..., -1:], math.inf, highest),
        restarts=torch.zeros_like(best),
        travelled=torch.zeros_like(best),
    )


def _is_heavy_tailed(prior: Prior) -> bool:
    """E x^2 falls with A at the rate Var(x^2) / 2, or Var(|x|^2) if complex."""
    rho = prior.second_moment()
    A, B = 1e-6 / rho, torch.zeros(prior._whole_size(1), dtype=rho.dtype, device=rho.device)
    fall = 1 - float(_norm(*prior.denoise(A, B + 0j if prior.complex_valued else B)) / rho)
    return 1 + 2 * fall / 1e-6 > _HEAVY_TAILED


def _norm(mean: Tensor, variance: Tensor) -> Tensor:
    return (squared_modulus(mean) + variance).mean(-1, keepdim=True)


def denoise_within_bounds(prior: Prior, state: Any) -> tuple[Tensor, Tensor]:
    """The posterior, with A shifted if need be to keep its norm plausible.

    The shift is the Lagrange multiplier of that constraint, and is found by bisection.
    """
    A, B, search, rho, error = state.A, state.B, state._search, state._rho, error_of(state, Units())
    mean, variance = prior.denoise(A, B)
    norm = _norm(mean, variance)
    target = norm.clamp(search.lowest, search.highest)
    is_off = (target != norm) & (error[..., None] > _FOUND * rho)
    if may_ask(is_off) and not is_off.any():
        return mean, variance

    typical = A.mean(-1, keepdim=True)
    low = torch.where(norm > target, 0, -typical)
    high = torch.where(norm > target, 3 * typical + 2 / rho, 0)
    above, below = (norm - target).abs(), -(norm - target).abs()  # exact at the end that is 0
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        excess = _norm(*prior.denoise((A + middle).clamp(min=0), B)) - target
        low, above = middle.where(excess > 0, low), excess.where(excess > 0, above)
        high, below = high.where(excess > 0, middle), below.where(excess > 0, excess)
    # Interpolated, since a shift that moved in jumps would never let a run come to rest.
    shift = torch.lerp(low, high, above / torch.where(above > below, above - below, 1))
    return prior.denoise((A + is_off * shift).clamp(min=0), B)


class Searching(Restarted):
    """Up to `_MOST_RESTARTS` new starts, each in another direction.

    Args:
        adapts: whether the run chooses its own damping, which then shows how restless it is.
        started_at: gives a state the messages that come before a first step from its estimate.
    """

    def __init__(
        self, inner: Step[Any], prior: Prior, adapts: bool, started_at: Callable[[Any, Any], Any]
    ) -> None:
        super().__init__(inner)
        self.prior, self.adapts, self.started_at = prior, adapts, started_at

    def tracked(self, state: Any) -> Any:
        length = squared_modulus(state._update).mean(-1, keepdim=True)
        length = (length / _norm(state.mean, state.variance)).detach().clamp(max=1)
        search = dataclasses.replace(state._search, travelled=state._search.travelled + length)
        return dataclasses.replace(state, _search=search)

    def is_lost(self, state: Any) -> Tensor:
        is_restless = (state._damping > _RESTLESS) & self.adapts
        wanders = is_restless | (state._search.travelled[..., 0] > _FARTHEST)
        is_sure = error_of(state, Units()) < _SURE * state._rho
        lost = torch.where(is_sure, state._fit.misfit > _CONTRADICTED, wanders)
        return lost & (state._search.restarts[..., 0] < _MOST_RESTARTS)

    def afresh(self, state: Any, data: Any) -> Any:
        old = state._search
        mean, variance = _new_start(self.prior, old, state.mean)
        search = dataclasses.replace(old, restarts=old.restarts + 1, travelled=0 * old.travelled)
        fresh = dataclasses.replace(
            state,
            mean=mean,
            variance=variance.expand_as(state.variance),
            A=torch.zeros_like(state.A),
            _update=torch.zeros_like(mean),
            _damping=torch.zeros_like(state._damping),
            _search=search,
        )
        return self.started_at(fresh, data)


def _new_start(prior: Prior, search: Search, like: Tensor) -> tuple[Tensor, Tensor]:
    """A mean and a variance, (*batch, 1), near the prior's. Each restart has its own direction."""
    mean, variance = prior.mean_and_variance(search.restarts)
    # The phases of a chirp serve as noise, since a step may not draw random numbers.
    places = torch.arange(1, like.shape[-1] + 1, dtype=torch.float64, device=like.device)
    phases = places.square() * (search.restarts.double() + 2).log()
    noise = (1j * phases).exp() if like.is_complex() else math.sqrt(2) * phases.sin()
    start = mean + (_PUSH * variance).sqrt() * noise.to(like.dtype)
    return start, ((1 - _PUSH) * variance).expand_as(search.restarts)

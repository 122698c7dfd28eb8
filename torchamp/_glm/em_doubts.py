"""Whether EM has put down to noise what another model would explain.

EM climbs to the nearest maximum, in the parameters that it may move, and "it is all noise" is often
one. The signal then still shows in AMP's messages, so rival models are scored on those.
"""

import itertools
import math
from typing import cast

import torch
from torch import Tensor

from torchamp._core.units import squared_modulus
from torchamp._engine.learnable import with_values
from torchamp._glm import em_newton
from torchamp._glm.data import GLMData
from torchamp._glm.model import GLM
from torchamp._glm.state import GLMState
from torchamp.operators._intake import as_operator
from torchamp.priors import ComplexGaussBernoulli, GaussBernoulli

# A rival must gain this much log evidence. By chance one in about exp(this) would.
_DECISIVE = 10.0
# It must also find this many times the estimate's power, or it differs only in detail.
_MORE_SIGNAL = 2.0
# The rival priors: their densities fall by this factor down to one weight,
_DENSITY_STEP = 5.0
# and their variances are these multiples of a message's own.
_STRENGTHS = (0.1, 0.3, 1.0, 3.0, 10.0, 30.0, 300.0)
# The rival channels hand these shares of their noise over to the field.
_SHARES = (0.5, 0.9, 0.99)


def doubts(model: GLM, state: GLMState, data: GLMData, learns_noise: bool) -> dict[str, Tensor]:
    if model.prior.is_penalty or model.unit_count > 1:
        return {}
    is_missed = _has_better_prior(model, state)
    if learns_noise:
        is_missed = is_missed | _has_signal_in_noise(model, state, data)
    return {
        "EM has put down to noise a signal that the labels clearly hold. Let it learn the prior's "
        "scale, as it does for GaussBernoulli, or start it from a sparser prior and less "
        "noise.": is_missed
    }


def _has_better_prior(model: GLM, state: GLMState) -> Tensor:
    A, B = state.A.double(), state.B.to(model._weight_type(torch.float64))
    typical, found = A.mean(-1, keepdim=True), squared_modulus(state.mean).mean(-1)
    # No rival finds more than B / A itself.
    has_room = squared_modulus(B / typical).mean(-1) > _MORE_SIGNAL * found
    if not (em_newton.serves(model.prior) and has_room.any()):
        return torch.zeros_like(has_room)
    own, most = model.prior.log_partition(A, B).sum(-1), found
    family = ComplexGaussBernoulli if model.complex_valued else GaussBernoulli
    steps = range(1 + math.ceil(math.log(B.shape[-1], _DENSITY_STEP)))
    for step, strength in itertools.product(steps, _STRENGTHS):
        # In units of the messages' deviation, which differs between members. ln Z has no unit.
        rival, seen = (
            family(_DENSITY_STEP**-step, variance=strength),
            (A / typical, B / typical.sqrt()),
        )
        wins = has_room & (rival.log_partition(*seen).sum(-1) > own + _DECISIVE)
        if wins.any():
            power = (squared_modulus(rival.denoise(*seen)[0]) / typical).mean(-1)
            most = torch.where(wins, torch.maximum(most, power), most)
    # The model is the whole batch's, and is not wrong for losing a faint member in the noise.
    return (most > _MORE_SIGNAL * found) & (most.sum() > _MORE_SIGNAL * found.sum())


def _has_signal_in_noise(model: GLM, state: GLMState, data: GLMData) -> Tensor:
    """Near 0 an even channel sends the prior nothing, but its labels are not shaped like noise."""
    channel, y, omega, V = model.channel, data.y, state.omega, state.V
    noise, own = cast(float, channel.noise), channel.log_partition(y, omega, V)
    gains = [
        with_values(channel, {"noise": (1 - share) * noise}).log_partition(
            y, omega, V + share * noise
        )
        - own
        for share in _SHARES
    ]
    (gain,) = as_operator(data.F)._summed(torch.stack(gains).sum(-1))
    return (gain.amax(0) > _DECISIVE) & (noise > state._rho * state._scale)

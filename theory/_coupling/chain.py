"""State evolution by block. With W the weights of the design, a step is

    V_r  = sum_c W_rc mse(mh_c)
    mh_c = sum_r alpha_r W_rc E g^2(V_r)

where both functions are those of the uncoupled model. A state is t = ln mh, (..., L).
"""

import copy
import functools
import math
from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np

from theory._core.channel_side import ChannelSide
from theory._core.flow import settle
from theory._core.prior_side import PriorSide

# An error below this share of E x^2 is taken as this, which keeps E g^2 finite.
_LEAST_ERROR = 1e-100
_TABLE_SPACING = 0.01
_STEPS_BETWEEN_LOOKS = 10
# The move in ln mh below which a run has come to rest: on the tables, and to all digits.
_STILL, _SETTLED = 1e-7, 1e-11


class Run(NamedTuple):
    t: np.ndarray
    has_arrived: np.ndarray


class Chain:
    """The two halves of a step, for any design. Designs may differ along the leading axes."""

    def __init__(self, prior: PriorSide, channel: ChannelSide) -> None:
        self.prior, self.channel, self.rho = prior, channel, prior.rho
        self.uninformed, self.informed = prior.log_precisions[[0, -1]].tolist()
        self._least_V = _LEAST_ERROR * self.rho
        self._log_error: Callable[[np.ndarray], np.ndarray] = lambda t: prior(np.exp(t)).log_mse
        self._log_fisher: Callable[[np.ndarray], np.ndarray] = lambda log_V: (
            channel(self.rho - np.exp(log_V), log_V).log_fisher
        )

    @functools.cached_property
    def rough(self) -> Self:
        """The same to five digits and many times faster, by straight lines between values."""
        t = np.arange(self.uninformed, self.informed + _TABLE_SPACING, _TABLE_SPACING)
        log_V = np.arange(math.log(self.rho), math.log(self._least_V) - 1, -_TABLE_SPACING)[::-1]
        other = copy.copy(self)
        errors, fishers = self._log_error(t), self._log_fisher(log_V)
        other._log_error = lambda at: np.interp(at, t, errors)
        other._log_fisher = lambda at: np.interp(at, log_V, fishers)
        return other

    def resolving(self, share: float) -> Self:
        """As AMP runs it when rounding keeps V above this share of E x^2."""
        other = copy.copy(self)
        other._least_V = max(share * self.rho, self._least_V)
        return other

    def errors(self, t: np.ndarray) -> np.ndarray:
        return np.exp(self._log_error(t))

    def after(self, errors: np.ndarray, weights: np.ndarray, alphas: np.ndarray) -> np.ndarray:
        """The state that one step from these errors leads to."""
        pulls = alphas * np.exp(self._log_fisher(self._log_V(errors, weights)))
        mh = _times(pulls, weights)
        return np.minimum(np.log(np.maximum(mh, math.exp(self.uninformed))), self.informed)

    def step(self, t: np.ndarray, weights: np.ndarray, alphas: np.ndarray) -> np.ndarray:
        return self.after(self.errors(t), weights, alphas)

    def run(
        self,
        start: np.ndarray | float,
        weights: np.ndarray,
        alphas: np.ndarray,
        steps: int,
        has_arrived: Callable[[np.ndarray], np.ndarray] | None = None,
    ) -> Run:
        """Each row of `alphas` until it rests, or its errors have arrived, or for `steps`."""
        t = np.array(np.broadcast_to(start, alphas.shape))
        arrived, rows = np.zeros(len(t), dtype=bool), np.arange(len(t))
        while steps > 0 and len(rows):
            own, design = t[rows], (weights if weights.ndim == 2 else weights[rows], alphas[rows])
            for _ in range(min(steps, _STEPS_BETWEEN_LOOKS)):
                before, own = own, self.step(own, *design)
            t[rows], steps = own, steps - _STEPS_BETWEEN_LOOKS
            if has_arrived is not None:
                arrived[rows] = has_arrived(self.errors(own))
            rows = rows[~arrived[rows] & (np.abs(own - before).max(-1) > _STILL)]
        return Run(t, arrived)

    def settled(self, t: np.ndarray, weights: np.ndarray, alphas: np.ndarray) -> np.ndarray:
        """The fixed points that these nearby states lead to."""

        def advance(states: np.ndarray, rows: np.ndarray) -> np.ndarray:
            return self.step(states, weights, alphas[rows])

        return advance(settle(advance, t, lambda _: 2.0, _SETTLED)[0], np.arange(len(t)))

    def free_entropy(self, t: np.ndarray, weights: np.ndarray, alphas: np.ndarray) -> np.ndarray:
        """The mean over blocks of mh mse / 2 - information + alpha Phi_out."""
        mh = np.exp(t)
        _, log_mse, information = self.prior(mh)
        log_V = self._log_V(np.exp(log_mse), weights)
        phi = self.channel(self.rho - np.exp(log_V), log_V).phi
        return (0.5 * mh * np.exp(log_mse) - information + alphas * phi).mean(-1)

    def _log_V(self, errors: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return np.log(np.maximum(_times(errors, weights.mT), self._least_V))


def _times(vectors: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    return vectors @ matrix if matrix.ndim == 2 else (vectors[..., None, :] @ matrix)[..., 0, :]

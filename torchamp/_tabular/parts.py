"""The priors and channels that AMP gives to a table, each with its own rule for EM.

Their rules add weak hyperpriors, and their channels an intercept and weights for the rows.
"""

import math

import torch
from torch import Tensor

from torchamp._core.arguments import Parameter, as_parameter, constant
from torchamp._core.ranges import REAL
from torchamp._tabular.baselines import IMAGINED_VARIANCE
from torchamp.channels import Logistic, Softmax
from torchamp.channels._evidence import Evidence
from torchamp.priors import GaussBernoulli, Gaussian

LEVEL_VARIANCE = 25.0  # of the hyperprior of each class's level
# The levels and the logarithm of the gain take this share of Newton's step, since the weights
# answer to the same misfit; and they move by at most this much.
_PACE, _LONGEST_STEP = 0.5, 0.6


class _Steadied:
    """Adds weak hyperpriors to EM, as imagined weights.

    Without them, separable classes would drive the variance up for ever, and pure noise down.
    """

    def _em_terms(self, name: str, A: Tensor, B: Tensor) -> tuple[Tensor, Tensor]:
        above, below = super()._em_terms(name, A, B)  # type: ignore[misc]
        value, count = (0.5, 2) if name == "density" else (IMAGINED_VARIANCE, 1)
        return above + value * count / B.shape[-1], below + count / B.shape[-1]


class _Sparse(_Steadied, GaussBernoulli):
    pass


class _Dense(_Steadied, Gaussian):
    pass


class _WithIntercept(Logistic):
    parameter_ranges = {"mean": REAL}
    _em_closed_forms = ("mean",)
    _copies: Tensor | None = None  # of each row

    def __init__(self, mean: Parameter, copies: Tensor) -> None:
        super().__init__()
        self.mean = as_parameter("mean", mean)
        self._copies = None if (copies == 1).all() else copies

    def _evidence(self, y: Tensor, omega: Tensor, V: Tensor) -> Evidence:
        log_z, g, dg = super()._evidence(y, omega + constant(self.mean, omega), V)
        # Before the first step, a layer may also try the channel on labels of its own.
        if self._copies is None or g.shape != self._copies.shape:
            return Evidence(log_z, g, dg)
        # The Gaussian that stands for the label is taken w times: w / (1 - (w - 1) V dg).
        copies = self._copies.to(g)
        gain = copies / (1 - (copies - 1) * V * dg)
        return Evidence(copies * log_z, gain * g, gain * dg)

    def _em_terms(self, name: str, y: Tensor, omega: Tensor, V: Tensor) -> tuple[Tensor, Tensor]:
        """A step of Newton's method."""
        g, dg = self.score(y, omega, V)
        return g - constant(self.mean, omega) * dg, -dg


class _Rows(GaussBernoulli):
    """A feature's weights are all zero, or with probability `density` all N(0, variance)."""

    def posterior(self, A: Tensor, B: Tensor) -> tuple[Tensor, ...]:
        """ln Z; the chance that a feature matters; and if it does, its mean and covariance."""
        density, variance = constant(self.density, B), constant(self.variance, B)
        system = torch.eye(B.shape[-1], dtype=B.dtype, device=B.device) + variance * A
        covariance = variance * torch.linalg.inv_ex(system).inverse
        mean = B @ covariance
        present = density.log() + 0.5 * ((B * mean).sum(-1) - system.logdet())
        log_z = torch.logaddexp(present, torch.log1p(-density))
        return log_z, (present - log_z).exp(), mean, covariance

    def denoise_coupled(self, A: Tensor, B: Tensor) -> tuple[Tensor, ...]:
        log_z, chance, mean, covariance = self.posterior(A, B)
        doubt = (1 - chance)[:, None, None] * mean[:, :, None] * mean[:, None]
        return log_z, chance[:, None] * mean, chance[:, None, None] * (covariance + doubt)

    def _check_units(self, k: int) -> None:
        """Any number will do."""

    def _em_terms(self, name: str, A: Tensor, B: Tensor) -> tuple[Tensor, Tensor]:
        """For the density. Two imagined features, one of each kind, keep it inside (0, 1)."""
        chance = self.posterior(A[0], B)[1]
        return chance + 1 / len(B), torch.ones_like(chance) + 2 / len(B)


class _Readout(Softmax):
    """The softmax of gain z + sqrt(1 + gain^2) levels. `readout` holds ln gain, and the levels.

    EM learns the gain and not the prior's variance. They are one and the same, but where classes
    hardly overlap, the variance would creep up with the weights for thousands of steps.
    """

    parameter_ranges = {"readout": REAL}
    _em_closed_forms = ("readout",)

    def __init__(self, intercepts: Tensor, copies: Tensor) -> None:
        super().__init__(len(intercepts))
        self.readout, self._copies = (0.0, *(intercepts / math.sqrt(2)).tolist()), copies

    def _gain(self, like: Tensor) -> Tensor:
        return constant(self.readout, like)[0].exp()

    def _once(self, y: Tensor, omega: Tensor, V: Tensor) -> Evidence:
        shifted = omega + constant(self.readout, omega)[1:] * (1 + self._gain(omega) ** -2).sqrt()
        found = super()._evidence(y, shifted.float(), V)  # whose rule is ample for a table
        return Evidence(*(part.to(omega) for part in found))

    def _evidence(self, y: Tensor, omega: Tensor, V: Tensor, tails: bool = True) -> Evidence:
        log_z, g, dg = found = self._once(y, omega, V)
        # Before the first step, a layer may also try the channel on labels of its own.
        if log_z.shape != self._copies.shape or (self._copies == 1).all():
            return found
        # The Gaussian that stands for the label is taken w times: w (1 - (w - 1) dg V)^-1.
        copies, identity = self._copies.to(g), torch.eye(self.k, dtype=g.dtype, device=g.device)
        factor = copies[:, None, None] * torch.linalg.inv(
            identity - (copies - 1)[:, None, None] * dg @ V
        )
        return Evidence(copies * log_z, (factor @ g[..., None])[..., 0], factor @ dg)

    def _em_terms(self, name: str, y: Tensor, omega: Tensor, V: Tensor) -> tuple[Tensor, Tensor]:
        """A step of Newton's method for each of the two, under weak hyperpriors."""
        (_, g, dg), old, gain = self._once(y, omega, V), constant(self.readout, V), self._gain(V)
        copies, unit = self._copies.to(g), (1 + gain**-2).sqrt()  # from a level to a field
        identity = torch.eye(self.k, dtype=g.dtype, device=g.device)
        bend = identity / LEVEL_VARIANCE - unit**2 * torch.tensordot(copies, dg, 1)
        shift = torch.linalg.solve(bend, unit * copies @ g - old[1:] / LEVEL_VARIANCE)
        spreading = self._deviations(V).square() * (g.square() + dg.diagonal(dim1=-2, dim2=-1))
        scores = (g * (omega + old[1:] / unit) + spreading).sum(-1)  # d ln Z / d ln gain
        imagined = IMAGINED_VARIANCE / gain**2  # one weight of that size
        rise = (copies @ scores + imagined - 1) / (copies @ scores.square() + 2 * imagined + 1)
        moves = (_PACE * torch.cat([rise[None], shift])).clamp(-_LONGEST_STEP, _LONGEST_STEP)
        return (old + moves)[:, None], torch.ones_like(old)[:, None]

"""One hidden unit, on inputs with a covariance, or in clusters.

Whatever the covariance, the labels act as a Gaussian observation of x with precision mh times it.
So only the prior's half of the white theory changes. Clusters shift the field, each by an amount
that is learned from a vanishing share of the samples, and so change only the channel's half.
"""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from scipy.interpolate import make_interp_spline
from scipy.optimize import brentq
from torch import Tensor

from theory._core.arguments import as_overlap, float64
from theory._core.field_pairs import FieldPairs
from theory._core.inputs import Modes, modes_of, offsets_of
from theory._core.label_averages import LabelAverages
from theory._core.landscape import Landscape, Mixture, Points
from theory._core.prior_side import NUDGE, Denoised, PriorSide
from theory._scalar.landscape import ScalarLandscape, prior_side
from theory._scalar.vamp import vamp_steps
from torchamp import GLM, inputs, priors
from torchamp.channels import Channel

_SPACING, _MARGIN = 0.1, 36.0  # of a table in ln(mh), and how far it reaches beyond the spectrum
_LEAST_DOUBT = 1e-7  # the variance of a label
_TINY = 1e-100  # stands for a variance of zero


def structured_landscape(model: GLM, teacher: np.ndarray | None) -> Landscape:
    law, is_gaussian = model.inputs, isinstance(model.prior, priors.Gaussian)
    if not isinstance(law, inputs.Gaussian):
        raise NotImplementedError(
            f"With {law}, the student lacks the teacher's features, so no learner has its model. "
            "The theory of these inputs is convex_student."
        )
    is_generic = law.is_rotated or law.spectrum.min() == law.spectrum.max()
    is_plain = not isinstance(model.prior, priors.Sections) and law.spectrum.min() > 0
    if model.unit_count > 1 or not (is_gaussian or (is_generic and is_plain)):
        raise NotImplementedError(
            f"For {law}, the theory needs one hidden unit. It also needs Gaussian weights, unless "
            "the eigenvectors are random, as with spectrum=, and no eigenvalue is zero."
        )
    side = (_GaussianSide if is_gaussian else _RotatedSide)(
        prior_side(model.prior), modes_of(model)
    )
    if not isinstance(law, inputs.Clusters):
        return _StructuredLandscape(model, side)
    if model.channel.is_sign_symmetric():
        raise NotImplementedError(
            f"{model.channel} hides the sign of each cluster's shift, which this theory needs."
        )
    offsets = offsets_of(model, teacher)
    members = [
        _StructuredLandscape(
            model, side, _ShiftedAverages(model.channel, shifts, offsets.probs, side.rho)
        )
        for shifts in offsets.shifts
    ]
    return members[0] if len(members) == 1 else Mixture(offsets.weights, members)


class _FieldSide(PriorSide):
    """The overlap and the error are those of a field. `weights` has those of the weights."""

    def __init__(self, weights: PriorSide, modes: Modes) -> None:
        self.weights, self.values, self.is_discrete = weights, modes.values, weights.is_discrete
        self.rho, self.variance = modes.rho, weights.variance * modes.values.mean()
        self.mean = math.sqrt(max(self.rho - self.variance, 0)) if weights.mean else 0.0

    def weight_error(self, mh: np.ndarray) -> np.ndarray:
        return np.exp(self.weights(mh).log_mse)

    def place_of(self, mh: float, A: float) -> float:
        """The argument that stands for these precisions: of the labels, and at the prior."""
        return A


class _GaussianSide(_FieldSide):
    """Each mode is a problem of its own, and mh is that of the labels."""

    def centred(self, mh: np.ndarray) -> Denoised:
        gains, variances = self._gains(mh), self.weights.variance * self.values
        learned = (variances * gains / (1 + gains)).mean(-1)
        error = (variances / (1 + gains)).mean(-1)
        return Denoised(learned, np.log(error), 0.5 * np.log1p(gains).mean(-1))

    def weight_error(self, mh: np.ndarray) -> np.ndarray:
        return self.weights.variance * (1 / (1 + self._gains(mh))).mean(-1)

    def place_of(self, mh: float, A: float) -> float:
        return mh

    def _gains(self, mh: np.ndarray) -> np.ndarray:
        return np.asarray(mh)[..., None] * (self.weights.variance * self.values)


class _RotatedSide(_FieldSide):
    """The argument is the precision A that the prior sees, which leaves it the error v.

    The prior acts on the modes like a Gaussian one of some variance s. With t = s mh, they leave
    the share r = mean 1 / (1 + t value) of that, and r = 1 - A v. So every A gives a t, and then
    mh = A t r / (1 - r), and the error of a field is A v / mh.
    """

    def __init__(self, weights: PriorSide, modes: Modes) -> None:
        super().__init__(weights, modes)
        values = self.values
        log_t = np.arange(
            -math.log(values.max()) - _MARGIN, _MARGIN - math.log(values.min()), _SPACING
        )
        gains = np.exp(log_t)[:, None] * values
        kept, lost = (1 / (1 + gains)).mean(-1), gains / (1 + gains)
        self._log_odds = np.log(lost.mean(-1) / kept)
        # mean(value) - A / mh, over 1 - r, in two forms: each cancels where the other does not.
        centred = values - values.mean()
        total = np.where(kept > 0.5, lost @ centred, -(1 / (1 + gains)) @ centred)
        columns = (
            log_t - self._log_odds,
            total / len(values) / kept / lost.mean(-1),
            0.5 * (np.log1p(gains).mean(-1) + np.log(kept)),
        )
        self._spline = make_interp_spline(self._log_odds, np.stack(columns, -1), k=5)

    @property
    def log_precisions(self) -> np.ndarray:
        return self.weights.log_precisions

    def centred(self, mh: np.ndarray) -> Denoised:
        learned, log_mse, information = self.weights.centred(mh)
        log_boost, gain, more_information = self._of_modes(mh, log_mse)
        learned = self.values.mean() * learned + gain * mh * np.exp(2 * log_mse)
        return Denoised(learned, log_mse - log_boost, information + more_information)

    def log_boost(self, mh: np.ndarray) -> np.ndarray:
        return self._of_modes(mh, self.weights(mh).log_mse)[0]

    def _of_modes(self, A: np.ndarray, log_mse: np.ndarray) -> np.ndarray:
        error = np.exp(log_mse)
        odds = (
            A * error / np.maximum(1 - A * error, np.maximum(error / self.weights.variance, _TINY))
        )
        log_odds = np.log(np.maximum(odds, _TINY)).clip(*self._log_odds[[0, -1]])
        return np.moveaxis(self._spline(log_odds), -1, 0)


class _ShiftedAverages(LabelAverages):
    def __init__(self, channel: Channel, shifts: np.ndarray, probs: np.ndarray, rho: float) -> None:
        super().__init__(channel)
        self._shifts, self._probs = float64(shifts), float64(probs)
        if channel.labels is not None:
            # A cluster with one label only is brought in until a quadrature sees the other.
            nearer = self._shifts[:, None] * float64(np.linspace(1, 0, 1000))
            has_doubt = channel.predictive_moments(nearer, float64(rho))[1] > _LEAST_DOUBT
            self._shifts = nearer.gather(1, has_doubt.int().argmax(1, keepdim=True))[:, 0]

    def over_field(
        self,
        function: Callable[[Tensor, Tensor], Tensor],
        m: Tensor,
        V: Tensor,
        negligible: float = 0,
    ) -> Tensor:
        m, V, shifts = (
            part.flatten() for part in torch.broadcast_tensors(m[:, None], V[:, None], self._shifts)
        )
        pairs = FieldPairs(0 * m, m.sqrt(), V, 0 * m, shifts)
        found = pairs.over_field(
            self.channel, lambda _, omega, V, __: function(omega, V), m[:, None][:, :0]
        )
        return found.unflatten(-1, (-1, len(self._probs))) @ self._probs


class _StructuredLandscape(ScalarLandscape):
    prior: _FieldSide

    def evolve(self, alpha: float, steps: int, overlap: Any) -> Points:
        """That of VAMP."""
        side, weights = self.prior, self.prior.weights
        if overlap is None:
            overlap = weights.mean**2 + NUDGE * weights.rho * (self.instability is not None)
        unknown = weights.rho - as_overlap(overlap, weights.rho)
        before = min(max(unknown, _TINY), weights.variance)
        linear, path = functools.partial(_linear_step, side.values, alpha), []
        messages = vamp_steps(weights, self.channel, linear, before, before * side.values.mean())
        for (A, linear_V, mh), spread in itertools.islice(messages, steps):
            mse = float(np.exp(weights(np.array(A)).log_mse))
            # The estimate is the linear step's, with the prior's new message in place of its old
            # one. Those are white, so a field's error over mse^2 changes as their precisions do.
            linear_mse = 1 / (1 / before + A)
            ratio = linear_V / linear_mse**2 + side.values.mean() * (1 / spread - 1 / before)
            path.append((side.place_of(mh, A), min(max(mse**2 * ratio, 0), side.rho)))
            before = spread
        places, variances = np.array(path).T
        points = self._points(np.full(steps, alpha), np.minimum(places, np.exp(self._t[-1])))
        return points._replace(label_errors=self._label_errors(side.rho - variances, variances))

    def evolve_on_spectrum(self, *_: Any) -> Any:
        raise ValueError("This model's inputs give the spectrum, so leave out singular_values.")

    def potential(self, alpha: float, overlap: np.ndarray) -> np.ndarray:
        raise NotImplementedError(
            "With a covariance, the free entropy is no function of one overlap. Leave it out, for "
            "the value at the maximum; fixed_points gives that of each branch."
        )

    def observables(self, points: Points) -> dict[str, Any]:
        label_mse, wrong = points.label_errors.T
        return points.observables(
            label_mse, wrong if self.channel.averages.channel.labels else None
        )

    def _points(self, alpha: np.ndarray, mh: np.ndarray) -> Points:
        points, error = super()._points(alpha, mh), self.prior.weight_error(mh)
        label_errors = self._label_errors(points.overlap, points.error)
        overlap = np.maximum(self.prior.weights.rho - error, 0)
        return points._replace(overlap=overlap, error=error, label_errors=label_errors)

    def _label_errors(self, m: np.ndarray, V: np.ndarray) -> np.ndarray:
        label_mse, wrong = self.channel.averages.label_errors(np.maximum(m, 0).ravel(), V.ravel())
        columns = label_mse, 0 * label_mse if wrong is None else wrong
        return np.stack(columns, -1).reshape(*V.shape, 2)

    def _perfect(self, alpha: np.ndarray) -> Points:
        """What the inputs never vary along stays unknown."""
        points = self._points(alpha, np.full_like(alpha, np.exp(self._t[-1])))
        error = np.full_like(alpha, self.prior.weights.variance * np.mean(self.prior.values == 0))
        return points._replace(error=error, free_entropy=self._perfect_free_entropy(alpha))


def _linear_step(
    values: np.ndarray, alpha: float, spread: float, noise: float
) -> tuple[float, ...]:
    """The precision A for the prior, V for the channel, and mh = alpha / (noise + V)."""

    def variance(mh: float) -> float:
        return spread * float(np.mean(values / (1 + spread * mh * values)))

    def excess(log_mh: float) -> float:
        return log_mh + math.log((noise + variance(math.exp(log_mh))) / alpha)

    if not alpha:
        return 0.0, variance(0), 0.0
    ends = math.log(alpha / (noise + variance(0))) - 1, math.log(alpha / noise) + 1
    mh = math.exp(brentq(excess, *ends))
    V = variance(mh)
    return mh * V / (spread * float(np.mean(1 / (1 + spread * mh * values)))), V, mh

"""Generalised linear models with one hidden unit.

No iteration is needed. Each mh gives an error through the prior, and then the alpha at which that
pair is a fixed point through the channel. So one pass over t = ln mh draws every branch.
"""

import math
from typing import Any

import numpy as np

from theory._core.arguments import as_overlap, as_overlaps, float64
from theory._core.channel_side import ChannelSide
from theory._core.curves import monotone_segments
from theory._core.label_averages import LabelAverages
from theory._core.landscape import Arc, Landscape, Points, arcs_along, split_at
from theory._core.prior_side import NUDGE, PriorSide
from theory._core.results import Prediction
from theory._core.sections import SectionSide
from theory._scalar.complex import ComplexAverages, ComplexPriorSide, PartAverages
from theory._scalar.vamp import vamp_evolution
from torchamp import GLM
from torchamp._glm.starts import spectral_overlap
from torchamp.channels import ComplexQuantiser
from torchamp.priors import QAM, Prior, Sections


class ScalarLandscape(Landscape):
    def __init__(
        self, model: GLM, prior: PriorSide | None = None, averages: LabelAverages | None = None
    ) -> None:
        """Inputs that are not white bring their own `prior` side, and their own `averages`."""
        self.prior, self._components = prior or prior_side(model.prior), 1 + model.complex_valued
        self._has_complex_fields = model.has_complex_fields
        self.channel = ChannelSide(averages or _label_averages(model), self.prior.rho)
        self._starts_spectral = model.prior.has_zero_mean() and model.channel.is_sign_symmetric()
        self._t = self.prior.log_precisions
        wiggle = 1e-3 if self.channel.averages.is_rough else 1e-7
        segments = monotone_segments(self._log_alpha, self._t, wiggle)

        self.arcs, first, last = [], 0.0, self._last_alpha()
        if self.channel.is_blind and model.prior.has_zero_mean():
            self.instability = first = math.exp(self._log_alpha(self._t[:1])[0])
            self.arcs += split_at(first, Arc(0.0, math.inf, self._uninformed))
        self.arcs += arcs_along(segments, self._on_curve, first, last)
        if last < math.inf:
            gradual = segments[-1].rises
            self.recovery = last if gradual else None
            self.arcs.append(Arc(last, math.inf, self._perfect, jump=not gradual))

    def first_overlap(self, alpha: float, overlap: Any) -> float:
        rho = self.prior.rho
        start = self._default_start(alpha) if overlap is None else as_overlap(overlap, rho)
        return NUDGE * rho if self.instability is not None and not start else start

    def evolve(self, alpha: float, steps: int, overlap: Any) -> Points:
        prior, start = self.prior, self.first_overlap(alpha, overlap)
        m, log_V = np.array(start), np.log(max(prior.rho - start, 1e-300))
        mh = np.empty(steps)
        with np.errstate(divide="ignore"):
            log_alpha = np.log(alpha)
        for step in range(steps):
            log_mh = log_alpha + self.channel(m, log_V).log_fisher
            mh[step] = np.exp(min(log_mh, self._t[-1]))
            m, log_V, _ = prior(mh[step])
        return self._points(np.full(steps, alpha), mh)

    def evolve_on_spectrum(
        self, alpha: float, steps: int, overlap: Any, singular_values: Any
    ) -> Prediction:
        if self._has_complex_fields and self._components == 1:
            raise NotImplementedError("singular_values are not for real weights under a complex F.")
        start = self.first_overlap(alpha, overlap)
        return vamp_evolution(
            self.prior, self.channel.averages, alpha, steps, start, singular_values
        )

    def potential(self, alpha: float, overlap: np.ndarray) -> np.ndarray:
        prior = self.prior
        V = prior.rho - as_overlaps(overlap, prior.rho)
        log_V = np.log(np.maximum(V, 1e-300))
        mh = prior.precision_for(V)  # where the infimum is
        f = 0.5 * mh * V - prior(mh).information + alpha * self.channel(overlap, log_V).phi
        return np.where(V > 0, self._components * f, self._perfect_free_entropy(np.array(alpha)))

    def observables(self, points: Points) -> dict[str, Any]:
        return points.observables(*self.channel.averages.label_errors(points.overlap, points.error))

    def _log_alpha(self, t: np.ndarray) -> np.ndarray:
        m, log_V, _ = self.prior(np.exp(t))
        log_fisher = self.channel(m, np.maximum(log_V, -1e4)).log_fisher
        return t + self.prior.log_boost(np.exp(t)) - log_fisher

    def _last_alpha(self) -> float:
        """alpha as mh grows without bound. Perfect recovery is a fixed point from there on."""
        if self.prior.is_discrete:
            return 0.0 if self.channel.exponent > 0 else math.inf
        return self._freedom_per_label() if self.channel.exponent == 1 else math.inf

    def _freedom_per_label(self) -> float:
        """The share of continuous weights over that of exact labels; a limit, so to six digits."""
        return float(f"{math.exp(self._log_alpha(self._t[-1:])[0]):.6g}")

    def _points(self, alpha: np.ndarray, mh: np.ndarray) -> Points:
        m, log_V, information = self.prior(mh)
        V, phi = np.exp(log_V), self.channel(m, np.maximum(log_V, -1e4)).phi
        mh = mh * np.exp(self.prior.log_boost(mh))
        # f = Phi_X + alpha Phi_out - m mh / 2, with the terms of order mh cancelled by hand.
        f = self._components * (0.5 * mh * V - information + alpha * phi)
        return Points(m, V, f)

    def _on_curve(self, t: np.ndarray, alpha: np.ndarray) -> Points:
        return self._points(alpha, np.where((alpha > 0) | (t > self._t[0]), np.exp(t), 0))

    def _uninformed(self, alpha: np.ndarray) -> Points:
        return self._points(alpha, np.zeros_like(alpha))

    def _perfect(self, alpha: np.ndarray) -> Points:
        ones = np.ones_like(alpha)
        return self._points(alpha, np.exp(self._t[-1]) * ones)._replace(
            overlap=self.prior.rho * ones,
            error=0 * ones,
            free_entropy=self._perfect_free_entropy(alpha),
        )

    def _perfect_free_entropy(self, alpha: np.ndarray) -> np.ndarray:
        """At zero error, where exact labels gain without bound and continuous weights lose."""
        limit = self._points(alpha, np.exp(self._t[-1]) * np.ones_like(alpha)).free_entropy
        if self.channel.exponent < 1:
            return limit if self.prior.is_discrete else np.full_like(limit, -np.inf)
        onset = self._last_alpha()
        return np.where(alpha > onset, np.inf, np.where(alpha < onset, -np.inf, limit))

    def _default_start(self, alpha: float) -> float:
        if not self._starts_spectral:
            return self.prior.mean**2 if self.instability is None else 0.0
        rho = float64([self.prior.rho])
        zero = rho * (0j if self._has_complex_fields else 0)
        alpha *= (1 + self._has_complex_fields) / self._components
        second, third = self.channel.averages.over_labels(
            lambda _, g, dg: [(rho * dg) ** 2, (rho * dg) ** 3], zero, rho
        )
        return float(rho * spectral_overlap(alpha, second, third).clamp(max=0.9))


def _label_averages(model: GLM) -> LabelAverages:
    channel = model.channel
    if not model.has_complex_fields:
        return LabelAverages(channel)
    averages = (
        PartAverages(channel) if isinstance(channel, ComplexQuantiser) else ComplexAverages(channel)
    )
    averages.parts = 1 if model.complex_valued else 2
    return averages


def prior_side(prior: Prior) -> PriorSide:
    if prior.is_penalty:
        raise NotImplementedError(
            f"{prior} is a penalty, and this theory needs the teacher's law. Give it as student=."
        )
    if isinstance(prior, QAM):
        return PriorSide(prior.part)
    if isinstance(prior, Sections):
        return SectionSide(prior)
    return ComplexPriorSide(prior) if prior.complex_valued else PriorSide(prior)

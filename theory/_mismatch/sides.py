"""The two halves of state evolution, for a student that may be wrong about either.

With a the estimate, v its slope in B, g the student's score and g* the teacher's::

    A = -alpha E dg,    signal = alpha E g g*,    noise = alpha E g^2
    B = signal x + sqrt(noise) w
    m = E a x,    q = E a^2,    V = E v

Every tensor has one entry for each of many problems.
"""

import itertools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from theory._core.arguments import as_float, float64
from theory._core.field_pairs import FieldPairs, linear_part, tolerance_for
from theory._core.quadrature import around, both_sides, integrate
from theory._mismatch.assumptions import Step
from torchamp import GLM
from torchamp.channels import Linear
from torchamp.priors import L1, Prior

_OFFSETS = both_sides(3.5, 9, 30)  # in standard deviations
_FAINTEST = 1e-12  # signal / sqrt(noise), for weights of unit size
_LEAST_VARIANCE = 1e-13  # likewise
_FINEST = 1e-18  # that the floors may be lowered by
# Beyond this A E x^2, the terms of that order are too large to leave to rounding.
_SHARP = 1e4


class Message(NamedTuple):
    A: Tensor
    signal: Tensor
    noise: Tensor


class Moments(NamedTuple):
    m: Tensor
    q: Tensor
    V: Tensor
    mse: Tensor
    bias: Tensor  # m - rho, which stays accurate as the error vanishes


class Sides:
    """`label_noise`, for a linear student, gives each problem a noise in the place of its own."""

    def __init__(self, teacher: GLM, step: Step, label_noise: Tensor | None = None) -> None:
        self.prior, self.channel, self.step = teacher.prior, teacher.channel, step
        self.rho, self._label_noise = float(self.prior.second_moment()), label_noise
        self._centres, self._spreads = float64(self.prior.quadrature_landmarks()).T
        self.linear = linear_part(self.channel, self.rho, float64([0.0]))
        priors = [prior for prior in (self.prior, step.prior) if not prior.is_penalty]
        # A noiseless LASSO errs by about its penalty, so a small one needs finer floors.
        penalty = as_float("penalty", getattr(step.prior, "penalty", 1e100))
        self.fineness = min(1.0, max(penalty**2 * self.rho, _FINEST))
        self.floor = (
            self.fineness
            * self.rho
            * max(
                _LEAST_VARIANCE,
                *(1 / prior.largest_precision for prior in priors),
                *(channel.smallest_variance for channel in (self.channel, step.channel)),
            )
        )
        self.tolerance = 1e-7 if step.denoiser is None else 1e-5
        if not isinstance(step.channel, Linear):
            self.tolerance = max(self.tolerance, 100 * tolerance_for(self.channel) ** 2)

    def denoise(self, message: Message, *, in_full: bool = False) -> tuple[Moments, Tensor]:
        """If `in_full`, also E v^2 and the mean of KL(posterior | the student's prior)."""
        root, step = message.noise.sqrt(), self.step
        strength = (message.signal.abs() / root).clamp(min=_FAINTEST / math.sqrt(self.rho))
        root = torch.where(message.signal < 0, -root, root)

        def integrand(u: Tensor, owner: Tensor) -> Tensor:
            """At u = strength x + w, from which the teacher's own prior infers x."""
            s, A, noise = (part[owner, None] for part in (strength, message.A, message.noise))
            best, doubt = self.prior.denoise(s.square(), s * u)
            log_density = self.prior.log_noisy_density(s.square(), s * u).clamp(min=-1e4)
            a, v = step.denoise(A, B := root[owner, None] * u, noise)
            error = a - best
            terms = [a * best, a.square(), v, error.square() + doubt, error * best - doubt]
            if in_full:
                terms += [v.square(), _divergence(step, A, B, a, v)]
            return log_density.exp() / s * torch.stack(terms)

        deviations = (1 + self._spreads * strength[:, None] ** 2).sqrt()
        bulk = (strength[:, None] * self._centres)[..., None] + deviations[..., None] * _OFFSETS
        bulk, bends = bulk.flatten(1), _bends(step, message.A) / root[:, None]
        edges = torch.cat([bulk, bends.clamp(*bulk.aminmax(dim=-1, keepdim=True))], -1)
        tolerance = 1e-5 if step.denoiser is None else 1e-8  # whose slope may jump anywhere
        found = integrate(integrand, edges, tolerance, 1e-6 * self.floor)
        return Moments(*found[:5]), found[5:]

    def observe(
        self, alpha: Tensor, moments: Moments, problems: Tensor, *, in_full: bool = False
    ) -> tuple[Message, Tensor]:
        """If `in_full`, also alpha E dg^2 and alpha E (ln Z_out + V g^2 / 2)."""
        channel, V, pairs = self.step.channel, self._believed(moments), self._pairs(moments)
        if isinstance(channel, Linear):
            own = as_float("noise", channel.noise)
            width = V + (own if self._label_noise is None else self._label_noise[problems])
            residual = self.residual(moments)
            power = residual / width**2
            log_z = -0.5 * (residual / width + (2 * math.pi * width).log())
            found = torch.stack([1 / width, self.linear.slope / width, power, width**-2, log_z])
        else:

            def terms(y: Tensor, omega: Tensor, true_score: Tensor, owner: Tensor) -> list[Tensor]:
                if not in_full:
                    g, dg = channel.score(y, omega, V[owner, None])
                    return [-dg, g * true_score, g.square()]
                log_z, g, dg = channel.log_partition_and_score(y, omega, V[owner, None])
                return [-dg, g * true_score, g.square(), dg.square(), log_z]

            def label_bends(omega: Tensor, owner: Tensor) -> Tensor:
                return channel.predictive_edges(omega, V[owner, None])

            bends = around(channel.kinks, V, pairs.norm)
            found = pairs.over_labels(self.channel, terms, bends, label_bends)
        if in_full:
            found[4] += 0.5 * V * found[2]
        return Message(*(alpha * found[:3])), alpha * found[3:]

    def residual(self, moments: Moments) -> Tensor:
        """E (y - F a)^2 on a new input."""
        mean, slope, unexplained = self.linear
        missed = slope * moments.mse + (1 - slope) * (moments.q - slope * self.rho)
        return mean.square() + unexplained + missed.relu() + self.floor

    def label_errors(self, moments: Moments) -> tuple[Tensor, Tensor | None]:
        """Of the label that the student expects, and of the one that it finds likeliest."""
        true, assumed, pairs = self.channel, self.step.channel, self._pairs(moments)
        believed = moments.V.relu() + self.floor

        def errors(omega: Tensor, mean: Tensor, V: Tensor, owner: Tensor) -> Tensor:
            said = assumed.predictive_moments(omega, believed[owner, None])[0]
            expected, variance = true.predictive_moments(mean, V)
            squared = variance + (expected - said).square()
            if true.labels is None:
                return squared[None]
            labels = float64(true.labels)
            if assumed.labels is None:
                chosen = labels[(said[..., None] - labels).abs().argmin(-1)]
            else:
                probs = assumed.predictive_probabilities(omega, believed[owner, None])
                chosen = float64(assumed.labels)[probs.argmax(-1)]
            wrong = true.predictive_probabilities(mean, V) * (labels != chosen[..., None])
            return torch.stack([squared, wrong.sum(-1)])

        bends = around((0.0, *assumed.kinks), believed, pairs.norm)
        squared, *wrong = pairs.over_field(true, errors, bends)
        return squared, wrong[0] if wrong else None

    def _believed(self, moments: Moments) -> Tensor:
        return self.step.variance_scale * moments.V.relu() + self.floor

    def _pairs(self, moments: Moments) -> FieldPairs:
        m, q, _, mse, bias = moments
        norm, zeros = q.clamp(min=1e-200).sqrt(), torch.zeros_like(q)
        # Two forms of rho - m^2 / q: the first cancels when the error is small.
        unknown = torch.where(
            mse > self.rho / 2,
            self.rho - (m / norm).square(),
            (self.rho * mse - bias.square()) / norm**2,
        )
        return FieldPairs(norm, m / norm, unknown.relu() + self.floor, zeros, zeros)


def _bends(step: Step, A: Tensor) -> Tensor:
    """The values of B about which the student's estimate changes quickly."""
    prior, A = step.prior, A[:, None]
    if step.denoiser is not None:
        return 0 * A
    if isinstance(prior, L1):
        return (as_float("penalty", prior.penalty) * both_sides(1)).expand(len(A), -1)
    landmarks = prior.quadrature_landmarks()
    atoms, bends = sorted(centre for centre, spread in landmarks if not spread), [0 * A]
    for low, high in itertools.pairwise(atoms):
        bends.append(A * (low + high) / 2 + both_sides(4, 30) / (high - low))
    if len(atoms) < len(landmarks):
        bends += [A * atom + A.sqrt() * both_sides(2, 3.5, 5, 8) for atom in atoms]
    return torch.cat(bends, -1)


def _divergence(step: Step, A: Tensor, B: Tensor, a: Tensor, v: Tensor) -> Tensor:
    prior: Prior = step.prior
    if not has_free_entropy(step):
        return torch.zeros_like(a)
    is_sharp = A * prior.second_moment() > _SHARP
    sharp = torch.where(is_sharp, A, 1)
    misfit = (B - sharp * a).square() / sharp + sharp * v + (2 * math.pi / sharp).log()
    direct = a * B - 0.5 * A * (a.square() + v) - prior.log_partition(A, B)
    return torch.where(is_sharp, -0.5 * misfit - prior.log_noisy_density(sharp, B), direct)


def has_free_entropy(step: Step) -> bool:
    return step.denoiser is None and type(step.prior).log_partition is not Prior.log_partition

"""Curves of fixed points for interchangeable units, tabulated against the conjugate overlap.

Such an overlap has one eigenvalue along the sum of the units and one across it. On the plateau the
second is zero, and the first gives alpha as in a scalar model. On the specialised branch, the
conjugate across the sum is chosen, and the one along it is solved for, so that both directions ask
for the same alpha.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.interpolate import make_interp_spline

from theory._committee.matrix_sides import MatrixSides, Observed, Symmetry
from theory._core.curves import corrected


class Sample(NamedTuple):
    """One point of a curve. Fields are stacked, so that all can be interpolated together."""

    log_alpha: Any
    log_error_along: Any
    log_error_across: Any
    prior_part: Any  # the free entropy less alpha phi
    phi: Any
    log_label_mse: Any
    log_misclassification: Any
    # On the plateau, the growth of a difference between units, over alpha. Elsewhere, the
    # logarithm of the ratio of the alphas that the two directions ask for.
    balance: Any


# Errors are interpolated as ln(error + this), since for discrete weights they vanish very fast.
ERROR_FLOOR = 1e-10
_MOST_STEPS = 20


class Curve:
    """Samples (nodes, fields, scramblings) at x = ln(1 + mh variance); alpha ~ x^power near 0.

    They are interpolated in x^smooth_in.
    """

    def __init__(
        self, x: np.ndarray, samples: np.ndarray, power: int, smooth_in: float = 1
    ) -> None:
        self.x, self._samples, self._power, self._smooth_in = x, samples, power, smooth_in
        self.scramblings = samples.shape[-1]
        mean = samples.mean(-1)
        mean[:, 0] -= self._singular(x)
        self._spline = make_interp_spline(x**smooth_in, mean, k=5)

    def scrambling(self, index: int) -> "Curve":
        return Curve(
            self.x, self._samples[..., [index % self.scramblings]], self._power, self._smooth_in
        )

    def grid(self) -> np.ndarray:
        return np.concatenate([[1e-30, 1e-12], np.geomspace(1e-6, self.x[-1], 1500)])

    def __call__(self, x: np.ndarray) -> Sample:
        sample = Sample(*np.moveaxis(self._spline(x**self._smooth_in), -1, 0))
        return sample._replace(log_alpha=sample.log_alpha + self._singular(x))

    def _singular(self, x: np.ndarray) -> np.ndarray:
        return self._power * np.log(-np.expm1(-np.maximum(x, 1e-30)))


def plateau(sides: MatrixSides) -> Curve:
    # Far enough to pass the instability, which grows as K^2 and with a small label noise.
    longest = math.log(30 * sides.k**2 * (300 if sides.channel.labels is None else 4))
    x = _nodes(longest, 24 if sides.channel.labels is None else 36, crowding=1.5)
    samples = [_sample(sides, mh, 0.0) for mh in np.expm1(x) / sides.variance]
    return Curve(x, np.stack(samples), power=1)


def across_only(sides: MatrixSides, can_recover: bool) -> Curve:
    """For labels that say nothing about the sum of the units."""
    x = _specialised_nodes(sides, can_recover, exact=True, slowness=2)
    samples = np.stack([_sample(sides, 0.0, mh) for mh in np.expm1(x) / sides.variance])
    samples[:, Sample._fields.index("balance")] = 0
    return Curve(x, samples, power=1, smooth_in=0.5)  # as the misclassification is


def _specialised_nodes(
    sides: MatrixSides, can_recover: bool, exact: bool, slowness: float = 1
) -> np.ndarray:
    count, longest = (44, 14.0) if exact else (24, 12.0)
    if sides.channel.smallest_variance:
        longest = min(longest, -math.log(30 * sides.channel.smallest_variance))
    x = _nodes(longest, count)
    if sides.is_discrete:
        # The error falls as exp(-mh gap^2 / 8). Past that, only the channel's noise is left.
        resolved = math.log1p(slowness * (80 if exact else 50) * sides.variance / sides.gap**2)
        x = _nodes(resolved, count, crowding=1.3)
        if not can_recover:
            x = np.concatenate([x, resolved + np.cumsum(0.2 * 1.4 ** np.arange(9))])
    return x


def specialised(sides: MatrixSides, can_recover: bool) -> Curve:
    exact = sides.has_fixed_rule
    x = _specialised_nodes(sides, can_recover, exact)
    conjugates = np.expm1(x) / sides.variance
    if sides.symmetry is Symmetry.DIAGONAL:
        return Curve(x, np.stack([_sample(sides, mh, mh) for mh in conjugates]), 2 - sides.k)
    rows, excess, bias = [], 0.0, 0.0  # the last two change slowly along the curve
    for across in conjugates:
        row, excess, bias = _balanced(sides, across, excess, bias, 1e-3 if exact else 1e-2)
        rows.append(row)
    samples = np.stack(rows)
    if not exact and sides.channel.labels and len(sides.components[0]) == 1:
        _steady_phi(x, Sample(*samples.swapaxes(0, 1)))
    return Curve(x, samples, 0)


def _steady_phi(x: np.ndarray, curve: Sample) -> None:
    """Blend Phi_out, in place, with a second estimate of it, to cut the error of `it`.

    Along fixed points, d prior_part + alpha d phi = 0. Integrating that from the plateau has an
    error in proportion to the change in phi, and direct sampling one in proportion to phi.
    """
    fine = np.linspace(x[0], x[-1], 2000)
    log_alpha, prior_part = (
        make_interp_spline(x, f, k=5) for f in (curve.log_alpha, curve.prior_part)
    )
    slope = make_interp_spline(fine, -prior_part(fine, nu=1) * np.exp(-log_alpha(fine)))
    change = slope.antiderivative()(x)
    weight = curve.phi**2 / (curve.phi**2 + 0.25 * change**2 + 1e-300)
    curve.phi[:] += weight * (curve.phi[0] + change - curve.phi)


def _nodes(longest: float, count: int, crowding: float = 2.0) -> np.ndarray:
    return longest * ((np.arange(count) + 0.7) / (count - 0.3)) ** crowding


def _balanced(
    sides: MatrixSides, across: float, excess: float, bias: float, tolerance: float
) -> tuple[np.ndarray, float, float]:
    """The sample whose balance is 0, for this conjugate across the sum.

    The unknown is ln(along / (across + 1 / variance)). It is `excess` by a rough rule, which also
    gives the slopes, and `bias` more by the fine one. Both are guesses, and are returned anew.
    """

    def sample(x: float, rough: bool) -> np.ndarray:
        return _sample(sides, (1 / sides.variance + across) * math.exp(x), across, rough)

    def misfits(x: np.ndarray) -> tuple[np.ndarray, tuple[float, np.ndarray]]:
        fields = sample(excess + x[0], rough=False)
        return fields[-1:].mean(-1), (x[0], fields)

    for _ in range(_MOST_STEPS):
        here = sample(excess, rough=True).mean(-1, keepdims=True)
        slope = (sample(excess + 0.02, rough=True).mean(-1, keepdims=True) - here) / 0.02
        slope[-1] = np.maximum(slope[-1], 0.05)
        step = float(np.clip(-here[-1, 0] / slope[-1, 0], -1, 1))
        excess += step
        if abs(step) < 0.05:
            break
    start, accepted = np.array([bias]), tolerance * slope[-1, 0]
    found = corrected(misfits, start, lambda _: slope[-1:], accepted, reach=1, calls=_MOST_STEPS)
    if found is None:
        raise ArithmeticError("The specialised branch of this model could not be followed.")
    bias, fields = found
    steps = -fields[-1] / slope[-1]  # the last one, for each scrambling
    return fields + slope * steps, excess, bias + steps.mean()


def _sample(sides: MatrixSides, along: float, across: float, rough: bool = False) -> np.ndarray:
    """The fields of `Sample` for each scrambling, (fields, scramblings)."""
    mh, flat = sides.matrix(along, across), across == 0
    prior = sides.denoise(mh, flat=flat, rough=rough)
    if len(prior.error) == 1 or rough:
        channel = sides.observe(prior.overlap.mean(0), prior.error.mean(0), flat=flat, rough=rough)
    else:  # so that each scrambling also feels its own prior's error
        pairs = enumerate(zip(prior.overlap, prior.error, strict=True))
        own = [sides.scrambling(index).observe(m, V) for index, (m, V) in pairs]
        channel = Observed(*map(torch.cat, zip(*own, strict=True)))

    fisher_along, fisher_across = sides.eigenvalues(channel.fisher)
    log_alpha = (along / fisher_along if flat else across / fisher_across).log()
    error_along, error_across = sides.eigenvalues(prior.error)
    label_mse, misclassification = (channel.label_errors + 1e-300).log().T
    growth = prior.response * channel.response
    fields = Sample(
        log_alpha=log_alpha,
        log_error_along=(error_along + ERROR_FLOOR * sides.variance).log(),
        log_error_across=(error_across + ERROR_FLOOR * sides.variance).log(),
        prior_part=0.5 * (mh * prior.error).sum((-2, -1)) - prior.information,
        phi=channel.phi,
        log_label_mse=label_mse,
        log_misclassification=misclassification,
        balance=growth if flat else (along / fisher_along).log() - log_alpha,
    )
    return torch.stack(torch.broadcast_tensors(*fields)).numpy()

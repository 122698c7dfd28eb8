"""State evolution for a student with another model: its steps, and where they end."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from theory._core.arguments import as_alphas, as_float, as_number, as_overlap, float64
from theory._core.field_pairs import FieldPairs
from theory._core.flow import settle
from theory._core.prior_side import NUDGE
from theory._core.results import Prediction, shaped
from theory._core.tuning import best_on_grid
from theory._mismatch.assumptions import steps_of
from theory._mismatch.sides import Message, Moments, Sides, has_free_entropy
from torchamp import GLM
from torchamp.channels import Linear
from torchamp.priors import L1

_PLAIN_STEPS = 2  # before the flow takes over
# How far a step of the flow may go, in logarithms: where transitions lie, and far from there.
_CAREFUL, _BOLD = 0.6, 3.0
_STRENGTHS = (0.03, 100.0)  # signal / sqrt(noise) for weights of unit size, between the two
_LINEAR_RANGE = 4.0
_LEAST_NOISE = 1e-12  # of B, likewise
_NO_ERROR = 1e-10  # of E x^2: what the floor on variances may leave after recovery
_LARGEST_NORM = 1e12  # E a^2 over E x^2
_MOST_OVERLAP = 0.9  # that a spectral start claims
_PENALTIES = np.logspace(-6, 2, 9)  # in units of the deviation of the labels


def evolve(model: Any, student: Any, alpha: Any, count: int, overlap: Any) -> Prediction:
    layers = [Sides(model, step) for step in steps_of(model, student)]
    alphas, only = float64([as_number("alpha", alpha, "(0, inf)")]), torch.arange(1, device="cpu")
    moments, rows = _start(layers[0], alphas, overlap), []
    for index in range(count):
        sides = layers[min(index, len(layers) - 1)]
        message = _tamed(sides, sides.observe(alphas, moments, only)[0])
        moments, fields = _fields(sides, alphas, message)
        rows.append(fields)
    joined = {
        n: None if v is None else np.concatenate([r[n] for r in rows]) for n, v in rows[0].items()
    }
    return Prediction(**joined)  # type: ignore[arg-type]


def limit(model: Any, student: Any, alpha: Any) -> Prediction:
    sides, alphas = Sides(model, steps_of(model, student)[-1]), as_alphas(alpha, "(0, inf)")
    flat = float64(alphas.ravel())
    fields = _fields(sides, flat, _fixed_point(sides, flat))[1]
    return Prediction(**shaped(fields, alphas.shape))


@torch.no_grad()
def best_penalty(model: GLM, alpha: Any) -> Any:
    """The penalty at which the LASSO, `GLM(L1(penalty), Linear(1))`, best predicts new labels.

    That is scikit-learn's `Lasso(penalty / M)`. For linear labels it also has the least `mse`.
    The search runs from 1e-6 to 100 times the deviation of the labels.

    Args:
        model: the teacher, with one hidden unit and white inputs.
        alpha: M / N, as a number or an array.

    Returns:
        A penalty for each alpha.

    References:
        Bayati and Montanari, IEEE Trans. Inf. Theory 58, 1997.

    >>> import torchamp as ta
    >>> model = ta.GLM(ta.priors.GaussBernoulli(0.1), ta.channels.Linear(0.01))
    >>> round(best_penalty(model, 0.5), 2)
    0.06
    """
    (step,), alphas = steps_of(model, GLM(L1(1.0), Linear(1.0))), as_alphas(alpha, "(0, inf)")

    def error(log_penalty: np.ndarray, alpha: np.ndarray) -> np.ndarray:
        """A penalty of 1 with that much noise has the same minimum."""
        sides = Sides(model, step, float64(np.exp(log_penalty).ravel()))
        moments = sides.denoise(_fixed_point(sides, float64(alpha.ravel())))[0]
        return sides.residual(moments).log().numpy().reshape(alpha.shape)

    grid = np.log(_PENALTIES * _label_deviation(Sides(model, step)))
    flat, tried = np.meshgrid(alphas.ravel(), grid)
    best = np.exp(best_on_grid(error, grid, error(tried, flat), flat[0])).reshape(alphas.shape)
    return best if best.ndim else float(best)


def _fixed_point(sides: Sides, alphas: Tensor) -> Message:
    everyone, moments = torch.arange(len(alphas), device="cpu"), _start(sides, alphas, None)
    for _ in range(_PLAIN_STEPS):
        message = _tamed(sides, sides.observe(alphas, moments, everyone)[0])
        moments = sides.denoise(message)[0]

    coordinates = _Coordinates(sides)
    packed, unpacked = coordinates.packed, coordinates.unpacked

    def advance(x: np.ndarray, rows: np.ndarray) -> np.ndarray:
        problems, moments = torch.from_numpy(rows), sides.denoise(unpacked(x))[0]
        _require_bounded(sides, alphas[problems], moments)
        return packed(_tamed(sides, sides.observe(alphas[problems], moments, problems)[0]))

    def reach(x: np.ndarray) -> np.ndarray:
        _, signal, noise = unpacked(x)
        strength = (signal.abs() * (sides.rho / noise).sqrt()).numpy()
        return np.where((_STRENGTHS[0] < strength) & (strength < _STRENGTHS[1]), _CAREFUL, _BOLD)

    x, is_found = settle(advance, packed(message), reach, sides.tolerance)
    if not is_found.all():
        raise ArithmeticError(
            f"This student's state evolution does not settle at alpha = {alphas[~is_found][0]:g}. "
            "state_evolution shows its steps."
        )
    return unpacked(x)


class _Coordinates:
    """Those of a message in which state evolution is smooth, from a symmetric point to recovery.

    They are logarithms of A, of the strength signal / sqrt(noise), and of sqrt(noise), each with a
    linear stretch where it may be exactly zero. Near recovery the estimate is x signal / A, and
    errs by 1 / strength. So the strength is then taken relative to A / sqrt(noise), and magnified.
    """

    def __init__(self, sides: Sides) -> None:
        self._size = math.sqrt(sides.rho)
        # With an even channel, A and the noise may both vanish, in any ratio.
        self._is_even = sides.step.channel.is_sign_symmetric()
        self._least_A = 1e-2 if self._is_even else 1e-12

    def packed(self, message: Message) -> np.ndarray:
        A, root = message.A * self._size**2, message.noise.sqrt() * self._size
        claimed = self._claimed(A, root)
        strength = message.signal * self._size**2 / root
        excess = (strength / NUDGE).asinh() + math.log(NUDGE) - claimed.asinh()
        magnified = _LINEAR_RANGE * (excess * (1 + claimed) / _LINEAR_RANGE).asinh()
        return torch.stack([(A / self._least_A).asinh(), magnified, root.log()], -1).numpy()

    def unpacked(self, x: np.ndarray) -> Message:
        log_A, magnified, log_root = torch.from_numpy(x).T
        A, root = (self._least_A * log_A.sinh()).clamp(min=1e-200), log_root.exp()
        claimed = self._claimed(A, root)
        excess = _LINEAR_RANGE * (magnified / _LINEAR_RANGE).sinh() / (1 + claimed)
        strength = NUDGE * (excess - math.log(NUDGE) + claimed.asinh()).sinh()
        return Message(*(part / self._size**2 for part in (A, strength * root, root.square())))

    def _claimed(self, A: Tensor, root: Tensor) -> Tensor:
        return A / (self._is_even + root)


def _tamed(sides: Sides, message: Message) -> Message:
    """As in AMP, A is never negative. And a symmetric point is left, if it is unstable."""
    noise = message.noise.clamp(min=_LEAST_NOISE * sides.fineness / sides.rho)
    signal = message.signal
    if sides.prior.has_zero_mean() and sides.channel.is_sign_symmetric():
        signal = torch.maximum(signal.abs(), NUDGE * (noise / sides.rho).sqrt())
    return Message(message.A.clamp(min=1e-200), signal, noise)


def _require_bounded(sides: Sides, alphas: Tensor, moments: Moments) -> None:
    if (is_lost := ~(moments.q < _LARGEST_NORM * sides.rho)).any():
        raise ArithmeticError(
            f"This student's estimate diverges at alpha = {alphas[is_lost][0]:g}. Give its channel "
            "more noise."
        )


def _fields(sides: Sides, alphas: Tensor, message: Message) -> tuple[Moments, dict[str, Any]]:
    moments, (slope_power, divergence) = sides.denoise(message, in_full=True)
    _require_bounded(sides, alphas, moments)
    everyone, channel = torch.arange(len(alphas), device="cpu"), sides.step.channel
    bend_power, of_labels = sides.observe(alphas, moments, everyone, in_full=True)[1]
    label_mse, wrong = sides.label_errors(moments)
    nothing = max(_NO_ERROR * sides.fineness * sides.rho, sides.floor)
    is_exact, is_certain = (error < nothing for error in (moments.mse, moments.V))
    free_entropy = of_labels - divergence
    if channel.labels is None and not getattr(channel, "noise", 1):  # its density has no bound
        free_entropy = torch.where(
            is_certain, torch.where(is_exact, math.inf, -math.inf), free_entropy
        )
    fields = {
        "alpha": alphas,
        "overlap": moments.m,
        "mse": moments.mse * ~is_exact,
        "variance": moments.V * ~is_certain,
        "label_mse": label_mse,
        "misclassification": wrong,
        "free_entropy": free_entropy if has_free_entropy(sides.step) else None,
        "replicon": slope_power * bend_power,
    }
    return moments, {name: None if v is None else v.numpy() for name, v in fields.items()}


def _start(sides: Sides, alphas: Tensor, overlap: Any) -> Moments:
    """Where `GAMP(student)` starts; or at an estimate that has this overlap, and knows it."""
    rho, step, ones = sides.rho, sides.step, torch.ones_like(alphas)
    mean, variance = map(float, step.prior.mean_and_variance())
    if overlap is not None:
        m = q = ones * as_overlap(overlap, rho)
        V = (rho - m).relu()
    elif step.prior.has_zero_mean() and step.channel.is_sign_symmetric():
        claimed, cosine_squared = _spectral_shares(sides, alphas, variance)
        q, V = variance * claimed, variance * (1 - claimed)
        m = (q * rho * cosine_squared).sqrt()
    else:
        true_mean = float(sides.prior.mean_and_variance()[0])
        m, q, V = ones * mean * true_mean, ones * mean**2, ones * variance
    if isinstance(step.prior, L1) and overlap is None:  # two thirds of M weights pass at first
        deviations = torch.special.ndtri(1 - alphas.clamp(max=1) / 3)
        threshold = deviations * alphas.sqrt() * _label_deviation(sides)
        V = threshold / as_float("penalty", step.prior.penalty)
    return Moments(m, q, V, (rho - 2 * m + q).relu(), m - rho)


def _label_deviation(sides: Sides) -> float:
    mean, slope, unexplained = map(float, sides.linear)
    return math.sqrt(mean**2 + slope**2 * sides.rho + unexplained)


def _spectral_shares(sides: Sides, alphas: Tensor, variance: float) -> tuple[Tensor, Tensor]:
    """The share of the teacher that the spectral start claims, and the share that it has.

    With d = V dg(y, 0, V) for the student and t for the teacher, each linearised step multiplies
    the teacher's component by alpha E d t, and the variance of the rest by alpha E d^2.
    """
    rho, zero = float64([sides.rho]), float64([0.0])

    def terms(y: Tensor, omega: Tensor, *_: Tensor) -> list[Tensor]:
        d = variance * sides.step.channel.score(y, omega, float64(variance))[1]
        t = rho * sides.channel.score(y, omega, rho)[1]
        return [d * t, d**2, d**2 * t, d**3]

    blind = FieldPairs(zero, zero, rho, zero, zero)
    cross, second, mixed, third = blind.over_labels(sides.channel, terms, zero[None])

    def share(growth: Tensor, skew: Tensor) -> Tensor:
        excess = (alphas * growth**2 / second - 1).relu()
        return (excess / (excess + (1 + skew / second).clamp(min=1e-3))).clamp(NUDGE, _MOST_OVERLAP)

    return share(second, third), share(cross, mixed)

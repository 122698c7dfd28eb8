"""The soft committee's Z_out, summed over a lattice that is centred on the posterior's peak.

It serves any V and gives gradients, but its cost grows exponentially with K, and a kink spoils it.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchamp._core.arguments import Parameter, constant
from torchamp._core.normal import log_density
from torchamp._core.tracing import kept, worked_out_once
from torchamp.channels._evidence import Evidence
from torchamp.channels._integrators.activations import Activation
from torchamp.channels._integrators.blocks import from_moments, in_blocks, outer, peek

# For each K: the lattice's spacing, in widths of the integrand, and its radius.
LATTICES = {1: (0.6, 7.5), 2: (0.8, 6.5), 3: (1.3, 5.5), 4: (1.6, 5.0), 5: (1.8, 4.6)}
_MOST_NODES = 30_000
_NEWTON_STEPS = 10
# The sum is twice as fast in float32, which will do while V's variances are above this.
_ROUGH_VARIANCE = 1e-3
# The kernel takes an odd activation as u P(2 u^2 - 1), with u = z / sqrt(z^2 + _BEND^2). At these
# degrees of P it errs by 2e-6, and by 1e-11.
_BEND, _DEGREES = 3.0, {torch.float32: 12, torch.float64: 32}


def on_lattice(
    activation: Activation,
    output_weights: tuple[float, ...],
    label_noise: Parameter,
    y: Tensor,
    omega: Tensor,
    V: Tensor,
    is_precise: bool,
    has_kernel: bool,
) -> Evidence:
    """Shapes are as in `in_groups`. The fields are z = omega + factor (peak + t), for nodes t."""
    weights, noise = constant(output_weights, y), constant(label_noise, y)
    factor, k = _factor_along(V, weights), len(output_weights)
    counts = _node_counts(activation, output_weights, label_noise, V)
    is_rough = not is_precise and peek(-factor.square().sum(-2), 0) < -_ROUGH_VARIANCE
    t, log_weights = (part.float() if is_rough else part for part in _lattice(k, *counts, y.device))
    if has_kernel and not activation.has_kink:
        from torchamp._kernels.lattice import sums

        series = _odd_series(activation, t.dtype)
        fixed = series, _BEND, weights, noise, t, log_weights, _NEWTON_STEPS
        found = [sums(*fixed, *group) for group in zip(y, omega, factor, strict=True)]
        peak, log_z, moments = (torch.stack(part).double() for part in zip(*found, strict=True))
    else:
        peak = _peak(activation, weights, noise, y, omega, factor)
        rows = y, omega + peak @ factor.mT, peak
        log_z, moments = _sums(activation, weights, noise, t, log_weights, rows, factor)
    mean, excess = moments.double().split([k, k * k], -1)
    log_z = log_z - 0.5 * peak.square().sum(-1) + log_density(0 * noise, noise)
    identity = torch.eye(k, dtype=y.dtype, device=y.device)
    covariance = identity + excess.unflatten(-1, (k, k)) - outer(mean, mean)
    return from_moments(log_z, peak + mean, covariance, factor)


def _peak(
    activation: Activation, weights: Tensor, noise: Tensor, y: Tensor, omega: Tensor, factor: Tensor
) -> Tensor:
    """By damped Gauss-Newton steps."""
    peak, width = torch.zeros_like(omega), 0.5 * factor.norm(dim=-1)[:, None]
    for _ in range(_NEWTON_STEPS):
        z = omega + peak @ factor.mT
        gradient = (weights * activation.slope(z, width)) @ factor
        target = y - (activation.value(z) * weights).sum(-1) + (gradient * peak).sum(-1)
        step = gradient * (target / (noise + gradient.square().sum(-1)))[..., None]
        peak = torch.lerp(peak, step, 0.5)
    return peak


def _sums(
    activation: Activation,
    weights: Tensor,
    noise: Tensor,
    t: Tensor,
    log_weights: Tensor,
    rows: Sequence[Tensor],
    factor: Tensor,
) -> list[Tensor]:
    """The logarithm of the sum, and the means of t and of t t^T - 1, which rounds less."""
    identity, weights = torch.eye(t.shape[1], dtype=t.dtype, device=t.device), weights.to(t)
    features = torch.cat([t, (outer(t, t) - identity).flatten(1)], -1)

    def evaluate(y: Tensor, centre: Tensor, peak: Tensor, nodes: Tensor) -> tuple[Tensor, ...]:
        values = activation.value(centre[..., None] + nodes[:, None])
        misfit = (y[..., None] - weights @ values).square()
        log_terms = torch.addcmul(log_weights - peak @ t.T, misfit, -0.5 / noise)
        top = log_terms.detach().amax(-1, keepdim=True)
        terms = (log_terms - top).clamp(min=-50).exp()
        total = terms.sum(-1, keepdim=True)
        return (top + total.log())[..., 0], (terms @ features) / total

    return in_blocks(evaluate, t.numel(), tuple(part.to(t) for part in rows), (factor.to(t) @ t.T,))


@functools.cache
def _odd_series(activation: Activation, dtype: torch.dtype) -> tuple[float, ...]:
    """The coefficients of P, highest first."""

    def quotient(v: Any) -> Any:
        u = np.sqrt((1 + v) / 2)
        return activation.value(torch.from_numpy(_BEND * u / np.sqrt(1 - u * u))).numpy() / u

    chebyshev = np.polynomial.chebyshev
    series = chebyshev.cheb2poly(chebyshev.chebinterpolate(quotient, _DEGREES[dtype]))
    return tuple(series[::-1].tolist())


def _node_counts(
    activation: Activation, output_weights: tuple[float, ...], label_noise: Parameter, V: Tensor
) -> tuple[int, int]:
    """Nodes per radius along the output's gradient, and across it."""
    k, weights = len(output_weights), constant(output_weights, V)
    spacing, radius = LATTICES[k]
    noise = peek(label_noise, 0.01) if isinstance(label_noise, Tensor) else label_noise
    power = sum(weight**2 for weight in output_weights) * activation.steepest**2
    linear = weights @ V @ weights * activation.steepest**2
    spread = V.diagonal(dim1=-2, dim2=-1).amax(-1)
    bend = activation.sharpness**2 * (spread if activation.is_odd else 1)
    # Across, the output moves only as far as the units' slopes differ.
    across = peek(bend + 0.25 * power * spread / (noise + 0.3 * linear), 4 + 0.05 * power / noise)
    along = peek(bend + linear / noise, 4 + power / noise)
    counts = [math.sqrt(1 + value) * radius / spacing for value in (along, across)]
    ball = math.pi ** (k / 2) / math.gamma(k / 2 + 1)
    thinning = max(ball * counts[0] * counts[1] ** (k - 1) / _MOST_NODES, 1) ** (1 / k)
    return math.ceil(counts[0] / thinning), math.ceil(counts[1] / thinning)


def _factor_along(V: Tensor, weights: Tensor) -> Tensor:
    """C with C C^T = V, such that weights . C t depends on the first entry of t alone."""
    lower = torch.linalg.cholesky_ex(V).L
    direction = torch.nn.functional.normalize(weights @ lower, dim=-1, eps=1e-150)
    identity = torch.eye(len(weights), dtype=V.dtype, device=V.device)
    mirror = direction + identity[0] * torch.where(direction[:, :1] < 0, -1, 1)
    return lower @ (identity - 2 * outer(mirror, mirror) / mirror.square().sum(-1)[:, None, None])


@kept(16)
def _lattice(k: int, along: int, across: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Nodes in a ball and log weights for N(0, I), with its covariance exactly right."""
    steps = torch.tensor(_steps_in_ball(k, along, across), dtype=torch.float64, device=device)
    t = LATTICES[k][1] * steps
    log_weights = (-0.5 * t.square().sum(-1)).log_softmax(0)
    return t * (log_weights.exp() @ t.square()).rsqrt(), log_weights


@worked_out_once
def _steps_in_ball(k: int, along: int, across: int) -> list[list[float]]:
    axes = [(np.arange(-n, n) + 0.5) / n for n in (along, *[across] * (k - 1))]
    t = np.stack(np.meshgrid(*axes), -1).reshape(-1, k)
    return t[np.square(t).sum(-1) <= 1].tolist()

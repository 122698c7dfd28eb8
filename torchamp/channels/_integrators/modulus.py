"""The modulus of a complex field z ~ CN(omega, V), which has the Rice distribution.

For complex fields, g = d ln Z / d conj(omega) and dg = d g / d omega.
"""

import math

import torch
from torch import Tensor

from torchamp._core.normal import gauss_legendre, log_density
from torchamp.channels._evidence import Evidence

# Beyond this concentration, 1 - I1 / I0 comes from its series, since the difference would cancel.
_CONCENTRATED = 500.0
_NODES, _REACH = 48, 7.5  # the reach is in standard deviations


def evidence(y: Tensor, omega: Tensor, V: Tensor, noise: Tensor | None) -> Evidence:
    wide = omega.to(torch.complex128)
    distance = (wide.real.square() + wide.imag.square() + 1e-280).sqrt()
    if noise is None:
        log_z, radial, dg, _ = _exact(y.double(), y.double() - distance, distance, V.double())
    else:
        log_z, radial, dg = _noisy(y.double(), distance, V.double(), noise.double())
    return Evidence(log_z.to(V), (radial / distance * wide).to(omega), dg.to(V))


def moments(omega: Tensor, V: Tensor) -> tuple[Tensor, Tensor]:
    """Mean and variance of |z|."""
    power, spread = omega.abs().double().square(), V.double()
    t = power / (2 * spread)
    bessels = (1 + 2 * t) * torch.special.i0e(t) + 2 * t * torch.special.i1e(t)
    mean = 0.5 * (math.pi * spread).sqrt() * bessels
    series = spread * (0.5 - 1 / (16 * t.clamp(min=1)))
    return mean.to(V), torch.where(t > 1e4, series, power + spread - mean.square()).to(V)


def _exact(r: Tensor, gap: Tensor, distance: Tensor, V: Tensor) -> tuple[Tensor, ...]:
    """For the label r = |omega| + gap: ln Z, g along omega, dg, and E cos of the phase's error."""
    concentration = 2 * r * distance / V
    bessel = torch.special.i0e(concentration)
    cosine, x = torch.special.i1e(concentration) / bessel, 1 / concentration.clamp(min=1)
    series = x * (1 / 2 + x * (1 / 8 + x * (1 / 8 + x * (25 / 128 + x * 13 / 32))))
    deficit = torch.where(concentration > _CONCENTRATED, series, 1 - cosine)
    log_z = (2 * r.clamp(min=1e-150) * bessel / V).log() - gap.square() / V
    # Two forms of r cosine - distance: the first cancels when the phase is loose.
    pull = torch.where(concentration > 1, gap - r * deficit, r * cosine - distance)
    return log_z, pull / V, (r.square() * deficit * (1 + cosine) / V - 1) / V, cosine


def _noisy(y: Tensor, distance: Tensor, V: Tensor, noise: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """An average over r = |z| > 0, whose weight is a Gaussian times a factor that varies slowly."""
    y, distance, V = (t[..., None] for t in torch.broadcast_tensors(y, distance, V))
    share = V / (V + 2 * noise)
    shift, deviation = share * (y - distance), (share * noise).sqrt()
    # In standard deviations from the Gaussian's centre. If that lies below zero, its tail is short.
    wall = -(distance + shift) / deviation
    low, high = wall.clamp(min=-_REACH), (wall.relu().square() + _REACH**2).sqrt()
    nodes, weights = gauss_legendre(_NODES, V)
    t = low + (high - low) * nodes
    r = deviation * ((low - wall) + (high - low) * nodes)
    gap, excess = shift + deviation * t, (1 - share) * (y - distance) - deviation * t

    log_z, radial, dg, cosine = _exact(r, gap, distance, V)
    log_z = log_z + log_density(excess, noise) + (deviation * (high - low) * weights).log()
    through_field = Evidence(log_z, radial, dg).total()
    # Where the noise is the wider, those terms cancel, and differentiating the likelihood does not.
    posterior, slope = log_z.softmax(-1), excess / noise
    g = 0.5 * (posterior * slope * cosine).sum(-1)
    laplacian = (posterior * (slope.square() - 1 / noise + slope / r)).sum(-1)
    through_label = Evidence(through_field.log_z, g, 0.25 * laplacian - g.square())
    return through_label.where(V[..., 0] < noise, through_field)

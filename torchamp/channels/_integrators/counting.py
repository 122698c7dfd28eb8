"""The chance that a given number of equally correlated Gaussian units are positive.

Write z_l = u_l + w_l + c, with independent standard w_l and a common c ~ N(0, tau). Given c the
units are independent, and their count comes out of a discrete Fourier transform. Learning makes
the units anticorrelated, tau < 0, and then the same holds with c on an imaginary line. The cost is
polynomial in K.

Both sums cancel, so on their own they have only absolute accuracy. Two tilts make the event
typical, and so the accuracy relative: the line passes through the saddle point in c, and each
positive unit is given a weight exp(mu).
"""

import math

import torch
from torch import Tensor
from torch.special import log_ndtr

from torchamp._core.normal import LOG_SQRT_2PI
from torchamp.channels._evidence import Evidence, sign_of
from torchamp.channels._integrators.blocks import in_blocks, mixed, outer, peek

# How many standard deviations each rule covers, by whether it must be precise.
_REACH = {True: 7.5, False: 5.5}
# The trapezoid rule for Mills' ratio has an error of exp(-2 pi^2 / spacing^2).
_MILLS_SPACING = 0.75
_MILLS_REACH = 8.5
# Off the CPU, rules are sized for V's eigenvalues along and across the sum to differ by this.
_ASSUMED_ANISOTROPY = 100.0


def count_evidence(u: Tensor, tau: Tensor, count: Tensor, exact: Tensor, precise: bool) -> Evidence:
    """For at least `count` positive units, or, where `exact`, for just that many.

    u is (groups, rows, K); count and exact are (groups, rows); tau > -1 / K is (groups,).
    """
    reach = _REACH[precise]
    parts = []
    # A rule's nodes scale with sqrt(|tau|), which has no derivative at zero.
    if peek(-tau, 1) >= 0:
        parts.append(_anticorrelated(u, tau.clamp(max=-1e-14), count, exact, reach))
    if peek(tau, 1) > 0:
        parts.append(_correlated(u, tau.clamp(min=1e-14), count, exact, reach))
    if len(parts) == 1:
        return parts[0]
    pairs = zip(*parts, strict=True)
    return Evidence(*(torch.where(tau.view(-1, *[1] * (a.dim() - 1)) > 0, b, a) for a, b in pairs))


def _steps(count: int, like: Tensor) -> Tensor:
    return torch.arange(count, dtype=like.dtype, device=like.device)


@torch.no_grad()
def _tilt(u: Tensor, tau: Tensor, count: Tensor, exact: Tensor) -> Tensor:
    """c / tau near the saddle point, taking the event to be met in the cheapest way."""
    u = u.sort(-1, descending=True).values
    needed = _steps(u.shape[-1], u) < count[..., None]
    side = torch.where(needed, 1.0, -exact[..., None].to(u.dtype))
    tilt, tau = torch.zeros_like(count), tau[:, None]
    for _ in range(7):  # Newton's method, with softplus standing in for the normal hazard
        shortfall = -side * (u + (tau * tilt)[..., None])
        slope = (side * torch.nn.functional.softplus(shortfall)).sum(-1)
        tilt = tilt + (slope - tilt) / (1 + tau * (side.abs() * shortfall.sigmoid()).sum(-1))
    return tilt


def _anticorrelated(u: Tensor, tau: Tensor, count: Tensor, exact: Tensor, reach: float) -> Evidence:
    k, tilt = u.shape[-1], _tilt(u, tau, count, exact)
    # Along c = tau tilt + i b, the integrand is a characteristic function of the units' sum,
    # under a Gaussian window of this variance.
    window = -tau / (1 + k * tau)
    spacing = 2 * math.pi / (reach * (k + 1 / window).sqrt() + 0.4 * k)
    # With many units that function has died out long before the window does.
    longest = reach + math.exp(min(reach**2 / k, 20))
    extent = (reach * window.sqrt()).clamp(max=longest)
    assumed = min(reach * math.sqrt(_ASSUMED_ANISOTROPY / k), longest)
    nodes = math.ceil(peek(extent / spacing, assumed * (reach * k**0.5 + 0.4 * k) / 6))
    spacing = torch.minimum(spacing, extent / nodes)[:, None]
    b = spacing * (_steps(nodes, u) + 0.5)  # the nodes at -b give the complex conjugate
    weights = 2 * spacing * torch.exp(-0.5 * b.square() / window[:, None] - LOG_SQRT_2PI)
    weights = weights * (-tau[:, None]).rsqrt()
    largest = peek(b, assumed)

    def evaluate(u: Tensor, tilt: Tensor, count: Tensor, exact: Tensor, *rule: Tensor) -> Evidence:
        b, weights, tau = rule
        centre = tau[:, None] * tilt
        phases = weights[:, None] * torch.exp(-1j * (tilt[..., None] * b[:, None]))
        evidence = _along_line(
            u + centre[..., None], count, exact, b, phases, largest, reach < _REACH[True]
        )
        return evidence.scaled(-0.5 * centre * tilt)

    cost = nodes * (k + 1) * k * 2
    return Evidence(*in_blocks(evaluate, cost, (u, tilt, count, exact), (b, weights, tau)))


def _correlated(u: Tensor, tau: Tensor, count: Tensor, exact: Tensor, reach: float) -> Evidence:
    k, tilt = u.shape[-1], _tilt(u, tau, count, exact)
    nodes = math.ceil((reach + 1) * reach / math.pi * math.sqrt(peek(1 + k * tau, 4)))
    spacing = 2 * (reach + 1) / nodes
    t = spacing * (_steps(nodes, u) - (nodes - 1) / 2)

    def evaluate(u: Tensor, tilt: Tensor, count: Tensor, exact: Tensor, tau: Tensor) -> Evidence:
        standard = tau.sqrt()[:, None, None] * tilt[..., None] + t
        x = u[:, :, None] + (tau.sqrt()[:, None, None] * standard)[..., None]
        count, exact = (e[..., None].expand_as(standard).reshape(1, -1) for e in (count, exact))
        one = u.new_ones(1, 1)
        log_z, g, dg = _along_line(x.view(1, -1, k), count, exact, 0 * one, one[None] + 0j, 0)
        log_z = log_z.view_as(standard) - 0.5 * standard.square() + math.log(spacing) - LOG_SQRT_2PI
        return mixed(Evidence(log_z, g.reshape(x.shape), dg.reshape(*x.shape, k)))

    return Evidence(*in_blocks(evaluate, nodes * k * (2 * k + 24), (u, tilt, count, exact), (tau,)))


def _along_line(
    x: Tensor,
    count: Tensor,
    exact: Tensor,
    b: Tensor,
    weights: Tensor,
    largest: float,
    rough: bool = False,
) -> Evidence:
    """The real part of sum_b weights exp(-K b^2 / 2) P(event | independent units at x + i b)."""
    k = x.shape[-1]
    with torch.no_grad():  # the result does not depend on these scales
        log_up, log_down = log_ndtr(x), log_ndtr(-x)
        barriers = (log_down - log_up).sort(-1).values
        ranks = torch.stack([count - 1, count.clamp(max=k - 1)], -1).long()
        last_in, first_out = barriers.gather(-1, ranks).unbind(-1)
        mu = (last_in.clamp(min=0) + exact * first_out.clamp(max=0))[..., None]
        log_norm = torch.logaddexp(log_up + mu, log_down)
        surplus = _steps(k + 1, x) - count[..., None]
        allowed = torch.where(exact[..., None], surplus == 0, surplus >= 0)
        # Roots of unity, turned so that no factor vanishes for a unit at even odds.
        angles = 2 * math.pi * (_steps(k + 1, x) + 0.25) / (k + 1)
        inverse = torch.exp(-1j * outer(_steps(k + 1, x), angles)) / (k + 1)
        coefficients = (torch.exp(-mu * surplus * allowed) * allowed + 0j) @ inverse
        roots = torch.exp(1j * angles)

    log_density, above = -0.5 * x.square() - LOG_SQRT_2PI, x >= 0
    log_scale = log_norm.sum(-1) - mu[..., 0] * count
    logs = log_density, log_density + mu - log_norm, log_density - log_norm, above * mu - log_norm
    scales = torch.stack(logs).clamp(min=-60).exp()
    # Single precision is faster, and will do unless some row is deep in a tail.
    if rough and peek(mu.abs(), math.inf) < 15:
        x, b, scales = x.float(), b.float(), scales.float()
        weights, coefficients, roots = (
            t.to(torch.complex64) for t in (weights, coefficients, roots)
        )
    density, edge_up, edge_down, bulk_scale = scales

    # Axes from here on: groups, rows, units, nodes, roots.
    wave, tail = _complex_tail(x, b, largest)
    bulk = bulk_scale[..., None] * (_gaussian(b)[:, None, None] - density[..., None] * tail)
    tail = torch.where(above, edge_down, edge_up)[..., None] * tail
    up, down = torch.where(above[..., None], bulk, tail), torch.where(above[..., None], tail, bulk)

    nearly_zero = torch.finfo(x.dtype).tiny ** 0.35
    factors = torch.addcmul((down + nearly_zero)[..., None], up[..., None], roots)
    slopes = wave[..., None] * (edge_up[..., None] * roots - edge_down[..., None])[..., None, :]
    ratios = slopes / factors
    terms = factors.prod(2) * (weights[..., None] * coefficients[:, :, None])
    z = terms.sum((-2, -1)).real.clamp(min=nearly_zero)
    weighted = ratios * (terms / z[..., None, None])[:, :, None]

    by_node = weighted.sum(-1)
    g = by_node.real.sum(-1)
    pairs = (weighted.flatten(-2) @ ratios.flatten(-2).mT).real
    own = (b[:, None, None] * by_node.imag).sum(-1) - x * g
    dg = pairs.diagonal_scatter(own, dim1=-2, dim2=-1) - outer(g, g)
    return Evidence(z.log() + log_scale, g.double(), dg.double())


def _gaussian(x: Tensor) -> Tensor:
    """exp(-x^2 / 2), kept clear of the subnormal numbers that slow a CPU down."""
    return (-0.5 * x.square()).clamp(min=-45).exp()


def _complex_tail(x: Tensor, b: Tensor, largest: float) -> tuple[Tensor, Tensor]:
    """exp(-i x b), and exp(-b^2 / 2) / phi(x) times the lesser of Phi(x + i b) and its complement.

    Mills' ratio at |x| + i b is E 1 / (|x| + i v) with v ~ N(b, 1). On a grid in v that is one
    matrix product for all x and b, and the pole at v = i |x| adds a term in closed form.
    """
    first = math.ceil(_MILLS_REACH / _MILLS_SPACING)
    v = _MILLS_SPACING * (_steps(2 * first + math.ceil(largest / _MILLS_SPACING), x) - first + 0.5)
    density = _MILLS_SPACING / math.sqrt(2 * math.pi) * _gaussian(v[:, None] - b[:, None])
    side = sign_of(x)[..., None]
    distance = side * x[..., None]
    lorentzian = (distance.square() + v.square()).reciprocal().flatten(1, 2)
    real, imaginary = (
        (lorentzian @ kernel).view(*x.shape, -1) for kernel in (density, v[:, None] * density)
    )
    rate = 2 * math.pi / _MILLS_SPACING
    near = distance.clamp(max=rate)
    pole = (distance < rate) * torch.sigmoid(-rate * near) * torch.exp(0.5 * near**2 + LOG_SQRT_2PI)
    angle = x[..., None] * b[:, None, None]
    wave = torch.complex(angle.cos(), -angle.sin())
    mills = torch.complex(distance * real, -side * imaginary)
    return wave, wave * mills + pole * _gaussian(b)[:, None, None]

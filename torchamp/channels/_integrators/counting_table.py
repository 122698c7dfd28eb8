"""The sign committee's Z_out as tabulated `Factors`. `counting.py` has the exact method.

Write z_l = u_l + w_l + c, with independent standard w_l and a common c of variance tau, which is
imaginary if tau < 0. Given c, unit l is positive with chance p_l = Phi(u_l + c), and the count of
positive units has the generating polynomial P(t) = prod_l (1 - p_l + p_l t). A tie is its
coefficient of t^h, with h = K // 2, and a majority is that of (P(t) - 1) / (t - 1). A middle
coefficient is a mean over only h + 1 roots of unity. So a lane is a node in c and a root.
"""

import functools
import math
from typing import NamedTuple

import numpy as np
import torch

from torchamp.channels._integrators.factors import Factors, in_lanes, negligible

# A factor is constant beyond so many deviations, in any precision.
_SATURATED = 8.5
# Nodes are spaced by a power of this, so that one table serves many steps.
_LADDER = 2**0.125
# Below this, tau changes nothing.
_NEGLIGIBLE = 1e-14
_MOST_NODES = 400
# The factor at c = i b has the wavelength 2 pi / b, and its lane's size falls as b^-K. So cells
# shrink in proportion once b passes this share of reach K^2, but by no more than the second number.
_RESOLVED, _MOST_SHRINKING = 1 / 3, 4


class _Precision(NamedTuple):
    reach: float  # of the rule in c, in standard deviations
    order: int  # of a cell's Taylor series
    cells: int  # in a deviation; as few as will do, so that the table stays in the cache


_PRECISIONS = {torch.float32: _Precision(5.6, 6, 6), torch.float64: _Precision(7.8, 8, 10)}


def counting_factors(scales: torch.Tensor, tau: float, dtype: torch.dtype) -> Factors | None:
    """For u = sign scales omega. None if the table would be too large.

    Labels of kind 0 are a majority of positive units, and those of kind 1 a tie.
    """
    k, device = len(scales), scales.device
    reach, is_imaginary = _PRECISIONS[dtype].reach, tau < 0
    # The integrand is a window of this variance, times a function of bandwidth sqrt(K).
    window = max(abs(tau), _NEGLIGIBLE) / (1 + k * min(tau, 0))
    extent = min(reach * window**0.5, reach + math.exp(min(reach**2 / k, 20)))
    widest = 2 * math.pi / (reach * math.sqrt(k + 1 / window) + 0.4 * k)
    rung = math.floor(math.log(widest, _LADDER))
    spacing = _LADDER**rung
    count = math.ceil((extent if is_imaginary else reach * window**0.5) / spacing)
    shrinking = max(is_imaginary * count * spacing / (_RESOLVED * reach * k**2), 1)
    if count > _MOST_NODES or shrinking > _MOST_SHRINKING:
        return None
    cells = math.ceil(shrinking * _PRECISIONS[dtype].cells)
    nodes = _nodes(spacing, count, is_imaginary)
    taylor = _table(k, spacing, count, is_imaginary, cells, dtype, device)

    # The nodes at -i b give the complex conjugate of those at i b.
    masses = (1 + is_imaginary) * spacing * np.exp(-0.5 * np.abs(nodes) ** 2 / window)
    masses /= math.sqrt(2 * math.pi * max(abs(tau), _NEGLIGIBLE))
    coefficients = _coefficients(k)
    weights = (masses[:, None] * coefficients[:, None]).reshape(2, -1)
    constants = [-coefficients[0].sum().real * (masses @ np.exp(-0.5 * k * nodes.imag**2)), 0.0]
    zeros = torch.zeros(2, k, dtype=torch.float64, device=device)
    return Factors(
        taylor=taylor,
        weights=in_lanes(torch.from_numpy(weights), dtype).to(device),
        constants=taylor.new_tensor(constants),
        waves=zeros[:, :0],
        loadings=zeros[0],
        shifts=zeros[:1],
        chances=zeros.new_ones(1),
        slopes=cells * scales,
        origin=(taylor.shape[1] - 1) / 2,
    )


def _nodes(spacing: float, count: int, is_imaginary: bool) -> np.ndarray:
    steps = spacing * (np.arange(0 if is_imaginary else -count, count) + 0.5)
    return steps * (1j if is_imaginary else 1 + 0j)


def _roots(k: int) -> np.ndarray:
    """Of -1, which keeps them clear of t = 1."""
    count = k // 2 + 1
    return np.exp(1j * math.pi * (2 * np.arange(count) + 1) / count)


@functools.cache
def _coefficients(k: int) -> np.ndarray:
    """Of P(t) at each root: for a majority, and for a tie."""
    roots = _roots(k)
    tie = roots ** -(k // 2) / len(roots)
    return np.stack([tie / (roots - 1), tie])


@functools.lru_cache(maxsize=8)
def _table(
    k: int,
    spacing: float,
    count: int,
    is_imaginary: bool,
    cells: int,
    dtype: torch.dtype,
    device: torch.device,
) -> torch.Tensor:
    """Each factor is taken times exp(-(Im c)^2 / 2), which bounds it."""
    from scipy.special import wofz

    c, step = _nodes(spacing, count, is_imaginary), 1 / cells
    half = math.ceil((_SATURATED + c.real.max()) / step)
    z = step * np.arange(-half, half + 1)[:, None] + c
    bound, density = np.exp(-0.5 * c.imag**2), np.exp(-0.5 * z.real**2 - 1j * z.real * z.imag)
    side = np.where(z.real > 0, 1, -1)
    tail = 0.5 * density * wofz(1j * side * z * math.sqrt(0.5))
    # Each derivative of the density follows from the last two, as Hermite's polynomials do.
    series = [np.where(side > 0, bound - tail, tail)]
    before, derivative = 0 * density, density / math.sqrt(2 * math.pi)
    for n in range(1, _PRECISIONS[dtype].order + 1):
        series.append(derivative * (step**n / math.factorial(n)))
        before, derivative = derivative, -z * derivative - (n - 1) * before
    factors = np.stack(series, 1)[..., None] * (_roots(k) - 1)
    factors[:, 0] += bound[:, None]
    with torch.inference_mode(False):
        taylor = in_lanes(torch.from_numpy(factors).flatten(-2)[None], dtype)
        # Subnormal numbers would slow a CPU down.
        return taylor.masked_fill_(taylor.abs() < negligible(dtype), 0).to(device)

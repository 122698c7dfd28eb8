"""The soft committee's Z_out as tabulated `Factors`.

`split_covariance` writes the fields, in units of each unit's own deviation, as x + w, with w
standard but for a window exp(-gamma (e . w)^2 / 2). That window and the label's noise are each
the mean of a wave, exp(i b e . w) and exp(i k (output - y)). Given b and k the units are
independent, so a lane is a node in b and one in k, and unit l has the factor

    f_l(x) = E exp(i b e_l (x + w) + i k weight_l activation(deviation_l (x + w))).
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchamp.channels._integrators.activations import Activation
from torchamp.channels._integrators.common_factors import Split, split_covariance
from torchamp.channels._integrators.factors import Factors, padded

# A label is typical within so many deviations of the output. The period in y covers that too.
_TYPICAL = 4.5
# The error of the rule for shifts is relative, and so may be that of so much less reach.
_SHIFT_SLACK = 1.7
_CELL = 0.35  # in deviations
_CELLS_TOGETHER = 16
# The rule crowds its nodes over so many of its steps on either side of a kink at zero.
_CROWDED = 4.0
# Past these, the lattice is the faster.
_MOST_ENTRIES, _MOST_TERMS = 2**23, 2**17


class _Precision(NamedTuple):
    reach: float  # of every rule, in standard deviations
    order: int  # of a cell's Taylor series


_PRECISIONS = {torch.float32: _Precision(6.0, 6), torch.float64: _Precision(7.0, 8)}


class SoftTable(NamedTuple):
    factors: Factors
    period: float  # in y: a label that is off by so much looks typical again
    spread: float  # a bound on the deviation of a label


def soft_table(
    activation: Activation,
    weights: Sequence[float],
    noise: float,
    V: np.ndarray,
    omega: Tensor,
    dtype: torch.dtype,
) -> SoftTable | None:
    """For these fields, (rows, K). None if it would be too large."""
    (reach, order), w = _PRECISIONS[dtype], np.array(weights)
    split = split_covariance(V, math.exp(-0.5 * (reach - _SHIFT_SLACK) ** 2))
    if split is None:
        return None
    # The output varies no more than a linear one whose slopes are each zero or the steepest.
    corners = np.array(list(itertools.product((0, activation.steepest), repeat=len(w)))) * w
    spread = math.sqrt(noise + np.einsum("ci,ij,cj->c", corners, V, corners).max())
    period = (reach + _TYPICAL) * spread
    b, k, masses = _lanes(split, noise, period, reach)

    slopes = omega.new_tensor(1 / (_CELL * split.deviations))
    margin = np.abs(split.shifts).max() / _CELL + 1
    low, high = (float(end) for end in torch.aminmax(omega * slopes))
    first, cells = math.floor(low - margin), math.ceil(high - low + 2 * margin) + 2
    too_large = len(w) * cells * (order + 1) * 2 * len(b) > _MOST_ENTRIES
    if too_large or len(b) * len(split.chances) > _MOST_TERMS:
        return None

    # Units that are alike share a table.
    units = np.stack([w, split.deviations, split.loadings], -1)
    units = units[:1] if np.allclose(units, units[0], rtol=1e-12, atol=0) else units
    like = omega.new_empty(0, dtype=dtype)
    taylor = _taylor(activation, units, b, k, first, cells, like)
    # A lane may go if the product of its factors is small at every position.
    sizes = taylor[:, :, 0].square().sum(-2).amax(1).expand(len(w), -1).prod(0).sqrt()
    sizes = sizes.cpu().numpy() * masses
    used = np.flatnonzero(sizes > math.exp(-0.5 * reach**2) * sizes.max())
    # The phase counts positions from the table's first cell, and the factors count them from zero.
    lane_weights = masses * np.exp(-1j * b * _CELL * first * split.loadings.sum())
    parts = np.stack([lane_weights.real, lane_weights.imag])[None]
    factors = Factors(
        taylor=padded(taylor.index_select(-1, torch.from_numpy(used).to(omega.device))),
        weights=padded(like.new_tensor(parts[..., used])),
        constants=like.new_zeros(1),
        waves=padded(omega.new_tensor(np.stack([b, k])[:, used])),
        loadings=omega.new_tensor(_CELL * split.loadings),
        shifts=omega.new_tensor(split.shifts / _CELL),
        chances=omega.new_tensor(split.chances),
        slopes=slopes,
        origin=float(-first),
    )
    return SoftTable(factors, period, spread)


def _lanes(split: Split, noise: float, period: float, reach: float) -> tuple[np.ndarray, ...]:
    """b, k and the mass of each node of the trapezoid rule. Those at -k give the conjugate."""
    gamma = max(split.gamma, 1e-300)
    b_step, k_step = 2 * math.pi / (reach * math.sqrt(1 + 1 / gamma)), 2 * math.pi / period
    count = math.ceil(reach * gamma**0.5 / b_step)
    b = b_step * (np.arange(-count, count) + 0.5)
    masses = b_step * np.exp(-0.5 * b**2 / gamma) * math.sqrt((1 + 1 / gamma) / (2 * math.pi))
    if gamma < math.exp(-0.5 * reach**2):
        b, masses = np.zeros(1), np.ones(1)
    k = k_step * (np.arange(math.ceil(reach / noise**0.5 / k_step)) + 0.5)
    masses = np.outer(masses, k_step / math.pi * np.exp(-0.5 * noise * k**2))
    is_kept = masses > math.exp(-0.5 * reach**2) * masses.max()
    b, k = np.meshgrid(b, k, indexing="ij")
    return b[is_kept], k[is_kept], masses[is_kept]


def _taylor(
    activation: Activation,
    units: np.ndarray,
    b: np.ndarray,
    k: np.ndarray,
    first: int,
    cells: int,
    like: Tensor,
) -> Tensor:
    """Of each factor: the waves on a fine grid, against the derivatives of a Gaussian."""
    (reach, order), (weights, deviations, loadings) = _PRECISIONS[like.dtype], units.T
    reach += 1  # a derivative has wider tails
    frequencies = deviations * activation.bandwidth(k.max() * np.abs(weights))
    step = 2 * math.pi / (reach + (frequencies + np.abs(b).max() * np.abs(loadings)).max())
    crowded = _CROWDED * step * activation.has_kink
    lag = crowded * math.sqrt(math.pi) / 2

    # Each block of cells sees a window of the grid. x = u - lag erf(u / crowded) crowds the nodes.
    blocks, wide = math.ceil(cells / _CELLS_TOGETHER), like.double()
    centres = _CELL * (first + np.arange(blocks * _CELLS_TOGETHER).reshape(blocks, -1))
    starts = np.floor((centres[:, 0] - reach - lag) / step).astype(int)
    width = math.ceil((_CELL * _CELLS_TOGETHER + 2 * (reach + lag)) / step) + 1
    x = u = wide.new_tensor(step * np.arange(starts[0], starts[-1] + width))
    measure = torch.full_like(u, step / math.sqrt(2 * math.pi))
    if crowded:
        x, measure = u - lag * torch.erf(u / crowded), -measure * torch.expm1(-((u / crowded) ** 2))
    windows = torch.from_numpy(starts[:, None] - starts[0] + np.arange(width)).to(like.device)

    distance = (x[windows][:, None] - wide.new_tensor(centres)[..., None]).to(like)
    density = measure[windows][:, None].to(like) * torch.exp(-0.5 * distance.square().clamp(max=60))
    kernels = [density, _CELL * distance * density]  # He_n(distance) density cell^n / n!
    for n in range(2, order + 1):
        kernels.append((distance * kernels[-1] - _CELL * kernels[-2]) * (_CELL / n))

    weights_, deviations_, loadings_ = wide.new_tensor(units).T[..., None]
    sources = torch.stack([loadings_ * x, weights_ * activation.value(deviations_ * x)], -1)
    angles = sources.to(like) @ like.new_tensor(np.stack([b, k]))
    waves = torch.cat([angles.cos(), angles.sin()], -1)
    kernel, taylor = torch.stack(kernels, 2).flatten(1, 2), []
    for block, start in enumerate(starts - starts[0]):
        taylor.append(kernel[block] @ waves[:, start : start + width])
    return torch.cat(taylor, 1).view(len(units), -1, order + 1, 2, len(b))[:, :cells]

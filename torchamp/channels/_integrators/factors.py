"""Z_out as a short sum of products, with one tabulated factor for each hidden unit.

A Fourier transform makes the units of a committee independent. Each term of that transform is a
*lane*, and each unit's factor in it depends on the unit's own field alone. So the factors can be
tabulated once for all the rows that share a V. With x_l the position of unit l,

    Z = constant + sum over lanes j of Re[ weight_j exp(-i phase_j) prod_l f_lj(x_l) ],
    phase_j = wave_j (loadings . x) + pitch_j y,

averaged over a few shifts of x. The sum cancels, so its error is absolute, and rows with a small Z
need another method.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from torchamp.channels._evidence import Evidence

# The kernels take this many lanes at once.
_LANE_GROUP = 16
_BLOCK_ENTRIES = 2**17
# The least Z that is reported. Below its own error, g would be huge and spoil even an average.
_LEAST_Z = {torch.float32: 2e-7, torch.float64: 1e-12}


class Factors(NamedTuple):
    """Complex numbers have an axis of length 2 before the lanes. Positions count cells."""

    taylor: Tensor  # about each cell's centre: (K or 1, cells, order + 1, 2, lanes)
    weights: Tensor  # for each kind of label: (kinds, 2, lanes)
    constants: Tensor  # (kinds,)
    # The rest is in float64. With no waves, there is no phase.
    waves: Tensor  # (2, lanes or 0): the wave and the pitch
    loadings: Tensor  # (K,)
    shifts: Tensor  # (count, K)
    chances: Tensor  # (count,)
    slopes: Tensor  # the cells in a unit of omega, (K,)
    origin: float  # the position of omega = 0

    @property
    def least_z(self) -> float:
        return _LEAST_Z[self.taylor.dtype]

    @property
    def negligible(self) -> float:
        return negligible(self.taylor.dtype)


class Rows(NamedTuple):
    """A position is origin + sign slope omega. Beyond the table, it counts as at its end."""

    omega: Tensor  # (rows, K)
    signs: Tensor  # (rows,), like the rest
    kinds: Tensor
    labels: Tensor


class Table(NamedTuple):
    factors: Factors
    rows: Rows
    least_log_z: float  # of a row that may be trusted


class Placed(NamedTuple):
    """`Rows`, in float64."""

    positions: Tensor
    kinds: Tensor
    labels: Tensor


def in_lanes(values: Tensor, dtype: torch.dtype) -> Tensor:
    """From complex (..., lanes) to real (..., 2, lanes)."""
    return padded(torch.view_as_real(values).mT.to(dtype))


def padded(values: Tensor) -> Tensor:
    return torch.nn.functional.pad(values, (0, -values.shape[-1] % _LANE_GROUP)).contiguous()


def negligible(dtype: torch.dtype) -> float:
    """An entry of a table below this may count as zero."""
    return torch.finfo(dtype).tiny ** 0.25


def evaluate(factors: Factors, rows: Rows, backend: str) -> Evidence:
    """By the "numba" or "triton" kernel, or by the plain "torch" that tests hold them to."""
    if backend == "numba":
        from torchamp._kernels.factors import evaluate as in_numba

        return Evidence(*in_numba(factors, rows))
    slopes = rows.signs[:, None] * factors.slopes
    placed = Placed(factors.origin + slopes * rows.omega, rows.kinds, rows.labels.double())
    if backend == "triton":
        from torchamp._kernels import gpu

        z, first, second = gpu.run("factors", factors, placed, factors.negligible)
    else:
        z, first, second = _in_torch(factors, placed, factors.negligible)
    z = (z + factors.constants[rows.kinds]).clamp(min=factors.least_z)
    g, slopes = first / z[:, None], slopes.to(z)
    dg = second / z[:, None, None] - g[:, :, None] * g[:, None, :]
    found = z.log(), slopes * g, slopes[:, :, None] * dg * slopes[:, None, :]
    return Evidence(*(part.to(rows.omega.dtype) for part in found))


def _in_torch(factors: Factors, rows: Placed, small: float) -> list[Tensor]:
    size = max(_BLOCK_ENTRIES // (factors.taylor.shape[-1] * len(factors.loadings)), 1)
    size *= 1 if rows.positions.is_cpu else 64
    blocks = zip(*(part.split(size) for part in rows), strict=True)
    parts = zip(*(_sums(factors, Placed(*block), small) for block in blocks), strict=True)
    return [torch.cat(part) for part in parts]


def _sums(factors: Factors, rows: Placed, small: float) -> list[Tensor]:
    """Z less its constant, with its gradient and Hessian in the positions."""
    taylor, k = factors.taylor, len(factors.loadings)
    tables, totals = torch.arange(k, device=taylor.device) % len(taylor), []
    orders = torch.arange(taylor.shape[2], device=taylor.device)
    for shift, chance in zip(factors.shifts, factors.chances, strict=True):
        x = rows.positions + shift
        inside = x.nan_to_num(0).clamp(0, taylor.shape[1] - 1)
        cells = inside.round()
        t = (inside - cells).to(taylor)[..., None]
        powers = [t ** (orders - n).clamp(min=0) for n in range(3)]
        basis = torch.stack([powers[0], orders * powers[1], orders * (orders - 1) * powers[2]], -2)
        values = (basis @ taylor[tables, cells.long()].flatten(-2)).unflatten(-1, (2, -1))
        f, slope, bend = torch.complex(*values.unbind(-2)).unbind(-2)  # (rows, K, lanes)
        # A factor that vanishes takes the product with it, so the ratios need only stay finite.
        f = torch.complex(torch.where(f.real.abs() < small, small, f.real), f.imag)
        first, second = slope / f, bend / f
        term = chance * torch.complex(*factors.weights[rows.kinds].unbind(-2)) * f.prod(1)
        if factors.waves.shape[-1]:
            phase = torch.stack([x @ factors.loadings, rows.labels], -1) @ factors.waves
            term = term * torch.exp(-1j * phase).to(term)
            carrier = (-1j * factors.loadings[:, None] * factors.waves[0]).to(term)
            first, second = first + carrier, second + carrier * (2 * first + carrier)
        pairs = ((term[:, None] * first) @ first.mT).real
        own = (term[:, None] * second).real.sum(-1)
        hessian = pairs.diagonal_scatter(own, dim1=-2, dim2=-1)
        totals.append((term.real.sum(-1), (term[:, None] * first).real.sum(-1), hessian))
    return [torch.stack(part).sum(0) for part in zip(*totals, strict=True)]

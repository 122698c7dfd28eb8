"""The Numba kernel for a sum of products of tabulated factors. See `channels._integrators.factors`.

A complex number is a pair of packs, which hold its two parts for sixteen lanes.
"""

import math
from typing import Any, NamedTuple

import numba
import numpy as np
import torch
from torch import Tensor

from torchamp._kernels.launch import as_operand, helper, inline, kernel, launch
from torchamp._kernels.packs import WIDTH, load, spread, store, total, unless_below, zero_packs

# The Taylor series of cos(x) and of sin(x) / x in x^2, highest first. Exact for |x| < pi / 4.
_COSINE = np.array([(-1) ** n / math.factorial(2 * n) for n in range(7, -1, -1)])
_SINE = np.array([(-1) ** n / math.factorial(2 * n + 1) for n in range(7, -1, -1)])


class Work(NamedTuple):
    """The fields of `Factors` and of `Rows` as arrays, and room for the results."""

    limits: np.ndarray  # the least Z, a negligible entry, and the least term
    taylor: np.ndarray
    weights: np.ndarray
    constants: np.ndarray
    waves: np.ndarray
    loadings: np.ndarray
    shifts: np.ndarray
    chances: np.ndarray
    slopes: np.ndarray
    origin: float
    omega: np.ndarray
    signs: np.ndarray
    kinds: np.ndarray
    labels: np.ndarray
    log_z: np.ndarray
    g: np.ndarray
    dg: np.ndarray


def prepare(factors: Any, rows: Any) -> tuple[tuple[int, ...], Work]:
    taylor, (count, k) = factors.taylor, rows.omega.shape
    found = [taylor.new_empty((count, *[k] * axes)) for axes in range(3)]
    # A term above this, times two ratios that are not negligible, is never subnormal and slow.
    least_term = 10 * torch.finfo(taylor.dtype).tiny / factors.negligible**2
    limits = taylor.new_tensor([factors.least_z, factors.negligible, least_term])
    omega, signs, labels = (part.to(taylor) for part in (rows.omega, rows.signs, rows.labels))
    parts = limits, *factors, omega, signs, rows.kinds, labels, *found
    # The length of a tuple is known when the kernel is compiled, so loops over it are unrolled.
    return (0,) * taylor.shape[2], Work(*map(as_operand, parts))


def evaluate(factors: Any, rows: Any) -> tuple[Tensor, ...]:
    """ln Z, g and dg, in the precision of omega."""
    orders, work = prepare(factors, rows)
    launch(_evaluate, orders, work)
    return tuple(torch.from_numpy(x).to(rows.omega.dtype) for x in (work.log_z, work.g, work.dg))


@helper
def _times(a: Any, b: Any) -> Any:
    return a[0] * b[0] - a[1] * b[1], a[0] * b[1] + a[1] * b[0]


@helper
def _real_product(a: Any, b: Any) -> Any:
    return a[0] * b[0] - a[1] * b[1]


@helper
def _read(array: Any, slot: int) -> Any:
    return load(array, 2 * slot * WIDTH), load(array, (2 * slot + 1) * WIDTH)


@helper
def _write(array: Any, slot: int, value: Any) -> None:
    store(array, 2 * slot * WIDTH, value[0])
    store(array, (2 * slot + 1) * WIDTH, value[1])


@helper
def _add(sums: Any, slot: int, pack: Any) -> None:
    store(sums, slot * WIDTH, load(sums, slot * WIDTH) + pack)


@helper
def _take(sums: Any, slot: int) -> Any:
    """The total of a slot, which is then cleared."""
    found = total(load(sums, slot * WIDTH))
    store(sums, slot * WIDTH, spread(0, sums))
    return found


@helper
def _horner(orders: Any, taylor: Any, first: int, t: Any) -> Any:
    """The value, slope and second derivative of the series that starts at this entry."""
    last, stride = len(orders) - 1, 2 * taylor.shape[-1]
    half = load(taylor, first + last * stride)
    value = half * t + load(taylor, first + (last - 1) * stride)
    slope, value = half * t + value, value * t + load(taylor, first + (last - 2) * stride)
    for n in range(last - 3, -1, -1):
        half, slope = half * t + slope, slope * t + value
        value = value * t + load(taylor, first + n * stride)
    return value, slope, half + half


@helper
def _phase(angles: Any, lane: int) -> Any:
    """exp(4 i angles)."""
    x, cosine, sine = load(angles, lane), spread(0, angles), spread(0, angles)
    for n in range(len(_COSINE)):
        cosine = cosine * (x * x) + spread(_COSINE[n], angles)
        sine = sine * (x * x) + spread(_SINE[n], angles)
    twice = _times((cosine, sine * x), (cosine, sine * x))
    return _times(twice, twice)


@helper
def _include(orders: Any, limits: Any, taylor: Any, first: int, t: Any, term: Any) -> Any:
    """term f, and the ratios f' / f and f'' / f, for one unit's factor f."""
    re, im = _horner(orders, taylor, first, t), _horner(orders, taylor, first + taylor.shape[-1], t)
    # A factor that vanishes takes the product with it, so the ratios need only stay finite.
    negligible, least, zero = spread(limits[1], taylor), spread(limits[2], taylor), t - t
    f = unless_below(re[0], negligible, negligible), im[0]
    scale = spread(1, taylor) / (f[0] * f[0] + f[1] * f[1])
    inverse, term = (f[0] * scale, zero - f[1] * scale), _times(term, f)
    term = unless_below(term[0], least, zero), unless_below(term[1], least, zero)
    return term, _times((re[1], im[1]), inverse), _times((re[2], im[2]), inverse)


@helper
def _accumulate(k: int, term: Any, ratios: Any, sums: Any) -> None:
    """The slots are Z, and then for each unit its slope and its row of the Hessian's triangle."""
    _add(sums, 0, term[0])
    slot = 1
    for unit in range(k):
        weighted = _times(term, _read(ratios, 2 * unit))
        _add(sums, slot, weighted[0])
        for other in range(unit):
            _add(sums, slot + 1 + other, _real_product(weighted, _read(ratios, 2 * other)))
        _add(sums, slot + 1 + unit, _real_product(term, _read(ratios, 2 * unit + 1)))
        slot += unit + 2


@helper
def _finish(work: Any, k: int, row: int, z: Any, sums: Any, slopes: Any) -> None:
    """From the derivatives of Z in the positions to those of ln Z in omega."""
    g, dg, slot = work.g, work.dg, 1
    for unit in range(k):
        scale = slopes[unit] / z
        g[row, unit] = work.signs[row] * scale * _take(sums, slot)
        for other in range(unit + 1):
            second = scale * slopes[other] * _take(sums, slot + 1 + other)
            dg[row, unit, other] = dg[row, other, unit] = second - g[row, unit] * g[row, other]
        slot += unit + 2


@inline
def scratch_for(work: Any) -> Any:
    """What one thread needs for `score_row`."""
    k, lanes, real = len(work.slopes), work.taylor.shape[-1], work.taylor.dtype
    sums, ratios = zero_packs((k + 1) * (k + 2) // 2, real), zero_packs(4 * k, real)
    firsts, offsets = np.empty(k, np.int64), np.empty(k, real)
    carriers, slopes = work.waves[0].astype(real), work.slopes.astype(real)
    return sums, ratios, np.empty(lanes, real), firsts, offsets, carriers, slopes


@helper
def score_row(orders: Any, work: Any, scratch: Any, k: int, row: int) -> None:
    """Write ln Z, g and dg."""
    sums, ratios, angles, firsts, offsets, carriers, rounded_slopes = scratch
    limits, taylor, waves = work.limits, work.taylor, work.waves
    (tables, cells, _, _, lanes), has_phase = taylor.shape, waves.shape[1] > 0
    for s in range(len(work.shifts)):
        along = 0.0
        for unit in range(k):
            x = work.signs[row] * work.slopes[unit] * work.omega[row, unit]
            x += work.origin + work.shifts[s, unit]
            along += work.loadings[unit] * x
            x = min(x, cells - 1.0) if x > 0 else 0.0
            cell = min(unit, tables - 1) * cells + int(x + 0.5)
            firsts[unit], offsets[unit] = cell * len(orders) * 2 * lanes, x - int(x + 0.5)
        label = work.labels[row]
        for j in range(waves.shape[1]):  # in float64, since a phase may be many turns
            turns = (waves[0, j] * along + waves[1, j] * label) * (0.5 / math.pi)
            angles[j] = (np.rint(turns) - turns) * (0.5 * math.pi)

        chance, own = spread(work.chances[s], taylor), 2 * work.kinds[row] * lanes
        for lane in range(0, lanes, WIDTH):
            re, im = load(work.weights, own + lane), load(work.weights, own + lanes + lane)
            term = chance * re, chance * im
            if has_phase:
                term = _times(term, _phase(angles, lane))
            for unit in range(k):
                at, t = firsts[unit] + lane, spread(offsets[unit], taylor)
                term, first, second = _include(orders, limits, taylor, at, t, term)
                if has_phase:  # whose own derivative is -i c
                    c = spread(work.loadings[unit], taylor) * load(carriers, lane)
                    rise = c * (first[1] + first[1] - c), c * (first[0] + first[0])
                    second = second[0] + rise[0], second[1] - rise[1]
                    first = first[0], first[1] - c
                _write(ratios, 2 * unit, first)
                _write(ratios, 2 * unit + 1, second)
            _accumulate(k, term, ratios, sums)
    z = max(work.constants[work.kinds[row]] + _take(sums, 0), limits[0])
    work.log_z[row] = math.log(z)
    _finish(work, k, row, z, sums, rounded_slopes)


@kernel
def _evaluate(threads: int, orders: Any, work: Any) -> None:
    for thread in numba.prange(threads):
        (count, k), scratch = work.omega.shape, scratch_for(work)
        for row in range(count * thread // threads, count * (thread + 1) // threads):
            score_row(orders, work, scratch, k, row)

"""The Numba kernel for all that a step of several units does with F, in one read of it.

A row's score depends on that row alone. So, given a table of the score, the row's share of F^T g is
added while the row is still in the cache. One loop takes F a for four new rows and F^T g for the
four before them, so that the arithmetic is done while the memory is awaited. For one unit there
is little arithmetic, and `dense.sweep` is a tenth faster with its loops apart.
"""

from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from torchamp._kernels import factors
from torchamp._kernels.dense import rows_of_thread
from torchamp._kernels.launch import helper, kernel, launch, thread_count
from torchamp._kernels.packs import (
    WIDTH,
    converted,
    load,
    prefetch,
    repeated,
    replaced,
    spread,
    store,
    total,
)

# Beyond so many units, the sums of four rows no longer fit in the registers.
_MOST_UNITS = 4
_ROWS = 4
_AHEAD = 1024  # how many columns early the memory is asked for


def suits(n: int, k: int) -> bool:
    return n >= WIDTH and k <= _MOST_UNITS


def sweep(F: Tensor, scales: Tensor, a: Tensor, table: Any) -> tuple[Tensor, ...]:
    """As `dense.sweep`, for a channel's `Table`. scales F a is added to the fields of its rows."""
    (n, k), whole, overlap = a.shape, len(a) // WIDTH * WIDTH, -len(a) % WIDTH
    # The last pack of a row overlaps the one before it, and there it meets zeros in place of a.
    columns = torch.cat([a[:whole].T, a.new_zeros(k, overlap), a[whole:].T], 1)
    shares = a.new_zeros(thread_count(), k, n + overlap)
    is_skipped = torch.zeros_like(scales, dtype=torch.bool)
    orders, work = factors.prepare(table.factors, table.rows)
    units = (0,) * k  # so that loops over them are unrolled
    launch(_sweep, units, F, scales, columns, shares, is_skipped, orders, work, table.least_log_z)
    field = shares.sum(0)
    field = torch.cat([field[:, :whole], field[:, whole + overlap :]], 1)
    found = map(torch.from_numpy, (work.omega, work.g, work.dg))
    return *found, field.T, is_skipped.nonzero()[:, 0]


@helper
def _four_packs(F: Any, first: int, j: int, like: Any) -> Any:
    """Past the end, the last row repeats: its products are dropped and its weights are zero."""
    n, last = F.shape[1], len(F) - 1
    return (
        converted(load(F, min(first, last) * n + j), like),
        converted(load(F, min(first + 1, last) * n + j), like),
        converted(load(F, min(first + 2, last) * n + j), like),
        converted(load(F, min(first + 3, last) * n + j), like),
    )


@helper
def _advance(units: Any, F: Any, i: int, a: Any, share: Any, weights: Any, products: Any) -> None:
    """products = F[i : i + 4] a; and share += F[i - 4 : i]^T weights, which are then cleared."""
    n, length, zero = F.shape[1], a.shape[1], spread(0, a)
    sums = packed = repeated((zero, zero, zero, zero), units)
    for c in range(len(units)):
        w = spread(weights[0, c], a), spread(weights[1, c], a)
        packed = replaced(packed, c, (*w, spread(weights[2, c], a), spread(weights[3, c], a)))
    for slot in range(0, length, WIDTH):
        j = min(slot, n - WIDTH)
        new, old = _four_packs(F, i, j, a), _four_packs(F, max(i - _ROWS, 0), j, a)
        ahead = j + min(_AHEAD, n)
        for row in range(i, i + _ROWS):
            prefetch(F, row * n + ahead + (_ROWS - 1) * n * (ahead >= n))
        for c in range(len(units)):
            at, s, w = c * length + slot, sums[c], packed[c]
            x, added = load(a, at), load(share, at)
            s = s[0] + new[0] * x, s[1] + new[1] * x, s[2] + new[2] * x, s[3] + new[3] * x
            sums = replaced(sums, c, s)
            store(share, at, added + w[0] * old[0] + w[1] * old[1] + w[2] * old[2] + w[3] * old[3])
    for c in range(len(units)):
        for row in range(_ROWS):
            products[row, c], weights[row, c] = total(sums[c][row]), 0


@helper
def _add_to_fields(work: Any, k: int, row: int, scale: float, products: Any) -> None:
    """Numba would drop a write to a tuple's array that stood in the parallel loop itself."""
    for c in range(k):
        work.omega[row, c] += scale * products[c]


@kernel
def _sweep(
    threads: int,
    units: Any,
    F: Any,
    scales: Any,
    a: Any,
    shares: Any,
    is_skipped: Any,
    orders: Any,
    work: Any,
    least_log_z: float,
) -> None:
    for thread in numba.prange(threads):
        (first, stop), share = rows_of_thread(len(F), thread, threads), shares[thread]
        k, n, scratch = len(units), F.shape[1], factors.scratch_for(work)
        weights, products = np.zeros((_ROWS, k), a.dtype), np.empty((_ROWS, k), a.dtype)
        for i in range(first, stop + 1, _ROWS):
            _advance(units, F, i, a, share, weights, products)
            for row in range(i, min(i + _ROWS, stop, len(F))):
                for j in range(0, min(_AHEAD, n), WIDTH):  # which arrive during the score
                    prefetch(F, (row + 2 * _ROWS) * n + j)
                _add_to_fields(work, k, row, scales[row], products[row - i])
                factors.score_row(orders, work, scratch, k, row)
                if work.log_z[row] > least_log_z:
                    for c in range(k):
                        weights[row - i, c] = scales[row] * work.g[row, c]
                else:
                    is_skipped[row] = True

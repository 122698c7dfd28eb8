"""Numba kernels for products with a dense F on the CPU.

A product is bound by reading F, so each kernel streams it once, a few rows at a time, and serves up
to four vectors from the same registers. F may hold integers: sums take the vectors' dtype.
Importing this module is slow; the operator does so late.
"""

from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from torchamp._kernels.launch import inline, kernel, launch, thread_count


def multiply(F: Tensor, vectors: Tensor) -> Tensor:
    """vectors @ F^T, for vectors of shape (count, N)."""
    out = vectors.new_empty(len(vectors), _padded(len(F)))
    launch(_multiply, F, torch.arange(len(F), device=F.device), vectors, out)
    return out[:, : len(F)]


def multiply_transposed(F: Tensor, vectors: Tensor) -> Tensor:
    """vectors @ F, for vectors of shape (count, M)."""
    return combine_rows(F, torch.arange(len(F), device=F.device), vectors)


def multiply_symmetric(F: Tensor, vectors: Tensor) -> Tensor:
    """vectors @ F for a symmetric F, of which little more than the lower triangle is read."""
    n = len(F)
    vectors = torch.nn.functional.pad(vectors, (0, _padded(n) - n))
    shares = vectors.new_zeros(thread_count(), *vectors.shape)
    launch(_multiply_symmetric, F, torch.arange(n, device=F.device), vectors, shares)
    return shares.sum(0)[:, :n]


def combine_rows(F: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
    """weights @ F[rows], without gathering the rows."""
    weights = torch.nn.functional.pad(weights, (0, _padded(len(rows)) - len(rows)))
    shares = weights.new_zeros(thread_count(), len(weights), F.shape[1])
    launch(_combine_rows, F, rows, weights, shares)
    return shares.sum(0)


def sweep(
    F: Tensor, scales: Tensor, a: Tensor, offset: Tensor, y: Tensor, table: tuple[np.ndarray, ...]
) -> tuple[Tensor, ...]:
    """In one read of F: omega = F a - offset, g, dg, F^T g, and the rows that the table skipped.

    Each row of F is taken times its entry of `scales`. `table` is an operators `ScoreTable`.
    """
    out, shares = a.new_zeros(5, _padded(len(F))), a.new_zeros(thread_count(), F.shape[1])
    rows = torch.arange(len(F), device=F.device)
    launch(_sweep, F, rows, scales, a, offset, y, *table, out, shares)
    omega, g, dg, skipped, _ = out[:, : len(F)]
    return omega, g, dg, shares.sum(0), skipped.nonzero()[:, 0]


def _padded(count: int) -> int:
    return -(-count // 8) * 8


@inline
def rows_of_thread(count: int, thread: int, threads: int) -> tuple[int, int]:
    """One thread's range of rows, in whole groups of eight."""
    groups = (count + 7) // 8
    return 8 * (groups * thread // threads), 8 * (groups * (thread + 1) // threads)


@inline
def _four_rows(F: Any, rows: Any, i: int) -> Any:
    """Past the end, the last row repeats: its products are dropped and its weights are zero."""
    last = len(rows) - 1
    return (
        F[rows[min(i, last)]],
        F[rows[min(i + 1, last)]],
        F[rows[min(i + 2, last)]],
        F[rows[min(i + 3, last)]],
    )


@inline
def _column(four: Any, j: int, like: Any) -> Any:
    real = like.dtype.type
    return real(four[0][j]), real(four[1][j]), real(four[2][j]), real(four[3][j])


@inline
def _load(array: Any, c: int, i: int) -> Any:
    return array[c, i], array[c, i + 1], array[c, i + 2], array[c, i + 3]


@inline
def _store(array: Any, c: int, i: int, values: Any) -> None:
    array[c, i], array[c, i + 1], array[c, i + 2], array[c, i + 3] = values


@inline
def _add_scaled(sums: Any, f: Any, x: float) -> Any:
    return sums[0] + f[0] * x, sums[1] + f[1] * x, sums[2] + f[2] * x, sums[3] + f[3] * x


@inline
def _dot(w: Any, f: Any) -> float:
    return w[0] * f[0] + w[1] * f[1] + w[2] * f[2] + w[3] * f[3]


@kernel
def _multiply(threads: int, F: Any, rows: Any, vectors: Any, out: Any) -> None:
    tiled, zero = len(vectors) // 4 * 4, out.dtype.type(0)
    for thread in numba.prange(threads):
        first, stop = rows_of_thread(len(rows), thread, threads)
        for i in range(first, stop, 4):
            four = _four_rows(F, rows, i)
            for c in range(0, tiled, 4):
                x0, x1, x2, x3 = vectors[c], vectors[c + 1], vectors[c + 2], vectors[c + 3]
                s0 = s1 = s2 = s3 = (zero, zero, zero, zero)
                for j in range(F.shape[1]):
                    f = _column(four, j, out)
                    s0, s1 = _add_scaled(s0, f, x0[j]), _add_scaled(s1, f, x1[j])
                    s2, s3 = _add_scaled(s2, f, x2[j]), _add_scaled(s3, f, x3[j])
                _store(out, c, i, s0)
                _store(out, c + 1, i, s1)
                _store(out, c + 2, i, s2)
                _store(out, c + 3, i, s3)
            if len(vectors) - tiled >= 2:
                x0, x1 = vectors[tiled], vectors[tiled + 1]
                s0 = s1 = (zero, zero, zero, zero)
                for j in range(F.shape[1]):
                    f = _column(four, j, out)
                    s0, s1 = _add_scaled(s0, f, x0[j]), _add_scaled(s1, f, x1[j])
                _store(out, tiled, i, s0)
                _store(out, tiled + 1, i, s1)
            if len(vectors) % 2:
                x0, s0 = vectors[-1], (zero, zero, zero, zero)
                for j in range(F.shape[1]):
                    s0 = _add_scaled(s0, _column(four, j, out), x0[j])
                _store(out, len(vectors) - 1, i, s0)


@kernel
def _combine_rows(threads: int, F: Any, rows: Any, weights: Any, shares: Any) -> None:
    tiled = len(weights) // 4 * 4
    for thread in numba.prange(threads):
        first, stop = rows_of_thread(len(rows), thread, threads)
        out = shares[thread]
        for i in range(first, stop, 4):
            four = _four_rows(F, rows, i)
            for c in range(0, tiled, 4):
                o0, o1, o2, o3 = out[c], out[c + 1], out[c + 2], out[c + 3]
                w0, w1 = _load(weights, c, i), _load(weights, c + 1, i)
                w2, w3 = _load(weights, c + 2, i), _load(weights, c + 3, i)
                for j in range(F.shape[1]):
                    f = _column(four, j, out)
                    o0[j] += _dot(w0, f)
                    o1[j] += _dot(w1, f)
                    o2[j] += _dot(w2, f)
                    o3[j] += _dot(w3, f)
            if len(weights) - tiled >= 2:
                o0, o1 = out[tiled], out[tiled + 1]
                w0, w1 = _load(weights, tiled, i), _load(weights, tiled + 1, i)
                for j in range(F.shape[1]):
                    f = _column(four, j, out)
                    o0[j] += _dot(w0, f)
                    o1[j] += _dot(w1, f)
            if len(weights) % 2:
                o0, w0 = out[-1], _load(weights, len(weights) - 1, i)
                for j in range(F.shape[1]):
                    o0[j] += _dot(w0, _column(four, j, out))


@kernel
def _multiply_symmetric(threads: int, F: Any, rows: Any, vectors: Any, shares: Any) -> None:
    zero = shares.dtype.type(0)
    for thread in numba.prange(threads):
        out = shares[thread]
        # Rows lengthen down the triangle, so the threads take them in turn.
        for i in range(4 * np.int64(thread), len(rows), 4 * threads):
            four = _four_rows(F, rows, i)
            for c in range(len(vectors)):
                x, o, w = vectors[c], out[c], _load(vectors, c, i)
                sums = (zero, zero, zero, zero)
                for j in range(i):
                    f = _column(four, j, out)
                    sums = _add_scaled(sums, f, x[j])
                    o[j] += _dot(w, f)
                for j in range(i, min(i + 4, len(rows))):
                    sums = _add_scaled(sums, _column(four, j, out), x[j])
                # Only this thread's later rows add to these entries.
                _store(out, c, i, sums)


@inline
def _interpolate(knots: Any, values: Any, slopes: Any, k: int, x: float) -> tuple[float, float]:
    """The value and slope at x, which lies between knots k - 1 and k."""
    if k == 0 or k == len(knots):
        end = min(k, len(knots) - 1)
        return values[end] + slopes[end] * (x - knots[end]), slopes[end]
    width = knots[k] - knots[k - 1]
    t, chord = (x - knots[k - 1]) / width, (values[k] - values[k - 1]) / width
    left, right = slopes[k - 1] - chord, slopes[k] - chord
    value = values[k - 1] + width * t * (chord + (1 - t) * ((1 - t) * left - t * right))
    return value, chord + (1 - t) * (1 - 3 * t) * left + t * (3 * t - 2) * right


@kernel
def _sweep(
    threads: int,
    F: Any,
    rows: Any,
    scales: Any,
    a: Any,
    offset: Any,
    y: Any,
    labels: Any,
    knots: Any,
    values: Any,
    slopes: Any,
    trusted: Any,
    out: Any,
    shares: Any,
) -> None:
    for thread in numba.prange(threads):
        omega, g, dg, skipped, weights = out[0], out[1], out[2], out[3], out[4]
        first, stop = rows_of_thread(len(rows), thread, threads)
        share, zero = shares[thread], out.dtype.type(0)
        for i in range(first, stop, 8):
            upper, lower = _four_rows(F, rows, i), _four_rows(F, rows, i + 4)
            s0 = s1 = (zero, zero, zero, zero)
            for j in range(len(a)):
                s0 = _add_scaled(s0, _column(upper, j, out), a[j])
                s1 = _add_scaled(s1, _column(lower, j, out), a[j])
            _store(out, 0, i, s0)
            _store(out, 0, i + 4, s1)
            for row in range(i, min(i + 8, len(rows))):
                omega[row] = scales[row] * omega[row] - offset[row]
                x = np.float64(omega[row]) - (0.0 if len(labels) else y[row])
                curve = 0
                while curve < len(labels) - 1 and np.float32(labels[curve]) != y[row]:
                    curve += 1
                k = np.searchsorted(knots, x)
                if trusted[curve, k]:
                    g[row], dg[row] = _interpolate(knots, values[curve], slopes[curve], k, x)
                    weights[row] = scales[row] * g[row]
                else:
                    skipped[row] = 1
            w0, w1 = _load(out, 4, i), _load(out, 4, i + 4)
            for j in range(len(a)):
                share[j] += _dot(w0, _column(upper, j, out)) + _dot(w1, _column(lower, j, out))

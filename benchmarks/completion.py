"""`AMPCompletion` against alternating least squares, on ratings with uneven counts."""

import itertools
import time
from typing import Any

import numpy as np
import scipy.sparse

from benchmarks._timing import report
from torchamp.estimators import AMPCompletion

USERS, ITEMS, ROUNDS = 600, 900, 15
# The factors' strengths, the deviation of the offsets, the noise, and the median share rated.
CASES = {
    "rank 2, noisy": ([0.4] * 2, 0.0, 0.8, 0.04),
    "rank 5, with offsets": ([0.3] * 5, 0.4, 0.5, 0.04),
    "20 fading factors": (0.6 * np.arange(1, 21) ** -0.7, 0.35, 0.5, 0.04),
    "rank 5, little noise": ([0.5] * 5, 0.3, 0.01, 0.02),
    "rank 3, few ratings": ([0.4] * 3, 0.4, 0.6, 0.008),
}


def run() -> None:
    print(f"{USERS} x {ITEMS} ratings. RMSE on 15% that are held out, on which ALS is also tuned")
    for name, case in CASES.items():
        Y, is_known, is_held_out = ratings(*case)
        start = time.perf_counter()
        ours = AMPCompletion().fit_transform(np.where(is_known, Y, np.nan))
        seconds = time.perf_counter() - start
        ranks = {min(len(case[0]), 10), 10}
        grid = itertools.product(ranks, (0.05, 0.3, 1, 2, 4, 8), (3, 30), (0, 0.5))
        errors = [
            np.square(guess - Y)[is_held_out].mean() ** 0.5
            for guess in itertools.chain([ours], (als(Y, is_known, *one) for one in grid))
        ]
        report(f"{name}: AMPCompletion", errors[0], "")
        report("  the best ALS", min(errors[1:]), "")
        report("  AMPCompletion's time", seconds, "s")


def ratings(strengths: Any, offsets: float, noise: float, share: float) -> tuple[np.ndarray, ...]:
    source, rank = np.random.default_rng(1), len(strengths)
    Y = 3.5 + (source.normal(size=(USERS, rank)) * strengths) @ source.normal(size=(rank, ITEMS))
    Y += offsets * (source.normal(size=(USERS, 1)) + source.normal(size=ITEMS))
    Y += noise**0.5 * source.normal(size=Y.shape)
    chance = share * np.outer(source.lognormal(0, 0.9, USERS), source.lognormal(0, 1.3, ITEMS))
    is_rated, is_spare = source.random(Y.shape) < chance, source.random(Y.shape) < 0.15
    return Y, is_rated & ~is_spare, is_rated & is_spare


def als(
    Y: np.ndarray, is_known: np.ndarray, rank: int, penalty: float, on_offsets: float, power: float
) -> np.ndarray:
    """With offsets, and a penalty that grows as this power of a row's count of ratings."""
    centre = Y[is_known].mean()
    mask, values = (scipy.sparse.csr_array(is_known * part) for part in (1.0, Y - centre))

    def solved(mask: Any, values: Any, other: np.ndarray) -> np.ndarray:
        """Each row's factors, and last its offset."""
        w, counts = np.c_[other[:, :-1], np.ones(len(other))], mask.sum(1)
        grams = (mask @ (w[:, :, None] * w[:, None]).reshape(len(w), -1)).reshape(
            -1, *[rank + 1] * 2
        )
        weights = (counts.clip(min=1) / counts.mean())[:, None, None] ** power
        grams += weights * np.diag([penalty] * rank + [0]) + np.diag([0] * rank + [on_offsets])
        return np.linalg.solve(grams, (values @ w - mask @ (w * other[:, -1:]))[..., None])[..., 0]

    V = np.c_[0.1 * np.random.default_rng(0).normal(size=(ITEMS, rank)), np.zeros(ITEMS)]
    for _ in range(ROUNDS):
        U = solved(mask, values, V)
        V = solved(mask.T, values.T, U)
    return centre + U[:, :-1] @ V[:, :-1].T + U[:, -1:] + V[:, -1]

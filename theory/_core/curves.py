"""Curves of fixed points: returning to one from a guess, and cutting it at its turns.

A family follows its curve by guessing the next point, and calling `corrected`. Along the curve's
parameter t, each stretch on which strength(t) is monotone is a branch.
"""

import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import numpy as np
from scipy.optimize import minimize_scalar, root
from scipy.optimize.elementwise import find_root

LogStrength = Callable[[np.ndarray], np.ndarray]
Found = TypeVar("Found")


def corrected(
    misfits: Callable[[np.ndarray], tuple[np.ndarray, Found]],
    guess: np.ndarray,
    slopes: Callable[[np.ndarray], np.ndarray],
    tolerance: float,
    noise: float = 0.0,
    *,
    reach: float,
    calls: int,
) -> Found | None:
    """Solve misfits(x)[0] = 0 near a guess, and return misfits(x)[1] there; None if that fails.

    This is Powell's hybrid method. It asks for `slopes(x)`, d misfits / dx, at the start and after
    poor steps, and otherwise updates them, so that a step costs one of its `calls`. The first step
    is no longer than `reach`. Misfits below `noise` are accepted too, once they stop falling.
    """
    sizes: list[float] = []
    found: list[Found] = []

    @functools.cache  # SciPy asks for the first point more than once
    def at(*step: float) -> np.ndarray:
        values, outcome = misfits(guess + step)
        least, size = min(sizes, default=np.inf), np.nan_to_num(np.abs(values).max(), nan=np.inf)
        sizes.append(size)
        found.append(outcome)
        # MINPACK has no tolerance for the misfits, but it stops where they are zero.
        is_over = size <= tolerance or size == np.inf or (least / 2 < size and least <= noise)
        return np.zeros_like(values) if is_over else values

    start = np.zeros_like(guess)  # from zero, MINPACK's first trust region has the radius `factor`
    options = {"xtol": 0, "maxfev": calls, "factor": reach, "diag": np.ones_like(guess)}
    root(
        lambda step: at(*step).copy(), start, jac=lambda step: slopes(guess + step), options=options
    )
    return found[np.argmin(sizes)] if min(sizes) <= max(tolerance, noise) else None


class Segment(NamedTuple):
    """A stretch between turning points, sampled in order of increasing strength."""

    function: LogStrength
    t: np.ndarray
    log_strength: np.ndarray
    rises: bool

    def invert(self, strength: np.ndarray) -> np.ndarray:
        """The t at which the curve reaches each strength, or else its nearer end."""
        target = np.log(np.maximum(strength, 1e-300))
        right = np.searchsorted(self.log_strength, target).clip(1, len(self.t) - 1)
        ends = self.t[right - 1], self.t[right]
        found = find_root(
            lambda t, target: self.function(t) - target,
            (np.minimum(*ends), np.maximum(*ends)),
            args=(target,),
            tolerances={"xatol": 1e-12, "fatol": 1e-14},
        )
        nearer = np.where(
            2 * target < self.log_strength[right - 1] + self.log_strength[right], *ends
        )
        return np.where(found.success, found.x, nearer)


def monotone_segments(function: LogStrength, t: np.ndarray, wiggle: float) -> list[Segment]:
    """Split ln strength(t) at its extrema, ignoring any turn smaller than `wiggle`."""
    values = function(t)
    turns, rises = _turning_points(values, wiggle)
    t, values = t.copy(), values.copy()
    for count, index in enumerate(turns):
        sign = 1 if rises == (count % 2 == 0) else -1
        t[index], values[index] = extremum(
            lambda x: function(np.array([x]))[0], t[index - 1], t[index + 1], sign
        )

    segments = []
    for first, last in itertools.pairwise([0, *turns, len(t) - 1]):
        order = slice(None, None, 1 if rises else -1)
        sampled = np.maximum.accumulate(values[first : last + 1][order])
        # Exactly as the neighbouring segment has it, so that no strength falls between the two.
        sampled = np.minimum(sampled, values[last if rises else first])
        segments.append(Segment(function, t[first : last + 1][order], sampled, rises))
        rises = not rises
    return segments


def _turning_points(values: np.ndarray, wiggle: float) -> tuple[list[int], bool]:
    """Indices of the extrema, and whether the values rise up to the first."""
    departure = values - values[0]
    first_rises = rises = bool(departure[np.argmax(np.abs(departure) > wiggle)] >= 0)
    turns: list[int] = []
    start = 0
    while True:
        signed = values[start:] if rises else -values[start:]
        retreats = np.maximum.accumulate(signed) - signed > wiggle
        if not retreats.any():
            return turns, first_rises
        start += int(np.argmax(signed[: np.argmax(retreats)]))
        if start == 0:
            first_rises = not first_rises
        else:
            turns.append(start)
        rises = not rises


def extremum(
    function: Callable[[float], float], left: float, right: float, sign: int
) -> tuple[float, float]:
    """The place and the value of a maximum for sign = 1, and of a minimum for -1."""
    found = minimize_scalar(
        lambda t: -sign * function(t), bounds=(left, right), options={"xatol": 1e-7}
    )
    return found.x, -sign * float(found.fun)

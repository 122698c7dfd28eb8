"""The values of alpha at which a coupled chain's branches end."""

import itertools
import math
from collections.abc import Callable

import numpy as np

from theory._core.curves import corrected, extremum
from theory._coupling.chain import Chain
from theory._coupling.jump import Jump

BlockAlphas = Callable[[np.ndarray | float], np.ndarray]

# The search narrows a range of this ratio about the uncoupled jump, in rounds of so many alphas.
_RANGE, _ROUNDS, _POINTS = 30.0, 3, 24
# Near its end a branch is followed in steps of this much in ln mh.
_STRIDE, _MOST_STRIDES = 0.02, 100
# For each point of that branch, as in `corrected`; and the step of a finite difference.
_TOLERANCE, _NOISE, _REACH, _MOST_CALLS, _DIFFERENCE = 1e-12, 1e-7, 100.0, 200, 1e-7
# How far, relatively, the tables and the limit on steps may misplace a bracket.
_SLACK = 0.01


def most_steps(blocks: int) -> int:
    """Enough for a wave to cross the chain at all but the slowest speeds."""
    return 1500 + 200 * blocks


def branch_end(
    chain: Chain, weights: np.ndarray, block_alphas: BlockAlphas, jump: Jump, *, is_informed: bool
) -> float:
    """Where the chain leaves its side of the barrier: the spinodal if informed, else AMP's end.

    Runs bracket it, and it is then found exactly, as the point where the branch turns back.
    """
    direction, start = (-1, chain.informed) if is_informed else (1, chain.uninformed)
    inside, outside = jump.algorithmic / _RANGE**direction, jump.algorithmic * _RANGE**direction
    t = np.full(len(weights), start)

    def has_left(errors: np.ndarray) -> np.ndarray:
        return (errors.max(-1) > jump.barrier) == is_informed

    for _ in range(_ROUNDS):
        alphas = np.geomspace(inside, outside, _POINTS)
        # More rows never hurt, so the last state inside is a start for every alpha beyond it.
        run = chain.rough.run(t, weights, block_alphas(alphas), most_steps(len(t)), has_left)
        if not run.has_arrived.any():
            return 0.0 if is_informed else math.inf
        first = max(int(run.has_arrived.argmax()), 1)
        inside, outside, t = alphas[first - 1], alphas[first], run.t[first - 1]

    # The block that gives way first is the one whose error moves most just beyond the end.
    pushed = chain.rough.run(t, weights, block_alphas(outside)[None], 3 * len(t)).t[0]
    front = int(np.abs(chain.errors(pushed) - chain.errors(t)).argmax())
    turn = _turning_point(chain, weights, block_alphas, t, inside, front, direction)
    return turn if abs(turn / outside - 1) < _SLACK else float(outside)


def counting_bound(weights: np.ndarray, freedom: float, block_alphas: BlockAlphas) -> float:
    """The least alpha at which each run of columns is seen by `freedom` rows for each column."""
    blocks = len(weights)
    runs = list(itertools.combinations(range(blocks + 1), 2))
    seen_by = np.array([weights[:, first:stop].any(-1) for first, stop in runs])
    needed = freedom * np.array([stop - first for first, stop in runs])
    low, high = 0.0, freedom * blocks
    # By halving, since the shortfall may be exactly zero over a range of alpha.
    while low < (middle := (low + high) / 2) < high:
        is_enough = (seen_by @ block_alphas(middle) >= needed * (1 - 1e-14)).all()
        low, high = (low, middle) if is_enough else (middle, high)
    return round(high, 12)


def _turning_point(
    chain: Chain,
    weights: np.ndarray,
    block_alphas: BlockAlphas,
    t: np.ndarray,
    alpha: float,
    front: int,
    direction: int,
) -> float:
    """The extreme alpha along the fixed points near `t`, traced by the `front` block's ln mh.

    NaN if there is none, as when the branch crosses the barrier smoothly.
    """
    known, unit = {t[front]: np.append(t, alpha)}, np.eye(len(t) + 1)

    def reach(level: float) -> float:
        def misfits(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            states, alphas = points[..., :-1], block_alphas(abs(points[..., -1]))
            moved = chain.step(np.minimum(states, chain.informed), weights, alphas) - states
            return np.concatenate([moved, states[..., front, None] - level], -1), points

        def slopes(point: np.ndarray) -> np.ndarray:
            return (misfits(point + _DIFFERENCE * unit)[0] - misfits(point)[0]).T / _DIFFERENCE

        near = known[min(known, key=lambda other: abs(other - level))]
        found = corrected(
            misfits, near, slopes, _TOLERANCE, _NOISE, reach=_REACH, calls=_MOST_CALLS
        )
        if found is None:
            return math.nan
        known[level] = found
        return direction * float(found[-1])

    level, stride = t[front], _STRIDE
    if reach(level + stride) < (best := reach(level)):
        stride = -stride
    for _ in range(_MOST_STRIDES):
        if not (further := reach(level + stride)) > best:
            break
        level, best = level + stride, further
    if not further <= best:
        return math.nan
    return direction * extremum(reach, level - _STRIDE, level + _STRIDE, 1)[1]

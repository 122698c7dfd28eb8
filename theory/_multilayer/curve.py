"""Following a curve of fixed points through its turns, by its length in u."""

import enum
import functools
import math
from typing import NamedTuple

import numpy as np
from scipy.interpolate import CubicHermiteSpline

from theory._core.curves import Segment, corrected, monotone_segments
from theory._multilayer.chain import Chain, Point

LARGEST_ALPHA = 1e7
_TOLERANCE, _ROUGH_TOLERANCE = 1e-10, 1e-4
# Where rounding keeps Newton's method from that tolerance, this much is still accepted.
_NOISE, _ROUGH_NOISE = 1e-6, 3e-3
_MOST_CALLS, _MOST_NODES = 8, 2000
# A step aims to miss the curve by this much, and is taken back at three times as much.
_AIMED_MISS = 0.04
# Branches turn while some layer is half known, with |q| below this, so steps are short there.
_HALF_KNOWN, _SHORT_STEP, _LONG_STEP, _LEAST_STEP = 4.0, 0.8, 4.0, 1e-4
# ln alpha is level if it moves by less than this for each unit of the signal's log odds.
_LEVEL = 0.02
_MARGINAL = 1e-4  # a rate of growth that finite differences cannot tell from 0
# Turns of ln alpha that are smaller than this are rounding.
_WIGGLE, _ROUGH_WIGGLE = 3e-7, 2e-3


class End(enum.Enum):
    RECOVERED = enum.auto()  # the signal is exact
    COLLAPSED = enum.auto()  # alpha has fallen to nothing, as a discrete layer became exact
    OPEN = enum.auto()  # it runs on beyond the largest alpha


class Node(NamedTuple):
    point: Point
    slopes: np.ndarray
    tangent: np.ndarray

    def is_inwardly_stable(self) -> bool:
        """Whether the inner layers would return here, with the signal's message held fixed."""
        depth = len(self.tangent) - 1
        return bool((np.linalg.eigvals(self.slopes[:depth, :depth]).real < _MARGINAL).all())


def solve(
    chain: Chain, u: np.ndarray, slopes: np.ndarray, aim: np.ndarray | tuple[int, float]
) -> Point | None:
    """The point of the curve near u, from the slopes at a point nearby.

    `aim` is a direction not to move in; or an index into `Point.values`, and the value to have.
    """

    def misfits(u: np.ndarray) -> tuple[np.ndarray, Point]:
        point = chain.point(u)
        last = point.values[aim[0]] - aim[1] if isinstance(aim, tuple) else 0.0
        return np.append(point.values[: chain.depth], last), point

    tolerances = (_ROUGH_TOLERANCE, _ROUGH_NOISE) if chain.is_rough else (_TOLERANCE, _NOISE)
    system = np.vstack([slopes[: chain.depth], slopes[aim[0]] if isinstance(aim, tuple) else aim])
    return corrected(misfits, u, lambda _: system, *tolerances, reach=_LONG_STEP, calls=_MOST_CALLS)


class Curve:
    """From `start`, roughly along `direction`, to one of the ends above.

    Attributes:
        segments: its stretches between the turns of alpha.
    """

    def __init__(self, chain: Chain, start: Point, direction: np.ndarray) -> None:
        self.chain = chain
        self.nodes = [self._node(start, direction)]
        self.end = self._trace(-math.log(chain.exact))
        u = np.stack([node.point.u for node in self.nodes])
        self.lengths = np.append(0, np.linalg.norm(np.diff(u, axis=0), axis=1).cumsum())
        self._known = dict(zip(self.lengths.tolist(), (n.point for n in self.nodes), strict=True))
        self._u = CubicHermiteSpline(self.lengths, u, [node.tangent for node in self.nodes])
        self._values = CubicHermiteSpline(
            self.lengths,
            [node.point.values for node in self.nodes],
            [node.slopes @ node.tangent for node in self.nodes],
        )
        # Two turns may lie between the same two nodes, and then show only in the slopes.
        turns = self._spline(chain.depth).derivative().roots(extrapolate=False)
        samples = np.union1d(self.lengths, turns[np.isfinite(turns)])
        wiggle = _ROUGH_WIGGLE if chain.is_rough else _WIGGLE
        self.segments = monotone_segments(self._log_alphas, samples, wiggle)

    def at(self, length: float) -> Point:
        if length not in self._known:
            near = self._nearest(length)
            point = solve(self.chain, self._u(length), near.slopes, self._u(length, 1))
            self._known[length] = point or self._retried(self._u(length), self._u(length, 1))
        return self._known[length]

    def with_alpha(self, segment: Segment, alpha: float) -> Point:
        """The segment's point at this alpha, or else its nearer end."""
        target, (low, high) = math.log(alpha), sorted(segment.t[[0, -1]])
        if not segment.log_strength[0] < target < segment.log_strength[-1]:
            return self.at(segment.t[0 if target <= segment.log_strength[0] else -1])
        for length, point in self.crossings(self.chain.depth, target, low, high):
            # Near a turn, Newton's method may slip over to the neighbouring segment.
            if np.linalg.norm(point.u - self._u(length)) < min(length - low, high - length):
                return point
        return self.at(float(segment.invert(np.array(alpha))))

    def crossings(
        self, index: int, value: float, low: float = 0.0, high: float = math.inf
    ) -> list[tuple[float, Point]]:
        """Where `Point.values[index]` has this value, with about the length at which it does."""
        lengths = self._spline(index).solve(value, extrapolate=False)
        found = []
        for length in lengths[(low <= lengths) & (lengths <= high)].tolist():
            point = solve(self.chain, self._u(length), self._nearest(length).slopes, (index, value))
            found += [(length, point)] if point else []
        return found

    def beyond(self, node: Node, alpha: float) -> Point:
        """Past an end, where the curve is straight."""
        point, goal, depth = node.point, math.log(alpha), self.chain.depth
        count = math.ceil(abs(goal - point.log_alpha))
        for target in np.linspace(point.log_alpha, goal, count + 1)[1:]:
            ahead = (target - point.log_alpha) / (node.slopes[depth] @ node.tangent) * node.tangent
            point = solve(self.chain, point.u + ahead, node.slopes, (depth, target)) or point
        return point

    def is_level(self) -> bool:
        """Whether alpha tends to a limit as the signal becomes exact."""
        pace = self.nodes[-1].slopes @ self.nodes[-1].tangent
        return self.end is End.RECOVERED and abs(pace[self.chain.depth]) < _LEVEL * abs(pace[-1])

    @functools.cached_property
    def last_alpha(self) -> float:
        """In the limit that its end stands for."""
        end = self.nodes[-1].point
        if self.end is End.OPEN:
            return math.inf
        if not self.is_level():
            return math.exp(end.log_alpha) if self.segments[-1].rises else 0.0
        # It nears its limit about as a power of the error, so Aitken's extrapolation applies.
        signal = 2 * self.chain.depth + 1
        earlier = [self.crossings(signal, end.odds[-1] - back) for back in (4, 2)]
        first, second, third = (*(found[-1][1].log_alpha for found in earlier), end.log_alpha)
        ratio = (third - second) / (second - first) if second != first else 0
        limit = third + (third - second) * ratio / (1 - ratio) if 0 < ratio < 0.9 else third
        return float(f"{math.exp(limit):.{3 if self.chain.is_rough else 6}g}")

    def is_stable(self, segment: Segment) -> bool:
        middle = self._nearest(float(segment.t[[0, -1]].mean()))
        return segment.rises and middle.is_inwardly_stable()

    def _trace(self, exact: float) -> End:
        """The signal is exact at these log odds."""
        step, signal = _SHORT_STEP, 2 * self.chain.depth + 1
        while len(self.nodes) < _MOST_NODES and step > _LEAST_STEP:
            last = self.nodes[-1]
            pace = last.slopes @ last.tangent
            step = min(step, _longest_step(last.point.odds, pace[-len(last.point.u) :], exact))
            guess = last.point.u + step * last.tangent
            point = solve(self.chain, guess, last.slopes, last.tangent)
            miss = math.inf if point is None else self._miss(last, point, guess, step)
            if point is None or miss > 3 * _AIMED_MISS:
                step /= 2
                continue
            if point.odds[-1] > max(exact, last.point.odds[-1]):
                share = (exact - last.point.odds[-1]) / (point.odds[-1] - last.point.odds[-1])
                guess = last.point.u + share * (point.u - last.point.u)
                end = solve(self.chain, guess, last.slopes, (signal, exact)) if share > 0 else None
                self.nodes.append(self._node(end or point, last.tangent))
                return End.RECOVERED
            self.nodes.append(self._node(point, last.tangent))
            if point.log_alpha > max(math.log(LARGEST_ALPHA), last.point.log_alpha):
                return End.OPEN
            if point.log_alpha < min(math.log(self.chain.first_alpha), last.point.log_alpha):
                return End.COLLAPSED
            step *= min(math.sqrt(_AIMED_MISS / max(miss, 1e-9)), 2)
        raise self._lost()

    def _miss(self, last: Node, point: Point, guess: np.ndarray, step: float) -> float:
        depth = self.chain.depth
        expected = last.point.log_alpha + step * last.slopes[depth] @ last.tangent
        # Where alpha is negligible it may fall off exponentially, and its course is no news.
        bend = abs(point.log_alpha - expected) / max(abs(expected - last.point.log_alpha), 1)
        return max(float(np.linalg.norm(point.u - guess)), bend)

    def _node(self, point: Point, direction: np.ndarray) -> Node:
        slopes = self.chain.slopes(point)
        tangent = np.linalg.svd(np.vstack([slopes[: self.chain.depth], 0 * direction]))[2][-1]
        return Node(point, slopes, tangent * np.copysign(1, tangent @ direction))

    def _retried(self, u: np.ndarray, aim: np.ndarray) -> Point:
        if point := solve(self.chain, u, self.chain.slopes(self.chain.point(u)), aim):
            return point
        raise self._lost()

    def _lost(self) -> ArithmeticError:
        return ArithmeticError(
            "The fixed points of this model cannot be followed beyond alpha = "
            f"{math.exp(self.nodes[-1].point.log_alpha):.4g}, because its averages are too noisy. "
            "Declare the kinks of its channels, and run torchamp.checks on them."
        )

    def _nearest(self, length: float) -> Node:
        return self.nodes[int(np.abs(self.lengths - length).argmin())]

    def _spline(self, index: int) -> CubicHermiteSpline:
        return CubicHermiteSpline.construct_fast(self._values.c[..., index], self.lengths)

    def _log_alphas(self, lengths: np.ndarray) -> np.ndarray:
        values = [self.at(length).log_alpha for length in np.ravel(lengths).tolist()]
        return np.reshape(values, np.shape(lengths))


def _longest_step(odds: np.ndarray, pace: np.ndarray, exact: float) -> float:
    """No layer may stride through the stretch where it is half known, nor the signal far past."""
    room = np.where(odds * pace < 0, np.abs(odds) - _HALF_KNOWN, np.inf)
    room = np.where(np.abs(odds) < _HALF_KNOWN, 0, room)
    if pace[-1] > 0:
        room[-1] = min(room[-1], max(exact - odds[-1], 0))
    return min(_LONG_STEP, ((room + _SHORT_STEP) / np.maximum(np.abs(pace), 1e-9)).min())

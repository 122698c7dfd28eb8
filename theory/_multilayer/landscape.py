"""The replica potential of a multi-layer model.

With s_l the width of layer l over that of the signal, and I_l the information that its message
from above gives about it::

    f = sum_l s_l (A_l V_l / 2 - I_l) + alpha Phi_out(m_L)
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scipy.special import logit

from theory._core.arguments import as_array, as_overlaps
from theory._core.channel_side import ChannelSide
from theory._core.curves import Segment
from theory._core.label_averages import LabelAverages
from theory._core.landscape import Arc, Landscape, Points
from theory._core.prior_side import NUDGE, PriorSide
from theory._core.sections import SectionSide
from theory._multilayer.branches import Piece, pieces_of
from theory._multilayer.chain import LEAST_KNOWN, Chain, Point
from theory._multilayer.curve import LARGEST_ALPHA, End
from theory._multilayer.hidden_side import HiddenSide
from torchamp import MultiLayer
from torchamp.priors import Sections

# Far above LEAST_KNOWN and far below 1, so that the curve passes it at the instability.
_JUST_ESCAPED = 1e-8
# Noiseless labels of an exact signal have an infinite free entropy. Until it is reported, this
# stands in for the infinity, so that the inner layers can still decide between such branches.
_UNBOUNDED = 1e6
_FAR = 1e3  # an alpha at which the signal is as good as known
_IN_STEP = 1e3  # the most by which such limits are magnified from one layer to another
_KEPT_POINTS = 1024


class MultiLayerLandscape(Landscape):
    """In its `Points`, `label_errors` holds the errors of the layers instead."""

    def __init__(self, model: MultiLayer) -> None:
        moments = [(float(mean), float(variance)) for mean, variance in model.moments()]
        self._rhos = np.array([mean**2 + variance for mean, variance in moments])
        hidden = [HiddenSide(*pair) for pair in zip(model.hidden, self._rhos[1:], strict=True)]
        growths = [side.growth for side in hidden]
        self._widths = 1 / np.cumprod([1.0, *reversed(growths)])[::-1]
        self._channel = channel = ChannelSide(LabelAverages(model.channel), self._rhos[-1])

        def labels(m: float, V: float) -> float:
            return float(channel(np.array(m), np.log(V)).log_fisher)

        is_rough = any(side.is_rough for side in hidden)
        prior = model.prior
        latent = SectionSide(prior) if isinstance(prior, Sections) else PriorSide(prior)
        self._chain = Chain(latent, hidden, self._rhos.tolist(), labels, is_rough)
        is_even = [*(side.is_even for side in hidden), channel.is_blind]
        self._blind = [
            index
            for index, (mean, variance) in enumerate(moments)
            if is_even[index] and mean**2 < _JUST_ESCAPED * variance
        ]

    @functools.cached_property
    def _pieces(self) -> list[Piece]:
        """Late, since state evolution does without them."""
        return pieces_of(self._chain)

    @functools.cached_property
    def instability(self) -> float | None:  # type: ignore[override]
        curve, first = self._pieces[0].curve, self._chain.depth + 1
        escapes = [
            crossing
            for index in self._blind
            for crossing in curve.crossings(first + index, math.log(_JUST_ESCAPED))
        ]
        return math.exp(min(escapes, key=lambda pair: pair[0])[1].log_alpha) if escapes else None

    @functools.cached_property
    def recovery(self) -> float | None:  # type: ignore[override]
        curve = self._pieces[0].curve
        is_gradual = curve.is_level() and curve.segments[-1].rises
        return curve.last_alpha if is_gradual and self._channel.exponent == 1 else None

    @functools.cached_property
    def arcs(self) -> list[Arc]:  # type: ignore[override]
        arcs: list[Arc] = []
        for index, piece in enumerate(self._pieces):
            own = self._arcs_of(piece, is_first=index == 0)
            if not self._changes_the_signal(self._pieces[:index], arcs, own):
                own = [dataclasses.replace(arc, jump=False) for arc in own]
            arcs += own
        return arcs

    def evolve(self, alpha: float, steps: int, overlap: Any) -> Points:
        odds, points = self._first_odds(overlap), []
        for _ in range(steps):
            points.append(self._chain.stepped(alpha, odds))
            odds = points[-1].odds.tolist()
        return self._points(np.full(steps, alpha), points)

    def potential(self, alpha: float, overlap: np.ndarray) -> np.ndarray:
        """With the inner layers at their best fixed point for this overlap of the signal."""
        rho, signal = self._rhos[-1], 2 * self._chain.depth + 1
        curves = [piece.curve for piece in self._pieces]
        share, first = as_overlaps(overlap, rho) / rho, curves[0].nodes[0].point
        ends = [piece.recovered or piece.curve.nodes[-1].point for piece in self._pieces]

        def inner(odds: float) -> float:
            found = [point for curve in curves for _, point in curve.crossings(signal, odds)]
            outside = [self._chain.silent()] if odds < first.odds[-1] else ends
            return max(map(self._inner_entropy, found or outside))

        values = np.vectorize(inner, otypes=[float])(logit(share).clip(-700, 700))
        values = values + alpha * self._phi(overlap, rho * (1 - share))
        if self._channel.exponent < 1:
            return values
        onset = min(curve.last_alpha for curve in curves)
        return np.where(share < 1, values, math.copysign(math.inf, alpha - onset))

    def observables(self, points: Points) -> dict[str, Any]:
        errors = self._channel.averages.label_errors(points.overlap, points.error)
        is_unbounded = (points.error == 0) & (self._channel.exponent == 1)
        return points.observables(*errors) | {
            "free_entropy": np.where(is_unbounded, np.inf, points.free_entropy),
            "layer_mse": points.label_errors,
        }

    def _changes_the_signal(self, before: list[Piece], old: list[Arc], new: list[Arc]) -> bool:
        """Thresholds pass over a branch that never wins, or that differs only in inner layers."""
        if self._channel.exponent > 0 and any(piece.recovered for piece in before):
            return False
        ends = [arc for arc in (*old[-1:], new[-1]) if arc.stable and arc.high == math.inf]
        entropies = [arc.at(np.array([max(_FAR, arc.low)])).free_entropy[0] for arc in ends]
        return len(ends) < 2 or entropies[1] > entropies[0]

    def _arcs_of(self, piece: Piece, is_first: bool) -> list[Arc]:
        arcs: list[Arc] = []
        curve = piece.curve
        limits = {curve.lengths[-1]: curve.last_alpha} | ({0: 0.0} if piece.starts_at_zero else {})
        for segment in curve.segments:
            ends = [limits.get(t, math.exp(curve.at(t).log_alpha)) for t in segment.t[[0, -1]]]
            stable, at = curve.is_stable(segment), self._along(piece, segment)
            arcs.append(
                Arc(min(ends), max(ends), at, stable, stable and bool(arcs or not is_first))
            )
        if piece.recovered is not None:
            at = functools.partial(self._recovered, piece.recovered)
            arcs.append(Arc(curve.last_alpha, math.inf, at, jump=not arcs[-1].stable))
        return arcs

    def _along(self, piece: Piece, segment: Segment) -> Callable[[np.ndarray], Points]:
        curve, first = piece.curve, piece.curve.nodes[0].point
        is_start = piece.starts_at_zero and segment is curve.segments[0]
        is_open = curve.end is End.OPEN and segment is curve.segments[-1]

        @functools.lru_cache(_KEPT_POINTS)
        def point(alpha: float) -> Point:
            if is_start and alpha <= math.exp(first.log_alpha):
                return self._chain.settled(alpha, first)
            if is_open and alpha > LARGEST_ALPHA:
                return curve.beyond(curve.nodes[-1], alpha)
            return curve.with_alpha(segment, max(alpha, 1e-300))

        return lambda alphas: self._points(alphas, [point(alpha) for alpha in alphas.tolist()])

    def _recovered(self, end: Point, alphas: np.ndarray) -> Points:
        """The inner layers have learned all that the signal can tell them."""
        errors, rho, ones = self._chain.errors(end), self._rhos[-1], np.ones_like(alphas)
        # Inner errors that fall in step with the signal's are just above the limit here.
        errors[errors < _IN_STEP * self._chain.exact * self._rhos] = 0
        phi = self._phi(rho * ones, 0 * ones)
        f = self._inner_entropy(end) + alphas * phi + _UNBOUNDED * (self._channel.exponent == 1)
        return Points(rho * ones, 0 * ones, f, np.outer(ones, errors))

    def _points(self, alphas: np.ndarray, points: Sequence[Point]) -> Points:
        errors = np.array([self._chain.errors(point) for point in points])
        V, rho = errors[:, -1], self._rhos[-1]
        m = np.array([point.layers[-1].overlap for point in points])
        m = np.where(m > V, rho - V, np.where(m < _IN_STEP * LEAST_KNOWN * rho, 0, m))
        phi = self._phi(m, V)
        f = np.array([self._inner_entropy(point) for point in points]) + alphas * phi
        return Points(m, V, f, errors)

    def _phi(self, m: np.ndarray, V: np.ndarray) -> np.ndarray:
        """Phi_out. Where it would be infinite, it is taken at the least error that counts."""
        least = self._chain.exact if self._channel.exponent == 1 else 1e-300
        return self._channel(m, np.log(np.maximum(V, least * self._rhos[-1]))).phi

    def _inner_entropy(self, point: Point) -> float:
        return float(self._widths @ [layer.entropy for layer in point.layers])

    def _first_odds(self, overlap: Any) -> list[float]:
        """One number is the signal's overlap. Each inner layer then starts as far along."""
        least = np.array([layer.overlap for layer in self._chain.silent().layers])
        m = least if overlap is None else as_array("overlap", overlap)
        top = self._rhos[-1] if m.ndim == 0 else self._rhos
        if m.shape not in ((), least.shape) or ((m < 0) | (m > top * (1 + 1e-9))).any():
            raise ValueError(
                "overlap must be the signal's, or one for each layer, between 0 and E x^2 = "
                f"{self._rhos.round(9).tolist()}; got {overlap}."
            )
        if m.ndim == 0:
            progress = max(m - least[-1], 0) / (self._rhos[-1] - least[-1])
            m = np.append((least + progress * (self._rhos - least))[:-1], m)
        shares = np.clip(m / self._rhos, NUDGE if self._blind else LEAST_KNOWN, 1 - 1e-16)
        return logit(shares).tolist()

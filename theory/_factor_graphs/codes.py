"""LDPC codes. The strength is 1 / noise.

The free entropy is H(word | received) - H(bit | its received value), per bit, so the MAP threshold
is where the first term reaches zero.
"""

import dataclasses
import functools
import math
from typing import Any

import numpy as np

from theory._core.arguments import as_overlap
from theory._core.curves import monotone_segments
from theory._core.landscape import Arc, Points, arcs_along
from theory._factor_graphs.base import (
    GraphLandscape,
    as_points,
    in_strengths,
    mirrored,
    potential_along,
)
from theory._factor_graphs.density_evolution import Ensemble, ErasureCurve, QuantisedCurve
from torchamp import LDPC

# The strength at which each channel carries nothing.
_USELESS = {"erasure": 1.0, "flip": 2.0, "gaussian": 0.0}


class CodeLandscape(GraphLandscape):
    control_name, control_helps = "noise", False

    def __init__(self, model: LDPC) -> None:
        self._code = Ensemble(model)
        self._rules, self._kind = self._code.rules, model.channel
        self.control_range = "(0, inf)" if model.channel == "gaussian" else "[0, 1]"

    @functools.cached_property
    def _curve(self) -> ErasureCurve | QuantisedCurve:
        return (ErasureCurve if self._kind == "erasure" else QuantisedCurve)(self._code)

    @functools.cached_property
    def arcs(self) -> list[Arc]:  # type: ignore[override]
        """Only the codeword counts as a jump: a code's thresholds are where its errors vanish."""
        curve, stability = self._curve, self._code.stability()
        segments = monotone_segments(lambda t: curve(t).log_signal, curve.grid, 1e-7)
        arcs = in_strengths(
            arcs_along(segments, self._at, 0.0, stability, self._signal), self._strength
        )
        codeword = Arc(self._strength(stability), math.inf, self._decoded, jump=True)
        return [*(dataclasses.replace(arc, jump=False) for arc in arcs), codeword]

    def arcs_over(self, strength: np.ndarray) -> list[Arc]:
        if strength.min() >= _USELESS[self._kind]:
            return self.arcs
        # Flips with probability p tell as much as with 1 - p.
        other = mirrored(self.arcs, lambda s: self.converted(1 - self.converted(s)))
        return self.arcs + other

    def threshold_at(self, strength: float) -> float | None:
        return super().threshold_at(strength) if strength > _USELESS[self._kind] else None

    def evolve(self, strength: float, steps: int, overlap: Any) -> Points:
        code, rules = self._code, self._rules
        from_bits = channel = code.channel(self.converted(strength))
        if overlap is not None:  # some bits are revealed, or erased, so as to give that overlap
            m, own = as_overlap(overlap), 1 - channel @ rules.scores[0, 0]
            if m != own:
                extreme, reach = (rules.perfect, 1 - own) if m > own else (rules.useless, own)
                from_bits = channel + abs(m - own) / reach * (extreme - channel)
        rows = []
        for _ in range(steps):
            rows.append(code.summary(from_bits))
            from_bits = rules.at_bit(channel, code.replies(from_bits))
        table = np.array(rows)
        return self._scored(table[:, 0], table[:, 1:], np.full(steps, strength))

    def potential(self, strength: float, overlap: np.ndarray) -> np.ndarray:
        return potential_along(self._at, self._curve.grid[-1], strength, overlap)

    def _channels(self, strength: np.ndarray) -> np.ndarray:
        return self._rules.channel(self._kind, self.converted(strength))

    def _signal(self, strength: np.ndarray) -> np.ndarray:
        return 1 / (self._channels(strength) @ self._rules.entropies).clip(min=1e-300)

    def _strength(self, signal: float) -> float:
        if signal <= 1:
            return _USELESS[self._kind]
        return 1 / self._code.noise_for(self._rules.entropies, 1 / signal)

    def _at(self, t: np.ndarray, strength: np.ndarray) -> Points:
        sample = self._curve(t)
        return self._scored(sample.code_part, sample.extrinsic, strength)

    def _decoded(self, strength: np.ndarray) -> Points:
        return self._scored(0 * strength, self._rules.perfect, strength)

    def _scored(self, code_part: np.ndarray, extrinsic: np.ndarray, strength: np.ndarray) -> Points:
        channels = self._channels(strength)
        mse, wrong, entropy = (channels @ self._rules.scores * extrinsic).sum(-1).clip(0, 1)
        free_entropy = math.log(2) * (code_part + entropy - channels @ self._rules.entropies)
        return as_points(1 - mse, mse, wrong, free_entropy)

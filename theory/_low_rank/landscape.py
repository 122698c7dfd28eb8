"""Spiked matrices and tensors. Their strength is the signal-to-noise ratio, 1 / noise.

With s = 1 / noise, each informative direction of a symmetric model has the potential

    f(m, mh) = Phi_X(mh) + s m^p / (2 p) - m mh / 2.

In a rectangular one, aspect Phi_U(s m) replaces the middle term, and m is that of the columns. As
for a generalised linear model, each mh gives an m, and then the s at which the pair is a fixed
point.
"""

import math
from typing import Any

import numpy as np
from scipy.optimize.elementwise import find_root

from theory._core.arguments import as_overlap, as_overlaps
from theory._core.curves import monotone_segments
from theory._core.landscape import Arc, Landscape, Points, arcs_along, split_at
from theory._core.prior_side import NUDGE
from theory._low_rank.factors import Factor, OneHot
from torchamp import BlockModel, MixtureClustering, SpikedMatrix, SpikedTensor, SpikedWishart


class SpikedLandscape(Landscape):
    control_range = "(0, inf)"

    def __init__(self, model: SpikedMatrix | SpikedWishart | SpikedTensor) -> None:
        self.control_name, self.control_helps = model.control_name, model.control_helps
        self._order, self._observed = model.order, model.observed
        self._aspect: float | None = getattr(model, "aspect", None)
        has_groups = isinstance(model, BlockModel | MixtureClustering)
        self._rows = OneHot(model.priors[0]) if has_groups else Factor(model.priors[0], model.rank)
        self._columns = self._rows
        if self._aspect is not None:
            self._columns = Factor(model.priors[1], model.rank)
        self._t = self._columns.side.log_precisions
        segments = monotone_segments(self._log_snr, self._t, 1e-7)

        self.arcs, first = [], 0.0
        if self._rows.is_centred and self._columns.is_centred:
            first = math.inf  # beyond order 2, a small overlap is squared at each step
            if self._order == 2:
                self.instability = first = math.exp(self._log_snr(self._t[:1])[0])
            self.arcs += split_at(first, Arc(0.0, math.inf, lambda s: self._points(s, 0 * s)))
        self.arcs += arcs_along(segments, lambda t, s: self._points(s, np.exp(t)), first, math.inf)

    def evolve(self, strength: float, steps: int, overlap: Any) -> Points:
        rows, s = self._rows.side, strength * self._observed
        m: Any = rows.mean**2 if overlap is None else as_overlap(overlap, rows.rho)
        m, mh = np.array(m or NUDGE * rows.rho * self._columns.is_centred), np.empty(steps)
        for step in range(steps):
            mh[step] = s * (self._aspect or 1) * m ** (self._order - 1)
            m = self._columns.side(mh[step]).overlap
            if self._aspect is not None:
                m = rows(s * m).overlap
        return self._points(np.full(steps, strength), mh)

    def potential(self, strength: float, overlap: np.ndarray) -> np.ndarray:
        side = self._columns.side
        V = side.rho - as_overlaps(overlap, side.rho)
        mh = side.precision_for(V)
        f = self._free_entropy(np.array(strength), overlap, 0.5 * mh * V - side(mh).information)
        return np.where((V > 0) | side.is_discrete, f, -np.inf)

    def observables(self, points: Points) -> dict[str, Any]:
        label_mse, wrong = points.label_errors.T
        return points.observables(label_mse, wrong if self._rows.has_classes else None)

    def _log_snr(self, t: np.ndarray) -> np.ndarray:
        m = self._columns.side(np.exp(t)).overlap
        if self._aspect is None:
            return t - (self._order - 1) * np.log(m) - math.log(self._observed)
        rows, log_m, wanted = self._rows.side, np.log(m), t - math.log(self._aspect)
        # The rows' overlap lies between that of the best linear estimate and rho.
        linear = np.logaddexp(wanted, 0.5 * (wanted - log_m)) - math.log(rows.variance)
        return find_root(
            lambda x, log_m, wanted: x + np.log(rows(np.exp(x + log_m)).overlap) - wanted,
            (wanted - math.log(rows.rho) - 1, linear + 1),
            args=(log_m, wanted),
        ).x

    def _free_entropy(self, snr: np.ndarray, m: np.ndarray, own: np.ndarray) -> np.ndarray:
        """`own` is Phi_X(mh) - m mh / 2."""
        s, p, rows = snr * self._observed, self._order, self._rows
        if self._aspect is None:
            return rows.directions * (own + s * m**p / (2 * p))
        other = 0.5 * s * m * rows.side.rho - rows.side(s * m).information
        A = s * self._aspect * rows.known_power
        return rows.directions * (own + self._aspect * other) + 0.5 * (A - np.log1p(A))

    def _points(self, snr: np.ndarray, mh: np.ndarray) -> Points:
        s, p, rows, columns = snr * self._observed, self._order, self._rows, self._columns
        m, log_V, information = columns.side(mh)
        V = np.exp(log_V)
        f = self._free_entropy(snr, m, 0.5 * mh * V - information)
        if self._aspect is None:
            entries = V * sum(rows.side.rho**i * m ** (p - 1 - i) for i in range(p))
            errors = np.stack([rows.directions * entries, rows.misclassification(mh)], -1)
            return Points(rows.overlap(m), rows.mse(V), f, errors)

        row_m, log_row_V, _ = rows.side(s * m)
        row_V, share = np.exp(log_row_V), self._aspect / (1 + self._aspect)
        overlap, mse = columns.overlap(m), columns.mse(V)
        entries = rows.directions * (rows.side.rho * V + m * row_V)
        if rows.known_power:
            # Along (1, ..., 1) every row is known, and the Gaussian columns are simply measured.
            left = 1 / (1 + s * self._aspect * rows.known_power)
            overlap = overlap + ((V - left) / rows.rank)[:, None, None]
            mse, entries = mse + (left - V) / rows.rank, entries + rows.known_power * left
        return Points(
            share * rows.overlap(row_m) + (1 - share) * overlap,
            share * rows.mse(row_V) + (1 - share) * mse,
            f,
            np.stack([entries, rows.misclassification(s * m)], -1),
        )

"""Block models, colourings and SAT formulas, from population dynamics.

The error of a result is the jackknife's: each resampling leaves out one of the populations.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from theory._core.arguments import as_overlap
from theory._core.curves import monotone_segments
from theory._core.landscape import Arc, Landscape, Points, arcs_along, split_at
from theory._core.prior_side import NUDGE
from theory._factor_graphs.base import (
    GraphLandscape,
    as_points,
    in_strengths,
    mirrored,
    potential_along,
)
from theory._factor_graphs.constraints import Clauses, Constraint, Edges
from theory._factor_graphs.population import SIZE, Population
from theory._factor_graphs.population_curve import REPLICAS, Curve, Measurements, measure
from theory._factor_graphs.xorsat import XORSATLandscape
from torchamp import PlantedColouring, PlantedSAT, SparseBlockModel

_MOST_STATES, _MOST_LITERALS = 32, 10
# A turn of the curve counts if it is deeper than this many standard errors.
_SIGNIFICANCE = 3
_TRAJECTORY_SIZE = 4 * SIZE


def planted_landscape(model: SparseBlockModel | PlantedColouring | PlantedSAT) -> Landscape:
    if model.unit_count > _MOST_STATES or getattr(model, "k", 2) > _MOST_LITERALS:
        raise ValueError(
            f"Population dynamics takes at most {_MOST_STATES} groups or colours, and "
            f"{_MOST_LITERALS} literals in a clause; got {model!r}."
        )
    if isinstance(model, SparseBlockModel):
        return BlockLandscape(model.groups, model.degree, model.assortative)
    if isinstance(model, PlantedSAT):
        return PopulationLandscape(_runs(Clauses, model.k, model.tilt), signal_per_alpha=1.0)
    if model.colours == 2:  # an edge then gives the parity of its ends
        return XORSATLandscape(2, normalised=True)
    edges = _runs(Edges, model.colours, 0.0, False)
    return PopulationLandscape(edges, signal_per_alpha=2 / (model.colours - 1) ** 2)


class Runs:
    """The populations of one kind of constraint. They take seconds, so they run when needed."""

    def __init__(self, constraint: Constraint) -> None:
        self.constraint = constraint
        self.trajectories = functools.lru_cache(maxsize=1)(self._trajectories)

    @functools.cached_property
    def measured(self) -> Measurements:
        return measure(self.constraint)

    @functools.cached_property
    def wiggle(self) -> float:
        """How deep a turn in the log signal could be by chance."""
        curves = [Curve(self.constraint, self.measured, np.array([i])) for i in range(REPLICAS)]
        spread = np.var([curve.log_signal(curve.grid) for curve in curves], 0, ddof=1).mean()
        return _SIGNIFICANCE * math.sqrt(spread / REPLICAS)

    def _trajectories(self, signal: float, steps: int, overlap: float) -> np.ndarray:
        seeds = range(REPLICAS)
        starts = (Population(self.constraint, seed, overlap, _TRAJECTORY_SIZE) for seed in seeds)
        return np.stack([population.trajectory(signal, steps) for population in starts])


@functools.lru_cache(maxsize=32)
def _runs(kind: type[Constraint], *arguments: Any) -> Runs:
    """Shared by equal models."""
    return Runs(kind(*arguments))


class PopulationLandscape(GraphLandscape):
    """From all the populations, or from all but the one `left_out`."""

    def __init__(self, runs: Runs, signal_per_alpha: float, left_out: int | None = None) -> None:
        self._runs, self._constraint, self._scale = runs, runs.constraint, signal_per_alpha
        self._left_out, self._chosen = left_out, np.arange(REPLICAS) != left_out
        if self._constraint.is_quiet:
            self.instability = self._strength(self._constraint.first_signal)
        if left_out is None:
            self.scramblings = [self._without(index) for index in range(REPLICAS)]

    @functools.cached_property
    def _curve(self) -> Curve:
        return Curve(self._constraint, self._runs.measured, self._chosen)

    @functools.cached_property
    def arcs(self) -> list[Arc]:  # type: ignore[override]
        curve, constraint = self._curve, self._constraint
        segments = monotone_segments(curve.log_signal, curve.grid, self._runs.wiggle)
        ends = constraint.first_signal * constraint.is_quiet, math.inf
        arcs = in_strengths(
            arcs_along(segments, self._on_branch, *ends, self._signal), self._strength
        )
        if not constraint.is_quiet:
            return arcs
        return split_at(self.instability, Arc(self._strength(0), math.inf, self._uniform)) + arcs

    def standard_error(self, values: Sequence[Any]) -> Any:
        error = super().standard_error(values)
        return None if error is None else (REPLICAS - 1) * error

    def evolve(self, strength: float, steps: int, overlap: Any) -> Points:
        start = (0.0 if overlap is None else as_overlap(overlap)) or NUDGE
        runs = self._runs.trajectories(float(self._signal(np.array(strength))), steps, start)
        return as_points(*runs[self._chosen].mean(0))

    def potential(self, strength: float, overlap: np.ndarray) -> np.ndarray:
        def at(x: np.ndarray, strength: np.ndarray) -> Points:
            return self._at(np.minimum(x, end), self._signal(strength), (end + 1 - x).clip(0, 1))

        end = self._curve.end
        return potential_along(at, end + 1, strength, overlap)

    def _without(self, index: int) -> "PopulationLandscape":
        return PopulationLandscape(self._runs, self._scale, index)

    def _signal(self, strength: np.ndarray) -> np.ndarray:
        return self._scale * strength

    def _strength(self, signal: float) -> float:
        return signal / self._scale

    def _uniform(self, strength: np.ndarray) -> Points:
        baseline = self._constraint.baseline(self._signal(strength))
        return as_points(0.0, 1.0, 1 - 1 / self._constraint.states, baseline)

    def _on_branch(self, x: np.ndarray, strength: np.ndarray) -> Points:
        """Past the end of the curve, errors fall at their asymptotic rate."""
        signal, exponent = self._signal(strength), self._constraint.exponent
        on_curve = np.where(x < self._curve.end, signal, np.exp(self._curve.log_signal(x)))
        left = np.exp(np.minimum(exponent(on_curve) - exponent(signal), 0))
        return self._at(x, signal, left)

    def _at(self, x: np.ndarray, signal: np.ndarray, left: np.ndarray) -> Points:
        """The beliefs at x, mixed with certain ones so that this share of their errors is left."""
        constraint, sample = self._constraint, self._curve(x)
        gain = self._curve.own_part(x) + constraint.coupling(sample.table, signal)
        certain = constraint.certain_coupling(signal) - math.log(constraint.states)
        return as_points(
            1 - left + left * sample.overlap,
            left * sample.mse,
            left * sample.misclassification,
            constraint.baseline(signal) + left * gain + (1 - left) * certain,
        )


class BlockLandscape(PopulationLandscape):
    """The strength is 1 / noise. Below 1, it is the inverse of that of the opposite model."""

    control_name, control_helps = "noise", False

    def __init__(
        self, groups: int, degree: float, assortative: bool, left_out: int | None = None
    ) -> None:
        self._model = groups, degree, assortative
        # In each row of the affinities, this many entries are large, and the rest small.
        self._groups, self._large = groups, 1 if assortative else groups - 1
        super().__init__(_runs(Edges, *self._model), degree, left_out)

    @functools.cached_property
    def _opposite(self) -> "BlockLandscape":
        groups, degree, assortative = self._model
        return BlockLandscape(groups, degree, not assortative, self._left_out)

    def arcs_over(self, strength: np.ndarray) -> list[Arc]:
        own = self.arcs if strength.max() >= 1 else []
        return own + (mirrored(self._opposite.arcs, self.converted) if strength.min() < 1 else [])

    def evolve(self, strength: float, steps: int, overlap: Any) -> Points:
        if strength < 1:
            return self._opposite.evolve(1 / strength, steps, overlap)
        return super().evolve(strength, steps, overlap)

    def potential(self, strength: float, overlap: np.ndarray) -> np.ndarray:
        if strength < 1:
            return self._opposite.potential(1 / strength, overlap)
        return super().potential(strength, overlap)

    def _without(self, index: int) -> "BlockLandscape":
        return BlockLandscape(*self._model, index)

    def _signal(self, strength: np.ndarray) -> np.ndarray:
        noise, large = self.converted(strength), self._large
        return self._scale * ((1 - noise) / (large + (self._groups - large) * noise)) ** 2

    def _strength(self, signal: float) -> float:
        contrast, large = math.sqrt(signal / self._scale), self._large
        if large * contrast >= 1:
            return math.inf
        return (1 + (self._groups - large) * contrast) / (1 - large * contrast)

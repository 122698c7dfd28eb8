"""The fixed points of a coupled model.

A wave may stop at any block, so there are many. Three branches stand for them: where AMP stops, the
best of all the places at which a wave may stop, and the one with every block recovered.
"""

import copy
import functools
import math
from typing import Any

import numpy as np

from theory._core.arguments import as_overlap
from theory._core.landscape import Arc, Landscape, Points
from theory._coupling.chain import Chain
from theory._coupling.edges import branch_end, counting_bound, most_steps
from theory._coupling.jump import last_jump
from torchamp import CoupledGLM

# A share of E x^2 below which an error is 0 for exact labels, and only the cap on mh has kept it.
_NOTHING = 1e-35
# Runs on the tables take alpha to be this much less helpful, so that their error cannot carry them
# past the end of a branch. The exact step then takes over.
_CAUTION = 2e-4


class CoupledLandscape(Landscape):
    """`uncoupled` is the landscape of the model's `GLM`. Points have an error for each block."""

    def __init__(self, model: CoupledGLM, uncoupled: Any) -> None:
        self._uncoupled, self._chain = uncoupled, Chain(uncoupled.prior, uncoupled.channel)
        # Of a copy, since a cache keeps this landscape for as long as the model itself lives.
        self._weights, self._alphas = model.block_weights(), copy.copy(model).block_alphas
        self._steps, self._jump = most_steps(model.blocks), last_jump(uncoupled, self._chain.rho)
        # Whether enough labels leave no error, and whether they then have unbounded evidence.
        self._is_unbounded = uncoupled.channel.exponent == 1
        self._is_exact = self._is_unbounded or (
            uncoupled.prior.is_discrete and uncoupled.channel.exponent > 0
        )
        if self._is_exact and self._jump is None:
            self.recovery = self._counting_bound()

    @functools.cached_property
    def arcs(self) -> list[Arc]:  # type: ignore[override]
        if self._jump is None:
            gradual = Arc(0.0, math.inf, self._from_nothing)
            if self.recovery is None:
                return [gradual]
            return [Arc(self.recovery, math.inf, self._perfect), gradual]
        end = functools.partial(branch_end, self._chain, self._weights, self._alphas, self._jump)
        spinodal = self._counting_bound() if self._is_exact else end(is_informed=True)
        algorithmic = max(end(is_informed=False), spinodal)
        good = self._perfect if self._is_exact else self._from_the_teacher
        return [
            Arc(0.0, algorithmic, self._from_nothing),
            Arc(0.0, algorithmic, self._best_stop),
            Arc(spinodal, math.inf, good, jump=True),
        ]

    def evolve(self, alpha: float, steps: int, overlap: Any) -> Points:
        chain, alphas, states = self._chain, self._alphas(alpha), []
        known = chain.prior.mean**2 if overlap is None else as_overlap(overlap, chain.rho)
        errors = np.full(len(alphas), max(chain.rho - known, 0.0))
        for _ in range(steps):
            states.append(chain.after(errors, self._weights, alphas))
            errors = chain.errors(states[-1])
        return self._points(np.array(states), alphas)

    def potential(self, alpha: float, overlap: np.ndarray) -> np.ndarray:
        raise NotImplementedError(
            "A coupled model has an overlap for each block, so its landscape is no curve. Draw "
            "that of model.uncoupled."
        )

    def observables(self, points: Points) -> dict[str, Any]:
        whole = points._replace(overlap=points.overlap.mean(-1), error=points.error.mean(-1))
        is_pinned = self._is_unbounded & (points.error == 0).any(-1)
        return self._uncoupled.observables(whole) | {
            "block_mse": points.error,
            "free_entropy": np.where(is_pinned, np.inf, points.free_entropy),
        }

    def _counting_bound(self) -> float:
        return counting_bound(self._weights, self._uncoupled.arcs[-1].low, self._alphas)

    def _from_nothing(self, alpha: np.ndarray) -> Points:
        return self._limit(self._chain.uninformed, self._alphas(alpha))

    def _from_the_teacher(self, alpha: np.ndarray) -> Points:
        return self._limit(self._chain.informed, self._alphas(alpha), -_CAUTION)

    def _best_stop(self, alpha: np.ndarray) -> Points:
        """Of the waves that start with 0 to L - 1 blocks known, and do not reach the end."""
        assert self._jump is not None
        chain, blocks, barrier = self._chain, len(self._weights), self._jump.barrier
        known = np.tile(np.tri(blocks, k=-1, dtype=bool), (len(alpha), 1))
        starts = np.where(known, chain.informed, chain.uninformed)
        design = self._weights, (1 - _CAUTION) * self._alphas(alpha.repeat(blocks))
        run = chain.rough.run(starts, *design, self._steps, lambda errors: errors.max(-1) < barrier)
        heights = np.where(run.has_arrived, -np.inf, chain.free_entropy(run.t, *design))
        best = blocks * np.arange(len(alpha)) + heights.reshape(-1, blocks).argmax(-1)
        return self._limit(run.t[best], self._alphas(alpha))

    def _perfect(self, alpha: np.ndarray) -> Points:
        alphas = self._alphas(alpha)
        points = self._points(np.full(alphas.shape, self._chain.informed), alphas)
        return points._replace(
            free_entropy=np.where(self._is_unbounded, np.inf, points.free_entropy)
        )

    def _limit(
        self, start: np.ndarray | float, alphas: np.ndarray, caution: float = _CAUTION
    ) -> Points:
        chain = self._chain
        near = chain.rough.run(start, self._weights, (1 - caution) * alphas, self._steps).t
        t = chain.settled(near, self._weights, alphas)
        if self._jump is not None:  # within rounding of a branch's end, a long step may leave it
            before, after = (chain.errors(one).max(-1) > self._jump.barrier for one in (near, t))
            t = np.where((before == after)[:, None], t, near)
        return self._points(t, alphas)

    def _points(self, t: np.ndarray, alphas: np.ndarray) -> Points:
        overlap, log_mse, _ = self._chain.prior(np.exp(t))
        error = np.exp(log_mse)
        error[self._is_exact & (error < _NOTHING * self._chain.rho)] = 0
        return Points(overlap, error, self._chain.free_entropy(t, self._weights, alphas))

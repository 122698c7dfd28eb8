"""A floor under the precision A = -alpha mean(dg), for the two cases in which chance erases it."""

import dataclasses
from collections.abc import Callable
from typing import Any

from torch import Tensor

from torchamp._core.units import Units, per_member
from torchamp._engine.step import Step, Wrapper

# Under the model -mean(dg) = mean(g^2), but near a symmetric point chance can make the first
# negative. So it is kept above this share of the second, which never is.
LEAST_CURVATURE = 0.25
# Once all but a few weights are pinned to atoms, no sample may be left within sqrt(V) of a kink.
# A would then collapse, and the solution be forgotten, so it keeps its last value. Weights count as
# pinned if their error is below this share of E x^2, and less than one is free: N A error < 1.
PINNED_ERROR = 0.01


class Floored(Wrapper[Any]):
    """A <- max(A, floor), and B = F^T g + A a follows it.

    `visible` gives the part of a covariance of the units that the labels depend on.
    """

    def __init__(
        self, inner: Step[Any], units: Units, visible: Callable[[Tensor], Tensor] = lambda v: v
    ) -> None:
        super().__init__(inner)
        self.units, self.visible = units, visible

    def messages(self, state: Any, data: Any) -> Any:
        new = self.inner.messages(state, data)
        floor = self.least_curvature(new._fit.power, state._rho)
        A = self.units.at_least(new.A, floor + self.lift_where_pinned(state, floor))
        return dataclasses.replace(new, A=A, B=new.B + self.times(A - new.A, state))

    def least_curvature(self, power: Tensor, rho: Tensor) -> Tensor:
        """min(LEAST_CURVATURE power, 1 / E x^2), where power = alpha mean(g g^T)."""
        size = LEAST_CURVATURE * self.size(power) * rho
        return per_member(LEAST_CURVATURE / size.clamp(min=1), power) * power

    def lift_where_pinned(self, state: Any, floor: Tensor) -> Tensor:
        """What raises the floor to the last A, for each unit whose weights are pinned."""
        units, (error, count) = self.units, self.error_and_count(state)
        last, rho = units.diagonal(state.A), per_member(state._rho, error)
        is_pinned = (count * last * error < 1) & (error < PINNED_ERROR * rho)
        return self.visible(units.from_diagonal(is_pinned * (last - units.diagonal(floor)).relu()))

    # A step whose weights come in blocks, each with an A of its own, overrides the rest.

    def size(self, power: Tensor) -> Tensor:
        return self.units.size(self.units.average(power))

    def error_and_count(self, state: Any) -> tuple[Tensor, Any]:
        """The variance per weight, and the number of weights."""
        units = self.units
        error = units.diagonal(self.visible(units.average(state.variance)))
        return error, units.columns(state.mean).shape[-2]

    def times(self, A: Tensor, state: Any) -> Tensor:
        """A a."""
        return self.units.apply(A, state.mean)

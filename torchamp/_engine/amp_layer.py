"""What every AMP layer shares: its arguments, the running of its step, and its stopping rule."""

import abc
import dataclasses
import math
from collections.abc import Collection
from typing import Any, TypeVar

import torch
from torch import Tensor

from torchamp._core.arguments import (
    Parameter,
    as_choice,
    as_count,
    as_number,
    as_parameter,
    describe,
    is_zero,
)
from torchamp._core.precision import full_precision
from torchamp._core.ranges import DAMPING, POSITIVE
from torchamp._core.tensors import as_inputs
from torchamp._engine.backends import kernel_for
from torchamp._engine.fit import Fit
from torchamp._engine.layer import Layer
from torchamp._engine.learnable import Learnable
from torchamp._engine.model import Model
from torchamp._engine.origins import Sketch, require_own_data
from torchamp._engine.states import SHARED, dimension
from torchamp._engine.step import Step
from torchamp._storage.record import HasUpgrades
from torchamp.operators._base import BACKENDS

# What an unrolled net may learn of a step that has an Onsager term.
STEP_KNOBS = {
    "damping": Learnable("_extra_damping", DAMPING, is_usual=True),
    "onsager": Learnable("_onsager_scale", POSITIVE, is_usual=True),
    "variance": Learnable("_variance_scale", POSITIVE, is_usual=True),
}
# A move counts relative to |estimate|^2 / N + this share of E x^2, so that 0 can be converged to.
LEAST_SIZE = 0.01
# A run has diverged once |estimate|^2 / N + variance is this many times E x^2.
BLOWN_UP = 1e8


@dataclasses.dataclass(frozen=True, kw_only=True)
class AMPState(HasUpgrades):
    """Each weight's posterior is P(x) exp(B . x - x . A x / 2), with this `mean` and `variance`.

    Fields with an underscore belong to the remedies.
    """

    mean: Tensor = dimension(1)
    variance: Tensor = dimension(2)
    A: Tensor = dimension(-2)
    B: Tensor = dimension(-1)
    _update: Tensor  # how the last step moved the mean
    _damping: Tensor  # for the next step, (*batch,); the first has nothing to damp towards
    _rho: Tensor = dataclasses.field(metadata=SHARED)  # the prior's E x^2
    _origin: Sketch | None = dataclasses.field(default=None, metadata=SHARED)  # of its data
    _fit: Fit | None = None  # only within a step


State = TypeVar("State", bound=AMPState)


class AMPLayer(Layer[State]):
    _starts: Collection[str] = ("auto", "random")
    # What an unrolled net may change in its copy of the layer. These values change nothing.
    _extra_damping: Parameter = 0.0  # on top of the layer's own
    _onsager_scale: Parameter = 1.0
    _variance_scale: Parameter = 1.0

    def __init__(
        self,
        model: Model,
        damping: Parameter | None,
        start: Any,
        start_variance: float | None,
        seed: int,
        backend: str,
    ) -> None:
        super().__init__()
        self.model = model
        if damping is not None:
            damping = as_parameter("damping", damping, "[0, 1)", "It is the old value's weight.")
        self.damping = damping
        if isinstance(start, str) and start not in self._starts:
            raise ValueError(f"start must be one of {self._starts} or an estimate, got {start!r}.")
        self.start = (
            start if isinstance(start, str) else as_inputs("start", start, model.complex_valued)
        )
        if start_variance is not None:
            if isinstance(start, str):
                raise ValueError("start_variance describes an estimate; pass one as start.")
            start_variance = as_number("start_variance", start_variance, "[0, inf)")
        self.start_variance = start_variance
        self.seed = as_count("seed", seed, 0)
        self.backend = as_choice("backend", backend, BACKENDS)

    @abc.abstractmethod
    def _step(self, state: State, data: Any) -> Step[State]:
        """The plain step, inside its remedies."""

    @abc.abstractmethod
    def _diagnose(self, state: State, data: Any) -> dict[str, Tensor]:
        """Whether the estimate fits the data, and whether they are what the plain step assumes."""

    @staticmethod
    def _as_data(data: Any) -> Any:
        """Raise for data of another family."""
        return data

    def forward(self, state: State, data: Any) -> State:
        require_own_data(state, self._as_data(data))
        with full_precision(state.mean):
            kernel = kernel_for(self, state, data)
            if kernel and kernel.leap and (leap := kernel.leap(state, 1, -math.inf)).steps:
                return leap.state
            new = self._step(state, data)(state, data)
        return new if new._fit is None else dataclasses.replace(new, _fit=None)

    def shortcut(self, state: State, data: Any) -> State:
        with full_precision(state.mean):
            return self._step(state, data).shortcut(state, data)

    def doubts(self, state: State, data: Any) -> dict[str, Tensor]:
        with full_precision(state.mean):
            return self._diagnose(state, data) | self._step(state, data).doubts(state, data)

    def _weight(self, state: AMPState) -> Tensor:
        """That of the old messages in this step."""
        if is_zero(self._extra_damping):
            return state._damping
        return state._damping + (1 - state._damping) * self._extra_damping

    def change(self, old: State, new: State, data: Any) -> Tensor:
        """Measure how far a step went.

        Returns:
            The larger of the estimate's move and the variance's, as if the step were undamped.
        """
        units = self.model._units
        size, variance = units.mean_square(new.mean), units.size(units.average(new.variance))
        # Relative to the estimate, so that a slow escape from zero is not taken for rest.
        moved = units.mean_square(new.mean - old.mean) / (size + LEAST_SIZE * new._rho)
        settled = (variance - units.size(units.average(old.variance))).abs() / new._rho
        bounded = size + variance < BLOWN_UP * new._rho
        return torch.where(
            bounded, torch.maximum(moved.sqrt(), settled) / (1 - old._damping), torch.inf
        )

    def extra_repr(self) -> str:
        return describe(self)

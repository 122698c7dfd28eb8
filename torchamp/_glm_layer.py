"""What GAMP and VAMP share: their arguments, starts, damping and stopping rule."""

import abc
import copy
import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, Self, TypeVar

import torch
from torch import Tensor, nn

from torchamp import _diagnosis
from torchamp._data import GLMData, as_data
from torchamp._glm import GLM, as_model
from torchamp._learned_denoiser import denoise_with
from torchamp._parameters import (
    Parameter,
    as_choice,
    as_count,
    as_number,
    as_parameter,
    constant,
    describe,
)
from torchamp._precision import full_precision
from torchamp._products import Products
from torchamp._result import Result
from torchamp._solver import Layer
from torchamp._starts import STARTS, Start, Starts
from torchamp._states import SHARED, select
from torchamp._tensors import as_inputs
from torchamp._units import per_member
from torchamp.channels import Channel
from torchamp.operators import Sharded
from torchamp.operators._base import BACKENDS
from torchamp.priors import Prior


@dataclasses.dataclass(frozen=True, kw_only=True)
class GLMState:
    """`mean` and `variance` are as in `Result`. The other fields are the layer's own."""

    mean: Tensor
    variance: Tensor
    _precision: Tensor  # A, as the prior last saw it
    _field: Tensor  # B
    _omega: Tensor  # for the channel, on this process's rows
    _V: Tensor
    _update: Tensor  # how the last step moved the mean
    _damping: Tensor  # for the next step, (*batch,); the first has nothing to damp towards
    _scale: Tensor  # N times the variance of F's entries, (*batch,)
    _rho: Tensor = dataclasses.field(metadata=SHARED)  # the prior's E x^2


State = TypeVar("State", bound=GLMState)


class Tuning(NamedTuple):
    """What training may change in one step. With the model's own parts, the rest change nothing."""

    prior: Prior
    channel: Channel
    damping: Parameter = 0.0  # on top of the layer's own
    onsager: Parameter = 1.0
    variance: Parameter = 1.0
    denoiser: nn.Module | None = None
    backward: Tensor | None = None


class GLMLayer(Layer[State]):
    def __init__(
        self,
        model: GLM,
        damping: Parameter | None,
        start: Any,
        start_variance: float | None,
        seed: int,
        backend: str,
    ) -> None:
        super().__init__()
        self.model = as_model(model)
        if damping is not None:
            damping = as_parameter("damping", damping, "[0, 1)", "It is the old value's weight.")
        self.damping = damping
        if isinstance(start, str) and start not in STARTS:
            raise ValueError(f"start must be one of {STARTS} or an estimate, got {start!r}.")
        is_complex = model.prior._is_complex
        self.start = start if isinstance(start, str) else as_inputs("start", start, is_complex)
        if start_variance is not None:
            if isinstance(start, str):
                raise ValueError("start_variance describes an estimate; pass one as start.")
            start_variance = as_number("start_variance", start_variance, "[0, inf)")
        self.start_variance = start_variance
        self.seed = as_count("seed", seed, 0)
        self.backend = as_choice("backend", backend, BACKENDS)

    def init(self, data: GLMData) -> State:
        """Check the data against the model, and build the state before the first step."""
        return self._init(data, self.model.prior)

    def forward(self, state: State, data: GLMData) -> State:
        """The next state. A member that has recovered its teacher to rounding error stays put."""
        return self._step(state, data, Tuning(self.model.prior, self.model.channel))

    @abc.abstractmethod
    def _first_state(self, data: GLMData, prior: Prior) -> State: ...

    @abc.abstractmethod
    def _next_state(self, state: State, data: GLMData, tuning: Tuning) -> State: ...

    @abc.abstractmethod
    def _suspicions(self, state: State, data: GLMData) -> dict[str, Tensor]: ...

    def _init(self, data: GLMData, prior: Prior) -> State:
        self.model._check_numbers(as_data(data))
        with full_precision(data.y):
            return self._first_state(data, prior)

    def _step(self, state: State, data: GLMData, tuning: Tuning) -> State:
        with full_precision(data.y):
            return self._next_state(state, data, tuning)

    def _doubts(self, state: State, data: GLMData) -> dict[str, Tensor]:
        with full_precision(data.y):
            return self._suspicions(state, data)

    def _begin(
        self, F: Products, data: GLMData, prior: Prior, is_plain: bool = True
    ) -> tuple[Start, dict[str, Tensor]]:
        """The start, and the fields of a `GLMState`. Labels of a plain F have a known size."""
        units, y = self.model._units, F.F._whole(data.y, -1)
        scale = _diagnosis.matrix_scale(F).expand(y.shape[:-1])
        if not y.is_meta:
            _diagnosis.check_data(self.model, F, y, scale, is_plain)
        starts = Starts(self.model, prior, F, y, scale, self.seed)
        if isinstance(self.start, str):
            start = starts.named(self.start)
        else:
            start = starts.chosen(self.start, self.start_variance)
        mean, variance = start.mean, units.identity(start.variance)
        return start, {
            "mean": mean,
            "variance": variance.expand(*mean.shape, *units.shape),
            "_precision": torch.zeros_like(variance),
            "_field": torch.zeros_like(mean),
            "_omega": mean.new_zeros(*data.y.shape, *units.shape),
            "_V": units.identity(scale * start.variance),
            "_update": torch.zeros_like(mean),
            "_damping": torch.zeros_like(scale),
            "_scale": scale,
            "_rho": starts.rho,
        }

    def _weight(self, state: State, tuning: Tuning) -> Tensor:
        """That of the old value, in this step."""
        return state._damping + (1 - state._damping) * tuning.damping

    def _denoise(
        self, tuning: Tuning, A: Tensor, B: Tensor, noise: Callable[[], Tensor]
    ) -> tuple[Tensor, Tensor]:
        """`noise` gives the variance of B as the data show it, which a learned denoiser needs."""
        if tuning.denoiser is None:
            return self.model._units.denoise(tuning.prior, A, B)
        return denoise_with(tuning.denoiser, self.model._units, A, B, noise())

    def _conclude_step(self, state: State, misfit: Tensor, **fields: Tensor) -> State:
        """The state with these fields, unless its teacher was recovered already."""
        update = fields["mean"] - state.mean
        if not self.model.prior._is_bayesian:  # its variance is a slope, and measures no error
            damping = self._next_damping(state, update, torch.ones_like(misfit))
            return dataclasses.replace(state, _update=update, _damping=damping, **fields)
        damping = self._next_damping(state, update, misfit)
        proposed = dataclasses.replace(state, _update=update, _damping=damping, **fields)
        is_certain = self._uncertainty(state) <= state._rho * self.model._resolution(update)
        return select(is_certain & (misfit <= _diagnosis.MISFIT), state, proposed)

    def _uncertainty(self, state: State) -> Tensor:
        return self.model._units.size(self.model._units.average(state.variance))

    def _next_damping(self, state: State, update: Tensor, misfit: Tensor) -> Tensor:
        if self.damping is not None:
            return constant(self.damping, update).expand_as(state._damping)
        # While state evolution holds, successive updates are orthogonal. One that undoes the last
        # is the mark of an instability, from finite size or from the matrix.
        units, new, old = self.model._units, update.detach(), state._update.detach()
        lengths = units.mean_square(new).sqrt() * units.mean_square(old).sqrt()
        oscillating = units.size(units.gram(new, old)) < -0.6 * lengths
        raised = (0.25 + 0.75 * state._damping).clamp(max=0.95)
        # Overconfidence feeds on itself as the variance collapses, unless the fall is slowed.
        # Continuous labels also reflect the teacher's own norm, so they get more latitude.
        overconfident = misfit > (2.0 if self.model.channel.labels is None else 1.25)
        slowed = torch.where(overconfident, state._damping.clamp(min=0.3), state._damping)
        return torch.where(oscillating, raised, slowed)

    def _over_ranks(self, data: GLMData) -> Callable[[Tensor], Tensor] | None:
        return data.F._largest if isinstance(data.F, Sharded) else None

    def _change(self, old: State, new: State) -> Tensor:
        units = self.model._units
        size, variance = units.mean_square(new.mean), units.size(units.average(new.variance))
        # Relative to the estimate, so that a slow escape from zero is not taken for rest.
        moved = units.mean_square(new.mean - old.mean) / (size + 0.01 * new._rho)
        settled = (variance - units.size(units.average(old.variance))).abs() / new._rho
        bounded = size + variance < 1e8 * new._rho
        return torch.where(
            bounded, torch.maximum(moved.sqrt(), settled) / (1 - old._damping), torch.inf
        )

    def _result(self, state: State, steps: Any, status: Any) -> Result:
        return Result(
            mean=state.mean, variance=state.variance, steps=steps, status=status, model=self.model
        )

    def _with_model(self, model: GLM) -> Self:
        other = copy.copy(self)
        other._modules = self._modules | {"model": model}
        return other

    def _require_one_unit(self, what: str) -> None:
        if self.model.channel.k > 1:
            raise NotImplementedError(
                f"{what} is for one hidden unit, and {self.model.channel} has several. Use "
                "GAMP(model), with operators.Standardised(F) if need be."
            )

    def extra_repr(self) -> str:
        return describe(self)


def as_glm_layer(layer: object) -> GLMLayer[Any]:
    if not isinstance(layer, GLMLayer):
        raise TypeError(
            f"Expected a layer, GAMP(model) or VAMP(model); got {type(layer).__name__}."
        )
    return layer


def damped(new: Tensor, old: Tensor, weight: Tensor) -> Tensor:
    """`weight` has the shape (*batch,)."""
    return torch.lerp(new, old, per_member(weight, new).to(new.dtype))

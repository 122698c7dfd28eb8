"""Generalised approximate message passing."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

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
from torchamp._solver import Layer, select
from torchamp._starts import STARTS, Starts
from torchamp._tensors import as_inputs
from torchamp._units import per_member
from torchamp.channels import Channel
from torchamp.operators import Sharded
from torchamp.operators._base import BACKENDS
from torchamp.priors import Prior


@dataclasses.dataclass(frozen=True, kw_only=True)
class GAMPState:
    """`mean` and `variance` are as in `Result`. The other fields are the layer's own."""

    mean: Tensor
    variance: Tensor
    _score: Tensor  # g, for this process's rows
    _precision: Tensor  # A
    _field: Tensor  # B
    _update: Tensor  # how the last step moved the mean
    _damping: Tensor  # for the next step, (*batch,); the first has nothing to damp towards
    _scale: Tensor  # N times the variance of F's entries, (*batch,)
    _rho: Tensor  # the prior's E x^2


class Tuning(NamedTuple):
    """What training may change in one step. With the model's own parts, the rest change nothing."""

    prior: Prior
    channel: Channel
    damping: Parameter = 0.0  # on top of the layer's own
    onsager: Parameter = 1.0
    variance: Parameter = 1.0
    denoiser: nn.Module | None = None
    backward: Tensor | None = None


class GAMP(Layer[GAMPState]):
    """One step of Bayes-optimal AMP for a generalised linear model::

        V     = mean(v)
        g, dg = channel.score(y, F a - V g_previous, V)
        A     = -alpha mean(dg)
        a, v  = prior.denoise(A, F^T g + A a)

    With K hidden units, a and g are K-vectors, and v, V, dg and A are K x K matrices.

    Args:
        damping: the weight of the old g, A and B, in [0, 1). By default there is none
            until the estimate oscillates or grows overconfident.
        start: "random" (near the prior's mean), "spectral", or an estimate shaped like the
            teacher. "auto" is the prior's mean, or "spectral" if the model is stuck there; for
            several units it is "random", which breaks the symmetry between them.
        start_variance: the error per weight of a given estimate. By default it is fitted to y.
        seed: for the random and spectral starts.
        backend: "auto" uses compiled kernels for a large F on the CPU, "numba" for one of any
            size, and "torch" never. Autograd and other devices always use plain torch.

    >>> import torchamp as ta
    >>> model = ta.GLM(ta.priors.Gaussian(), ta.channels.Sign())
    >>> _, data = model.sample(n=100, alpha=2.0, seed=0, batch=3)
    >>> layer = GAMP(model)
    >>> layer(layer.init(data), data).mean.shape
    torch.Size([3, 100])
    """

    def __init__(
        self,
        model: GLM,
        *,
        damping: Parameter | None = None,
        start: Any = "auto",
        start_variance: float | None = None,
        seed: int = 0,
        backend: str = "auto",
    ) -> None:
        super().__init__()
        self.model = as_model(model)
        if damping is not None:
            damping = as_parameter("damping", damping, "[0, 1)", "It is the old value's weight.")
        self.damping = damping
        if isinstance(start, str) and start not in STARTS:
            raise ValueError(f"start must be one of {STARTS} or an estimate, got {start!r}.")
        self.start = start if isinstance(start, str) else as_inputs("start", start)
        if start_variance is not None:
            if isinstance(start, str):
                raise ValueError("start_variance describes an estimate; pass one as start.")
            start_variance = as_number("start_variance", start_variance, "[0, inf)")
        self.start_variance = start_variance
        self.seed = as_count("seed", seed, 0)
        self.backend = as_choice("backend", backend, BACKENDS)

    def init(self, data: GLMData) -> GAMPState:
        """Check the data against the model, and build the state before the first step."""
        return self._init(data, self.model.prior)

    def forward(self, state: GAMPState, data: GLMData) -> GAMPState:
        """The next state. A member that has recovered its teacher to rounding error stays put."""
        return self._step(state, data, Tuning(self.model.prior, self.model.channel))

    def _init(self, data: GLMData, prior: Prior) -> GAMPState:
        units, F = self.model._units, self._products(as_data(data))
        y = F.F._whole(data.y, -1)
        scale = _diagnosis.matrix_scale(F).expand(y.shape[:-1])
        starts = Starts(self.model, prior, F, y, scale, self.seed)
        with full_precision(y):
            if not y.is_meta:
                _diagnosis.check_data(self.model, F, y, scale)
            if isinstance(self.start, str):
                mean, variance, score = starts.named(self.start)
            else:
                mean, variance, score = starts.chosen(self.start, self.start_variance)
        return GAMPState(
            mean=mean,
            variance=units.identity(variance).expand(*mean.shape, *units.shape),
            _score=F.own(y.new_zeros(*y.shape, *units.shape) if score is None else score),
            _precision=units.identity(torch.zeros_like(scale)),
            _field=torch.zeros_like(mean),
            _update=torch.zeros_like(mean),
            _damping=torch.zeros_like(scale),
            _scale=scale,
            _rho=self.model._rho(y),
        )

    def _step(self, state: GAMPState, data: GLMData, tuning: Tuning) -> GAMPState:
        with full_precision(data.y):
            return self._update(state, self._products(data), data.y, tuning)

    def _update(self, state: GAMPState, F: Products, y: Tensor, tuning: Tuning) -> GAMPState:
        units, alpha = self.model._units, F.m / F.n
        variance = units.average(state.variance)
        floor = state._rho * self.model._resolution(y)
        V = units.invertible(variance, floor)
        V = per_member(state._scale, V) * V
        offset = tuning.onsager * units.apply(V, state._score)
        g, field, curvature, power = F.sweep(
            state.mean,
            offset,
            tuning.channel,
            y,
            tuning.variance * V,
            state._scale,
            tuning.backward,
        )
        A = alpha * per_member(state._scale, V) * curvature

        A = units.at_least(A, self._least_precision(state, F, variance, power))
        B = field + units.apply(A, state.mean)

        misfit = _diagnosis.misfit(units, power, curvature)
        weight = state._damping + (1 - state._damping) * tuning.damping
        damped_g = torch.lerp(g, state._score, per_member(weight, g))
        damped_A = torch.lerp(A, state._precision, per_member(weight, A))
        damped_B = torch.lerp(B, state._field, per_member(weight, B))
        if tuning.denoiser is None:
            mean, new_variance = units.denoise(tuning.prior, damped_A, damped_B)
        else:
            noise = alpha * state._scale * F.mean_square(damped_g)
            mean, new_variance = denoise_with(tuning.denoiser, units, damped_A, damped_B, noise)
        proposed = dataclasses.replace(
            state,
            mean=mean,
            variance=new_variance,
            _score=damped_g,
            _precision=damped_A,
            _field=damped_B,
            _update=mean - state.mean,
            _damping=self._next_damping(state, mean - state.mean, misfit),
        )
        recovered = (units.size(variance) <= floor) & (misfit <= _diagnosis.MISFIT)
        return select(recovered, state, proposed)

    def _least_precision(
        self, state: GAMPState, F: Products, variance: Tensor, power: Tensor
    ) -> Tensor:
        units = self.model._units
        # Near a symmetric point chance can make A negative. Its twin, alpha mean(g g^T), never is.
        share = 0.25 * F.m / F.n * state._scale
        share = share / (share * units.size(power) * state._rho).clamp(min=1)
        twin = per_member(share, power) * power
        # Once all but a few of a unit's weights are pinned to atoms, no sample may be left within
        # sqrt(V) of a kink. A would then collapse, and the solution be forgotten.
        error, previous = units.diagonal(variance), units.diagonal(state._precision)
        pinned = (F.n * previous * error < 1) & (error < 0.01 * state._rho)
        return twin + units.from_diagonal(pinned * (previous - units.diagonal(twin)).relu())

    def _next_damping(self, state: GAMPState, update: Tensor, misfit: Tensor) -> Tensor:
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

    def _products(self, data: GLMData) -> Products:
        return Products(data.F, self.model._units, self.backend)

    def _over_ranks(self, data: GLMData) -> Callable[[Tensor], Tensor] | None:
        return data.F._largest if isinstance(data.F, Sharded) else None

    def _change(self, old: GAMPState, new: GAMPState) -> Tensor:
        units = self.model._units
        size, variance = units.mean_square(new.mean), units.size(units.average(new.variance))
        # Relative to the estimate, so that a slow escape from zero is not taken for rest.
        moved = units.mean_square(new.mean - old.mean) / (size + 0.01 * new._rho)
        settled = (variance - units.size(units.average(old.variance))).abs() / new._rho
        bounded = size + variance < 1e8 * new._rho
        return torch.where(
            bounded, torch.maximum(moved.sqrt(), settled) / (1 - old._damping), torch.inf
        )

    def _doubts(self, state: GAMPState, data: GLMData) -> dict[str, Tensor]:
        F = self._products(data)
        with full_precision(data.y):
            return _diagnosis.doubts(
                self.model,
                F,
                F.F._whole(data.y, -1),
                mean=state.mean,
                variance=state.variance,
                score=F.whole(state._score),
                scale=state._scale,
            )

    def _result(self, state: GAMPState, steps: Any, status: Any) -> Result:
        return Result(
            mean=state.mean, variance=state.variance, steps=steps, status=status, model=self.model
        )

    def extra_repr(self) -> str:
        return describe(self)

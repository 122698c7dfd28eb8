"""AMP with a variance for each block."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from torchamp._core.arguments import Parameter, constant
from torchamp._core.precision import full_precision
from torchamp._core.units import Units
from torchamp._coupling.layout import Layout, spread, sums
from torchamp._coupling.matrix_checks import design_doubts
from torchamp._coupling.model import CoupledGLM
from torchamp._engine.amp_layer import STEP_KNOBS, AMPLayer, AMPState
from torchamp._engine.family import refuse_if
from torchamp._engine.fit import Fit, misfit
from torchamp._engine.learnable import Offer
from torchamp._engine.states import SHARED
from torchamp._engine.step import Step
from torchamp._glm import diagnosis
from torchamp._glm.data import GLMData, as_data
from torchamp._glm.starts import Starts
from torchamp._remedies.damped import Adapted, Damped
from torchamp._remedies.floored import Floored
from torchamp._remedies.held import Held
from torchamp.operators._products import Products


@dataclasses.dataclass(frozen=True, kw_only=True)
class CoupledState(AMPState):
    """`A` has one entry for each block."""

    g: Tensor
    _layout: Layout = dataclasses.field(metadata=SHARED)


class _PlainCoupled(Step[CoupledState]):
    sends = ("g", "A", "B")

    def __init__(self, layer: "CoupledAMP", least_variance: Tensor) -> None:
        self.layer, self.glm, self.least_variance = layer, layer.model.uncoupled, least_variance

    def messages(self, state: CoupledState, data: GLMData) -> CoupledState:
        layer, layout, F, a = self.layer, state._layout, self.layer._products(data), state.mean
        V = spread(layout.to_rows(state.variance).clamp(min=self.least_variance), layout.rows)
        omega = F.multiply(a) - layer._onsager_scale * V * state.g
        channel = self.glm.channel._served_by(layer.backend)
        g, dg = channel.score(data.y, omega, layer._variance_scale * V)
        A, power = layout.to_columns(torch.stack([-dg, g.square()]))
        B = F.multiply_transposed(g) + spread(A, layout.columns) * a
        return dataclasses.replace(state, g=g, A=A, B=B, _fit=Fit(misfit(Units(), power, A), power))

    def estimate(self, state: CoupledState, data: GLMData) -> CoupledState:
        a, v = self.glm.prior.denoise(spread(state.A, state._layout.columns), state.B)
        return dataclasses.replace(state, mean=a, variance=v)


class _FlooredBlocks(Floored):
    """Each block has its own floor. Without it, those behind the wave forget their weights."""

    def size(self, power: Tensor) -> Tensor:
        return power

    def error_and_count(self, state: CoupledState) -> tuple[Tensor, Tensor]:
        counts = constant(state._layout.columns, state.variance)
        return sums(state.variance, state._layout.columns) / counts, counts

    def times(self, A: Tensor, state: CoupledState) -> Tensor:
        return spread(A, state._layout.columns) * state.mean


class CoupledAMP(AMPLayer[CoupledState]):
    """One step of `GAMP` on a `CoupledGLM`, where the entries of block (r, c) have variance s_rc::

        V_r   = sum_c s_rc sum(v in c)
        g, dg = channel.score(y, F a - V g_previous, V)
        A_c   = -sum_r s_rc sum(dg in r)
        a, v  = prior.denoise(A, F^T g + A a)

    F may be in any form, as long as its blocks are where the model's design has them.

    Args:
        model: a `CoupledGLM`.
        damping, start, start_variance, seed, backend: as in `GAMP`. There is no spectral start.

    References:
        Krzakala, Mézard, Sausset, Sun and Zdeborová, Phys. Rev. X 2, 021005 (2012).

    >>> import torchamp as ta
    >>> design = {"blocks": 4, "width": 1, "forward": 0.1, "seed_alpha": 0.5}
    >>> model = CoupledGLM(ta.priors.GaussBernoulli(0.1), ta.channels.Linear(), **design)
    >>> teacher, data = model.sample(n=800, alpha=0.3, seed=0)
    >>> result = ta.solve(CoupledAMP(model), data)
    >>> result.status.name, bool(model.block_mse(result, teacher).max() < 1e-8)
    ('CONVERGED', True)
    """

    model: CoupledGLM
    _offer = Offer(STEP_KNOBS, model_path="model.uncoupled.")
    _as_data = staticmethod(as_data)

    def __init__(
        self,
        model: CoupledGLM,
        *,
        damping: Parameter | None = None,
        start: Any = "auto",
        start_variance: float | None = None,
        seed: int = 0,
        backend: str = "auto",
    ) -> None:
        if not isinstance(model, CoupledGLM):
            raise TypeError(f"Expected a CoupledGLM, got {model!r}. For a GLM, use GAMP.")
        super().__init__(model, damping, start, start_variance, seed, backend)

    def init(self, data: GLMData) -> CoupledState:
        glm, y, F = self.model.uncoupled, as_data(data).y, self._products(data)
        glm._check_numbers(data)
        if F.F.dtype.is_complex or F.F._local is not F.F:
            raise NotImplementedError("CoupledAMP is for a real F that one process holds whole.")
        layout, unit = self.model._layout(F.m, F.n), y.new_ones(data.batch_shape)
        with full_precision(y):
            if not y.is_meta:
                diagnosis.check_data(glm, F, y, unit, is_plain=True)
            starts = Starts(glm, glm.prior, F, y, unit, self.seed)
            mean, variance, _ = starts.at(self.start, self.start_variance)
        return CoupledState(
            mean=mean,
            variance=variance[..., None].expand_as(mean),
            A=y.new_zeros(*unit.shape, self.model.blocks),
            B=torch.zeros_like(mean),
            _update=torch.zeros_like(mean),
            _damping=torch.zeros_like(unit),
            _rho=starts.rho,
            _origin=data._sketch,
            g=torch.zeros_like(y),
            _layout=layout,
        )

    def _step(self, state: CoupledState, data: GLMData) -> Step[CoupledState]:
        least = state._rho * self.model.uncoupled._resolution(state.mean)
        step: Step[CoupledState] = _FlooredBlocks(_PlainCoupled(self, least), Units())
        step = Adapted(Damped(step, self._weight(state)), Units(), self.damping)
        return Held(step, is_certain=state.variance.mean(-1) <= least)

    def _diagnose(self, state: CoupledState, data: GLMData) -> dict[str, Tensor]:
        layout, F = state._layout, self._products(data)
        V = spread(layout.to_rows(state.variance), layout.rows)
        return diagnosis.doubts(
            self.model.uncoupled,
            F,
            data.y,
            state,
            torch.ones_like(state._damping),
            F.multiply(state.mean) - V * state.g,
            V,
            state.variance.mean(-1),
            lambda: design_doubts(F, layout),
        )

    def _products(self, data: GLMData) -> Products:
        return self.model.uncoupled._products(data.F, self.backend)


def choose(model: CoupledGLM, data: GLMData) -> CoupledAMP:
    layer = CoupledAMP(model)
    layout = layer.init(data)._layout
    if not data.y.is_meta:
        refuse_if(design_doubts(layer._products(data), layout))
    return layer

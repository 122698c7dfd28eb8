"""Multi-layer approximate message passing."""

import dataclasses
import functools
from typing import Any

import torch
from torch import Tensor

from torchamp._core.arguments import Parameter
from torchamp._core.precision import full_precision
from torchamp._core.units import Units
from torchamp._engine.amp_layer import STEP_KNOBS, AMPLayer
from torchamp._engine.family import refuse_if
from torchamp._engine.fit import CONTRADICTED
from torchamp._engine.learnable import Offer, untuned_model
from torchamp._engine.step import Step
from torchamp._glm import diagnosis
from torchamp._glm.data import GLMData
from torchamp._glm.gamp import GAMP
from torchamp._glm.matrix_checks import looks_ordinary
from torchamp._glm.model import GLM
from torchamp._multilayer import checking, starts
from torchamp._multilayer.data import matrices_of
from torchamp._multilayer.model import MultiLayer
from torchamp._multilayer.state import Level, MultiLayerState, stacked
from torchamp._multilayer.step import Down, PlainMultiLayer
from torchamp._remedies.damped import OVERCONFIDENT, Adapted, Damped
from torchamp._remedies.floored import Floored
from torchamp.operators._products import Products


class _DampedLevel(Damped):
    """A level that `is_exact` keeps its messages, or rounding would stir those below for ever."""

    def __init__(self, inner: Step[Level], weight: Tensor, is_exact: Tensor) -> None:
        super().__init__(inner, weight)
        self.is_exact = is_exact

    def weight_for(self, new: Any) -> Tensor:
        return torch.where(self.is_exact & (new._fit.misfit <= CONTRADICTED), 1, self.weight)


class _AdaptedLevels(Adapted):
    """One damping for all levels. An exact one has no say, since only rounding moves it."""

    def __init__(self, inner: Step[MultiLayerState], layer: "MultiLayerAMP") -> None:
        super().__init__(inner, Units(), layer.damping, lambda new: new._fit.misfit > OVERCONFIDENT)
        self.layer = layer

    def adapted(self, old: MultiLayerState, new: MultiLayerState) -> MultiLayerState:
        levels, wishes = [], []
        for index, (before, level) in enumerate(zip(old._levels, new._levels, strict=True)):
            update = level.mean - before.mean
            moving = ~self.layer._is_exact(level, index)[..., None]
            levels.append(dataclasses.replace(level, _update=update))
            wishes.append(self.damping(before, new, moving * update))
        damping = torch.stack(wishes).amax(0)
        return stacked([dataclasses.replace(level, _damping=damping) for level in levels])


class MultiLayerAMP(AMPLayer[MultiLayerState]):
    """One step of Bayes-optimal AMP through every layer: down from the labels, then back up.

    Each matrix W, with the estimate a of its inputs, makes the two products of `GAMP`::

        down:  A = -(outputs / inputs) mean(dg),   r = a + W^T g / A
        up:    V = mean(v),                        omega = W a - V g

    A hidden unit gives g and dg, and a and v, from the omega and V below it and the A and r above.
    With no hidden layer, this constructor returns `GAMP` itself.

    Args:
        model: a `MultiLayer`.
        damping: the weight of the old g, A and A r, in [0, 1). By default there is none until an
            estimate oscillates or grows overconfident.
        start: "random" (near the prior's mean), or an estimate of the latent layer. "auto" is the
            prior's mean, or "random" if the model is stuck there.
        start_variance: the error per entry of a given estimate, by default a tenth of the prior's
            variance.
        seed, backend: as in `GAMP`.

    References:
        Manoel, Krzakala, Mézard and Zdeborová, arXiv:1701.06981 (2017).

    >>> import torchamp as ta
    >>> model = ta.MultiLayer(ta.priors.Gaussian(), [(ta.channels.Sign(), 4)], ta.channels.Linear())
    >>> teacher, data = model.sample(n=1000, alpha=0.4, seed=0)
    >>> result = ta.solve(MultiLayerAMP(model), data)
    >>> result.status.name, bool((result.mean == teacher).all()), result.state.means[0].shape
    ('CONVERGED', True, torch.Size([250]))
    """

    model: MultiLayer
    _offer = Offer(STEP_KNOBS, learns_own=False)

    def __new__(cls, model: Any = None, **options: Any) -> Any:
        if cls is MultiLayerAMP and isinstance(model, MultiLayer) and not model.hidden:
            return GAMP(GLM(model.prior, model.channel), **options)
        return super().__new__(cls)

    def __init__(
        self,
        model: MultiLayer,
        *,
        damping: Parameter | None = None,
        start: Any = "auto",
        start_variance: float | None = None,
        seed: int = 0,
        backend: str = "auto",
    ) -> None:
        if not isinstance(model, MultiLayer):
            raise TypeError(
                f"MultiLayerAMP takes a MultiLayer(prior, hidden, channel), got {model!r}."
            )
        super().__init__(model, damping, start, start_variance, seed, backend)

    def init(self, data: GLMData) -> MultiLayerState:
        given = untuned_model(self)
        checking.check_shapes(given, data)
        with full_precision(data.y):
            matrices = self._matrices(data)
            scales = [diagnosis.matrix_scale(W).expand(data.batch_shape) for W in matrices]
            if not data.y.is_meta:
                checking.check_values(given, data, matrices, scales)
            is_random = isinstance(self.start, str) and (
                self.start == "random" or given._is_blind_at_zero()
            )
            latent = starts.latent(self, is_random, matrices[0].n, scales[0])
            return starts.passed_up(self.model, *latent, matrices, scales, data._sketch)

    def _step(self, state: MultiLayerState, data: GLMData) -> Step[MultiLayerState]:
        remedied = functools.partial(self._remedied, state)
        return _AdaptedLevels(PlainMultiLayer(self, self._matrices(data), remedied), self)

    def _remedied(self, state: MultiLayerState, down: Down, index: int) -> Step[Level]:
        is_exact = self._is_exact(state._levels[index], index)
        return _DampedLevel(Floored(down, Units()), self._weight(state), is_exact)

    def _diagnose(self, state: MultiLayerState, data: GLMData) -> dict[str, Tensor]:
        return checking.doubts(self.model, state, self._matrices(data), data.y)

    def _matrices(self, data: GLMData) -> list[Products]:
        return [Products(W, self.model._units, self.backend) for W in matrices_of(data)]

    def _is_exact(self, level: Level, index: int) -> Tensor:
        resolution = starts.resolution(self.model, index, level.mean.dtype)
        return level.variance.mean(-1) <= resolution * level._rho


def choose(model: MultiLayer, data: GLMData) -> Any:
    checking.check_shapes(model, data)
    if not model.hidden:
        return GLM(model.prior, model.channel).layer_for(data)
    layer = MultiLayerAMP(model)
    matrices = layer._matrices(data)
    with full_precision(data.y):
        if not (data.y.is_meta or all(looks_ordinary(W.F) for W in matrices)):
            refuse_if(checking.matrix_doubts(matrices))
    return layer

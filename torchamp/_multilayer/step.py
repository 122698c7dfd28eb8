"""The equations of multi-layer AMP. `MultiLayerAMP` states them."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchamp._core.units import Units
from torchamp._engine.fit import Fit, misfit
from torchamp._engine.step import Step
from torchamp._glm.data import GLMData
from torchamp._multilayer import starts
from torchamp._multilayer.state import Level, MultiLayerState, seen, stacked
from torchamp.operators._products import Products


class Down(Step[Level]):
    """The messages to one level through its matrix. Its data are g and dg from the level above."""

    sends = ("g", "A", "B")

    def __init__(self, W: Products) -> None:
        self.W = W

    def messages(self, state: Level, data: tuple[Tensor, Tensor]) -> Level:
        W, (g, dg) = self.W, data
        alpha = W.m / W.n * state._scale[..., None]
        A, power = (alpha * terms.mean(-1, keepdim=True) for terms in (-dg, g.square()))
        B = W.multiply_transposed(g) + A * state.mean
        return dataclasses.replace(state, g=g, A=A, B=B, _fit=Fit(misfit(Units(), power, A), power))


class PlainMultiLayer(Step[MultiLayerState]):
    """Down from the labels, and back up. `remedied` wraps the `Down` of the level at an index."""

    def __init__(
        self, layer: Any, matrices: list[Products], remedied: Callable[[Down, int], Step[Level]]
    ) -> None:
        self.layer, self.model, self.matrices, self.remedied = (
            layer,
            layer.model,
            matrices,
            remedied,
        )

    def messages(self, state: MultiLayerState, data: GLMData) -> MultiLayerState:
        levels, top = state._levels, len(self.matrices) - 1
        for index in range(top, -1, -1):
            if index == top:
                levels[top] = self.with_fields(levels[top], top)
                scores = self.model.channel.score(data.y, levels[top].omega, levels[top].V)
            else:
                scores = self.posterior(index, levels[index], levels[index + 1])[1:3]
            down = self.remedied(Down(self.matrices[index]), index)
            levels[index] = down.messages(levels[index], scores)
        worst = torch.stack([level._fit.misfit for level in levels if level._fit]).amax(0)
        below = [dataclasses.replace(level, _fit=None) for level in levels[:top]]
        return stacked([*below, dataclasses.replace(levels[top], _fit=Fit(worst))])

    def estimate(self, state: MultiLayerState, data: GLMData) -> MultiLayerState:
        """F's own product waits for the next step."""
        found: list[Level] = []
        for index, level in enumerate(state._levels):
            if found:
                a, v = self.posterior(index - 1, found[-1], level)[3:]
            else:
                a, v = self.model.prior.denoise(level.A, level.B)
            new = dataclasses.replace(level, mean=a, variance=v)
            found.append(new if level is state else self.with_fields(new, index))
        return stacked(found)

    def with_fields(self, level: Level, index: int) -> Level:
        V = starts.field_variance(self.model, index, level.variance, level._rho, level._scale)
        omega = self.matrices[index].multiply(level.mean) - self.layer._onsager_scale * V * level.g
        return dataclasses.replace(level, omega=omega, V=self.layer._variance_scale * V)

    def posterior(self, index: int, below: Level, level: Level) -> tuple[Tensor, ...]:
        """ln Z, g, dg, a and v of the hidden units between two levels."""
        r = seen(level.A, level.B)
        return self.model.hidden[index].posterior(below.omega, below.V, level.A, r)

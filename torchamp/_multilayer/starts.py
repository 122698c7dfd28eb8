"""Where multi-layer AMP begins."""

from typing import Any

import torch
from torch import Tensor

from torchamp._core.arguments import constant
from torchamp._core.random import Stream, generator
from torchamp._engine.origins import Sketch
from torchamp._multilayer.model import MultiLayer
from torchamp._multilayer.state import Level, MultiLayerState, stacked
from torchamp.operators._products import Products

# The error of a given estimate, as a share of the prior's variance, unless the user states it.
_GIVEN_ERROR = 0.1
# A start never claims less than this share, or it would count as recovered before any step.
_LEAST_ERROR = 1e-6


def latent(layer: Any, is_random: bool, n: int, scale: Tensor) -> tuple[Tensor, Tensor]:
    """The first estimate of z and its variance, each (*batch, n)."""
    (mean, variance), shape = layer.model.prior.mean_and_variance(scale), (*scale.shape, n)
    if not isinstance(layer.start, str):
        if layer.start.shape not in (shape, (n,)):
            raise ValueError(
                f"start has shape {tuple(layer.start.shape)}. It is an estimate of the latent "
                f"layer, for which these data need {shape}."
            )
        mean, error = layer.start.to(scale), layer.start_variance
        error = _GIVEN_ERROR * variance if error is None else constant(error, scale)
        variance = torch.maximum(error, _LEAST_ERROR * variance)
    elif is_random:
        # A random direction has an overlap of about 1 / n with the teacher; claim little more.
        size = min(10 / n, 0.1) * variance
        noise = torch.randn(
            n, generator=generator(layer.seed, Stream.START), dtype=torch.float32, device="cpu"
        )
        mean, variance = mean + size.sqrt() * noise.to(scale), variance - size
    return mean.expand(shape), variance.expand(shape)


def passed_up(
    model: MultiLayer,
    mean: Tensor,
    variance: Tensor,
    matrices: list[Products],
    scales: list[Tensor],
    origin: Sketch,
) -> MultiLayerState:
    """Each layer starts at its mean given the one below, which for a ReLU is not 0."""
    levels: list[Level] = []
    rho = model.prior.second_moment(scales[0]).expand_as(scales[0])
    for index, (W, scale) in enumerate(zip(matrices, scales, strict=True)):
        V, is_hidden = field_variance(model, index, variance, rho, scale), index < len(model.hidden)
        score = mean.new_zeros(*scale.shape, W.m)
        omega, silence = W.multiply(mean) if is_hidden else score, torch.zeros_like(V)
        levels.append(
            Level(
                mean=mean,
                variance=variance,
                A=silence,
                B=torch.zeros_like(mean),
                _update=torch.zeros_like(mean),
                _damping=torch.zeros_like(scale),
                _rho=rho,
                _origin=origin,
                omega=omega,
                V=V,
                g=score,
                _scale=scale,
            )
        )
        if is_hidden:
            layer = model.hidden[index]
            mean, variance = layer.posterior(omega, V, silence, silence)[3:]
            typical, spread = layer.mean_and_variance(scale * rho)
            rho = typical.square() + spread
    return stacked(levels)


def field_variance(
    model: MultiLayer, index: int, variance: Tensor, rho: Tensor, scale: Tensor
) -> Tensor:
    """V for the matrix that this layer feeds, (*batch, 1). It stays above the rounding error."""
    floor = resolution(model, index, variance.dtype) * rho
    return (scale * torch.maximum(variance.mean(-1), floor))[..., None]


def resolution(model: MultiLayer, index: int, dtype: torch.dtype) -> float:
    """The relative variance of this layer below which rounding takes over in the next."""
    reader = model.hidden[index] if index < len(model.hidden) else model.channel
    return max((10 * torch.finfo(dtype).eps) ** 2, reader.smallest_variance)

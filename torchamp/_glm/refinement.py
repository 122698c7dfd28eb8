"""Two uncertainties that join several weights, and that AMP's own variances leave out."""

import contextlib
import dataclasses
from typing import Any

import torch
from torch import Tensor

from torchamp._core.precision import full_precision
from torchamp._core.tracing import is_recorded
from torchamp._core.units import Units
from torchamp._engine.result import Result
from torchamp._glm.data import GLMData
from torchamp._glm.layer import blurred
from torchamp._glm.state import error_of
from torchamp._glm.twins import twins_of
from torchamp._glm.vamp_state import LinearStepState
from torchamp._remedies.rescaled import LengthInformation
from torchamp.priors import Discrete, Gaussian

# What adds less than this share to the variance is within AMP's own error at a finite size.
_MATERIAL = 0.2
# An estimate with less than this share of E x^2 in doubt, that fits the labels, is right.
_CERTAIN = 1e-6


def refined(layer: Any, result: Result, data: GLMData) -> Result:
    """Neither changes the fields, so predictions keep the variance that the run found."""
    model, state = result.model, getattr(result.state, "_inner", result.state)
    is_real = not (model.complex_valued or data.F.dtype.is_complex)
    is_suited = is_real and model.unit_count == 1 and not model.prior.is_penalty
    if not is_suited or layer._denoiser is not None or is_recorded(state.mean):
        return result
    with full_precision(data.y), torch.no_grad():
        mean, variance = _with_twins(model, state, data, result.mean, result.variance)
        if model.has_classes and not isinstance(model.prior, Discrete):
            variance = _with_the_length(model, state, data, variance)
    if variance is result.variance:
        return result
    fields = state.variance.mean(-1) if state.V.shape[-1] == 1 else state.V.mean(-1) / state._scale
    own = fields if result.field_variance is None else result.field_variance
    return dataclasses.replace(result, mean=mean, variance=variance, field_variance=own)


def _with_twins(
    model: Any, state: Any, data: GLMData, mean: Tensor, variance: Tensor
) -> tuple[Tensor, Tensor]:
    if len(data.F.shape) > 2 or (error_of(state, Units()) < _CERTAIN * state._rho).all():
        return mean, variance
    first, is_twin = variance, torch.zeros_like(variance, dtype=torch.bool)
    for columns, A, B in twins_of(model, state, data):
        with contextlib.suppress(NotImplementedError):  # a prior need have no joint posterior
            model.prior._check_units(len(columns))
            _, a, covariance = model.prior.denoise_coupled(A, B[..., None, :])
            joint = covariance[..., 0, :, :].diagonal(0, -2, -1).to(mean)
            mean, variance, is_twin[..., columns] = mean.clone(), variance.clone(), True
            mean[..., columns] = a[..., 0, :].to(mean)
            variance[..., columns] = joint
    if is_twin.any() and isinstance(state, LinearStepState):
        variance = torch.maximum(variance, first)  # VAMP sees the other correlations too
        if isinstance(model.prior, Gaussian):  # Its total is exact, and was spread over all.
            moved, rest = (t.sum(-1, keepdim=True) for t in (variance - first, first * ~is_twin))
            left = first * (1 - moved / rest)
            variance = variance.where(is_twin, left.maximum(_if_alone(model, state, data)))
    return mean, variance


def _if_alone(model: Any, state: Any, data: GLMData) -> Tensor:
    """The variance of a Gaussian weight whose column is like no other. None can have less."""
    dg = model.channel.score(data.y, state.omega, blurred(state, state.V))[1]
    A = -dg.mean(-1, keepdim=True).clamp(max=0) * data._matrix._column_squares()
    return model.prior.denoise(A, state.B)[1]


def _with_the_length(model: Any, state: Any, data: GLMData, variance: Tensor) -> Tensor:
    """`Sign` hides the teacher's length. A few dozen nonzero weights leave it far from sure."""
    information = LengthInformation(Units(), model.channel, least=1).per_weight(state, data)
    added = state.mean.square() / (information * state.mean.shape[-1])
    is_material = added.mean(-1, keepdim=True) > _MATERIAL * variance.mean(-1, keepdim=True)
    return variance + added.where(is_material, 0) if is_material.any() else variance

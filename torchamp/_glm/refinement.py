"""Two uncertainties that join several weights, and that AMP's own variances leave out."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from torchamp._core.precision import full_precision
from torchamp._core.tracing import is_recorded
from torchamp._core.units import Units, per_member, squared_modulus
from torchamp._engine.result import Result
from torchamp._glm.data import GLMData
from torchamp._glm.layer import blurred
from torchamp._glm.twins import LARGEST_SET, twin_sets, twins_of
from torchamp._glm.vamp_state import LinearStepState
from torchamp._remedies.rescaled import LengthInformation
from torchamp.priors import Discrete, Gaussian

# What adds less than this share to the variance is within AMP's own error at a finite size.
_MATERIAL = 0.2


def refined(layer: Any, result: Result, data: GLMData) -> Result:
    """Neither changes the fields, so predictions keep the variance that the run found."""
    model, state = result.model, getattr(result.state, "_inner", result.state)
    if model.prior.is_penalty or layer._denoiser is not None or is_recorded(state.mean):
        return result
    is_scalar = model.unit_count == 1 and not (model.complex_valued or data.F.dtype.is_complex)
    mean, variance = result.mean, result.variance
    with full_precision(data.y), torch.no_grad():
        if is_scalar and _has_a_joint_posterior(model.prior):
            mean, variance = _with_twins(model, state, data, mean, variance)
        else:
            variance = _with_normal_twins(model, state, data, variance)
        if is_scalar and model.has_classes and not isinstance(model.prior, Discrete):
            variance = _with_the_length(model, state, data, variance)
    if variance is result.variance:
        return result
    fields, axis = result.field_variance, len(data.batch_shape)
    if fields is None and state.V.shape[axis] == 1:
        fields = state.variance.mean(axis)
    elif fields is None:
        fields = state.V.mean(axis) / per_member(state._scale, state.V.mean(axis))
    return dataclasses.replace(result, mean=mean, variance=variance, field_variance=fields)


def _has_a_joint_posterior(prior: Any) -> bool:
    """For any set of twins: it sums over each way to give them the prior's components."""
    try:
        prior._check_units(LARGEST_SET)
    except ValueError:
        return False
    return True


def _with_normal_twins(model: Any, state: Any, data: GLMData, variance: Tensor) -> Tensor:
    """With what twins would add under a normal prior. Each eigenvalue of their cosines scales A."""
    units, axis = model._units, len(data.batch_shape)
    for columns, entries in twin_sets(data._matrix, is_plain=state.A.shape[axis] == 1):
        unit = torch.nn.functional.normalize(entries, dim=-2)
        alike = unit.mH @ unit
        values, modes = torch.linalg.eigh(alike if model.complex_valued else alike.real)
        A = state.A.expand_as(variance)[(slice(None),) * axis + (columns,)].mean(axis).double()
        A = A.view(*data.batch_shape, 1, units.k, units.k)
        prior = torch.eye(units.k, device=A.device) / float(model.prior.mean_and_variance()[1])
        each = torch.linalg.inv(values.clamp(min=0)[..., None, None] * A + prior)
        added = (squared_modulus(modes) @ each.flatten(-2)).view_as(each) - torch.linalg.inv(
            A + prior
        )
        added = added.view(*added.shape[:-2], *units.shape * 2).to(variance)
        variance = variance.index_add(axis, torch.tensor(columns, device=A.device), added)
    return variance


def _with_twins(
    model: Any, state: Any, data: GLMData, mean: Tensor, variance: Tensor
) -> tuple[Tensor, Tensor]:
    first, is_twin = variance, torch.zeros_like(variance, dtype=torch.bool)
    for columns, A, B in twins_of(model, state, data):
        _, a, covariance = model.prior.denoise_coupled(A, B[..., None, :])
        mean, variance, is_twin[..., columns] = mean.clone(), variance.clone(), True
        mean[..., columns] = a[..., 0, :].to(mean)
        variance[..., columns] = covariance[..., 0, :, :].diagonal(0, -2, -1).to(mean)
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

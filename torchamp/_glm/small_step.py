"""GAMP's step for one small instance on the CPU, in NumPy and plain numbers.

There the general step is bound by the cost of calling torch some two hundred times. This one
restates it for the plainest case, and a test holds the two together. `layer` is always a `GAMP`.
"""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchamp._core.precision import full_precision
from torchamp._core.tracing import is_plain_data
from torchamp._engine.amp_layer import BLOWN_UP, LEAST_SIZE
from torchamp._engine.backends import Backend, Leap
from torchamp._engine.fit import CONTRADICTED
from torchamp._glm.gamp import GAMPState
from torchamp._glm.layer import most_misfit
from torchamp._glm.small_parts import UnsuitedError, own_denoise, own_score, restated
from torchamp._remedies.damped import CAUTIOUS_DAMPING, MOST_DAMPING, OSCILLATING, SHRINK
from torchamp._remedies.floored import LEAST_CURVATURE, PINNED_ERROR
from torchamp.operators._dense import LARGE, OnArrays


def kernel(layer: Any, state: Any, data: Any) -> Backend | None:
    """None unless this is the plainest case."""
    if not (isinstance(state, GAMPState) and _suits(layer, state, data)):
        return None
    is_all_in_numpy = bool(restated(layer.model.prior) and restated(layer.model.channel))
    step = _stepper(layer, state, data)
    return Backend("numpy", functools.partial(_leap, step), beats_compiling=is_all_in_numpy)


def _suits(layer: Any, state: Any, data: Any) -> bool:
    F = getattr(data, "F", None)
    return (
        isinstance(F, Tensor)
        and is_plain_data(F, data.y)
        and state.mean.dim() == 1
        and F.shape.numel() < LARGE
        and state.mean.dtype == F.dtype == data.y.dtype
        and not F.dtype.is_complex
        and layer.backend == "auto"
        and layer.variances == "shared"
        and not isinstance(layer.damping, Tensor)
        and "_untuned" not in vars(layer)
        and state._means is None
        and state._mirrors is None
        and state._search is None
        and state._anchor is None
    )


class _Plain(NamedTuple):
    """The `_VECTORS` and `_NUMBERS` that a step changes in a `GAMPState`, and mean(variance)."""

    mean: np.ndarray
    variance: np.ndarray
    g: np.ndarray
    B: np.ndarray
    omega: np.ndarray
    update: np.ndarray
    A: float
    V: float
    damping: float
    error: float


_VECTORS, _NUMBERS = ("mean", "variance", "g", "B", "omega", "_update"), ("A", "V", "_damping")


def _leap(step: Callable[[_Plain], _Plain], state: Any, most: int, tol: float) -> Leap:
    """Up to `most` steps. It stops short of one that needs the general formulas, or blows up."""
    vectors, numbers = ([getattr(state, name) for name in names] for names in (_VECTORS, _NUMBERS))
    rho, taken, moved = state._rho.item(), 0, math.inf
    if not is_plain_data(*vectors, *numbers):
        return Leap(state, taken, moved)
    values = *(vector.numpy() for vector in vectors), *(number.item() for number in numbers)
    now = first = _Plain._make((*values, _mean(state.variance.numpy())))
    unsuited = contextlib.suppress(UnsuitedError, ArithmeticError)
    with full_precision(state.mean), np.errstate(all="ignore"), unsuited:
        while taken < most and moved > tol:
            following = step(now)
            if not math.isfinite(found := _change(now, following, rho)):
                break
            now, taken, moved = following, taken + 1, found
    if now is not first:
        rounded = (np.array(x, now.mean.dtype) for x in ([now.A], [now.V], now.damping))
        tensors = map(torch.from_numpy, (*now[: len(_VECTORS)], *rounded))
        state = dataclasses.replace(state, **dict(zip(_VECTORS + _NUMBERS, tensors, strict=True)))
    return Leap(state, taken, moved)


def _stepper(layer: Any, state: Any, data: Any) -> Callable[[_Plain], _Plain]:
    prior, channel = layer.model.prior, layer.model.channel
    F, (m, n) = OnArrays(data.F), data.F.shape
    denoise, score = restated(prior) or own_denoise, restated(channel) or own_score
    y, rho, scale = data.y.numpy(), state._rho.item(), state._scale.item()
    floor, tiny = rho * layer.model._resolution(data.y), float(np.finfo(y.dtype).tiny)
    overconfident = most_misfit(layer.model)

    def step(old: _Plain) -> _Plain:
        error, old_A, weight = old.error, old.A, old.damping
        V = scale * max(error, floor)
        omega = F.times(old.mean, transpose=False) - V * old.g
        g, dg = score(channel, y, omega, V)
        precision, power = -scale * m / n * _mean(dg), scale / n * float(g @ g)
        if not (math.isfinite(precision + power) and g.dtype == y.dtype):
            raise UnsuitedError
        misfit = power / (abs(precision) + tiny)
        if error <= floor and misfit <= CONTRADICTED and not prior.is_penalty:
            return old  # `Held`

        # `Floored`
        A = max(precision, min(LEAST_CURVATURE * power, 1 / rho))
        if n * old_A * error < 1 and error < PINNED_ERROR * rho:
            A = max(A, old_A)
        B = F.times(g, transpose=True) + A * old.mean
        if weight:  # `Damped`
            pairs = (g, old.g), (A, old_A), (B, old.B)
            g, A, B = (new + weight * (before - new) for new, before in pairs)
        mean, variance = denoise(prior, A, B)
        update = mean - old.mean
        damping = layer.damping
        if damping is None:  # `Adapted`
            damping = _next_damping(weight, update, old.update, misfit > overconfident)
        # Rounded as a state stores them, so that a run is the same wherever it pauses.
        A, V, damping = np.array((A, V, damping), y.dtype).tolist()
        return _Plain(mean, variance, g, B, omega, update, A, V, damping, _mean(variance))

    return step


def _next_damping(damping: float, update: np.ndarray, last: np.ndarray, is_cautious: bool) -> float:
    lengths = math.sqrt(float(update @ update) * float(last @ last))
    if update @ last < OSCILLATING * lengths:
        return min(1 - SHRINK * (1 - damping), MOST_DAMPING)
    return max(damping, CAUTIOUS_DAMPING * is_cautious)


def _change(old: _Plain, new: _Plain, rho: float) -> float:
    """As `AMPLayer.change`."""
    mean, update = new.mean, new.mean - old.mean
    size = float(mean @ mean) / len(mean)
    if not size + new.error < BLOWN_UP * rho:
        return math.inf
    moved = float(update @ update) / len(mean) / (size + LEAST_SIZE * rho)
    settled = abs(new.error - old.error) / rho
    return float(mean.dtype.type(max(math.sqrt(moved), settled) / (1 - old.damping)))


def _mean(values: np.ndarray) -> float:
    return float(np.add.reduce(values)) / len(values)

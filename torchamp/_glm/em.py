"""Expectation-maximisation for the parameters of a generalised linear model."""

import dataclasses
import math
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchamp._core.arguments import is_zero
from torchamp._core.precision import full_precision
from torchamp._core.ranges import declarer
from torchamp._core.units import squared_modulus
from torchamp._engine.layer import Layer
from torchamp._engine.learnable import learnable_in, tuned, with_values
from torchamp._engine.origins import Sketch
from torchamp._engine.result import Result
from torchamp._engine.states import SHARED, with_derived
from torchamp._glm import em_doubts, em_newton
from torchamp._glm.data import GLMData, as_data
from torchamp._glm.layer import GLMLayer
from torchamp._glm.model import GLM
from torchamp._glm.state import GLMState
from torchamp.channels import Argmax, Channel, Committee, Parity, Sign, SoftCommittee
from torchamp.operators._intake import as_operator
from torchamp.priors import Prior

_SCALE_FREE = Sign | Committee | Parity | Argmax
_SCALES = ("prior.variance", "prior.variances", "prior.scale")
# The power of the labels' variance that each parameter goes with.
_POWERS = {
    **dict.fromkeys(["prior.variance", "prior.variances", "channel.noise"], 1.0),
    **dict.fromkeys(["prior.scale", "prior.mean", "prior.means"], 0.5),
}
_USUAL = ("prior.density", *_SCALES, "channel.noise", "channel.flip")
# No variance changes by more than this factor in a step.
_FASTEST = 3.0
# Densities and flip rates stay this far inside their ranges, from whose ends they could not return.
_MARGIN = 1e-6
# The first flip rate, or noise over E z^2, of a channel that was given none.
_FIRST_ERROR = 0.01
# While the noise shrinks by this factor or more in a step, a small move is no sign of rest.
_PLUNGING = 0.9


@dataclasses.dataclass(frozen=True, kw_only=True)
class EMState:
    _inner: GLMState
    _values: Tensor = dataclasses.field(metadata=SHARED)  # of the parameters, end to end
    # Members whose labels are all exactly 0, (*batch, 1). They would drive the noise to 0.
    _is_blank: Tensor | None = None

    @property
    def mean(self) -> Tensor:
        return self._inner.mean

    @property
    def variance(self) -> Tensor:
        return self._inner.variance

    @property
    def _origin(self) -> Sketch | None:
        return self._inner._origin

    def _free_entropy(self, model: GLM, data: GLMData) -> Tensor:
        return self._inner._free_entropy(model, data)  # type: ignore[attr-defined]


class GLMEM(Layer[EMState]):
    """What `EM` does around `GAMP` or `VAMP`."""

    def __init__(self, layer: GLMLayer[Any], learn: Collection[str] | None = None) -> None:
        super().__init__()
        self.layer = _off_zero(layer, learn)
        self.learn = _checked_names(self.layer, learn)

    def init(self, data: GLMData) -> EMState:
        """Check the data against the model, and build the state before the first step."""
        self.layer.model._check_numbers(as_data(data))
        values = self._first_values(data)
        layer = self.layer if data.y.is_meta else self._layer_with(values)
        inner = with_values(layer, {"_checks_label_size": not self._learns_units}).init(data)
        is_blank = None
        if self.layer.model.channel.labels is None:
            is_blank = (as_operator(data.F)._whole(data.y, -1) == 0).all(-1, keepdim=True)
        # The search's bounds on the teacher's norm hold for a known model only.
        inner = dataclasses.replace(inner, _search=None)
        return EMState(_inner=inner, _values=values, _is_blank=is_blank)

    def forward(self, state: EMState, data: GLMData) -> EMState:
        old = self._named(state._values)
        layer = tuned(self.layer, {f"model.{name}": value for name, value in old.items()})
        rho = layer.model.prior.second_moment(state._values)
        inner = layer(dataclasses.replace(state._inner, _rho=rho), data)
        # A member that has blown up gets no say.
        is_sound = layer.change(inner, inner, data).isfinite()[..., None]
        if state._is_blank is not None:
            is_sound = is_sound & ~state._is_blank
        with full_precision(data.y):
            new: dict[str, Tensor] = {}
            for kind in "prior", "channel":
                new |= self._next_values(layer.model, kind, inner, data, is_sound)
        joined = torch.cat([new[name].flatten() for name in self.learn])
        values = torch.where(joined.isfinite(), joined, state._values)
        return dataclasses.replace(state, _inner=inner, _values=values)

    def change(self, old: EMState, new: EMState, data: GLMData) -> Tensor:
        change = self.layer.change(old._inner, new._inner, data)
        # Members share their parameters, so none is done before the rest.
        largest = change.nan_to_num(0, 0).amax()
        if "channel.noise" in self.learn:
            before, after = (self._named(state._values)["channel.noise"] for state in (old, new))
            largest = torch.maximum(largest, _PLUNGING - (after / before).amin())
        return torch.where(change.isfinite(), largest, change)

    def doubts(self, state: EMState, data: GLMData) -> dict[str, Tensor]:
        layer, name = self._layer_with(state._values), "channel.noise"
        learns_noise = name in self.learn and _has_closed_form(layer, name)
        missed = em_doubts.doubts(layer.model, state._inner, data, learns_noise)
        return layer.doubts(state._inner, data) | missed

    def shortcut(self, state: EMState, data: GLMData) -> EMState:
        if set(_SCALES) & set(self.learn):  # the prior then follows the estimate's length
            return state
        values = {f"model.{name}": value for name, value in self._named(state._values).items()}
        inner = tuned(self.layer, values).shortcut(state._inner, data)
        return dataclasses.replace(state, _inner=inner)

    @property
    def _learns_units(self) -> bool:
        """Whether the first guess is moved to the units of the labels."""
        scales = [name for name in self.learn if name in _SCALES]
        is_known = any(_has_closed_form(self.layer, name) for name in scales)
        return is_known and self.layer.model.channel.labels is None

    def _next_values(
        self, model: GLM, kind: str, state: GLMState, data: GLMData, is_sound: Tensor
    ) -> dict[str, Tensor]:
        """For the prior's parameters, or the channel's."""
        part, is_prior = getattr(model, kind), kind == "prior"
        seen = (state.A, state.B) if is_prior else (data.y, state.omega, state.V)
        names = [name.partition(".")[2] for name in self.learn if name.startswith(kind)]

        def totals(terms: Sequence[Tensor], shape: torch.Size) -> Sequence[Tensor]:
            """Over all weights or samples, leaving the leading axes of this shape."""
            sums = [torch.where(is_sound, term, 0).reshape(*shape, -1).sum(-1) for term in terms]
            return sums if is_prior else as_operator(data.F)._summed(*sums)

        closed = [name for name in names if _has_closed_form(self.layer, f"{kind}.{name}")]
        others = [name for name in names if name not in closed]
        found = em_newton.step(part, model._units, others, seen, totals)
        for name in names:
            old = getattr(part, name)
            if name in closed:
                above, below = totals(part._em_terms(name, *seen), old.shape)
                found[name] = torch.where(below > 0, above / torch.where(below > 0, below, 1), old)
            found[name] = torch.lerp(found[name].to(old), old, state._damping.amax())
            if name in closed:
                found[name] = self._tamed(name, found[name], old, state)
        return {f"{kind}.{name}": value for name, value in found.items()}

    def _tamed(self, name: str, value: Tensor, old: Tensor, state: GLMState) -> Tensor:
        if name in ("density", "flip"):
            return value.clamp(_MARGIN, (0.5 if name == "flip" else 1) - _MARGIN)
        if name in ("variance", "variances", "scale", "noise"):
            value = value.clamp(old / _FASTEST, old * _FASTEST)
        if name == "noise":
            resolution = self.layer.model._resolution(old)
            value = value.clamp(min=resolution * state._rho * state._scale.mean())
        return value

    def _first_values(self, data: GLMData) -> Tensor:
        model, like = self.layer.model, data.y.real
        values = {
            name: torch.as_tensor(_value(model, name), dtype=like.dtype, device=like.device)
            for name in self.learn
        }
        known = [name for name in self.learn if _has_closed_form(self.layer, name)]
        if self._learns_units:
            # The model is moved to the labels' units, with its ratio of signal to noise kept.
            F = as_operator(data.F)
            noise = values["channel.noise"] if "channel.noise" in known else 0
            expected = model.prior.second_moment(like) * F._row_squares().mean() + noise
            factor = (squared_modulus(F._whole(data.y, -1)).mean() / expected).clamp(1e-25, 1e25)
            values |= {name: values[name] * factor ** _POWERS.get(name, 0) for name in known}
        return torch.cat([value.flatten() for value in values.values()])

    def _named(self, values: Tensor) -> dict[str, Tensor]:
        shapes = [np.shape(_value(self.layer.model, name)) for name in self.learn]
        parts = values.split([math.prod(shape) for shape in shapes])
        return {
            name: part.view(shape)
            for name, part, shape in zip(self.learn, parts, shapes, strict=True)
        }

    def _layer_with(self, values: Tensor) -> GLMLayer[Any]:
        """With its parameters in the form that they were given in: plain numbers, as a rule."""
        plain: dict[str, Any] = {}
        for name, value in self._named(values).items():
            if torch.is_tensor(_value(self.layer.model, name)) and not _has_closed_form(
                self.layer, name
            ):
                plain[f"model.{name}"] = value.detach()
            else:
                plain[f"model.{name}"] = tuple(value.tolist()) if value.dim() else value.item()
        return with_values(self.layer, plain)

    def result(self, state: EMState, steps: Any, status: Any) -> Result:
        result = self._layer_with(state._values).result(state._inner, steps, status)
        return dataclasses.replace(result, state=with_derived(state, None))


def _off_zero(layer: GLMLayer[Any], learn: Collection[str] | None) -> GLMLayer[Any]:
    """EM cannot leave a noise or a flip rate of 0, so one that it is to learn starts above that.

    By default, a channel that allows for no error at all learns one: flips if it has them.
    """
    model, moved = layer.model, {}
    names = [
        f"channel.{name}" for name in ("flip", "noise") if name in model.channel._em_closed_forms
    ]
    zeros = [name for name in names if is_zero(_value(model, name))]
    wanted = zeros[:1] * (zeros == names) if learn is None else learn
    for name in (name for name in zeros if name in wanted):
        size = float(model.prior.second_moment()) if name == "channel.noise" else 1
        moved[f"model.{name}"] = _FIRST_ERROR * size
    return with_values(layer, moved) if moved else layer


def _value(model: GLM, name: str) -> Any:
    kind, _, argument = name.partition(".")
    value = getattr(getattr(model, kind), argument)
    return value.detach() if isinstance(value, Tensor) else value


def _checked_names(layer: GLMLayer[Any], learn: Collection[str] | None) -> tuple[str, ...]:
    model = layer.model
    offered = [
        name
        for name, entry in learnable_in(layer).items()
        if entry.path == f"model.{name}"
        and name.count(".") == 1
        and entry.is_movable(layer)
        and (_has_closed_form(layer, name) or em_newton.serves(_part(layer, name)))
    ]
    if learn is None:
        hidden = (*_SCALES, "prior.means") if isinstance(model.channel, _SCALE_FREE) else ()
        wanted: tuple[str, ...] = _USUAL
        if "prior.variances" in offered and _is_built_in(layer, "prior.variances"):
            # A mixture's sparsity lies in its probs, and its scale partly in its means.
            has_means = any(_value(model, "prior.means"))
            wanted = ("prior.probs", *["prior.means"] * has_means, *_USUAL)
        usual = [name for name in wanted if name in offered and _is_built_in(layer, name)]
        declared = [name for name in offered if _is_a_users(_part(layer, name))]
        learn = [name for name in usual + declared if name not in hidden]
    names = list(dict.fromkeys([learn] if isinstance(learn, str) else learn))
    if not names or not set(names) <= set(offered):
        raise ValueError(
            f"EM can learn {offered or 'nothing'} of {model.prior} and {model.channel}, and was "
            f"left with {names or 'nothing'}. A parameter must start inside its range. A "
            "prior or channel of your own needs parameter_ranges and log_partition."
        )
    return tuple(names)


def _part(layer: GLMLayer[Any], name: str) -> Any:
    return getattr(layer.model, name.partition(".")[0])


def _is_built_in(layer: GLMLayer[Any], name: str) -> bool:
    part = _part(layer, name)
    return name.partition(".")[2] in part._em_closed_forms or isinstance(part, SoftCommittee)


def _has_closed_form(layer: GLMLayer[Any], name: str) -> bool:
    """A prior's are for one unit, unless it couples its units in a way of its own."""
    part = _part(layer, name)
    is_coupled = layer.model.unit_count > 1 and isinstance(part, Prior)
    if is_coupled and type(part).denoise_coupled is Prior.denoise_coupled:
        return False
    return name.partition(".")[2] in part._em_closed_forms


def _is_a_users(part: Prior | Channel) -> bool:
    """Whether its ranges were declared outside this library, and so are meant to be learned."""
    owner = declarer(part)
    return owner is part or not (owner is None or owner.__module__.startswith("torchamp."))

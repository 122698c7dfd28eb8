"""What of a layer can be learned, and the same layer with other values."""

import operator
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from torchamp._core.ranges import REAL, Bounds, checked_ranges, ranges_of, unbounded
from torchamp.channels import Channel
from torchamp.priors import Prior

Module = TypeVar("Module", bound=nn.Module)


class Learnable(NamedTuple):
    path: str  # from the layer to the attribute, as in "model.prior.density"
    bounds: Bounds | None  # None for what is used as it is stored, such as a module
    is_usual: bool = False  # whether an unrolled net learns it by default

    def value(self, layer: nn.Module) -> Any:
        return operator.attrgetter(self.path)(layer)

    def start(self, layer: nn.Module) -> Tensor:
        """Its value on the scale without bounds, in float64."""
        exact = torch.as_tensor(self.value(layer), dtype=torch.float64, device="cpu").detach()
        return exact if self.bounds is None else unbounded(exact, self.bounds)

    def is_movable(self, layer: nn.Module) -> bool:
        """Whether it starts inside its range."""
        return self.bounds in (None, REAL) or bool(self.start(layer).isfinite().all())


class Offer(NamedTuple):
    """How a built-in layer amends what `parameter_ranges` declare. It keeps this as `_offer`.

    Attributes:
        knobs: numbers of the step itself, which a subclass's own ranges add to and never replace.
        hidden: the parts whose parameters have no effect on a step.
        learns_own: whether a subclass's own parameters are learned by default.
        model_path: where the prior and the channel are.
    """

    knobs: Mapping[str, Learnable] = {}
    hidden: tuple[str, ...] = ()
    learns_own: bool = True
    model_path: str = "model."


def learnable_in(layer: nn.Module) -> dict[str, Learnable]:
    """Every knob, parameter and declared number. The model's are named as in "prior.mean"."""
    offer: Offer = getattr(layer, "_offer", Offer())
    found = dict(offer.knobs)
    for prefix, module in layer.named_modules():
        ranges = {n: REAL for n, p in module.named_parameters(recurse=False) if p.requires_grad}
        if isinstance(module, Prior | Channel):
            ranges = ranges_of(module)  # type: ignore[assignment]
        elif hasattr(module, "parameter_ranges"):
            ranges |= checked_ranges(module)  # type: ignore[arg-type]
        is_in_model = isinstance(module, Prior | Channel) and prefix.startswith("model.")
        for attribute, bounds in ranges.items():
            path = f"{prefix}.{attribute}".lstrip(".")
            name = path.removeprefix(offer.model_path * is_in_model)
            if name.partition(".")[0] not in offer.hidden:
                found.setdefault(
                    name, Learnable(path, bounds, offer.learns_own and not is_in_model)
                )
    return found


def tuned(layer: Module, values: Mapping[str, Any]) -> Module:
    """The layer with learned values at these paths. It remembers its `untuned_model`."""
    return with_values(layer, {**values, "_untuned": untuned_model(layer)})


def untuned_model(layer: nn.Module) -> Any:
    """The model before any learning. It decides the checks on the data, and the kind of start."""
    return vars(layer).get("_untuned") or getattr(layer, "model", None)


def with_values(module: Module, values: Mapping[str, Any]) -> Module:
    """A copy that has these values at these dotted paths, and shares all else, hooks included."""
    other = _shallow_copy(module)
    deeper: dict[str, dict[str, Any]] = {}
    for path, value in values.items():
        name, _, rest = path.partition(".")
        if rest:
            deeper.setdefault(name, {})[rest] = value
        else:
            vars(other)[name] = value  # which is found before a parameter of that name
    for name, inner in deeper.items():
        other._modules[name] = with_values(module.get_submodule(name), inner)
    return other


def frozen(module: Module, paths: set[str]) -> Module:
    """A copy in which the parameters at these paths are constants, outside its `state_dict`."""
    if not paths:
        return module
    other = _shallow_copy(module)
    for name in paths & set(other._parameters):
        constant = other._parameters.pop(name)
        assert constant is not None
        other.register_buffer(name, constant.detach(), persistent=False)
    for name, child in module.named_children():
        inside = {path.removeprefix(f"{name}.") for path in paths if path.startswith(f"{name}.")}
        other._modules[name] = frozen(child, inside)
    return other


def _shallow_copy(module: Module) -> Module:
    other = object.__new__(type(module))
    vars(other).update(vars(module), _compiled_call_impl=None)  # that would call the original
    for table in "_modules", "_parameters", "_buffers", "_non_persistent_buffers_set":
        vars(other)[table] = vars(module)[table].copy()
    return other

"""Which code takes the steps of a run. A test holds each back end to the plain step in torch."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torchamp._engine.em import EM
from torchamp._engine.family import family_of
from torchamp._engine.layer import Layer, model_of


class Leap(NamedTuple):
    """Several steps at once. For a batch, `steps` and `change` are tensors."""

    state: Any
    steps: Any
    change: Any  # in the last of them


class Backend(NamedTuple):
    """The choice for one run.

    Attributes:
        name: "numpy", "numba", "triton", "compiled" or "torch".
        leap: if whole steps are taken outside torch, `leap(state, most, tol)` takes up to `most`,
            and stops each member once its change is at most `tol`. It may stop short of a step
            that it cannot take, which torch then takes.
        beats_compiling: whether those steps are faster than compiled ones.
    """

    name: str
    leap: Callable[[Any, int, float], Leap] | None = None
    beats_compiling: bool = True


def backend_for(layer: Layer[Any], state: Any, data: Any, compile: bool = False) -> Backend:
    """The fastest back end that can serve this layer and these data."""
    # 1. Whole steps outside torch: NumPy for a small GLM, and Numba for a large factor graph.
    kernel = kernel_for(layer, state, data)
    if kernel is not None and (kernel.beats_compiling or not compile):
        return kernel

    stepper = layer.layer if isinstance(layer, EM) else layer
    matrix = getattr(data, "_matrix", None)
    if matrix is None or not family_of(type(stepper)).layers:  # it takes its own products
        return Backend("compiled" if compile else "torch")

    # 2. Torch's step, with the products in Numba for a large matrix, or in Triton on request.
    products = matrix._backend_for(getattr(stepper, "backend", "auto"))
    if products != "torch":
        return Backend(products)

    # 3. Torch's step as one graph. That cannot hold a committee's tables, whose size the data set.
    channel = getattr(model_of(stepper), "channel", None)
    has_tables = matrix.device.type == "cpu" and getattr(channel, "k", 1) > 1
    if compile and matrix._is_traceable and not has_tables:
        return Backend("compiled")
    return Backend("torch")


def kernel_for(layer: Layer[Any], state: Any, data: Any) -> Backend | None:
    """That of the layer's family, if it suits. A layer that is called by hand asks for it too."""
    offer = family_of(type(layer)).kernel
    return offer(layer, state, data) if offer else None

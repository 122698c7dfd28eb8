"""A step and its stopping rule as one compiled graph."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchamp._core.precision import full_precision
from torchamp._engine.layer import Layer

# Each model and size has a graph of its own. Past this many, torch runs new ones uncompiled.
_MOST_GRAPHS = 128


class CompiledStep:
    """Serves one run. Later runs of an equal layer, on data of the same shape, reuse its graph."""

    def __init__(self, layer: Layer[Any]) -> None:
        self._layer = layer
        self._call: Callable[..., tuple[Any, Tensor]] = self._first_call

    def __call__(self, state: Any, data: Any) -> tuple[Any, Tensor]:
        """The next state, and its `change`."""
        with full_precision(state.mean):
            return self._call(self._layer, state, data)

    def _first_call(self, *arguments: Any) -> tuple[Any, Tensor]:
        self._call = _compiled()
        try:
            with torch._dynamo.config.patch(recompile_limit=_MOST_GRAPHS):
                return self._call(*arguments)
        except torch._dynamo.exc.TorchDynamoException as error:
            cause = str(error).strip().partition("\n")[0]
            warnings.warn(
                "The step could not be compiled, so it runs as usual. On the CPU, compile=True "
                f"needs a C++ compiler such as g++. Torch says: {cause}",
                RuntimeWarning,
                stacklevel=8,
            )
        self._call = _step_and_change
        return self._call(*arguments)


@functools.cache
def _compiled() -> Callable[..., tuple[Any, Tensor]]:
    return torch.compile(_step_and_change, dynamic=False)


def _step_and_change(layer: Layer[Any], state: Any, data: Any) -> tuple[Any, Tensor]:
    proposed = layer(state, data)
    return proposed, layer.change(state, proposed, data).detach()

"""Measurements of a generated signal, with the generator's matrices."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from torchamp._engine.origins import Sketch, sketch
from torchamp._glm.data import GLMData, _moved
from torchamp.operators._base import Operator
from torchamp.operators._intake import as_matrix
from torchamp.operators._sharded import Sharded


@dataclasses.dataclass(frozen=True)
class MultiLayerData(GLMData):
    """Measurements of a signal, with the matrices of the network that made it.

    Args:
        F, y: as in `GLMData`.
        weights: the matrix of each hidden layer, from the first to the last. Each is (outputs,
            inputs), which a batch shares, or (*batch, outputs, inputs).

    >>> import torch
    >>> data = MultiLayerData(torch.ones(3, 8), torch.ones(3), [torch.ones(8, 2)])
    >>> data.sizes
    (2, 8)
    """

    weights: Sequence[Tensor | Operator] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.weights, list | tuple):
            raise TypeError(
                "weights must be a list with one matrix for each hidden layer, as in [W]; got "
                f"{type(self.weights).__name__}."
            )
        weights = [as_matrix(W, f"weights[{index}]") for index, W in enumerate(self.weights)]
        for index, (W, above) in enumerate(zip(weights, [*weights, self.F][1:], strict=True)):
            self._check_matrix(f"weights[{index}]", W, above.shape[-1])
        if any(M.dtype.is_complex or isinstance(M, Sharded) for M in (*weights, self.F, self.y)):
            raise TypeError("MultiLayerData takes real matrices and labels, in one process.")
        object.__setattr__(self, "weights", tuple(_moved(W, self.y.dtype) for W in weights))

    def _check_matrix(self, name: str, W: Tensor | Operator, outputs: int) -> None:
        if W.shape[-2] != outputs:
            raise ValueError(
                f"{name} has shape {tuple(W.shape)}, and the matrix after it takes {outputs} "
                "inputs. Give each as (outputs, inputs), from the first layer to the last."
            )
        if W.shape[:-2] not in ((), self.batch_shape):
            raise ValueError(
                f"{name} has the batch axes {tuple(W.shape[:-2])}; it must have none, or those of "
                f"y, {tuple(self.batch_shape)}."
            )
        if W.device != self.y.device:
            raise ValueError(f"F is on {self.y.device} but {name} is on {W.device}; move one.")

    @property
    def sizes(self) -> tuple[int, ...]:
        """The width of each layer, from the latent one to the signal."""
        return tuple(W.shape[-1] for W in (*self.weights, self.F))

    @functools.cached_property
    def _sketch(self) -> Sketch:
        return sketch(self.F, self.y, *self.weights)

    def to(self, *args: Any, **kwargs: Any) -> "MultiLayerData":
        """Move the data to another device or precision, with the arguments of `Tensor.to`.

        Returns:
            New data, of the same class.
        """
        top = super().to(*args, **kwargs)
        return MultiLayerData(top.F, top.y, [_moved(W, *args, **kwargs) for W in self.weights])


def matrices_of(data: GLMData) -> list[Tensor | Operator]:
    """From the first layer's to F."""
    return [*getattr(data, "weights", ()), data.F]

"""The state of multi-layer AMP: one level for each layer, from the latent one to the signal."""

import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor

from torchamp._engine.amp_layer import AMPState
from torchamp._engine.divergence import divergence_from
from torchamp._glm.data import GLMData
from torchamp._multilayer.model import MultiLayer


@dataclasses.dataclass(frozen=True, kw_only=True)
class Level(AMPState):
    """A layer's posterior, its message from above, and the fields of the matrix that it feeds."""

    omega: Tensor  # W a - V g
    V: Tensor  # (*batch, 1)
    g: Tensor
    _scale: Tensor  # the inputs of W times the variance of its entries, (*batch,)


@dataclasses.dataclass(frozen=True, kw_only=True)
class MultiLayerState(Level):
    """`mean` and `variance` are those of the signal, and `means` and `variances` of every layer."""

    _below: tuple[Level, ...]

    @property
    def means(self) -> list[Tensor]:
        return [level.mean for level in self._levels]

    @property
    def variances(self) -> list[Tensor]:
        return [level.variance for level in self._levels]

    @property
    def _levels(self) -> list[Level]:
        return [*self._below, self]

    def _free_entropy(self, model: MultiLayer, data: GLMData) -> Tensor:
        """Bethe's: that of a GLM, and for each hidden unit ln Z + V g^2 / 2 + A E (x - r)^2 / 2."""
        first, V = self._levels[0], self.V.double()
        log_z, g, _ = model.channel.log_partition_and_score(data.y.double(), self.omega.double(), V)
        total = (log_z + 0.5 * V * g.square()).sum(-1)
        for layer, below, level in zip(model.hidden, self._below, self._levels[1:], strict=True):
            V, A = below.V.double(), level.A.double()
            r = seen(A, level.B.double())
            unit = layer.posterior(below.omega.double(), V, A, r)
            misfit = A * ((unit.mean - r).square() + unit.variance)
            total = total + (unit.log_z + 0.5 * (V * unit.g.square() + misfit)).sum(-1)
        divergence = divergence_from(model.prior, model._units, first.A, first.B)
        return (total - divergence) / self.mean.shape[-1]


_LEVEL_FIELDS = tuple(field.name for field in dataclasses.fields(Level))


def stacked(levels: Sequence[Level]) -> MultiLayerState:
    top = {name: getattr(levels[-1], name) for name in _LEVEL_FIELDS}
    return MultiLayerState(**top, _below=tuple(levels[:-1]))


def seen(A: Tensor, B: Tensor) -> Tensor:
    """r = B / A, or 0 where there is no message yet."""
    return torch.where(A > 0, B, 0) / torch.where(A > 0, A, 1)

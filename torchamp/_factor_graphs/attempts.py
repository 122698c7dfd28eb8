"""Further starts for hidden groups. From a random one, BP often merges two and splits another."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from torchamp._engine.attempts import Attempts, is_auto
from torchamp._factor_graphs.groups import _Groups
from torchamp._factor_graphs.networks import bethe_hessian, softened

_SPECTRAL_STARTS, _RANDOM_STARTS = 2, 3


class GroupAttempts(Attempts):
    def starts(self) -> Iterator[Any]:
        layer, graph = self.layer, self.data
        if not (isinstance(layer.model, _Groups) and is_auto(layer) and graph.factors):
            return
        for seed in range(layer.seed, layer.seed + _SPECTRAL_STARTS):
            try:
                groups = bethe_hessian(graph, seed=seed)
            except ValueError:  # too few nodes have an edge
                break
            yield self.started(start=softened(groups))
        for seed in range(layer.seed + 1, layer.seed + 1 + _RANDOM_STARTS):
            yield self.started(seed=seed)

    def merit(self, state: Any) -> Tensor:
        return state._free_entropy(None, self.data)

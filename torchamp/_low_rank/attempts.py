"""A second start for a spiked model, from the leading eigenvectors."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from torchamp._engine.attempts import Attempts, is_auto
from torchamp._low_rank.pca import pca

# An estimate with less than this share of E x^2 has found nothing.
_NOTHING = 1e-3


class SpectralAttempt(Attempts):
    def starts(self) -> Iterator[Any]:
        # Each product with a lazy matrix takes memory, and changes the instance.
        if is_auto(self.layer) and isinstance(self.data.Y, Tensor):
            yield self.started(start=pca(self.layer.model, self.data))

    def merit(self, state: Any) -> Tensor:
        return state._free_entropy(self.layer.model, self.data)

    def is_suspect(self, state: Any) -> Tensor | bool:
        """For a tensor, the estimate 0 is stable at any noise. Its unfolding may show the spike."""
        model = self.layer.model
        return model.order > 2 and model._units.mean_square(state.mean) < _NOTHING * state._rho

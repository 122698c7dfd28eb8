"""A matrix to factorise, checked once as it comes in."""

import dataclasses
import functools
from typing import Any

import torch

from torchamp._core.arguments import as_count
from torchamp._core.tensors import as_inputs, as_tensor
from torchamp._engine.origins import Sketch, sketch


@dataclasses.dataclass(frozen=True)
class DictionaryData:
    """Y, of shape (*batch, M, P): a row for each sensor, and a column for each sample.

    Args:
        Y: a tensor, an array or nested lists.
        atoms: N, the number of atoms to find. For matrix completion, that is the rank.
        observed: a boolean mask of the entries that are known, shaped like Y or (M, P). The others
            may hold anything, and are stored as 0.

    >>> Y = torch.tensor([[1.0, 2.0], [3.0, torch.nan]])
    >>> DictionaryData(Y, atoms=1, observed=Y.isfinite()).Y.tolist()
    [[1.0, 2.0], [3.0, 0.0]]
    """

    Y: Any
    atoms: int
    observed: Any = None

    def __post_init__(self) -> None:
        Y = as_tensor("Y", self.Y)
        if Y.dim() < 2 or 0 in Y.shape:
            raise ValueError(
                f"Y must have shape (sensors, samples), after any batch axes; got {tuple(Y.shape)}."
            )
        if self.observed is not None:
            mask = as_tensor("observed", self.observed).to(Y.device)
            if mask.dtype != torch.bool or mask.shape not in (Y.shape, Y.shape[-2:]):
                raise ValueError(
                    f"observed must be a boolean mask of shape {tuple(Y.shape)}; got {mask.dtype} "
                    f"of shape {tuple(mask.shape)}."
                )
            if not mask.is_meta and not mask.flatten(-2).any(-1).all():
                raise ValueError("No entry is observed. The mask is True where an entry is known.")
            Y = Y.masked_fill(~mask, 0)
            object.__setattr__(self, "observed", mask)
        try:
            object.__setattr__(self, "Y", as_inputs("Y", Y))
        except ValueError as error:
            raise ValueError(f"{error} Or mark the known entries with observed=.") from None
        object.__setattr__(self, "atoms", as_count("atoms", self.atoms))

    @property
    def batch_shape(self) -> torch.Size:
        """The axes of Y before its last two."""
        return self.Y.shape[:-2]

    def _known(self) -> torch.Tensor:
        """1 for each entry that is known, and 0 for the others."""
        return torch.ones_like(self.Y) if self.observed is None else self.observed.to(self.Y.dtype)

    @functools.cached_property
    def _sketch(self) -> Sketch:
        return sketch(self.Y)

    def to(self, *args: Any, **kwargs: Any) -> "DictionaryData":
        """Move the data to another device or precision. The arguments are those of `Tensor.to`.

        Returns:
            New data, with the same mask.
        """
        return dataclasses.replace(self, Y=self.Y.to(*args, **kwargs))

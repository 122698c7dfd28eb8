"""Further starts for a dictionary. One may end on blends of the true atoms."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from torchamp._bilinear.data import DictionaryData
from torchamp._bilinear.diagnosis import has_too_few_entries, needs_confirming
from torchamp._bilinear.model import FOUND
from torchamp._bilinear.state import parts
from torchamp._engine.attempts import Attempts

_FURTHER_STARTS = 5


class AtomAttempts(Attempts):
    def starts(self) -> Iterator[Any]:
        layer, data = self.layer, self.data
        if not isinstance(layer.start, str) or has_too_few_entries(layer.model, data).all():
            return
        if layer.model._hides_rotations():
            yield self.started(start=_leading_atoms(data))
            return
        for seed in range(layer.seed + 1, layer.seed + 1 + _FURTHER_STARTS):
            fresh = self.started(seed=seed)
            yield fresh if needs_confirming(layer.model, data) else self._reheated(fresh)

    def _reheated(self, fresh: Any) -> Any:
        """With the best atoms so far. The true ones outlast the heat, and blends get a new try."""
        (D, codes), atoms = parts(fresh.mean, self.data), parts(self.best.mean, self.data)[0]
        size = D.norm(dim=-2, keepdim=True)
        mean = torch.cat([size * torch.nn.functional.normalize(atoms, dim=-2), codes], -2)
        return dataclasses.replace(fresh, mean=mean, _memory=mean.clone())

    def merit(self, state: Any) -> Tensor:
        """No free entropy is known. So the fewest doubts win, and then the sparsest codes."""
        count = torch.stack([*self.layer.doubts(state, self.data).values()]).sum(0)
        D, codes = parts(state.mean, self.data)
        codes = codes * D.norm(dim=-2, keepdim=True)
        spread = codes.abs().mean((-2, -1)) / codes.square().mean((-2, -1)).sqrt()  # up to 1
        return -count - spread.nan_to_num(1)

    def compared(self, kept: Any, other: Any) -> Any:
        """Blends differ from start to start, so atoms that two starts have found are true."""
        atoms = (parts(state.mean, self.data)[0].nan_to_num() for state in (kept, other))
        agree = self.layer.model.atom_errors(*atoms).amax(-1) < FOUND
        return dataclasses.replace(kept, _is_confirmed=kept._is_confirmed | agree)


def _leading_atoms(data: DictionaryData) -> Tensor:
    """The leading singular vectors, with the counts of known entries evened out."""
    known = data._known()
    rows, columns = (known.sum(axis, keepdim=True).clamp(min=1).rsqrt() for axis in (-1, -2))
    left = torch.linalg.svd(rows * data.Y * columns, full_matrices=False).U[..., : data.atoms]
    left = torch.nn.functional.pad(rows * left, (0, data.atoms - left.shape[-1]))
    return torch.nn.functional.normalize(left, dim=-2) * left.shape[-2] ** 0.5

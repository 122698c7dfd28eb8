"""What bilinear AMP carries from step to step."""

import dataclasses
from typing import Any

from torch import Tensor

from torchamp._bilinear.data import DictionaryData
from torchamp._engine.origins import Sketch
from torchamp._engine.states import SHARED
from torchamp._storage.record import HasUpgrades

LEAST_PRECISION = 1e-12  # the A that stands for 0, where the checks divide by it


@dataclasses.dataclass(frozen=True, kw_only=True)
class BiGAMPState(HasUpgrades):
    """`mean` and `variance` are as in `Result`. The other fields are the layer's own."""

    # Shaped like the teacher: the atoms, stacked on a row of codes for each sample.
    mean: Tensor
    variance: Tensor
    _memory: Tensor  # the damped mean, from which A and B are made
    A: Tensor
    B: Tensor
    # Shaped like Y, and damped.
    g: Tensor
    c: Tensor  # -dg
    R: Tensor  # how far D X / sqrt(N) moved in answer to its own g, for each unit of g
    V: Tensor  # its variance
    _clock: Tensor  # steps so far, (*batch,)
    _origin: Sketch | None = dataclasses.field(default=None, metadata=SHARED)
    _unit: Any = 1.0  # the codes are this times a draw from their prior, (*batch, 1, 1)
    _is_confirmed: Any = False  # whether another start found the same atoms, (*batch,)


def parts(stacked: Tensor, data: DictionaryData) -> tuple[Tensor, Tensor]:
    """D and X^T."""
    sensors = data.Y.shape[-2]
    return stacked[..., :sensors, :], stacked[..., sensors:, :]

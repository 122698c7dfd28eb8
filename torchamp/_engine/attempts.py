"""Further starts, for the members of a run that may have come to rest at a poor fixed point."""

import abc
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from torchamp._engine.learnable import with_values


class Attempts(abc.ABC):
    """A family's starts, and its way to judge them. `solve` keeps the best for each member.

    A member starts again if it diverged, or if it came to rest in doubt or `is_suspect`. So an easy
    problem pays only for that test.
    """

    best: Any  # the state that is kept so far, on which the next start may build

    def __init__(self, layer: Any, data: Any) -> None:
        self.layer, self.data = layer, data

    @abc.abstractmethod
    def starts(self) -> Iterator[Any]:
        """First states, each built only when it is needed. None, if the user chose the start."""

    @abc.abstractmethod
    def merit(self, state: Any) -> Tensor:
        """Of two fixed points, the one with more is kept, (*batch,). It is the free entropy."""

    def is_suspect(self, state: Any) -> Tensor | bool:
        """Whether a fixed point that passed every check may still be a poor one."""
        return False

    def compared(self, kept: Any, other: Any) -> Any:
        """The state that is kept, with what it has learned from the other."""
        return kept

    def started(self, **options: Any) -> Any:
        """The first state of the layer with these options."""
        return with_values(self.layer, options).init(self.data)


def is_auto(layer: Any) -> bool:
    return isinstance(layer.start, str) and layer.start == "auto"

"""Starting again within a run, for each member of a batch that has lost its way.

To compare whole runs from several starts, see `_engine/restarts.py`.
"""

import abc
from typing import Any

from torch import Tensor

from torchamp._core.tracing import may_ask
from torchamp._engine.states import select
from torchamp._engine.step import Wrapper


class Restarted(Wrapper[Any]):
    """A family says when a member is lost, and where it starts again."""

    def estimate(self, state: Any, data: Any) -> Any:
        new = self.tracked(self.inner.estimate(state, data))
        is_lost = self.is_lost(new)
        if may_ask(is_lost) and not is_lost.any():
            return new
        return select(is_lost, self.afresh(new, data), new)

    def tracked(self, state: Any) -> Any:
        """The state with its record of progress brought up to date."""
        return state

    @abc.abstractmethod
    def is_lost(self, state: Any) -> Tensor:
        """For each member, (*batch,). It must be false once a member has had its last start."""

    @abc.abstractmethod
    def afresh(self, state: Any, data: Any) -> Any:
        """The state with every member at its next start."""

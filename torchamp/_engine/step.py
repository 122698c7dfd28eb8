"""A step in two halves, and the wrappers that add remedies to it.

A plain step holds a paper's equations and nothing else. Each remedy is a `Wrapper` that changes one
half, or the whole, and leaves the rest to the step inside it. A layer lists its wrappers in order.
"""

import abc
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

from torch import Tensor

State = TypeVar("State")


class Step(abc.ABC, Generic[State]):
    """`estimate(messages(state))`. Damping and mirrors act between the two halves.

    Attributes:
        sends: the fields of the state that hold the messages.
    """

    sends: tuple[str, ...] = ()

    def __call__(self, state: State, data: Any) -> State:
        return self.estimate(self.messages(state, data), data)

    @abc.abstractmethod
    def messages(self, state: State, data: Any) -> State:
        """The state with new messages, and still the old estimate."""

    def estimate(self, state: State, data: Any) -> State:
        """The state with the estimate that follows from its messages."""
        return state

    def shortcut(self, state: State, data: Any) -> State:
        """As `Layer.shortcut`."""
        return state

    def doubts(self, state: State, data: Any) -> dict[str, Tensor]:
        """As `Layer.doubts`."""
        return {}


class Wrapper(Step[State]):
    """A step that is `inner` in all that it does not override.

    One that overrides `__call__` must be the outermost, since the others call only the halves.
    """

    def __init__(self, inner: Step[State]) -> None:
        self.inner, self.sends = inner, inner.sends

    def messages(self, state: State, data: Any) -> State:
        return self.inner.messages(state, data)

    def estimate(self, state: State, data: Any) -> State:
        return self.inner.estimate(state, data)

    def shortcut(self, state: State, data: Any) -> State:
        return self.inner.shortcut(state, data)

    def doubts(self, state: State, data: Any) -> dict[str, Tensor]:
        return self.inner.doubts(state, data)


class Pass(Step[State]):
    """One of the passes of a step that sends messages more than once."""

    def __init__(self, send: Callable[[State, Any], State]) -> None:
        self.send = send

    def messages(self, state: State, data: Any) -> State:
        return self.send(state, data)


class InPasses(Wrapper[State]):
    """The messages of each of the `passes` in order, and then the estimate of `inner`."""

    def __init__(self, inner: Step[State], passes: Sequence[Step[State]]) -> None:
        super().__init__(inner)
        self.passes = passes

    def messages(self, state: State, data: Any) -> State:
        for step in self.passes:
            state = step.messages(state, data)
        return state

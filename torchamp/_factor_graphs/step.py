"""The step of belief propagation, and what it carries. `BP` states the equations."""

import dataclasses

from torch import Tensor

from torchamp._core.arguments import Parameter
from torchamp._engine.origins import Sketch
from torchamp._engine.states import SHARED
from torchamp._engine.step import Step
from torchamp._factor_graphs import messages
from torchamp._factor_graphs.graph import FactorGraph, as_graph


@dataclasses.dataclass(frozen=True, kw_only=True)
class BPState:
    """`mean` holds the marginals, and `messages` those from factors to variables."""

    mean: Tensor  # (*batch, N, q)
    messages: Tensor  # (*batch, q, E), by group of factors, then place in a factor, then factor
    _field: Tensor  # of the crowding, (*batch, q)
    _moved: Tensor  # the root mean square change of the messages in the last step, before damping
    _origin: Sketch | None = dataclasses.field(default=None, metadata=SHARED)

    @property
    def variance(self) -> Tensor:
        """The squared error that each variable expects, (*batch, N), scaled as for a spin."""
        q = self.mean.shape[-1]
        return q / (q - 1) * (self.mean * (1 - self.mean)).sum(-1)

    def _free_entropy(self, model: object, data: FactorGraph) -> Tensor:
        return messages.bethe_free_entropy(self.messages, self._field, as_graph(data))


class PlainBP(Step[BPState]):
    sends = ("messages", "_field")  # the crowding's field has to cancel the mean of the messages

    def __init__(self, is_min_sum: bool, scale: Parameter, offset: Parameter) -> None:
        self.is_min_sum, self.scale, self.offset = is_min_sum, scale, offset

    def messages(self, state: BPState, data: FactorGraph) -> BPState:
        to_factors = messages.cavities(state.mean, state.messages, data)
        new = messages.normalised(messages.from_factors(to_factors, data, self.is_min_sum))
        new = messages.softened(new, self.scale, self.offset)
        squares = (new - state.messages).detach().square().sum((-2, -1))
        moved = (squares / max(new.shape[-2] * new.shape[-1], 1)).sqrt()
        field = messages.crowding_field(state.mean, data)
        return dataclasses.replace(state, messages=new, _field=field, _moved=moved)

    def estimate(self, state: BPState, data: FactorGraph) -> BPState:
        return dataclasses.replace(
            state, mean=messages.marginals(state.messages, state._field, data)
        )

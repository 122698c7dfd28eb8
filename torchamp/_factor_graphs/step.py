"""The step of belief propagation, and what it carries. `BP` states the equations."""

import dataclasses
import math

import torch
from torch import Tensor

from torchamp._core.arguments import Parameter, constant, is_zero
from torchamp._core.units import per_member
from torchamp._engine.origins import Sketch
from torchamp._engine.states import SHARED
from torchamp._engine.step import Step
from torchamp._factor_graphs import logs, messages
from torchamp._factor_graphs.graph import FactorGraph, as_graph


@dataclasses.dataclass(frozen=True, kw_only=True)
class BPState:
    """`mean` holds the marginals, and `messages` those from factors to variables."""

    mean: Tensor  # (*batch, N, q)
    messages: Tensor  # (*batch, q, E), by group of factors, then place in a factor, then factor
    _field: Tensor  # of the crowding, (*batch, q)
    _moved: Tensor  # the root mean square change of the messages in the last step, before damping
    _origin: Sketch | None = dataclasses.field(default=None, metadata=SHARED)
    _logs: Tensor | None = None  # ln `messages`, if the run keeps those
    # For a run that chooses its own damping, each (*batch,): how much it has added to the layer's,
    # and `_moved` when it last looked.
    _damping: Tensor | None = None
    _moved_before: Tensor | None = None

    @property
    def variance(self) -> Tensor:
        """The squared error that each variable expects, (*batch, N), scaled as for a spin."""
        q = self.mean.shape[-1]
        return q / (q - 1) * (self.mean * (1 - self.mean)).sum(-1)

    def _free_entropy(self, model: object, data: FactorGraph) -> Tensor:
        if self._logs is not None:
            return logs.free_entropy(self._logs, as_graph(data))
        return messages.bethe_free_entropy(self.messages, self._field, as_graph(data))


class PlainBP(Step[BPState]):
    sends = ("messages", "_field")  # the crowding's field has to cancel the mean of the messages

    def __init__(self, is_min_sum: bool, scale: Parameter, offset: Parameter) -> None:
        self.is_min_sum, self.scale, self.offset = is_min_sum, scale, offset

    def messages(self, state: BPState, data: FactorGraph) -> BPState:
        to_factors = messages.cavities(state.mean, state.messages, data)
        new = messages.normalised(messages.from_factors(to_factors, data, self.is_min_sum))
        new = messages.softened(new, self.scale, self.offset)
        field = messages.crowding_field(state.mean, data)
        return dataclasses.replace(state, messages=new, _field=field, _moved=distance(new, state))

    def estimate(self, state: BPState, data: FactorGraph) -> BPState:
        return dataclasses.replace(
            state, mean=messages.marginals(state.messages, state._field, data)
        )


class BPInLogs(PlainBP):
    """The same step on logarithms, with its damping, since that acts on probabilities."""

    def __init__(self, plain: PlainBP, damping: Parameter) -> None:
        super().__init__(plain.is_min_sum, plain.scale, plain.offset)
        self.damping = damping

    def messages(self, state: BPState, data: FactorGraph) -> BPState:
        assert state._logs is not None
        old, mean = state._logs.double(), state.mean.mT
        # A subclass may have changed the marginals. They count, wherever they have not underflowed.
        is_known, own = mean > torch.finfo(mean.dtype).tiny, logs.beliefs(old, data).log_softmax(-2)
        own = torch.where(is_known, mean.where(is_known, 1).log(), own.clamp(max=_underflow(mean)))
        total: logs.Total = torch.amax if self.is_min_sum else torch.logsumexp
        new = logs.from_factors(logs.cavities(own, old, data), data, total)
        new = logs.softened(new, self.scale, self.offset)
        # A log ratio may still be growing when its probability is long since too small to see.
        moved = distance(new.exp().to(mean), state)
        if data._may_be_a_forest and is_zero(self.damping):
            growth = ((new - old).abs() / (1 + torch.minimum(new.abs(), old.abs()))).detach()
            moved = torch.maximum(moved, growth.amax((-2, -1)).clamp(max=1).to(moved))
        if not is_zero(self.damping):
            weight = per_member(constant(self.damping, new), new).double()
            kept = torch.where(
                weight > 0, weight.where(weight > 0, 1).log() + old, -2 * logs.FORBIDDEN
            )
            new = torch.logaddexp((-weight).log1p() + new, kept)
        new = new.to(mean)
        return dataclasses.replace(state, messages=new.exp(), _logs=new, _moved=moved)

    def estimate(self, state: BPState, data: FactorGraph) -> BPState:
        assert state._logs is not None
        mean = logs.beliefs(state._logs, data).softmax(-2).mT
        return dataclasses.replace(state, mean=mean.to(state.mean))


def distance(new: Tensor, state: BPState) -> Tensor:
    """The root mean square difference of these messages from the state's."""
    squares = (new - state.messages).detach().square().sum((-2, -1))
    return (squares / max(new.shape[-2] * new.shape[-1], 1)).sqrt()


def _underflow(like: Tensor) -> float:
    return math.log(torch.finfo(like.dtype).tiny)

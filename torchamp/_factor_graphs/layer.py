"""Belief propagation as a layer."""

import dataclasses
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchamp._core.arguments import (
    Parameter,
    as_choice,
    as_count,
    as_parameter,
    describe,
    is_zero,
)
from torchamp._core.random import Stream, generator
from torchamp._core.ranges import DAMPING, POSITIVE, REAL
from torchamp._core.tensors import as_inputs
from torchamp._core.tracing import may_ask
from torchamp._engine.backends import Backend, Leap
from torchamp._engine.layer import Layer
from torchamp._engine.learnable import Learnable, Offer
from torchamp._engine.origins import require_own_data
from torchamp._engine.result import Result
from torchamp._engine.states import select
from torchamp._factor_graphs import fast, logs, messages
from torchamp._factor_graphs.factors import Parity
from torchamp._factor_graphs.graph import FactorGraph, as_graph
from torchamp._factor_graphs.layouts import Layout, Orders
from torchamp._factor_graphs.model import GraphModel
from torchamp._factor_graphs.step import BPInLogs, BPState, PlainBP
from torchamp._remedies.damped import Damped

_STARTS = ("auto", "uniform", "random")
_NUDGE = 0.3  # the deviation of the log weights in a random start
_NEARLY_STILL = 0.01  # messages that move by more are at no fixed point, sound or not
_STEPS_FOR_A_MIRROR = 16  # in which a flipped state gets over the flip
# A run is stuck if 16 steps leave more than this share of its move. It swings if the cosine of the
# angle between two updates is then below the second number, and its damping goes halfway to 1.
_PROGRESS, _STEADY, _MOST_DAMPING = 0.5, 0.5, 0.95
_NO_CODEWORD = (
    "Decoding failed: the likeliest bits are no codeword. The marginals still say how sure each is."
)
_CONTRADICTION = (
    "The messages contradict a hard constraint, so the marginals mean nothing. That does not prove "
    "that no solution exists; graphs.satisfy searches for one."
)


class BP(Layer[BPState]):
    """One step of belief propagation on a `FactorGraph`. With the sum-product rule::

        m[i->a](x_i) ~ b_i(x_i) / m[a->i](x_i)
        m[a->i](x_i) ~ sum_{x_j, j != i} f_a(x) prod_{j != i} m[j->a](x_j)
        b_i(x_i)     ~ exp(field_i(x_i)) prod_a m[a->i](x_i)

    `result.mean` holds the marginals b.

    Args:
        model: an `LDPC`, a `SparseBlockModel` or a planted problem; or None for your own graph.
            It sets the defaults. For a code, a frame stops once its decisions are a codeword.
        damping: the old message's weight. By default it starts at 0.3 for a block model, a
            colouring or SAT, and otherwise at 0. It then rises if the messages swing, except for a
            code.
        start: "uniform", "random", or marginals of shape (*batch, N, q), such as the teacher.
            "auto" is random where the uniform point would never be left. If the groups that it
            finds are in doubt, `solve` then tries spectral and other random starts.
        seed: of the random start.
        rule: "sum-product" gives marginals, and "min-sum" seeks the likeliest assignment.
        scale, offset: each log ratio L in a message becomes scale * max(L - offset, 0). They mend
            the overconfidence of min-sum, and `Unrolled` learns them, with the damping.
        schedule: "parallel" updates all factors at once. "sequential" takes a code's checks in
            turn, as a layered decoder does, in about half the steps. It runs only in Numba.
        backend: "auto" uses Numba for a large graph on the CPU, where it can. Or "numba", "torch".

    References:
        Kschischang, Frey and Loeliger, IEEE Trans. Inf. Theory 47, 498 (2001).

    >>> import torchamp as ta
    >>> model = ta.LDPC(3, 6, channel="flip")
    >>> teacher, data = model.sample(n=1000, noise=0.05, seed=0)
    >>> ta.metrics.evaluate(model, ta.solve(BP(model), data), teacher).misclassification.item()
    0.0
    """

    _offer = Offer(
        {
            "damping": Learnable("damping", DAMPING, is_usual=True),
            "scale": Learnable("scale", POSITIVE, is_usual=True),
            "offset": Learnable("offset", REAL, is_usual=True),
        }
    )
    _adapts = False  # whether it chooses its own damping

    def __init__(
        self,
        model: GraphModel | None = None,
        *,
        damping: Parameter | None = None,
        start: Any = "auto",
        seed: int = 0,
        rule: str = "sum-product",
        scale: Parameter = 1.0,
        offset: Parameter = 0.0,
        schedule: str = "parallel",
        backend: str = "auto",
    ) -> None:
        super().__init__()
        if not isinstance(model, GraphModel | None):
            raise TypeError(
                f"BP takes a model on a sparse graph, such as LDPC(3, 6), or none; got {model!r}. "
                "A FactorGraph is the data: solve(BP(), graph)."
            )
        self.model, usual = model, model or GraphModel
        self._adapts = damping is None and not usual._stops_at_a_codeword
        damping = usual._usual_damping if damping is None else damping
        self.damping = as_parameter("damping", damping, "[0, 1)", "It is the old value's weight.")
        is_named = isinstance(start, str)
        self.start = as_choice("start", start, _STARTS) if is_named else _as_marginals(start)
        self.seed = as_count("seed", seed, 0)
        self.rule = as_choice("rule", rule, ("sum-product", "min-sum"))
        self.scale = as_parameter("scale", scale, "(0, inf)")
        self.offset = as_parameter("offset", offset)
        self.schedule = as_choice("schedule", schedule, ("parallel", "sequential"))
        self.backend = as_choice("backend", backend, ("auto", "numba", "torch"))

    def init(self, data: FactorGraph) -> BPState:
        fields = as_graph(data).fields
        *batch, _, q = fields.shape
        state = BPState(
            mean=fields.mT.softmax(-2).mT,  # far quicker than along a short last axis
            messages=fields.new_full((), 1 / q).expand(*batch, q, data._edge_count),
            _field=fields.new_zeros(*batch, q),
            _moved=fields.new_zeros(batch),
            _origin=data._sketch,
        )
        if self._adapts and not data._may_be_a_forest:  # where nothing can swing
            state = dataclasses.replace(
                state, _damping=state._moved, _moved_before=state._moved + 1
            )
        if (start := self._starting_marginals(fields)) is not None:
            # Undamped, or the uniform messages would dilute the start.
            state = self._advanced(dataclasses.replace(state, mean=start), data, 0.0)
        if self._needs_logs(data):
            return dataclasses.replace(state, _logs=state.messages.log())
        return state

    def forward(self, state: BPState, data: FactorGraph) -> BPState:
        require_own_data(state, as_graph(data))
        return self._advanced(state, data, self._weight(state))

    def change(self, old: BPState, new: BPState, data: FactorGraph) -> Tensor:
        """Measure the root mean square change of the messages' probabilities, before damping.

        Returns:
            One number for each member, (*batch,). It is 0 for a frame that has been decoded.
        """
        return new._moved.masked_fill(self._is_decoded(new, data), 0)

    def doubts(self, state: BPState, data: FactorGraph) -> dict[str, Tensor]:
        is_open = ~self._is_decoded(state, data) & (state._moved < _NEARLY_STILL)
        if not is_open.any():
            return {}
        if state._logs is None:
            clashes = messages.has_contradiction(state.mean, state.messages, data)
        else:
            clashes = logs.has_contradiction(state._logs, data)
        found = {_CONTRADICTION: clashes}
        if self._stops_at_a_codeword(data):
            found[_NO_CODEWORD] = ~clashes
        if self.model is not None:
            found |= self.model._doubts(state.mean)
        return {reason: is_open & members for reason, members in found.items()}

    def extra_repr(self) -> str:
        return describe(self)

    def shortcut(self, state: BPState, data: FactorGraph) -> BPState:
        """Raise the damping if the messages swing, and for planted SAT try the mirror image.

        Returns:
            The state to go on from.
        """
        if self._adapts and state._damping is not None:
            state = self._calmed(state, data)
        return self._mirrored(state, data)

    def _calmed(self, state: Any, graph: FactorGraph) -> BPState:
        """Where the last steps made little progress, look at the angle between the next two."""
        damping, is_stuck = state._damping, state._moved > _PROGRESS * state._moved_before
        if not may_ask(is_stuck) or is_stuck.any():
            with torch.no_grad():
                weight = self._weight(state)
                last = self._advanced(
                    following := self._advanced(state, graph, weight), graph, weight
                )
            first, second = following.mean - state.mean, last.mean - following.mean
            lengths = first.norm(dim=(-2, -1)) * second.norm(dim=(-2, -1))
            swings = is_stuck & ((first * second).sum((-2, -1)) < _STEADY * lengths)
            damping = torch.where(swings, ((1 + damping) / 2).clamp(max=_MOST_DAMPING), damping)
        return dataclasses.replace(state, _damping=damping, _moved_before=state._moved)

    def _weight(self, state: BPState) -> Parameter:
        """That of the old messages in this step."""
        added = state._damping
        if added is None or (may_ask(added) and not added.any()):
            return self.damping
        return self.damping + (1 - self.damping) * added

    def _needs_logs(self, graph: FactorGraph) -> bool:
        """A model's graph has no evidence beyond the floor, and a large loopy one needs speed."""
        is_numba = self.backend == "numba" or self.schedule == "sequential"
        is_affordable = graph._may_be_a_forest or not fast.is_worthwhile(graph)
        is_own = self.model is None and graph._crowding is None
        return is_own and not is_numba and is_affordable and graph._is_hard

    def _mirrored(self, state: BPState, data: FactorGraph) -> BPState:
        """Flip every variable, run 16 steps, and keep the state with the higher Bethe free entropy.

        A run that nears the flipped teacher would otherwise stall.
        """
        is_moving = state._moved > _NEARLY_STILL
        if self.model is None or not self.model._has_false_mirror or not is_moving.any():
            return state
        own = state
        other = dataclasses.replace(own, mean=own.mean.flip(-1), messages=own.messages.flip(-2))
        for _ in range(_STEPS_FOR_A_MIRROR):
            other = self(other, data)
        is_better = other._free_entropy(None, data) > own._free_entropy(None, data)
        return select(is_moving & is_better, other, own)

    def _advanced(self, state: BPState, graph: FactorGraph, damping: Parameter) -> BPState:
        if (layout := self._layout(state, graph)) is not None:
            return layout.run(state, self._orders(damping, 1, -math.inf, False)).state
        plain = PlainBP(self.rule == "min-sum", self.scale, self.offset)
        step = Damped(plain, damping) if state._logs is None else BPInLogs(plain, damping)
        return step(state, graph)

    def _orders(self, damping: Parameter, most: int, tol: float, may_decode: bool) -> Orders:
        rule = self.rule == "min-sum", float(self.scale), float(self.offset)
        return Orders(np.ravel(np.asarray(damping, float)), most, tol, may_decode, *rule)

    def _layout(self, state: BPState, graph: FactorGraph) -> Layout | None:
        """That in which Numba can take this step, or None if torch is to."""
        in_turn = self.schedule == "sequential"
        is_demanded = self.backend == "numba" or in_turn
        is_wanted = self.backend == "auto" and state._logs is None and fast.is_worthwhile(graph)
        if not (is_demanded or is_wanted):
            return None
        numbers = self.damping, self.scale, self.offset
        if self.backend == "torch" or any(isinstance(number, Tensor) for number in numbers):
            obstacle: str | None = "this layer has a backend or a parameter that needs torch"
        else:
            is_plain = self.rule == "sum-product" and is_zero(self.scale - 1) and not self.offset
            obstacle = fast.obstacle(state.mean, state.messages, graph, in_turn or not is_plain)
            if obstacle is None:
                return fast.layout_for(graph, in_turn, in_turn or not is_plain)
        if is_demanded:
            raise ValueError(
                f"Numba cannot take this step: {obstacle}. Use the default schedule and backend."
            )
        return None

    def _stops_at_a_codeword(self, graph: FactorGraph) -> bool:
        is_code = all(isinstance(group, Parity) for group in graph.factors)
        return self.model is not None and self.model._stops_at_a_codeword and is_code

    def _is_decoded(self, state: BPState, graph: FactorGraph) -> Tensor:
        if not self._stops_at_a_codeword(graph):
            return torch.zeros_like(state._moved, dtype=torch.bool)
        return (self._layout(state, graph) or messages).is_codeword(state.mean, graph)

    def _starting_marginals(self, fields: Tensor) -> Tensor | None:
        start = self.start
        if isinstance(start, Tensor):
            if start.shape != fields.shape[-start.dim() :]:
                raise ValueError(
                    f"start has the shape {tuple(start.shape)}, and the marginals of this graph "
                    f"{tuple(fields.shape)}."
                )
            return start.to(fields).expand_as(fields)
        if (start if start != "auto" else (self.model or GraphModel)._usual_start) == "uniform":
            return None
        source = generator(self.seed, Stream.START)
        nudge = torch.randn(fields.shape[-2:], generator=source, dtype=torch.float32, device="cpu")
        return (fields + _NUDGE * nudge.to(fields)).mT.softmax(-2).mT

    def result(self, state: Any, steps: Any, status: Any) -> Result:
        """As `Layer.result`.

        Returns:
            One that has a free entropy even with no model, since a graph is its own.
        """
        result = super().result(state, steps, status)
        return result if self.model else dataclasses.replace(result, model=GraphModel())


def kernel(layer: BP, state: BPState, data: FactorGraph) -> Backend | None:
    if (layout := layer._layout(state, data)) is None:
        return None

    def leap(state: BPState, most: int, tol: float) -> Leap:
        may_decode = tol > 0 and layer._stops_at_a_codeword(data)
        return layout.run(state, layer._orders(layer._weight(state), most, tol, may_decode))

    return Backend("numba", leap)


def _as_marginals(start: Any) -> Tensor:
    marginals = as_inputs("start", start)
    if marginals.dim() < 2 or (marginals < 0).any() or (marginals.sum(-1) == 0).any():
        raise ValueError("start must hold each variable's probabilities, with the shape (N, q).")
    return marginals

"""A graph, laid out once for Numba, which is imported only when a step needs it.

Results keep the kernels' layout, so the next step copies nothing.
"""

import abc
import dataclasses
import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchamp._engine.backends import Leap
from torchamp._factor_graphs.factors import ROUNDINGS_IN_A_TIE, Clause, Factors, Parity, Table
from torchamp._factor_graphs.graph import FactorGraph
from torchamp._factor_graphs.messages import TIE, floor_of

_MOST_UNROLLED_STATES = 8
_ENTRIES_IN_A_SUM = 8192  # few enough for float32 to keep its digits, and BLAS to one thread
_LEAST_PRODUCT = 1e-280  # of a variable's messages, in float64, with room for its prior
_MOST_SCATTERING_THREADS = 4  # each needs its own copy of the marginals


class Orders(NamedTuple):
    """A member stops after `most` steps, at a change of `tol`, or if it may, at a codeword."""

    damping: np.ndarray  # one for all members, or one for each
    most: int
    tol: float
    may_decode: bool
    is_min_sum: bool = False
    scale: float = 1.0
    offset: float = 0.0


class Layout(abc.ABC):
    def __init__(self, graph: FactorGraph) -> None:
        self._batch, self._fields = graph.batch_shape, _flat(graph.fields)
        self._priors = self._fields.mT.softmax(-2).mT

    @abc.abstractmethod
    def run(self, state: Any, orders: Orders) -> Leap: ...

    @abc.abstractmethod
    def is_codeword(self, mean: Tensor, graph: FactorGraph) -> Tensor: ...

    def _leap(self, state: Any, moved: Any, steps: Any, done: Any, **fields: Tensor) -> Leap:
        moved, steps, done = (torch.from_numpy(x).view(self._batch) for x in (moved, steps, done))
        shaped = {name: value.view(getattr(state, name).shape) for name, value in fields.items()}
        return Leap(dataclasses.replace(state, _moved=moved, **shaped), steps, moved * ~done)

    def _rows(self, values: Tensor, axes: int) -> Tensor:
        """With one leading axis for the members, whether or not they share these values."""
        shape = values.shape[-axes:]
        return values.expand(*self._batch, *shape).reshape(-1, *shape)

    def _signs(self, group: Factors) -> Tensor:
        assert isinstance(group, Parity)
        return 1 - 2 * self._rows(group.odd, 1).to(self._fields.dtype)


class Frames(Layout):
    """The members are frames of one code, and run side by side."""

    def __init__(self, graph: FactorGraph, in_turn: bool) -> None:
        super().__init__(graph)
        self._in_turn, self._priors = in_turn, _frames_last(self._priors)
        self._all_signs = torch.cat([self._signs(group).T for group in graph.factors]).contiguous()
        starts, bits = _checks([group.variables.numpy() for group in graph.factors])
        # A state has its edges place by place, and the kernel check by check.
        order, first = [], 0
        for group in graph.factors:
            own = np.arange(group.variables.numel()).reshape(group.arity, -1)
            order.append(first + own.T.ravel())
            first += own.size
        edges, n = np.concatenate(order), graph.fields.shape[-2]
        self._code = (
            starts,
            bits,
            _indices(edges),
            np.append(0, np.bincount(bits, minlength=n).cumsum()),
            _indices(bits.argsort(kind="stable")),
        )
        widest = max(group.arity for group in graph.factors)
        self._sizes = len(edges), n, 2 * n, len(self._all_signs), widest, widest

    def run(self, state: Any, orders: Orders) -> Leap:
        from torchamp._kernels.frames import decode
        from torchamp._kernels.launch import launch, thread_count
        from torchamp._kernels.packs import WIDTH

        old = _frames_last(state.mean), _frames_last(state.messages.mT)
        mean, messages = map(torch.empty_like, old)
        parts, numbers = (
            min(thread_count(), -(-mean.shape[-1] // WIDTH)),
            _numbers(mean, orders.damping.max()),
        )
        progress = _progress(mean.shape[-1], numbers.dtype)
        rule = self._in_turn, orders.is_min_sum, orders.scale, math.exp(orders.offset)
        operands: Any = (
            self._code,
            tuple(x.view(-1).numpy() for x in (*old, self._priors, self._all_signs)),
            numbers,
            (*rule, orders.most, float(orders.tol), orders.may_decode, TIE),
            tuple(mean.new_empty(parts, WIDTH * size).numpy() for size in self._sizes),
            (mean.view(-1).numpy(), messages.view(-1).numpy(), *progress),
        )
        launch(decode, *operands)
        found = {"mean": mean.permute(2, 0, 1), "messages": messages.permute(2, 1, 0)}
        return self._leap(state, *progress, **found)

    def is_codeword(self, mean: Tensor, graph: FactorGraph) -> Tensor:
        return _satisfies(self._code[:2], self._all_signs, _frames_last(mean)).view(self._batch)


class Members(Layout):
    """Each member of the batch runs by itself."""

    def __init__(self, graph: FactorGraph) -> None:
        super().__init__(graph)
        self._priors, self._safe = self._priors.contiguous(), safe_degree(graph)
        self._ends = [_indices(ends) for ends in self._rows(graph._ends(), 1)]
        self._hubs = [_hubs(ends, self._safe) for ends in self._ends]
        self._factors = list(zip(*map(self._operands, graph.factors), strict=True))
        self._crowding, q = graph._crowding, graph.fields.shape[-1]
        self._is_even = self._crowding is None or bool((self._crowding.weights == 1).all())
        self._unrolled = (0,) * (q if q <= _MOST_UNROLLED_STATES else 1)
        self._checks: dict[int, tuple[Any, Tensor]] = {}

    def run(self, state: Any, orders: Orders) -> Leap:
        from torchamp._kernels.launch import thread_count

        means, olds = (
            _flat(values).contiguous().numpy() for values in (state.mean, state.messages)
        )
        found, news = np.empty_like(means), np.empty_like(olds)
        dampings = np.broadcast_to(orders.damping, len(means))
        fields = state._field.reshape(len(means), -1).numpy().copy()
        products = np.empty((min(thread_count(), _MOST_SCATTERING_THREADS), *means.shape[1:]))
        moved, steps, done = _progress(len(means), means.dtype)
        for b, (mean, old) in enumerate(zip(means, olds, strict=True)):
            numbers = _numbers(state.mean, dampings[b])
            while steps[b] < orders.most and not done[b]:
                fields[b] += (1 - dampings[b]) * (self._crowding_field(mean) - fields[b])
                moved[b] = self._to_the_variables(b, (mean, old, news[b], numbers))
                self._to_the_marginals(b, fields[b], news[b], products, found[b])
                mean, old, steps[b] = found[b], news[b], steps[b] + 1  # from here on, in place
                done[b] = moved[b] <= orders.tol or (orders.may_decode and self._is_sound(b, mean))
        arrays = {"mean": found, "messages": news, "_field": fields}
        tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
        return self._leap(state, moved, steps, done, **tensors)

    def is_codeword(self, mean: Tensor, graph: FactorGraph) -> Tensor:
        found = [self._is_sound(*member) for member in enumerate(_flat(mean).numpy())]
        return torch.tensor(found, device="cpu").view(self._batch)

    def _is_sound(self, member: int, mean: np.ndarray) -> bool:
        if member not in self._checks:
            _, variables, signs = zip(*self._factors[member], strict=True)
            self._checks[member] = _checks([own.T for own in variables]), torch.cat(signs)[:, None]
        return bool(_satisfies(*self._checks[member], torch.from_numpy(mean[..., None])))

    def _crowding_field(self, mean: np.ndarray) -> np.ndarray:
        n, q = mean.shape
        shares, rows = np.zeros(q), max(1, _ENTRIES_IN_A_SUM // q)
        if self._crowding is None:
            return shares
        coupling, weights = (part.numpy() for part in self._crowding)
        for first in range(0, n, rows):
            shares += weights[first : first + rows] @ mean[first : first + rows]
        return coupling @ shares / n

    def _to_the_variables(self, member: int, arrays: Any) -> float:
        """Sends the factors' messages, and returns their root mean square change."""
        from torchamp._kernels import messages as passes
        from torchamp._kernels.launch import launch, thread_count

        first, squares = 0, np.zeros(thread_count())
        for kind, variables, *own in self._factors[member]:
            head: Any = (first, variables, *own, arrays)
            if kind is Table:
                launch(passes.pair_pass, *head, self._unrolled, squares)
            else:
                launch(passes.parity_pass if kind is Parity else passes.clause_pass, *head, squares)
            first += variables.size
        return math.sqrt(squares.sum() / arrays[1].size)

    def _to_the_marginals(
        self,
        member: int,
        field: np.ndarray,
        messages: np.ndarray,
        room: np.ndarray,
        mean: np.ndarray,
    ) -> None:
        from torchamp._kernels.launch import launch
        from torchamp._kernels.messages import hub_pass, variable_pass

        priors: Any = self._crowded_priors(member, field.astype(float))
        launch(variable_pass, self._ends[member], priors, messages, room, mean, self._unrolled)
        if len(self._hubs[member][0]):
            launch(hub_pass, self._hubs[member], priors, messages, mean, self._safe)

    def _operands(self, group: Factors) -> list[tuple[Any, ...]]:
        """For each member, the kind of these factors and the arrays that its kernel takes."""
        variables = _indices(self._rows(group.variables, 2).mT)
        if isinstance(group, Table):
            tables = torch.stack([group.values, group.values.T])
            return [(Table, own, tables) for own in variables]
        if isinstance(group, Clause):
            tilt = self._fields.new_tensor(group.tilt).numpy()[()]
            negated = self._rows(group.negated, 2).mT.contiguous()
            return [(Clause, *own, tilt) for own in zip(variables, negated, strict=True)]
        return [(Parity, *own) for own in zip(variables, self._signs(group), strict=True)]

    def _crowded_priors(self, member: int, field: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each variable's weights, and those that all share. Their product is its prior."""
        if self._is_even or self._crowding is None:
            return self._priors[member].numpy(), np.exp(field.min() - field)
        logs = self._fields[member].mT - torch.from_numpy(field)[:, None] * self._crowding.weights
        return logs.softmax(0).mT.contiguous().numpy(), np.ones(len(field))


def _progress(members: int, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each member: its last change, its steps, and whether it is done."""
    return np.zeros(members, dtype), np.zeros(members, np.int64), np.zeros(members, bool)


def _checks(groups: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Where each check starts among the bits of all, and those bits."""
    degrees = np.concatenate([np.full(len(rows), rows.shape[1]) for rows in groups])
    return np.append(0, degrees.cumsum()), _indices(np.concatenate(groups, axis=None))


def _satisfies(checks: Any, signs: Tensor, means: Tensor) -> Tensor:
    from torchamp._kernels.frames import check_codewords
    from torchamp._kernels.launch import launch

    is_sound = torch.empty(means.shape[-1], dtype=torch.bool, device="cpu")
    launch(check_codewords, checks, signs, means, TIE, is_sound)
    return is_sound


def safe_degree(graph: FactorGraph) -> int:
    """So many messages can be multiplied without underflow."""
    return int(math.log(_LEAST_PRODUCT) / math.log(floor_of(graph.fields)))


def _hubs(ends: np.ndarray, safe: int) -> Any:
    """The variables of higher degree, where the edges of each start, and those edges."""
    degrees = np.bincount(ends)
    hubs, edges = np.flatnonzero(degrees > safe), np.flatnonzero(degrees[ends] > safe)
    return hubs, np.append(0, degrees[hubs].cumsum()), edges[ends[edges].argsort(kind="stable")]


def _numbers(like: Tensor, damping: float) -> np.ndarray:
    limits = torch.finfo(like.dtype)
    tie = ROUNDINGS_IN_A_TIE * limits.eps
    return like.new_tensor([damping, floor_of(like), tie, 1, limits.tiny]).numpy()


def _indices(values: Any) -> np.ndarray:
    return np.ascontiguousarray(values.numpy() if isinstance(values, Tensor) else values, np.uint32)


def _flat(values: Tensor) -> Tensor:
    return values.reshape(-1, *values.shape[-2:])


def _frames_last(values: Tensor) -> Tensor:
    return _flat(values).permute(1, 2, 0).contiguous()

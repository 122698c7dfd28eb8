"""Belief propagation on the logarithms of the messages, for a graph with hard constraints.

Probabilities need a floor, or a constraint would give 0 / 0, and evidence stronger than the floor
then overrules the constraint. Here the floor is exp(-FORBIDDEN). Shapes are as in `messages.py`,
and the arithmetic is in float64.
"""

import itertools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from torchamp._core.arguments import Parameter
from torchamp._factor_graphs.factors import Clause, Factors, Parity, Table
from torchamp._factor_graphs.graph import FactorGraph

FORBIDDEN = 1e5  # beyond any evidence, and yet its sums keep ten digits

Total = Callable[[Tensor, int], Tensor]  # logsumexp over an axis, or for min-sum the maximum


def beliefs(logs: Tensor, graph: FactorGraph) -> Tensor:
    """ln b_i, not normalised, (*batch, q, N)."""
    fields = graph.fields.mT.double().clamp(min=-FORBIDDEN)
    return fields.scatter_add(-1, _ends(logs, graph), logs.double())


def cavities(own: Tensor, logs: Tensor, graph: FactorGraph) -> Tensor:
    """ln m[i->a], from the `beliefs`."""
    return (own.gather(-1, _ends(logs, graph)) - logs).log_softmax(-2)


def from_factors(cavity: Tensor, graph: FactorGraph, total: Total = torch.logsumexp) -> Tensor:
    """ln m[a->i], not normalised."""
    parts = cavity.split([group.count * group.arity for group in graph.factors], -1)
    found = [
        _messages(group, part.unflatten(-1, (group.arity, -1)), total).flatten(-2)
        for group, part in zip(graph.factors, parts, strict=True)
    ]
    return torch.cat(found, -1)


def softened(logs: Tensor, scale: Parameter, offset: Parameter) -> Tensor:
    """As `messages.softened`; and normalised, and floored."""
    behind = (logs.amax(-2, keepdim=True) - logs).clamp(max=FORBIDDEN)
    return (-scale * torch.where(behind > 0, behind - offset, 0).clamp(min=0)).log_softmax(-2)


def free_entropy(logs: Tensor, graph: FactorGraph) -> Tensor:
    """As `messages.bethe_free_entropy`."""
    own = beliefs(logs, graph)
    of_edges, of_factors = _normalisations(own, logs, graph)
    shares = torch.cat([own.new_full((g.count * g.arity,), 1 / g.arity) for g in graph.factors])
    return (own.logsumexp(-2).sum(-1) + (shares * of_factors - of_edges).sum(-1)) / own.shape[-1]


def has_contradiction(logs: Tensor, graph: FactorGraph) -> Tensor:
    """Whether some factor forbids all that its variables allow, (*batch,)."""
    worst = torch.minimum(*_normalisations(beliefs(logs, graph), logs, graph)).amin(-1)
    return worst < -FORBIDDEN / 2


def _normalisations(own: Tensor, logs: Tensor, graph: FactorGraph) -> tuple[Tensor, Tensor]:
    """For each edge, ln Z_ia and ln Z_a."""
    cavity = cavities(own, logs, graph)
    return (cavity + logs).logsumexp(-2), (cavity + from_factors(cavity, graph)).logsumexp(-2)


def _ends(logs: Tensor, graph: FactorGraph) -> Tensor:
    return graph._ends().unsqueeze(-2).expand_as(logs)


def _messages(group: Factors, cavity: Tensor, total: Total) -> Tensor:
    def either(*terms: Tensor) -> Tensor:
        return total(torch.stack(terms), 0)

    if isinstance(group, Parity):  # the two sums are over an even and an odd number of ones
        others = _of_the_others(
            cavity,
            lambda a, b: (either(a[0] + b[0], a[1] + b[1]), either(a[0] + b[1], a[1] + b[0])),
        )
        return torch.where(group.odd[..., None, None, :], others.flip(-3), others)
    if isinstance(group, Clause):  # over no true literal, and some
        negated, tilt = group.negated.mT.unsqueeze(-3), math.log(group.tilt)
        false, true = torch.where(negated, cavity.flip(-3), cavity).unbind(-3)
        none, some = _of_the_others(
            torch.stack([false, true + tilt], -3),
            lambda a, b: (a[0] + b[0], either(a[0] + b[1], a[1] + b[0], a[1] + b[1])),
        ).unbind(-3)
        messages = torch.stack([some, tilt + either(none, some)], -3)
        return torch.where(negated, messages.flip(-3), messages)
    assert isinstance(group, Table)
    values = group.values.double()
    logs = torch.where(values > 0, values.where(values > 0, 1).log(), -FORBIDDEN)
    return group._summed_out(logs, cavity, torch.add, total)


Pair = tuple[Tensor, Tensor]


def _of_the_others(pairs: Tensor, combine: Callable[[Pair, Pair], Pair]) -> Tensor:
    """For each place in (*batch, 2, k, M), the pairs of all the other places, combined."""
    places = [(place[..., 0, :], place[..., 1, :]) for place in pairs.unbind(-2)]
    zero = torch.zeros_like(places[0][0])
    before, after = (
        list(itertools.accumulate(run[:-1], combine, initial=(zero, zero - FORBIDDEN)))
        for run in (places, places[::-1])
    )
    found = [torch.stack(combine(*both), -2) for both in zip(before, after[::-1], strict=True)]
    return torch.stack(found, -2)

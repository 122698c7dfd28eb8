"""A factor graph: the data of every sparse model, and of a user's own."""

import collections
import dataclasses
import functools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from torchamp._core.arguments import as_count
from torchamp._core.devices import require_room
from torchamp._core.tensors import as_precision, as_tensor
from torchamp._engine.origins import Sketch, sketch_of
from torchamp._factor_graphs.factors import Factors, Table

# A run holds about this many arrays the size of its messages, or of its marginals.
_COPIES_IN_A_RUN = 12


class Crowding(NamedTuple):
    """The weak factors between all pairs: exp(-sum_ij w_i w_j coupling[x_i, x_j] / 2 N).

    They stand for the edges that a random graph does not have, and keep one group from taking all.
    """

    coupling: Tensor  # (q, q)
    weights: Tensor  # w, (N,)


@dataclasses.dataclass(frozen=True, eq=False)
class FactorGraph:
    """A law over discrete variables, as a product of factors f_a on a few variables each::

        P(x) ~ exp(sum_i fields[i, x_i]) prod_a f_a(x)

    Args:
        fields: (*batch, N, q), for N variables with q states. -inf forbids a state. The graph takes
            its device and precision from them.
        factors: any number of `graphs.Table`, `graphs.Parity` and `graphs.Clause`.

    >>> import torchamp as ta
    >>> agree = ta.graphs.Table([[0, 1], [1, 2]], [[2.0, 1.0], [1.0, 2.0]])
    >>> chain = FactorGraph([[0.0, -torch.inf], [0.0, 0.0], [0.0, 0.0]], [agree])
    >>> (9 * ta.solve(ta.BP(), chain).mean[:, 0]).round(decimals=6).tolist()
    [9.0, 6.0, 5.0]
    """

    fields: Any
    factors: Sequence[Factors]
    _crowding: Crowding | None = dataclasses.field(default=None, repr=False, kw_only=True)

    def __post_init__(self) -> None:
        fields = _as_fields(self.fields)
        given = [self.factors] if isinstance(self.factors, Factors) else list(self.factors)
        for group in given:
            _check_against(fields, group)
        try:
            batch = torch.broadcast_shapes(fields.shape[:-2], *(g._batch_shape for g in given))
        except RuntimeError:
            raise ValueError("The fields and the factors have different batch axes.") from None
        object.__setattr__(self, "fields", fields.expand(*batch, -1, -1))
        object.__setattr__(self, "factors", tuple(g._placed(fields) for g in given if g.count))
        if self._crowding is not None:
            object.__setattr__(self, "_crowding", Crowding(*(t.to(fields) for t in self._crowding)))

    @classmethod
    def from_tables(cls, factors: Iterable[tuple[Sequence[int], Any]]) -> Self:
        """Build a graph factor by factor.

        Args:
            factors: pairs of a list of variables and a table with an axis for each of them.
                Variables may differ in their numbers of states.

        Returns:
            The graph, in float64. The states that a variable lacks have probability 0.

        >>> FactorGraph.from_tables([([0], [1, 3]), ([0, 1], [[1, 0, 1], [0, 1, 1]])]).fields.shape
        torch.Size([2, 3])
        """
        sizes: dict[int, int] = {}
        by_arity = collections.defaultdict(list)
        for variables, values in factors:
            row, table = (
                [as_count("A variable", v, 0) for v in variables],
                as_tensor("table", values),
            )
            if len(row) != table.dim() or not row:
                raise ValueError(
                    f"The table on {row} needs an axis for each variable, and has {table.dim()}."
                )
            for variable, size in zip(row, table.shape, strict=True):
                if sizes.setdefault(variable, size) != size:
                    raise ValueError(
                        f"Variable {variable} has {sizes[variable]} states in one table and {size} "
                        f"in the table on {row}."
                    )
            by_arity[len(row)].append((row, table.double()))
        if not sizes or len(sizes) <= max(sizes):
            missing = min(set(range(len(sizes) + 1)) - set(sizes))
            raise ValueError(f"Variable {missing} is in no table. Count from 0, with no gaps.")
        q = max(2, *sizes.values())
        groups = [
            Table([row for row, _ in pairs], torch.stack([_padded(table, q) for _, table in pairs]))
            for pairs in by_arity.values()
        ]
        present = [[float(state < sizes[i]) for state in range(q)] for i in range(len(sizes))]
        return cls(groups[0].values.new_tensor(present).log(), groups)

    @property
    def batch_shape(self) -> torch.Size:
        """The axes over which the fields or the factors hold several instances."""
        return self.fields.shape[:-2]

    def violations(self, assignment: Any) -> Tensor:
        """Count the factors and fields that forbid an assignment.

        Args:
            assignment: each variable's state as an integer, (*batch, N).

        Returns:
            The count, (*batch,). It is 0 for a solution.
        """
        states = as_tensor("assignment", assignment).to(self.fields.device)
        n, q = self.fields.shape[-2:]
        is_whole = states.shape[-1:] == (n,) and (states == states.long()).all()
        if not is_whole or states.min() < 0 or states.max() >= q:
            raise ValueError(
                f"assignment must hold a state from 0 to {q - 1} for each of {n} variables, such "
                "as result.mean.argmax(-1)."
            )
        batch = torch.broadcast_shapes(states.shape[:-1], self.batch_shape)
        states = states.long().expand(*batch, n)
        chosen = self.fields.expand(*batch, n, q).gather(-1, states.unsqueeze(-1))
        count = chosen.isneginf().sum((-2, -1))
        for group in self.factors:
            seen = states.gather(-1, group.variables.flatten(-2).expand(*batch, -1))
            count = count + group._is_violated(seen.unflatten(-1, (group.count, -1))).sum(-1)
        return count

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """Move the graph to another device or precision.

        Args:
            args, kwargs: as for `Tensor.to`.

        Returns:
            A new graph, with the same factors.
        """
        return dataclasses.replace(self, fields=self.fields.to(*args, **kwargs))

    @property
    def _edge_count(self) -> int:
        return sum(group.count * group.arity for group in self.factors)

    @property
    def _may_be_a_forest(self) -> bool:
        return self._edge_count < self.fields.shape[-2] + sum(g.count for g in self.factors)

    @functools.cached_property
    def _is_hard(self) -> bool:
        """Whether some factor forbids a state, or so nearly that a message's floor would show."""
        least = torch.finfo(self.fields.dtype).eps ** 0.5
        return not self.fields.is_meta and any(
            not isinstance(g, Table) or bool(g.values.amin() < least * g.values.amax())
            for g in self.factors
        )

    def _ends(self) -> Tensor:
        """The variable of each edge, (*batch, E). Edges run by group, then place, then factor."""
        batch = torch.broadcast_shapes(*(group.variables.shape[:-2] for group in self.factors))
        ends = [group.variables.mT.flatten(-2).expand(*batch, -1) for group in self.factors]
        return torch.cat([self.fields.new_zeros(*batch, 0, dtype=torch.int64), *ends], -1)

    @functools.cached_property
    def _sketch(self) -> Sketch:
        # A batch of erasures or a colouring has dull fields, so the factors count too.
        return sketch_of((self.fields, *self.factors))


def as_graph(data: object) -> FactorGraph:
    if not isinstance(data, FactorGraph):
        raise TypeError(f"data must be a FactorGraph, got {type(data).__name__}.")
    return data


def require_room_to_run(
    variables: int, edges: int, states: int, dtype: torch.dtype, device: torch.device, name: str
) -> None:
    shape = (_COPIES_IN_A_RUN, variables + edges, states)
    require_room(shape, dtype, device, "a machine with more memory", name)


def _as_fields(fields: Any) -> Tensor:
    fields = as_tensor("fields", fields)
    fields = fields if fields.is_floating_point() else fields.to(torch.get_default_dtype())
    as_precision(fields.dtype)
    if fields.dim() < 2 or 0 in fields.shape or fields.shape[-1] < 2:
        raise ValueError(
            "fields must have the shape (N, q), with a log weight for each of two or more states; "
            f"got {tuple(fields.shape)}."
        )
    if not fields.is_meta and not (is_sound := fields.amax(-1).isfinite()).all():
        where = (~is_sound).nonzero()[0].tolist()
        raise ValueError(
            f"fields{where} is {fields[tuple(where)].tolist()}. Each variable needs a finite log "
            "weight for some state, and -inf for those that it cannot take."
        )
    return fields


def _check_against(fields: Tensor, group: object) -> None:
    n, q = fields.shape[-2:]
    if not isinstance(group, Factors):
        raise TypeError(
            f"Each factor must be a graphs.Table, Parity or Clause, got {type(group).__name__}. "
            "For pairs of variables and a table, use FactorGraph.from_tables."
        )
    if group._states != q:
        raise ValueError(
            f"The fields have {q} states, and this {type(group).__name__} has {group._states}."
        )
    if not group.variables.is_meta:
        stray = group.variables[(group.variables < 0) | (group.variables >= n)]
        if len(stray):
            raise ValueError(
                f"A factor names variable {stray[0].item()}, and the fields have 0 to {n - 1}."
            )


def _padded(table: Tensor, q: int) -> Tensor:
    return torch.nn.functional.pad(table, [p for size in table.shape[::-1] for p in (0, q - size)])

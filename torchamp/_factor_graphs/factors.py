"""The kinds of factor. Each object holds M factors of one kind, on k variables each.

Messages have the shape (*batch, q, k, M): state, place in the factor, factor. With the long axis
last, every sum over states or places is a sum of whole rows.
"""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor

from torchamp._core.arguments import as_number
from torchamp._core.precision import full_precision
from torchamp._core.tensors import as_tensor

# A bias below this many roundings is what dividing a message out of a marginal left behind.
ROUNDINGS_IN_A_TIE = 8


@dataclasses.dataclass(frozen=True, eq=False)
class Factors(abc.ABC):
    variables: Any

    def __post_init__(self) -> None:
        variables = as_tensor("variables", self.variables)
        if variables.is_floating_point() or variables.dtype == torch.bool:
            raise TypeError(f"variables must hold integers, got {variables.dtype}.")
        if variables.dim() < 2 or variables.shape[-1] == 0:
            raise ValueError(
                "variables must have the shape (M, k), with a row for each factor; got "
                f"{tuple(variables.shape)}."
            )
        object.__setattr__(self, "variables", variables.long())
        if not variables.is_meta:
            ordered = variables.sort(-1).values
            if (twice := (ordered[..., 1:] == ordered[..., :-1]).any(-1)).any():
                row = variables[twice][0].tolist()
                raise ValueError(f"The factor on {row} names a variable twice; name each once.")

    @property
    def count(self) -> int:
        """M, the number of factors."""
        return self.variables.shape[-2]

    @property
    def arity(self) -> int:
        """k, the number of variables in each."""
        return self.variables.shape[-1]

    @property
    @abc.abstractmethod
    def _states(self) -> int:
        """q."""

    @property
    @abc.abstractmethod
    def _batch_shape(self) -> torch.Size: ...

    @abc.abstractmethod
    def _messages(self, cavity: Tensor, maximise: bool) -> Tensor:
        """m[a->i](x_i) = sum_{x_j, j != i} f_a(x) prod_j cavity_j(x_j), or the largest term."""

    @abc.abstractmethod
    def _is_violated(self, states: Tensor) -> Tensor:
        """Whether each factor is zero, (*batch, M), with its variables in `states`."""

    def _placed(self, like: Tensor) -> Self:
        """On the device of `like`, and with any weights in its precision."""
        placed = object.__new__(type(self))
        for name, value in vars(self).items():
            if isinstance(value, Tensor):
                value = value.to(like if value.is_floating_point() else like.device)
            vars(placed)[name] = value
        return placed

    def _flags(self, name: str, shape: tuple[int, ...]) -> None:
        """Keep the field `name` as booleans that end in this shape."""
        flags = as_tensor(name, getattr(self, name)).to(self.variables.device)
        if flags.dim() == 0:
            flags = flags.expand(shape)
        if flags.shape[-len(shape) :] != shape:
            raise ValueError(f"{name} must end in the shape {shape}, got {tuple(flags.shape)}.")
        if not flags.is_meta and ((flags != 0) & (flags != 1)).any():
            raise ValueError(f"{name} must hold only 0 and 1, or booleans.")
        object.__setattr__(self, name, flags.bool())


@dataclasses.dataclass(frozen=True, eq=False)
class Table(Factors):
    """Factors given by their values: f(x) = values[x_1, ..., x_k]. A zero forbids those states.

    Args:
        variables: (M, k) or (*batch, M, k), the variables of each factor, counted from 0.
        values: with k axes of length q, one table for all. Or (M, q, ..., q), one for each,
            perhaps after batch axes.
    """

    values: Any

    def __post_init__(self) -> None:
        super().__post_init__()
        values, k = as_tensor("values", self.values), self.arity
        values = values if values.is_floating_point() else values.double()
        is_square = values.dim() >= k and len(set(values.shape[-k:])) == 1
        if not is_square or values.shape[:-k][-1:] not in ((), (self.count,)):
            raise ValueError(
                f"For {self.count} factors on {k} variables, values must have {k} equal axes, "
                f"after one of length {self.count} or none; got {tuple(values.shape)}."
            )
        if not values.is_meta and not (values.isfinite() & (values >= 0)).all():
            raise ValueError("values must be finite and not negative. They are not logarithms.")
        object.__setattr__(self, "values", values)

    @property
    def _is_shared(self) -> bool:
        return self.values.dim() == self.arity

    @property
    def _states(self) -> int:
        return self.values.shape[-1]

    @property
    def _batch_shape(self) -> torch.Size:
        own = self.values.shape[: -self.arity - 1]
        return torch.broadcast_shapes(self.variables.shape[:-2], own)

    def _messages(self, cavity: Tensor, maximise: bool) -> Tensor:
        k, laws = self.arity, cavity.unbind(-2)
        if k == 2 and self._is_shared and not maximise:
            with full_precision(cavity):
                return torch.stack([self.values @ laws[1], self.values.T @ laws[0]], -2)
        return self._summed_out(
            self.values, cavity, torch.mul, torch.amax if maximise else torch.sum
        )

    def _summed_out(
        self,
        values: Tensor,
        cavity: Tensor,
        times: Callable[..., Tensor],
        total: Callable[..., Tensor],
    ) -> Tensor:
        """The messages, with these operations for the product and the sum."""
        k, laws, messages = self.arity, cavity.unbind(-2), []
        whole = values[..., None] if self._is_shared else values.movedim(-k - 1, -1)
        for place in range(k):
            rest = whole.movedim(place - k - 1, -k - 1)
            for left, law in reversed([*enumerate(laws[:place] + laws[place + 1 :], 1)]):
                rest = total(times(rest, law.unflatten(-2, (1,) * left + (-1,))), -2)
            messages.append(rest.expand_as(laws[place]))
        return torch.stack(messages, -2)

    def _is_violated(self, states: Tensor) -> Tensor:
        strides = self._states ** torch.arange(self.arity - 1, -1, -1, device=states.device)
        entries, index = self.values.flatten(-self.arity), (states * strides).sum(-1, keepdim=True)
        return entries.expand(*index.shape[:-1], -1).gather(-1, index).squeeze(-1) == 0


@dataclasses.dataclass(frozen=True, eq=False)
class Parity(Factors):
    """Parity checks on bits: f(x) = 1 if x_1 + ... + x_k = odd mod 2, and otherwise 0.

    Args:
        variables: as in `Table`.
        odd: whether each sum must be odd, (*batch, M), or one flag for all.
    """

    odd: Any = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self._flags("odd", (self.count,))

    @property
    def _states(self) -> int:
        return 2

    @property
    def _batch_shape(self) -> torch.Size:
        return torch.broadcast_shapes(self.variables.shape[:-2], self.odd.shape[:-1])

    def _messages(self, cavity: Tensor, maximise: bool) -> Tensor:
        zero, one = cavity.unbind(-3)
        bias, sign = zero - one, 1 - 2 * self.odd.unsqueeze(-2).to(cavity.dtype)
        # An erased bit must stay exactly unknown, or the loops would amplify a rounding error.
        is_tie = bias.abs() < ROUNDINGS_IN_A_TIE * torch.finfo(bias.dtype).eps
        bias = bias - bias.detach() * is_tie
        if not maximise:
            others = sign * _product_of_others(bias)
            return torch.stack([1 + others, 1 - others], -3).clamp(min=0) / 2
        # Min-sum: the other bits take their likelier values, or the least sure of them gives way.
        odds = torch.minimum(zero, one) / torch.maximum(zero, one)
        agreement, cost = sign * _product_of_others(bias.sign()), _largest_of_others(odds)
        return torch.stack([cost.where(agreement < 0, 1), cost.where(agreement > 0, 1)], -3)

    def _is_violated(self, states: Tensor) -> Tensor:
        return states.sum(-1) % 2 != self.odd


@dataclasses.dataclass(frozen=True, eq=False)
class Clause(Factors):
    """Clauses on bits: with t true literals, f(x) = tilt ** t if t > 0, and otherwise 0.

    Args:
        variables: as in `Table`.
        negated: (*batch, M, k). A literal is true if its bit is 1, or 0 where it is negated.
        tilt: below 1, it favours the solutions with few true literals, as in `PlantedSAT`.
    """

    negated: Any = False
    tilt: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self._flags("negated", (self.count, self.arity))
        object.__setattr__(self, "tilt", as_number("tilt", self.tilt, "(0, inf)"))

    @property
    def _states(self) -> int:
        return 2

    @property
    def _batch_shape(self) -> torch.Size:
        return torch.broadcast_shapes(self.variables.shape[:-2], self.negated.shape[:-2])

    def _messages(self, cavity: Tensor, maximise: bool) -> Tensor:
        negated = self.negated.mT.unsqueeze(-3)
        false, true = torch.where(negated, cavity.flip(-3), cavity).unbind(-3)
        true = self.tilt * true
        if maximise:
            likelier = torch.maximum(false, true)
            free = _product_of_others(likelier)
            with_a_true_one = free * _largest_of_others(true / likelier)
        else:
            free = _product_of_others(false + true)
            with_a_true_one = (free - _product_of_others(false)).clamp(min=0)
        messages = torch.stack([with_a_true_one, self.tilt * free], -3)
        return torch.where(negated, messages.flip(-3), messages)

    def _is_violated(self, states: Tensor) -> Tensor:
        return (states == self.negated).all(-1)


def _product_of_others(values: Tensor) -> Tensor:
    """From the places before and after each, since dividing it out would fail at zero."""
    before, after = _both_ways(values, 1.0, lambda rows: rows.cumprod(-2))
    return before * after


def _largest_of_others(values: Tensor) -> Tensor:
    return torch.maximum(*_both_ways(values, 0.0, lambda rows: rows.cummax(-2).values))


def _both_ways(
    values: Tensor, empty: float, running: Callable[[Tensor], Tensor]
) -> tuple[Tensor, Tensor]:
    def before(rows: Tensor) -> Tensor:
        return running(torch.nn.functional.pad(rows[..., :-1, :], (0, 0, 1, 0), value=empty))

    return before(values), before(values.flip(-2)).flip(-2)

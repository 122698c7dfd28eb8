"""One step of an iteration: what the loop asks of it."""

import abc
from collections.abc import Mapping
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn

from torchamp._core.ranges import Bounds
from torchamp._core.units import squared_modulus
from torchamp._engine.model import Model
from torchamp._engine.result import Result
from torchamp._engine.states import tensors_of, with_derived

State = TypeVar("State")


class Layer(nn.Module, abc.ABC, Generic[State]):
    """One step of an iteration. Define `init` and `forward`; the rest has defaults.

    The state is a frozen dataclass or a NamedTuple. It holds the estimate as `mean`, and may hold
    its `variance` and anything else. Each member of a batch stops by itself, so a tensor that
    differs between members must lead with the batch axes. If the layer keeps a model as
    `self.model`, its results can `predict`. Run `torchamp.checks.check_layer` on a new layer.

    Attributes:
        parameter_ranges: attributes that `Unrolled` may learn, each with its range, as in `Prior`.
            It also learns every `nn.Parameter`, which has no bounds unless it is listed here.

    >>> import typing, torchamp as ta
    >>> class Estimate(typing.NamedTuple):
    ...     mean: torch.Tensor
    >>> class Landweber(Layer):
    ...     def init(self, data):
    ...         return Estimate(0 * data.y @ data.F)
    ...     def forward(self, state, data):
    ...         return Estimate(state.mean + 0.2 * (data.y - state.mean @ data.F.T) @ data.F)
    >>> result = ta.solve(Landweber(), ta.GLMData([[2.0, 0.0], [0.0, 1.0]], [1.0, 3.0]))
    >>> result.status.name, result.mean.round(decimals=6).tolist()
    ('CONVERGED', [0.5, 3.0])
    """

    parameter_ranges: Mapping[str, Bounds] = {}

    @abc.abstractmethod
    def init(self, data: Any) -> State:
        """Check the data, and begin a run on them.

        Returns:
            The state before the first step.
        """

    @abc.abstractmethod
    def forward(self, state: State, data: Any) -> State:
        """Take one step. It must leave the old state, and the data, as they are.

        Returns:
            The next state.
        """

    def change(self, old: State, new: State, data: Any) -> Tensor:
        """Measure how far a step went. A member of the batch stops once this is below `tol`.

        By default it is |new - old| / |new| for `mean`. Where `mean` stood quite still, as a
        thresholded one may while the rest builds up, it is the largest such ratio among the state's
        other vectors.

        Returns:
            One number for each member, (*batch,), which is not finite if the member diverged.
        """
        before, after = old.mean, new.mean  # type: ignore[attr-defined]
        batch = _batch_shape(self, after, data)
        moved, others = _relative_change(before, after, batch), []
        for first, second in zip(tensors_of(old), tensors_of(new), strict=False):
            is_vector = second.dim() > len(batch) and second.shape == first.shape
            if is_vector and first is not second and second is not after:
                others.append(_relative_change(first, second, batch).to(moved))
        if others:
            moved = torch.where(moved == 0, torch.stack(others).nan_to_num(0, 0).amax(0), moved)
        variance = getattr(new, "variance", None)
        if isinstance(variance, Tensor):
            moved = torch.where(_member_sums(variance, batch).isfinite(), moved, torch.inf)
        return moved

    def doubts(self, state: State, data: Any) -> dict[str, Tensor]:
        """Look for reasons not to trust a final state.

        A member that has converged but is in doubt ends `UNRELIABLE`, with the reason as a warning.

        Returns:
            Each reason, as a sentence, with a mask of the members that it applies to, (*batch,).
        """
        return {}

    def shortcut(self, state: State, data: Any) -> State:
        """Jump ahead, if there is a way. `solve` asks before every 16th step, unless tol is 0.

        Returns:
            A state nearer to the end of the run. By default it is `state` itself.
        """
        return state

    def result(self, state: State, steps: Any, status: Any) -> Result:
        """Report a state to the user.

        Args:
            steps, status: as in `Result`.

        Returns:
            By default, the state's `mean` and `variance`, and the layer's `model`.
        """
        return Result(
            mean=state.mean,  # type: ignore[attr-defined]
            variance=getattr(state, "variance", None),  # type: ignore[arg-type]
            steps=steps,
            status=status,
            model=model_of(self),
            state=with_derived(state, None),
        )


def as_layer(layer: object) -> Layer[Any]:
    if not isinstance(layer, Layer):
        advice = "Call it to build one." if isinstance(layer, type) else "Or subclass ta.Layer."
        raise TypeError(
            f"Expected a layer such as GAMP(model), got {type(layer).__name__}. {advice}"
        )
    return layer


def model_of(layer: object) -> Model | None:
    model = getattr(layer, "model", None)
    return model if isinstance(model, Model) else None


def _batch_shape(layer: Layer[Any], mean: Tensor, data: Any) -> torch.Size:
    if hasattr(data, "batch_shape"):
        return torch.Size(data.batch_shape)
    model = model_of(layer)
    return mean.shape[: -2 if model is not None and model.unit_count > 1 else -1]


def _member_sums(values: Tensor, batch: torch.Size) -> Tensor:
    if values.dim() > len(batch) and values.shape[: len(batch)] == batch:
        return values.flatten(len(batch)).sum(-1)
    return values.sum().expand(batch)  # it is shared, as a first estimate may be


def _relative_change(old: Tensor, new: Tensor, batch: torch.Size) -> Tensor:
    new = new.to(torch.promote_types(new.dtype, torch.float32))
    moved, size = (_member_sums(squared_modulus(t), batch) for t in (new - old.to(new), new))
    # Anything that moves to exactly zero has changed by all of itself.
    ratio = torch.where(moved == 0, 0, moved / torch.where(size > 0, size, moved))
    return torch.where(size.isfinite(), ratio.sqrt(), torch.inf)

"""The contract of a layer."""

import copy
import dataclasses
import warnings
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor
from torch.testing import assert_close

from torchamp._engine.layer import Layer, as_layer
from torchamp._engine.loop import ConvergenceWarning, solve
from torchamp._engine.run import first_state
from torchamp._engine.states import mapped, require_state, tensors_of, with_derived
from torchamp.checks import _devices
from torchamp.checks._promises import NotApplicable, kept, require

_STEPS = 3


def check_layer(
    layer: Layer[Any], data: Any, *, tolerance: float = 1e-7, skip: Collection[str] = ()
) -> list[str]:
    """Check that a layer is pure, keeps its dtype and device, batches, resumes and has gradients.

    Args:
        layer: it is copied, and left as it is.
        data: one small instance, with no batch: a dataclass or NamedTuple of tensors.
        tolerance: how far, in float64, a member of a batch may end from its own run.
        skip: names of checks to leave out.

    Returns:
        The names of the checks that ran. "batches" runs only for data that hold `F` and `y`, or
        `Y`, or a graph.

    >>> import torchamp as ta
    >>> model = ta.GLM(ta.priors.Gaussian(), ta.channels.Sign())
    >>> check_layer(ta.GAMP(model), model.sample(n=10, alpha=2.0, seed=0)[1])
    ['state', 'purity', 'dtypes', 'batches', 'resuming', 'gradients', 'device']
    """
    given, layer = as_layer(layer), copy.deepcopy(layer).double()
    data = _converted(data, torch.float64)

    def purity() -> None:
        state = _after(1, layer, data)
        before = [t.clone() for t in tensors_of((state, data))]
        first = layer(state, data).mean.clone()
        pairs = zip(tensors_of((state, data)), before, strict=True)
        require(all(torch.equal(*pair) for pair in pairs), "forward writes into its arguments")
        require(torch.equal(layer(state, data).mean, first), "two equal calls differ")

    def dtypes() -> None:
        for dtype in torch.float32, torch.float64:
            state = _after(2, copy.deepcopy(layer).to(dtype), _converted(data, dtype))
            for name in "mean", "variance":
                found = getattr(getattr(state, name, None), "dtype", dtype).to_real()
                require(found == dtype, f"{name} is {found} for data in {dtype}")

    def batches() -> None:
        for members, batch in _batches_of(data):
            together = _after(_STEPS, layer, batch)
            for index, member in enumerate(members):
                alone = _after(_STEPS, layer, member)
                for name in "mean", "variance":
                    if isinstance(own := getattr(alone, name, None), Tensor):
                        assert_close(getattr(together, name)[index], own, rtol=0, atol=tolerance)

    def resuming() -> None:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ConvergenceWarning)
            begun = solve(layer, data, max_steps=1, tol=0)
            ended = solve(layer, data, max_steps=_STEPS - 1, tol=0, state=begun.state)
        assert_close(ended.mean, _after(_STEPS, layer, data).mean, rtol=0, atol=tolerance)

    def gradients() -> None:
        state = _after(1, layer, data)

        def estimate(mean: Tensor) -> Tensor:
            moved = mapped(lambda tensor: mean if tensor is state.mean else tensor, state)
            return layer(layer(moved, data), data).mean

        with torch.enable_grad():
            start = state.mean.detach().clone().requires_grad_()
            is_right = torch.autograd.gradcheck(
                estimate, start, fast_mode=True, raise_exception=False
            )
        require(is_right, "autograd disagrees with finite differences")

    def device() -> None:
        there, placed = copy.deepcopy(layer).to("meta"), _converted(data, "meta")
        state = mapped(lambda t: t.detach().to("meta"), with_derived(layer.init(data), None))
        state = there(state, placed)  # the first step may place its constants
        with _devices.stays_on_device():
            require(there(state, placed).mean.is_meta, "the estimate leaves the device")

    promises: dict[str, tuple[Callable[[], object], str]] = {
        "state": (lambda: _after(2, layer, data), ""),
        "purity": (purity, "Build new tensors, and keep all that changes in the state."),
        "dtypes": (dtypes, "Make new tensors from the data, as by data.y.new_zeros(...)."),
        "batches": (
            batches,
            "Count axes from the end, as in .mT, x[..., None] and .mean(-1, keepdim=True).",
        ),
        "resuming": (resuming, "Keep all that changes in the state."),
        "gradients": (gradients, "Look for .detach(), .item() or NumPy in forward."),
        "device": (device, _devices.ADVICE),
    }
    with torch.no_grad():
        return kept(given, promises, skip)


def _after(steps: int, layer: Layer[Any], data: Any) -> Any:
    state = first_state(layer, data)
    for _ in range(steps):
        state = layer(state, data)
        require_state(state, "forward")
    return state


def _converted(data: Any, target: Any) -> Any:
    if hasattr(data, "to"):
        return data.to(target)
    is_device = isinstance(target, str)
    return mapped(lambda t: t.to(target) if is_device or t.is_floating_point() else t, data)


def _batches_of(data: Any) -> list[tuple[list[Any], Any]]:
    """Pairs of instances, each with the batch that they make. One is `data`, one its reverse."""
    if getattr(data, "batch_shape", ()):
        raise ValueError("pass one instance, from which the check makes its own batches")
    if hasattr(data, "F"):  # whose batches may share their matrix
        other = dataclasses.replace(data, y=data.y.flip(0))
        shared = dataclasses.replace(data, y=torch.stack([data.y, other.y]))
        found = [([data, other], shared)]
        if isinstance(data.F, Tensor):
            other = dataclasses.replace(other, F=data.F.flip(0, 1))
            found += [
                ([data, other], dataclasses.replace(shared, F=torch.stack([data.F, other.F])))
            ]
        return found
    if hasattr(data, "factors"):
        other = dataclasses.replace(data, fields=data.fields.flip(0))
        both = dataclasses.replace(data, fields=torch.stack([data.fields, other.fields]))
        return [([data, other], both)]
    if not hasattr(data, "Y"):  # only the user knows which of the tensors take batch axes
        raise NotApplicable
    other = dataclasses.replace(data, Y=data.Y.flip(*range(data.Y.dim())))
    return [([data, other], dataclasses.replace(data, Y=torch.stack([data.Y, other.Y])))]

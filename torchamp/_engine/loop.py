"""The one loop that runs every layer. It never looks inside the data."""

import collections
import copy
import dataclasses
import functools
import itertools
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from torchamp._core.arguments import as_count, as_number
from torchamp._core.devices import require_cuda
from torchamp._core.tracing import may_ask
from torchamp._engine import cuda_graphs, origins
from torchamp._engine.backends import Backend, Leap, backend_for
from torchamp._engine.compiling import CompiledStep
from torchamp._engine.family import is_watched
from torchamp._engine.layer import Layer, as_layer
from torchamp._engine.model import Model
from torchamp._engine.result import Result, Status, statuses
from torchamp._engine.states import (
    mapped,
    require_state,
    select,
    tensors_of,
    with_derived,
    with_tensors,
)

Stepper = Callable[[Any, Any], Any]  # from a state and the data to the next state

_MAX_STEPS = 1000
_TOLERANCE = {torch.float32: 3e-6, torch.float64: 1e-9}
# Asking whether everyone has finished stalls a device, and is one more message between ranks.
_STEPS_BETWEEN_SYNCS = 8
# Long enough for what one shortcut stirs up to die away before the next.
_STEPS_BETWEEN_SHORTCUTS = 16


class ConvergenceWarning(RuntimeWarning):
    """A run ended with a status other than CONVERGED."""


def solve(
    layer: Layer[Any] | Model,
    data: Any,
    *,
    max_steps: int = _MAX_STEPS,
    tol: float | None = None,
    monitor: Callable[[Result], object] | None = None,
    cuda_graph: bool = False,
    compile: bool = False,
    state: Any = None,
) -> Result:
    """Iterate on `data` until each member of the batch has converged or failed.

    Args:
        layer: a model, for which `model.layer_for(data)` chooses the layer and its remedies. Or a
            layer, which is then run as it is.
        max_steps: the most steps to take.
        tol: a member stops once a step moves its estimate by less than this, relative to the
            estimate's size: by default 3e-6 in float32 and 1e-9 in float64. With 0 it never does.
        monitor: called with the result of every step, such as a `Monitor`.
        cuda_graph: record a step once and replay it, for problems too small to keep a GPU busy.
        compile: fuse the step with `torch.compile`, which takes up to a minute for each model and
            size. It is skipped where the usual step is the faster one; see docs/performance.md.
        state: the `state` of an earlier result on the same data, to go on from.

    Returns:
        Where the run ended, and in `layer` what ran. A run that fails says so in `status` and
        `doubts`, and with a `ConvergenceWarning`.
    """
    run, steps = _begin(layer, data, max_steps, tol, cuda_graph, compile, state, monitor is None)
    for _ in steps:
        if monitor is not None:
            monitor(run.result())
    return run.result()


def solve_quietly(
    layer: Layer[Any] | Model,
    data: Any,
    *,
    max_steps: int = _MAX_STEPS,
    tol: float | None = None,
    state: Any = None,
) -> Result:
    """`solve` with no warning, for a caller that reports the status and the doubts itself."""
    run, steps = _begin(layer, data, max_steps, tol, False, False, state, may_skip=True)
    run.is_quiet = True
    collections.deque(steps, maxlen=0)
    return run.result()


def iterate(
    layer: Layer[Any] | Model,
    data: Any,
    *,
    max_steps: int = _MAX_STEPS,
    tol: float | None = None,
    cuda_graph: bool = False,
    compile: bool = False,
    state: Any = None,
) -> Iterator[Result]:
    """Run as `solve` does, with the same arguments, one step at a time.

    Yields:
        The result after each step. The last one is what `solve` returns.

    >>> import torchamp as ta
    >>> model = ta.GLM(ta.priors.Gaussian(), ta.channels.Sign())
    >>> _, data = model.sample(n=200, alpha=2.0, seed=0)
    >>> [r.status.name for r in ta.iterate(model, data, max_steps=3, tol=0)]
    ['RUNNING', 'RUNNING', 'MAX_STEPS']
    """
    run, steps = _begin(layer, data, max_steps, tol, cuda_graph, compile, state, may_skip=False)
    return (run.result() for _ in steps)


def _begin(
    given: Layer[Any] | Model,
    data: Any,
    max_steps: int,
    tol: float | None,
    cuda_graph: bool,
    compile: bool,
    state: Any,
    may_skip: bool,
) -> tuple["Run", Iterator[None]]:
    """`may_skip` says that nobody looks at the results between the first step and the last."""
    count = as_count("max_steps", max_steps)
    layer = as_layer(given.layer_for(data) if isinstance(given, Model) else given)
    fresh = first_state(layer, data)
    run = Run(layer, data, fresh if state is None else _resumed(state, fresh, data), tol)
    if cuda_graph:
        require_cuda(run.status.device)
        if run.over_ranks is not None:
            raise ValueError("cuda_graph is for one device; leave it out for a sharded matrix.")
    run.use(backend_for(layer, run.state, data, compile), may_skip)
    return run, run.advance(itertools.repeat(layer), count, cuda_graph)


def first_state(layer: Layer[Any], data: Any) -> Any:
    state = layer.init(data)
    require_state(state, f"{type(layer).__name__}.init")
    return state


def _resumed(state: Any, fresh: Any, data: Any) -> Any:
    """An earlier run's state, checked against the `fresh` one that these data give."""
    if not isinstance(state, type(fresh)):
        raise TypeError(
            f"This layer goes on from a {type(fresh).__name__}, and got a {type(state).__name__}. "
            "Pass the result.state of a run of the same kind of layer."
        )
    origins.require_same_data(origins.origin_of(state), data)
    like = fresh.mean
    is_moved = (state.mean.dtype, state.mean.device) != (like.dtype, like.device)

    def placed(own: Tensor, needed: Any) -> Tensor:
        if not isinstance(needed, Tensor):
            return own.to(like.device)
        # A first state may leave some axes to broadcasting.
        sizes = zip(reversed(own.shape), reversed(needed.shape), strict=False)
        if any(1 not in pair and pair[0] != pair[1] for pair in sizes):
            raise origins.other_data(
                f"It has a tensor of shape {tuple(own.shape)} where these need "
                f"{tuple(needed.shape)}"
            )
        return own.to(needed) if is_moved else own

    return with_derived(mapped(placed, state, fresh), fresh)


class Run:
    """A state, and for each member of the batch its count of steps and its status."""

    def __init__(self, layer: Layer[Any], data: Any, state: Any, tol: float | None) -> None:
        self.layer, self.data, self.state = layer, data, state
        still = layer.change(state, state, data)
        self.tol = _TOLERANCE[still.dtype] if tol is None else as_number("tol", tol, "[0, inf)")
        self.steps = torch.zeros_like(still, dtype=torch.int64)
        self.status = torch.full_like(self.steps, Status.RUNNING.value)
        self.doubts: tuple[str, ...] = ()
        self.is_quiet = False
        # If several processes share the data, a function that takes a maximum over them.
        self.over_ranks = getattr(data, "_largest_over_ranks", None)
        self._replay: Callable[[], None] | None = None
        self._compiled: CompiledStep | None = None
        self._leaper: Callable[[Any, int, float], Leap] | None = None
        self._longest_leap = 0
        self._is_settled = False  # the first step gives the state its shapes, and checks it
        self._shortage = ""  # why memory ran out, if it did

    def use(self, backend: Backend, may_skip: bool) -> None:
        if backend.name == "compiled":
            self._compiled = CompiledStep(self.layer)
        elif backend.leap is not None and not is_watched(self.layer):
            self._leaper = backend.leap
            self._longest_leap = _STEPS_BETWEEN_SHORTCUTS if may_skip else 1

    def advance(self, steps: Iterator[Stepper], count: int, replay: bool = False) -> Iterator[None]:
        """Take up to `count` of `steps`, and yield between them. To `replay`, all must be alike."""
        is_cheap = self.status.device.type == "cpu" and self.over_ranks is None
        interval = 1 if is_cheap else _STEPS_BETWEEN_SYNCS
        taken = 0
        while True:
            step, since_shortcut = next(steps), (taken + 1) % _STEPS_BETWEEN_SHORTCUTS
            if since_shortcut == 0 and self.tol > 0 and step is self.layer:
                self._take_shortcut()
            # The last step is the layer's own, whose `change` has the final word.
            most = min(count - 1 - taken, _STEPS_BETWEEN_SHORTCUTS - since_shortcut)
            leapt = self._leap(min(most, self._longest_leap))
            taken += leapt or 1
            is_last = taken == count
            if not leapt:
                is_last |= not self._step(step, is_last, replay)
            may_stop = taken % interval == 0 and not self.status.is_meta
            if self.over_ranks is not None and (is_last or may_stop):
                # Unlike machines round differently, and a rank that stopped alone would strand all.
                self.status = self.over_ranks(self.status)
            if is_last or (may_stop and not self._is_running()):
                break
            yield
        self._conclude()
        yield

    def _step(self, step: Stepper, is_last: bool, replay: bool) -> bool:
        """Take one step, and tell whether there was room for it."""
        try:
            if replay and self._is_settled and not is_last:
                self._replay = self._replay or self._recorded(step)
                self._replay()
            else:
                self._take(step, may_converge=is_last or self.tol > 0)
        except MemoryError as error:
            if step is not self.layer or self.over_ranks is not None:
                raise
            self._mark(self._has(Status.RUNNING), Status.OUT_OF_MEMORY)
            self._shortage = str(error)
            return False
        return True

    def through(self, steps: Sequence[Stepper]) -> Self:
        collections.deque(self.advance(iter(steps), len(steps)), maxlen=0)
        return self

    def result(self) -> Result:
        run = self
        if self._replay is not None:  # which overwrites its tensors
            run = self._holding([tensor.clone() for tensor in self._tensors()])
        steps, status = run.steps.cpu().numpy(), statuses(run.status)
        origins.note_origin(run.state, self._origin)
        result = type(self.layer).result(
            self.layer, run.state, steps if steps.ndim else int(steps), status
        )
        return dataclasses.replace(result, layer=self.layer, doubts=self.doubts)

    @functools.cached_property
    def _origin(self) -> origins.Sketch:
        return origins.sketch_of(self.data)

    def _tensors(self) -> list[Tensor]:
        return [self.steps, self.status, *tensors_of(self.state)]

    def _holding(self, tensors: Sequence[Tensor]) -> Self:
        other = copy.copy(self)
        other.steps, other.status, *fields = tensors
        other.state = with_tensors(self.state, iter(fields))
        return other

    def _recorded(self, step: Stepper) -> Callable[[], None]:
        def after(tensors: Sequence[Tensor]) -> list[Tensor]:
            run = self._holding(tensors)
            run._take(step, may_converge=self.tol > 0)
            return run._tensors()

        if any(tensor.requires_grad for tensor in self._tensors()):
            raise ValueError("A CUDA graph keeps no gradients; solve under torch.no_grad().")
        buffers, replay = cuda_graphs.record(after, self._tensors())
        vars(self).update(vars(self._holding(buffers)))
        return replay

    def _leap(self, most: int) -> int:
        """Let the kernel take up to `most` steps, and tell how many it took."""
        if not most or self._leaper is None:
            return 0
        tol = self.tol or -math.inf
        leap = self._leaper(self.state, most, tol)
        if self.status.dim() == 0:
            self._settle_one(leap.state, int(leap.steps), leap.change <= tol)
            return int(leap.steps)
        running = self._has(Status.RUNNING)
        self.state = select(running, leap.state, self.state)
        self.steps = self.steps + running * leap.steps
        self._mark(running & (leap.change <= tol), Status.CONVERGED)
        return int((running * leap.steps).max())

    def _take_shortcut(self) -> None:
        hastened = type(self.layer).shortcut(self.layer, self.state, self.data)
        if hastened is self.state:
            return
        hastened = select(self._has(Status.RUNNING), hastened, self.state)
        if self._replay is None:
            self.state = hastened
            return
        for buffer, value in zip(tensors_of(self.state), tensors_of(hastened), strict=True):
            buffer.copy_(value)

    def _has(self, status: Status) -> Tensor:
        return self.status == status.value

    def _mark(self, members: Tensor, status: Status) -> None:
        self.status = self.status.masked_fill(members, status.value)

    def _proposal(self, step: Stepper) -> tuple[Any, Tensor]:
        """The next state, and its change."""
        if self._compiled is not None and self._is_settled:
            return self._compiled(self.state, self.data)
        writes = _writes_to(self.state.mean)
        proposed = step(self.state, self.data)
        name = f"{type(self.layer).__name__}.forward"
        require_state(proposed, name)
        if _writes_to(self.state.mean) != writes:  # the run would seem to have stopped moving
            raise ValueError(
                f"{name} changed the estimate in place. Return a new one: x + step, not x += step."
            )
        self._is_settled = True
        with torch.no_grad():
            return proposed, self.layer.change(self.state, proposed, self.data)

    def _take(self, step: Stepper, may_converge: bool) -> None:
        proposed, change = self._proposal(step)
        is_single = change.dim() == 0 and may_ask(change) and self._is_running()
        if is_single and math.isfinite(moved := change.item()):
            self._settle_one(proposed, 1, may_converge and moved <= self.tol)
            return
        running = self._has(Status.RUNNING)
        moving = running & change.isfinite()
        self.state = select(moving, proposed, self.state)
        self.steps = self.steps + running
        self._mark(running & ~moving, Status.DIVERGED)
        if may_converge:
            self._mark(moving & (change <= self.tol), Status.CONVERGED)

    def _settle_one(self, state: Any, steps: int, has_converged: bool) -> None:
        """For a single instance, in a fraction of the time that masks take."""
        self.state, self.steps = state, self.steps.new_full((), int(self.steps) + steps)
        if has_converged:
            self.status = torch.full_like(self.status, Status.CONVERGED.value)

    def _is_running(self) -> bool:
        if self.status.dim() == 0:
            return self.status.item() == Status.RUNNING.value
        return bool(self._has(Status.RUNNING).any())

    @torch.no_grad()
    def _conclude(self) -> None:
        self._mark(self._has(Status.RUNNING), Status.MAX_STEPS)
        # With tol = 0 the caller asked for this many steps, and a passing misfit is no news.
        judged = ~self._has(Status.MAX_STEPS) | (self.tol > 0)
        if judged.is_meta or not judged.any():
            return
        try:
            doubts = self.layer.doubts(self.state, self.data)
        except MemoryError as error:  # and what is not checked is not vouched for
            self._mark(self._has(Status.CONVERGED), Status.OUT_OF_MEMORY)
            doubts, self._shortage = {}, str(error)
        reasons = [self._shortage] if self._shortage else []
        for reason, members in doubts.items():
            members = torch.as_tensor(members, device=judged.device)
            self._mark(members & self._has(Status.CONVERGED), Status.UNRELIABLE)
            if (members & judged).any():
                reasons.append(reason)

        self.doubts = tuple(reasons)
        failed = self.status[judged & ~self._has(Status.CONVERGED)].tolist()
        if failed and not self.is_quiet:
            counts = collections.Counter(Status(code).name for code in failed)
            share = f" for {{}} of {self.status.numel()} instances" if self.status.dim() else ""
            outcome = " and ".join(name + share.format(count) for name, count in counts.items())
            advice = " ".join(reasons) or "Try more damping, or a larger max_steps or tol."
            message = f"{type(self.layer).__name__} ended with status {outcome}. {advice}"
            warnings.warn(message, ConvergenceWarning, stacklevel=5)


def _writes_to(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version

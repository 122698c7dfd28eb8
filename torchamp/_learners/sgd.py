"""Gradient descent for a batch of students, each with its own settings and its own fate."""

import math
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from torchamp._core.arguments import as_count, as_number, constant
from torchamp._core.random import Stream, generator
from torchamp._core.tensors import as_tensor, require_entries
from torchamp._core.units import per_member
from torchamp._engine.loop import ConvergenceWarning
from torchamp._engine.result import Status, Training, statuses

_REPORTS = 100
_FADING = 0.7  # the share of the run over which an early penalty falls to zero, as a square
# A student has diverged once a weight is this many times the teacher's typical one,
_LARGEST_WEIGHT = 1e6
# or if it ends with this many times the loss that it began with, and that a blind guess has.
_WORST_LOSS = 10.0


def train_student(
    student: Any,
    inputs: Any,
    labels: Tensor,
    *,
    loss: Any,
    lr: Any,
    weight_decay: Any,
    early_decay: Any,
    l1: Any,
    early_l1: Any,
    push: Any,
    epochs: int,
    batch_size: int | None,
    shuffle: bool,
    anneal: bool,
    optimizer: Callable[..., torch.optim.Optimizer],
    seed: int,
    monitor: Callable[[Training], object] | None,
) -> Training:
    """The loop of `Student.fit`, which explains the arguments."""
    weight, m = student.weight, labels.shape[-1]

    def setting(name: str, value: Any, interval: str = "[0, inf)") -> Tensor:
        return per_member(per_student(name, value, interval, student.batch).to(weight), weight)

    rate, decay = setting("lr", lr, "(0, inf)"), setting("weight_decay", weight_decay)
    is_sparse = any(as_tensor("l1", value).any() for value in (l1, early_l1))
    is_pushed, levels = bool(as_tensor("push", push).any()), student._levels
    early_decay, early_l1 = setting("early_decay", early_decay), setting("early_l1", early_l1)
    l1, push = setting("l1", l1), setting("push", push)
    is_clipped = bool(levels) and student.relaxation == "clip"
    if is_pushed and not is_clipped:
        raise ValueError("push is for discrete weights, in a Student with relaxation='clip'.")
    size = m if batch_size is None else min(as_count("batch_size", batch_size), m)
    if size < m:
        require_entries(inputs, "Unless batch_size=None, a student")
    steps = as_count("epochs", epochs) * math.ceil(m / size)
    stepper = _with_unit_rate(optimizer, weight)
    largest = _LARGEST_WEIGHT * max(student.model.prior.second_moment().item() ** 0.5, 1)
    alive = torch.ones(student.batch, dtype=torch.bool, device=weight.device)

    @torch.no_grad()
    def whole_loss() -> Tensor:
        return student._losses(inputs, labels, loss).mean(-1)

    def progress(step: int, value: Tensor, status: Status) -> Training:
        codes = torch.where(alive, status.value, Status.DIVERGED.value)
        value = value.nan_to_num(math.inf, math.inf)
        return Training(module=student, steps=step, loss=value, status=statuses(codes))

    first, recent = whole_loss(), []
    if monitor is not None:
        monitor(progress(0, first, Status.RUNNING))
    batches = _batches(inputs, labels.detach(), size, epochs, shuffle, as_count("seed", seed, 0))
    for step, (F, y) in enumerate(batches, 1):
        with torch.enable_grad():
            losses = student._losses(F, y, loss)
            (gradient,) = torch.autograd.grad(losses.sum(), weight)
        with torch.no_grad():
            share = y.shape[-1] / m  # of the penalties, which are counted once in an epoch
            fading = max(1 - step / (_FADING * steps), 0) ** 2
            penalty = torch.add(decay, early_decay, alpha=fading)
            weight.grad = torch.addcmul(gradient, penalty, weight, value=share)
            if is_pushed:
                weight.grad.addcmul_(
                    push, _from_halfway(weight, levels), value=-share * step / steps
                )
            before = weight.clone()
            stepper.step()
            # An optimiser has one rate, so each student scales the step that it took with rate 1.
            pace = 0.5 + 0.5 * math.cos(math.pi * (step - 1) / steps) if anneal else 1.0
            after = torch.lerp(before, weight, pace * rate)
            if is_sparse:
                threshold = (pace * share) * rate * torch.add(l1, early_l1, alpha=fading)
                after = after - after.clamp(-threshold, threshold)
            if is_clipped:
                after = after.clamp(levels[0], levels[-1])
            alive = alive & (after.abs().flatten(len(student.batch)).amax(-1) < largest)
            weight.copy_(torch.where(per_member(alive, weight), after, before))
        if monitor is not None:
            recent.append(losses.detach().mean(-1))
            if step < steps and step * _REPORTS // steps > (step - 1) * _REPORTS // steps:
                monitor(progress(step, torch.stack(recent).mean(0), Status.RUNNING))
                recent.clear()

    weight.grad, last = None, whole_loss()
    alive = alive & (last <= _WORST_LOSS * torch.maximum(first.abs(), labels.square().mean(-1)))
    if failed := int((~alive).sum()):
        count = f" for {failed} of {alive.numel()} students" if student.batch else ""
        message = f"Training ended with status DIVERGED{count}. Lower lr or batch_size."
        warnings.warn(message, ConvergenceWarning, stacklevel=3)
    outcome = progress(steps, last, Status.MAX_STEPS)
    if monitor is not None:
        monitor(outcome)
    return outcome


def _batches(
    F: Any, y: Tensor, size: int, epochs: int, shuffle: bool, seed: int
) -> Iterator[tuple[Tensor, Tensor]]:
    m, source = y.shape[-1], generator(seed, Stream.TRAINING)
    F = F.detach() if isinstance(F, Tensor) else F
    for epoch in range(epochs):
        if size == m:
            yield F, y
        elif epoch == 0:
            yield from zip(F.split(size, -2), y.split(size, -1), strict=True)
        elif not shuffle:
            # Shifting all the cuts keeps the number of batches, and their sizes within 50%.
            count, half = math.ceil(m / size), size // 2
            shift = int(torch.randint(-half, half + 1, (), generator=source, device="cpu"))
            inner = [m * index // count + shift * m // (size * count) for index in range(1, count)]
            cuts = [0, *inner, m]
            for index in torch.randperm(count, generator=source, device="cpu").tolist():
                rows = slice(cuts[index], cuts[index + 1])
                yield F[..., rows, :], y[..., rows]
        else:
            for some in torch.randperm(m, generator=source, device="cpu").to(F.device).split(size):
                yield F.index_select(-2, some), y.index_select(-1, some)


def per_student(name: str, value: Any, interval: str, batch: tuple[int, ...]) -> Tensor:
    """Check a setting, and give it an entry for each student of the batch."""
    values = as_tensor(name, value).detach()
    for entry in values.unique():
        as_number(name, entry, interval)
    try:
        return values.expand(batch)
    except RuntimeError:
        raise ValueError(
            f"{name} has shape {tuple(values.shape)}, which does not broadcast to the students' "
            f"batch={batch}. Build the student with one member for each setting."
        ) from None


def _from_halfway(weight: Tensor, levels: tuple[float, ...]) -> Tensor:
    """The distance from the nearest point that lies halfway between two levels."""
    if len(levels) == 2:
        return weight - sum(levels) / 2
    values = constant(levels, weight)
    return weight - ((values[1:] + values[:-1]) / 2)[torch.bucketize(weight, values[1:-1])]


def _with_unit_rate(
    optimizer: Callable[..., torch.optim.Optimizer], weight: Tensor
) -> torch.optim.Optimizer:
    built = optimizer([weight], lr=1.0) if callable(optimizer) else None
    if not isinstance(built, torch.optim.Optimizer) or isinstance(built, torch.optim.LBFGS):
        raise TypeError(
            "optimizer must be a class that treats each entry alone, such as torch.optim.Adam; "
            f"got {optimizer!r}. For any other, write a loop around student.loss(data)."
        )
    return built

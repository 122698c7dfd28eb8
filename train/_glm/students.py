"""A student of the teacher's shape, tuned and trained, and an ensemble of such students."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

import theory
import torchamp as ta
from torchamp import channels
from torchamp.samplers import Ensemble
from train._glm.family import CLASSES
from train._glm.instances import Instances, Stopwatch, thinned
from train._glm.recipes import OPTIMIZERS
from train._sweeps.search import Grid, Setting
from train._sweeps.table import Row, as_network, errors_of, measured_row

ENSEMBLE_SIZE = 5
# For weights of unit size: how sharply a student's own fields may decide its labels.
_READOUT_GAINS = (1.5, 2.5, 4.0, 6.5, 12.0, 50.0)
_SPARE_DRAWS = 16  # torch draws the last 16 entries of a tensor anew, so they depend on its size
_SCALE_FREE = channels.Sign | channels.Logistic | channels.Committee | channels.Parity


def grid(on: Instances) -> Grid:
    trial, products = functools.partial(_trial, on), 2 * on.learners.student_k
    return Grid("sgd", on.recipe.axes, trial, on.learners.epochs, products, on.recipe.halves)


def fit(on: Instances, best: Row) -> Iterator[Row]:
    """The rows of "sgd", "ensemble" or both. The student of "sgd" is the ensemble's first."""
    sizes = {name: ENSEMBLE_SIZE if name == "ensemble" else 1 for name in on.names}
    settings = [{name: best[name] for name in on.recipe.axes}] * max(sizes.values())
    students = _new(on, settings, alike=False)
    starts = students.weight[0].detach().clone()
    with on.monitor(run="sgd" if "sgd" in sizes else "ensemble") as monitor, Stopwatch() as watch:

        def show_first(progress: ta.Training) -> None:
            own = {"loss": progress.loss[0], "status": progress.status[0]}
            if monitor is not None:
                monitor(dataclasses.replace(progress, module=students.member(0), **own))

        training = _train(on, students, settings, best["epochs"], watch.aside(thinned(show_first)))

    for name, size in sizes.items():
        members = students.estimate.detach()[:size]
        voters = _voters(on, members, _readout_gain(on, members))
        cost = on.cost(2 * best["epochs"] * students.k * size, watch.seconds * size / len(settings))
        for index in range(len(on.seeds)):
            status = max(training.status[:size, index], key=lambda status: status.value)
            own = voters and dataclasses.replace(voters, members=voters.members[:, index])
            row = on.row(index, status, own if size > 1 else students.member(0).member(index))
            if size == 1 and status is not ta.Status.DIVERGED:
                if own is not None and own.gain is not None:
                    averaged = measured_row(on.model, own, on.teachers[index], row["seed"], status)
                    row |= {error: averaged[error] for error in ("label_mse", "misclassification")}
                yield from _saad_solla(on, starts[index], index, settings[0])
            yield row | cost | {"method": name, "steps": training.steps}


def _new(on: Instances, settings: list[Setting], alike: bool) -> ta.Student:
    """A seed's start does not depend on the other seeds. If `alike`, all settings share it."""
    build = functools.partial(
        ta.Student, on.model, on.settings.n, k=on.learners.student_k, **on.recipe.student
    )
    gains: Any = {"gain": _column(settings, "gain")} if "gain" in on.recipe.axes else {}
    students = build(batch=(len(settings), len(on.seeds)), **gains)
    for member in range(1 if alike else len(settings)):
        drawn = build(batch=on.seeds[-1] + 1 + _SPARE_DRAWS, seed=member)
        students.weight.data[slice(None) if alike else member] = drawn.weight.data[on.seeds]
    return students.to(on.data.y)


def _train(
    on: Instances,
    students: ta.Student,
    settings: list[Setting],
    epochs: int,
    monitor: Callable[[ta.Training], object] | None = None,
) -> ta.Training:
    columns: Any = {name: _column(settings, name) for name in on.recipe.axes if name != "gain"}
    return students.fit(
        on.data,
        loss=on.recipe.loss,
        epochs=epochs,
        batch_size=on.recipe.batch_size,
        shuffle=not on.recipe.halves,
        anneal=not on.learners.is_online,
        optimizer=OPTIMIZERS[on.learners.optimizer],
        monitor=monitor,
        **columns,
    )


def _trial(on: Instances, settings: list[Setting], epochs: int) -> np.ndarray:
    students, channel = _new(on, settings, alike=True), on.model.channel
    status = _train(on, students, settings, epochs).status
    errors = on.validation_errors(students)
    # With two labels, or one unit for each, averaging leaves the likeliest label as it is.
    if _averages(on) and len(channel.labels or ()) > 2 and not isinstance(channel, CLASSES):
        for gain in _READOUT_GAINS[1:4]:
            softer = on.validation_errors(_voters(on, students.estimate.detach()[None], gain))
            is_better = softer.mean(-1, keepdims=True) < errors.mean(-1, keepdims=True)
            errors = np.where(is_better, softer, errors)
    return np.where(status == ta.Status.DIVERGED, np.inf, errors)


def _averages(on: Instances) -> bool:
    """Whether a student's labels are averaged over noisy units. Online, its theory has none."""
    has_teachers_shape = on.learners.student_k == on.model.unit_count
    return on.model.has_classes and has_teachers_shape and not on.learners.is_online


def _voters(on: Instances, members: Tensor, gain: float | None) -> Ensemble | None:
    model, power = on.model, on.model.prior.second_moment().item()
    if on.learners.student_k != model.unit_count:
        return None
    if isinstance(model.channel, _SCALE_FREE) and not isinstance(model.prior, ta.priors.Discrete):
        axis = -1 if model.unit_count == 1 else -2  # each unit takes the teacher's norm
        norm = (power * members.shape[axis]) ** 0.5
        members = norm * torch.nn.functional.normalize(members, dim=axis)
    if isinstance(model.channel, channels.Logistic):  # the gain is to stand for its own as well
        model = ta.GLM(model.prior, channels.Sign())
    return Ensemble(model, members, gain and gain / power**0.5)


def _readout_gain(on: Instances, members: Tensor) -> float | None:
    """The one with the fewest mistakes on validation data; the squared error breaks ties."""

    def error(gain: float) -> tuple[float, float]:
        found: Any = on.validated(_voters(on, members, gain))
        return round(found.misclassification.mean().item(), 3), found.label_mse.mean().item()

    return min(_READOUT_GAINS, key=error) if _averages(on) else None


def _saad_solla(on: Instances, start: Tensor, index: int, setting: Setting) -> Iterator[Row]:
    """The prediction for one run of online SGD in an erf committee, from that run's own start."""
    is_erf = getattr(on.model.channel, "activation", None) == "erf" and not on.model.inputs
    is_online_sgd = on.learners.is_online and on.learners.optimizer == "sgd"
    if is_erf and is_online_sgd and not isinstance(on.model.prior, ta.priors.Discrete):
        w, x = (t.double().reshape(len(t), -1) / len(t) ** 0.5 for t in (start, on.teachers[index]))
        given: Any = {"overlap": w.T @ x, "self_overlap": w.T @ w, "teacher_overlap": x.T @ x}
        line = errors_of(theory.saad_solla(on.model, on.alpha, **setting | given))
        yield {"method": "sgd_theory", "seed": on.seeds[index]} | setting | line | as_network(line)


def _column(settings: list[Setting], name: str) -> np.ndarray:
    return np.array([[setting[name]] for setting in settings])

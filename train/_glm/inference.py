"""The methods that know the model: AMP, unrolled AMP, and the samplers."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import torch

import torchamp as ta
from train._glm.family import GLMFamily
from train._glm.instances import Instances, Stopwatch, thinned
from train._sweeps.table import Row

# The unrolled net trains on small problems, with about this many samples in each update.
_UNROLLED_N, _UNROLLED_SAMPLES = 200, 3_000
_UNROLLED_STEPS = 5  # AMP that knows the model is already the best at each depth, as N grows
_LANGEVIN_STEPS, _SWEEPS = 4, 2  # for each of SGD's epochs
_CHAINS, _SAMPLES = 2, 16  # the samples of all the chains together


def amp(on: Instances, setting: Row) -> Iterator[Row]:
    solver, limits = GLMFamily(on.model).solver(on.settings.damping), on.settings
    with on.monitor() as monitor, Stopwatch() as watch:
        shown = watch.aside(thinned(monitor))
        result = ta.solve(
            solver, on.data, max_steps=limits.max_steps, tol=limits.tol, monitor=shown
        )
    return _result_rows(on, result, watch)


def unrolled(on: Instances, setting: Row) -> Iterator[Row]:
    layer, depth = GLMFamily(on.model).layer(on.settings.damping), on.learners.depth
    steps = on.learners.unrolled_steps or _UNROLLED_STEPS
    # Beyond two units the score is a sum over many nodes, which autograd would store.
    is_heavy = on.model.unit_count > (2 if on.model.has_classes else 1)
    net = ta.Unrolled(layer, depth, checkpoint=is_heavy).to(on.data.y)
    n = max(min(_UNROLLED_N, on.settings.n), round(1 / on.alpha))
    n = n if on.model.has_white_inputs else on.settings.n
    batch = max(round(_UNROLLED_SAMPLES / (on.alpha * max(n, _UNROLLED_N))), 1)
    with on.monitor() as monitor, Stopwatch() as training:

        def show_ends(progress: ta.Training) -> None:  # each costs a run on the full data
            if monitor is not None and progress.steps in (0, steps):
                monitor(progress)

        net.fit(on.model, n, on.alpha, steps=steps, batch=batch, monitor=training.aside(show_ends))
    with torch.no_grad(), Stopwatch() as watch:
        result = net.result(on.data)
    # Four products in each layer, with the backward pass; counted by their share of F's entries.
    products = 4 * depth * on.model.unit_count * steps * batch * (n / on.settings.n) ** 2
    cost = {"tuning_products": products, "tuning_seconds": training.seconds}
    return (row | cost for row in _result_rows(on, result, watch))


def langevin(on: Instances, setting: Row) -> Iterator[Row]:
    steps = _LANGEVIN_STEPS * on.learners.epochs
    options = {"steps": steps, "chains": _CHAINS, "samples": _SAMPLES // _CHAINS}
    return _sampler_rows(on, ta.samplers.langevin, options, steps, 2 * _CHAINS * steps)


def annealing(on: Instances, setting: Row) -> Iterator[Row]:
    sweeps = _SWEEPS * on.learners.epochs
    options = {"sweeps": sweeps, "samples": _SAMPLES, "tests_mixing": False}
    return _sampler_rows(on, ta.samplers.anneal, options, sweeps, sweeps)


def _result_rows(on: Instances, result: ta.Result, watch: Stopwatch) -> Iterator[Row]:
    batched = {key: getattr(result, key) for key in ("mean", "variance", "field_variance", "steps")}
    for index, status in enumerate(result.status):
        own = {key: values[index] for key, values in batched.items() if values is not None}
        row, steps = on.row(index, status, dataclasses.replace(result, **own)), int(own["steps"])
        yield row | {"steps": steps} | on.cost(2 * steps * on.model.unit_count, watch.seconds)


def _sampler_rows(
    on: Instances, sample: Callable[..., Any], options: dict[str, int], steps: int, products: int
) -> Iterator[Row]:
    try:
        with on.monitor() as monitor, Stopwatch() as watch:
            shown = watch.aside(monitor and monitor.log)
            found = sample(on.model, on.data, monitor=shown, **options)
    except ArithmeticError:
        yield from (on.row(index, ta.Status.DIVERGED) for index in range(len(on.seeds)))
        return
    cost = on.cost(products * on.model.unit_count, watch.seconds)
    for index in range(len(on.seeds)):
        one = dataclasses.replace(found, members=found.members[:, index])
        yield on.row(index, ta.Status.MAX_STEPS, one) | {"steps": steps} | cost

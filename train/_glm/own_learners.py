"""A user's learner: a function from one instance's data to a predictor."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch

import torchamp as ta
from train._glm.instances import Instances, Stopwatch
from train._sweeps.table import FAILED, Row


def fit(learner: Callable[..., Any], on: Instances, setting: Row) -> Iterator[Row]:
    for index, seed in enumerate(on.seeds):
        try:
            yield _one_run(learner, on, index)
        except Exception as error:  # whatever it is, the other runs go on
            yield {"seed": seed, "status": FAILED, "note": f"{type(error).__name__}: {error}"}


def _one_run(learner: Callable[..., Any], on: Instances, index: int) -> Row:
    # Copies, so that a learner that writes into its data spoils nothing.
    F = torch.as_tensor(on.data.F, device=on.data.y.device)
    data = ta.GLMData(F[index].clone(), on.data.y[index].clone())
    with torch.random.fork_rng(devices=[data.y.device] if data.y.is_cuda else []):
        torch.manual_seed(on.seeds[index])
        with on.monitor(index) as monitor:
            watch = Stopwatch()
            options = {"log": watch.aside(monitor and monitor.log)} if _takes_log(learner) else {}
            with torch.enable_grad(), watch:
                predictor = learner(data, **options)
            if monitor is not None and not options and predictor is not None:
                monitor.log(0, predictor)
        status = predictor.status if isinstance(predictor, ta.Result) else ta.Status.MAX_STEPS
        row = on.row(index, status, predictor)
    products = getattr(predictor, "products", None)
    return row | {"seconds": watch.seconds, "products": products and float(products)}


def _takes_log(learner: Callable[..., Any]) -> bool:
    try:
        return "log" in inspect.signature(learner).parameters
    except ValueError:  # a function from C may have no signature
        return False

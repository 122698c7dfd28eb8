"""A learning curve: theory and AMP runs at each alpha."""

import contextlib
import dataclasses
import math
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from tqdm import tqdm

import theory
import torchamp as ta
from theory._results import THRESHOLD_NAMES
from torchamp._monitor import overlap_means
from torchamp._random import Stream, generator

ERRORS = ("mse", "label_mse", "misclassification")
THEORIES = {"bayes": theory.bayes_optimal, "state_evolution": theory.amp_limit}

_COLUMNS = [
    "method",
    "alpha",
    "seed",
    *ERRORS,
    "overlap",
    "overlap_off_diagonal",
    "variance",
    "steps",
    "status",
]
_TEST_SAMPLES = 50_000


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    n: int
    alphas: tuple[float, ...]
    seeds: int
    device: str
    dtype: str
    damping: float | None
    max_steps: int
    tol: float | None


def thresholds_if_any(model: ta.GLM) -> theory.Thresholds | None:
    try:
        return theory.thresholds(model)
    except NotImplementedError:
        if model.channel.k == 1:
            raise
        return None


def default_effort(model: ta.GLM) -> dict[str, Any]:
    """Less where a step costs more."""
    k = model.channel.k
    if k == 1:
        return {"n": 2000, "seeds": 5, "max_steps": 1000, "tol": None}
    if k == 2:
        return {"n": 1000, "seeds": 5, "max_steps": 300, "tol": 1e-4}
    return {"n": 400 if k == 3 else 200, "seeds": 3, "max_steps": 120, "tol": 1e-3}


def default_alphas(model: ta.GLM) -> tuple[float, ...]:
    """About ten round values that reach well past the last transition."""
    found = thresholds_if_any(model)
    values = [getattr(found, name, None) for name in THRESHOLD_NAMES]
    last = max((value for value in values if value), default=3.0)
    if found is not None and found.instability and not found.algorithmic:
        last *= 2  # a smooth transition takes longer to show
    scale = 10 ** math.floor(math.log10(0.135 * last))
    step = scale * min((1, 2, 2.5, 5, 10), key=lambda s: abs(math.log(s * scale / (0.135 * last))))
    return tuple(round(step * i, 10) for i in range(1, math.ceil(1.33 * last / step) + 1))


def run_curve(model: ta.GLM, settings: Settings, logdir: Path) -> pd.DataFrame:
    """One row for each method, alpha and seed. The first seed's steps go to TensorBoard."""
    rows = [*_theory_rows(model, settings.alphas)]
    runs = _amp_rows(model, settings, logdir)
    rows += tqdm(runs, total=settings.seeds * len(settings.alphas), desc="AMP", unit="run")
    table = pd.DataFrame(rows, columns=_COLUMNS)
    return table.astype(
        {
            "seed": "Int64",
            "steps": "Int64",
            "misclassification": float,
            "overlap_off_diagonal": float,
        }
    )


def _theory_rows(model: ta.GLM, alphas: Sequence[float]) -> Iterator[dict[str, Any]]:
    for method, predict in THEORIES.items():
        prediction = predict(model, alphas)
        errors = {name: getattr(prediction, name) for name in ERRORS}
        for index, alpha in enumerate(alphas):
            row = {name: values[index] for name, values in errors.items() if values is not None}
            yield {
                "method": method,
                "alpha": alpha,
                **row,
                **overlap_means(prediction.overlap[index]),
            }


def _amp_rows(model: ta.GLM, settings: Settings, logdir: Path) -> Iterator[dict[str, Any]]:
    layer = ta.GAMP(model, damping=settings.damping)
    predicted_steps = min(100 if model.channel.k == 1 else 20, settings.max_steps)
    for seed in range(settings.seeds):
        # Drawing F costs as much as many steps, so each alpha takes the first rows of one draw.
        teacher, whole = model.sample(
            settings.n,
            max(settings.alphas),
            seed,
            device=settings.device,
            dtype=getattr(torch, settings.dtype),
        )
        for alpha in settings.alphas:
            m = round(alpha * settings.n)
            with warnings.catch_warnings(), contextlib.ExitStack() as stack:
                warnings.simplefilter("ignore", ta.ConvergenceWarning)  # the status is reported
                monitor = None
                if seed == 0:
                    prediction = theory.state_evolution(model, alpha, predicted_steps)
                    monitor = ta.Monitor(logdir, teacher, prediction, name=f"alpha={alpha:g}")
                    stack.enter_context(monitor)
                data = ta.GLMData(whole.F[:m], whole.y[:m])
                result = ta.solve(
                    layer, data, max_steps=settings.max_steps, tol=settings.tol, monitor=monitor
                )
            yield {"method": "amp", "alpha": alpha, "seed": seed, **_measure(result, teacher, seed)}
        del whole, data  # before the next draw, or two matrices are in memory at once


def _measure(result: ta.Result, teacher: Tensor, seed: int) -> dict[str, Any]:
    model, units = result.model, result.model._units
    row = {"steps": result.steps, "status": result.status.name}
    if result.status is ta.Status.DIVERGED:
        return row
    return row | {
        "mse": ta.metrics.mse(model, result.mean, teacher).item(),
        **overlap_means(ta.metrics.overlap(model, result.mean, teacher).cpu().numpy()),
        "variance": units.size(units.average(result.variance)).item(),
        **_label_errors(result, teacher, seed),
    }


def _label_errors(result: ta.Result, teacher: Tensor, seed: int) -> dict[str, float]:
    """On fresh inputs. Only their projections on the teacher and the estimate need be drawn."""
    model, units, channel = result.model, result.model._units, result.model.channel
    both = torch.cat([units.columns(teacher), units.columns(result.mean)], -1).double().cpu()
    mixing = torch.linalg.qr(both, mode="r").R / math.sqrt(len(both))
    source = generator(seed, Stream.TEST)
    fields = torch.randn(_TEST_SAMPLES, len(mixing), generator=source, dtype=both.dtype) @ mixing
    z, omega = (units.vectors(half) for half in fields.chunk(2, -1))
    y, V = channel.sample(z, source), model._off_zero(units.average(result.variance).double().cpu())
    if channel.labels is None:
        return {"label_mse": (y - channel._label_moments(omega, V)[0]).square().mean().item()}
    labels, probs = (
        torch.tensor(channel.labels, dtype=y.dtype),
        channel._label_probabilities(omega, V),
    )
    return {
        "label_mse": (y - probs @ labels).square().mean().item(),
        "misclassification": (y != labels[probs.argmax(-1)]).double().mean().item(),
    }


def summarise(table: pd.DataFrame, error: str) -> pd.DataFrame:
    """For each alpha: both theories, AMP's mean and standard error, and how many runs converged."""
    runs = table[table.method == "amp"].groupby("alpha")
    summary = {name: table[table.method == name].set_index("alpha")[error] for name in THEORIES}
    return pd.DataFrame(
        {
            **summary,
            "amp": runs[error].mean(),
            "amp_error": runs[error].sem(),
            "converged": runs.status.agg(lambda status: np.sum(status == "CONVERGED")),
            "runs": runs.size(),
        }
    )


def shown_errors(model: ta.GLM) -> tuple[str, str]:
    """The error on the weights, and the more telling of those on labels."""
    return "mse", "label_mse" if model.channel.labels is None else "misclassification"

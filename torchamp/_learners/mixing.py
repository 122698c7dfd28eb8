"""Whether Markov chains have forgotten where they started."""

import warnings
from typing import Any

import torch
from torch import Tensor

from torchamp._engine.loop import ConvergenceWarning
from torchamp._engine.result import Status, statuses
from torchamp._glm.model import GLM

# The most that all samples together may vary, over what half a chain does. It is R-hat squared.
_MOST_RATIO = 1.2**2


def has_mixed(model: GLM, samples: Tensor) -> Tensor:
    """Gelman and Rubin's test on split chains, over all weights together, (*batch,).

    `samples` has the shape (samples, chains, *batch, N), or with K units (..., N, K).
    """
    units, half = model._units, len(samples) // 2
    aligned = model.align(samples, samples[-1, -1].expand_as(samples))
    halves = torch.cat([aligned[:half], aligned[-half:]], 1)
    if half < 2:
        return torch.zeros_like(units.mean_square(samples[0, 0]), dtype=torch.bool)
    within = units.mean_square(halves.std(0)).mean(0)
    overall = units.mean_square(halves.flatten(0, 1).std(0))
    return overall <= _MOST_RATIO * within


def status_of(is_mixed: Tensor, remedy: str | None) -> Any:
    """It warns if there is a `remedy` to name."""
    if remedy and not is_mixed.all():
        message = (
            f"The chains have not mixed, so the samples' spread is not the posterior's. {remedy}"
        )
        warnings.warn(message, ConvergenceWarning, stacklevel=4)
    return statuses(torch.where(is_mixed, Status.CONVERGED.value, Status.MAX_STEPS.value))

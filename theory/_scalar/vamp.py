"""State evolution for VAMP, on a matrix with given singular values and random singular vectors."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from theory._core.arguments import as_array, float64
from theory._core.channel_side import ChannelSide
from theory._core.label_averages import LabelAverages
from theory._core.prior_side import PriorSide
from theory._core.results import Prediction
from torchamp._glm.spectrum import transfer

_TINY = 1e-100  # stands for a variance of zero


def vamp_steps(
    prior: PriorSide,
    channel: ChannelSide,
    linear: Callable[[float, float], Sequence[float]],
    spread: float,
    V: float,
) -> Iterator[tuple[Sequence[float], float]]:
    """For each step, the linear step's output, and the prior's new message.

    The prior's message has the variance `spread`, and the channel's the variance `noise`.
    `linear(spread, noise)` starts with the precision A for the prior and the V for the channel::

        noise = 1 / E g^2(V) - V,      1 / spread = 1 / mse(A) - A
    """
    while True:
        log_fisher = channel(np.array(max(channel.rho - V, _TINY)), np.log(V)).log_fisher
        noise = max(float(np.exp(-log_fisher)) - V, _TINY)
        passed = linear(spread, noise)
        mse = max(float(np.exp(prior(np.array(passed[0])).log_mse)), _TINY)
        spread = mse / max(1 - passed[0] * mse, mse / prior.variance)
        V = max(linear(spread, noise)[1], _TINY)
        yield passed, spread


def vamp_evolution(
    prior: PriorSide,
    averages: LabelAverages,
    alpha: float,
    steps: int,
    first_overlap: float,
    singular_values: Any,
) -> Prediction:
    values = as_array("singular_values", singular_values)
    if values.ndim != 1 or values.min(initial=0) < 0 or not values.any() or alpha == 0:
        raise ValueError(
            "singular_values must list the min(M, N) singular values of F, or a sample of them, "
            "not all zero; and alpha must be positive."
        )
    eigenvalues = torch.from_numpy(values).square()
    weights = torch.full_like(eigenvalues, 1 / len(values))
    scale = min(1, 1 / alpha) * eigenvalues.mean().item()  # N times the variance of the entries
    channel = ChannelSide(averages, scale * prior.rho)

    def linear(spread: float, noise: float) -> list[float]:
        pair = float64([spread, noise])
        return [x.item() for x in transfer(eigenvalues, weights, (alpha, 1), *pair)[:2]]

    spread = max(prior.rho - first_overlap, _TINY)
    path = itertools.islice(vamp_steps(prior, channel, linear, spread, scale * spread), steps)
    overlaps, log_errors, _ = prior(np.array([A for (A, _), _ in path]))
    errors = np.exp(log_errors)
    label_mse, wrong = channel.averages.label_errors(scale * overlaps, scale * errors)
    return Prediction(
        alpha=np.full(steps, alpha),
        overlap=overlaps,
        mse=errors,
        free_entropy=None,
        label_mse=label_mse,
        misclassification=wrong,
    )

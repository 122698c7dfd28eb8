"""Telling a spiked Wigner matrix with Rademacher weights from pure noise."""

import dataclasses
from typing import Any

import numpy as np
from scipy import special

from theory._core.arguments import as_array_in
from theory._core.results import shaped


@dataclasses.dataclass(frozen=True, kw_only=True)
class Detection:
    """The law of the log-likelihood ratio of a spike against pure noise.

    Attributes:
        mean, variance: it is N(mean, variance) with a spike, and N(-mean, variance) without.
        error: the least sum of the chances of a false alarm and of a miss.
    """

    mean: Any
    variance: Any
    error: Any


def detection(noise: Any) -> Detection:
    """How well the best test tells a spiked Wigner matrix, with weights -1 and 1, from pure noise.

    With s = 1 / noise, the log-likelihood ratio and the test's error are given by::

        mean = -(ln(1 - s) + s) / 4,      variance = 2 mean,      error = erfc(sqrt(mean) / 2)

    Args:
        noise: a number or an array. From 1 down, the mean is infinite and the test never errs.

    Returns:
        A `Detection`, whose fields have the shape of `noise`.

    References:
        El Alaoui, Krzakala and Jordan, arXiv:1806.09588.

    >>> round(detection(2.0).error, 4), detection(0.9).error
    (0.8765, 0.0)
    """
    noises = as_array_in("noise", noise, "(0, inf)", "It is a variance.")
    snr = np.minimum(1 / noises.ravel(), 1)
    with np.errstate(divide="ignore"):
        mean = -(np.log1p(-snr) + snr) / 4
    fields = {"mean": mean, "variance": 2 * mean, "error": special.erfc(np.sqrt(mean) / 2)}
    return Detection(**shaped(fields, noises.shape))

"""Codes with heavy tails, for a few known atoms: each code is normal at one of several levels.

With one level, a loud source beside a quiet one looks like many sources at once, and is spread over
them all. That hardly moves the atoms, but it spoils the separation of sound.
"""

import itertools
from typing import NamedTuple

import numpy as np
import torch
from scipy.special import softmax
from torch import Tensor

from torchamp._bilinear.array_layer import ArrayLayer, Samples
from torchamp._bilinear.coders import LEAST_EXPONENT, MOST_SUPPORTS, Parameters, normal_laws

_LEVELS = (0.0, 1.0, 16.0, 1 / 16, 1 / 256)  # variances, of which many atoms get only the first
_FEWEST_LEVELS = 3
_ENOUGH_SAMPLES, _STEPS = 4000, 60


class Tails(NamedTuple):
    """Each state gives a level to every atom."""

    variances: np.ndarray  # (states, atoms)
    log_priors: np.ndarray  # (states,)


class LogPriors(NamedTuple):
    mean: Tensor


class LevelShares(ArrayLayer[LogPriors]):
    """EM on the share of the codes at each level. Its data are P(sample | state).

    `tallies` holds, for each state, the number of its atoms at each level.
    """

    def __init__(self, tallies: np.ndarray) -> None:
        super().__init__()
        self.tallies = tallies

    def init(self, data: np.ndarray) -> LogPriors:
        return LogPriors(torch.from_numpy(np.zeros(len(data))))

    def forward(self, state: LogPriors, data: np.ndarray) -> LogPriors:
        priors = np.exp(state.mean.numpy())
        # One more of each level, so that none is ruled out for a new sample.
        counts = 1 + (priors * (data @ (1 / (priors @ data)))) @ self.tallies
        return LogPriors(torch.from_numpy(self.tallies @ np.log(counts / counts.sum())))


def learn_tails(Y: np.ndarray, parameters: Parameters) -> Tails | None:
    """None if there are too many states, or so many sensors that nothing is left to guess."""
    count = parameters.atoms.shape[1]
    levels = max(k for k in range(1, len(_LEVELS) + 1) if k**count <= MOST_SUPPORTS)
    if levels < _FEWEST_LEVELS or len(Y) >= count:
        return None
    states = np.array(list(itertools.product(range(levels), repeat=count)))
    variances, tallies = np.take(_LEVELS, states), np.eye(levels)[states].sum(1)
    some = Samples(Y[:, np.random.default_rng(0).permutation(Y.shape[1])[:_ENOUGH_SAMPLES]])
    inverses, log_determinants = normal_laws(parameters, variances)
    logs = -(inverses.reshape(len(states), -1) @ some.outer + log_determinants[:, None]) / 2
    likelihoods = softmax(np.maximum(logs - logs.max(0), LEAST_EXPONENT), axis=0)
    return Tails(variances, LevelShares(tallies).run(likelihoods, _STEPS).mean.numpy())

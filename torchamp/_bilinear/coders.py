"""The posterior of sparse codes, given the atoms: y = atoms x + sqrt(noise) w.

Each x_i is N(0, 1) with probability `density`, and otherwise 0. Samples are columns.
"""

import functools
import itertools
import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchamp._bilinear.array_layer import ArrayLayer, Samples

# With up to 8 sensors a sample has too few entries for AMP's central limit, and with up to 6 even
# a sum that leaves out the larger supports does better.
_FEW_SENSORS, _FEWEST_SENSORS = 8, 6
_FEW_ATOMS = 12
MOST_SUPPORTS = 1024
_SAMPLES_AT_ONCE = 1024
LEAST_EXPONENT = -40.0  # below which exp would give subnormal products, which are slow
# The slope of a denoiser must stay inside (0, 1), or its message has no variance.
_SLOPES = (1e-7, 0.95)
_CODING_STEPS, _CODING_DAMPING = 40, 0.4  # to settle, and as many again to average


class Parameters(NamedTuple):
    atoms: np.ndarray  # (sensors, atoms)
    density: float
    noise: float


class Posterior(NamedTuple):
    codes: np.ndarray  # E x, (atoms, samples)
    activity: np.ndarray  # P(x != 0), likewise
    gram: np.ndarray  # E x x^T, summed over the samples
    misfit: float  # E (y - atoms x)^2, for one entry
    log_likelihood: float | None = None  # of all the samples, where it is known


class Message(NamedTuple):
    """What VAMP's prior tells its linear side of each sample's codes: N(centre, spread)."""

    centre: np.ndarray  # (atoms, samples)
    spread: np.ndarray  # (samples,)


def first_message(Y: np.ndarray, count: int, density: float) -> Message | None:
    """None where the sum over supports serves better than VAMP."""
    if len(Y) <= (_FEW_SENSORS if count <= _FEW_ATOMS else _FEWEST_SENSORS):
        return None
    return Message(np.zeros((count, Y.shape[1]), Y.dtype), np.full(Y.shape[1], density, Y.dtype))


def encode(Y: np.ndarray, parameters: Parameters) -> np.ndarray:
    """The posterior mean of the codes. No sample's depends on another."""
    count = parameters.atoms.shape[1]
    message = first_message(Y, count, parameters.density)
    # A sum over all the supports may be too slow for each step of a search, but not for one pass.
    if message is None or 2**count <= MOST_SUPPORTS:
        return sum_over_supports(Samples(Y), parameters).codes
    return Coding(parameters, message).run(Samples(Y), 2 * _CODING_STEPS).mean.numpy()


class CodingState(NamedTuple):
    mean: Tensor
    message: Message
    clock: int


class Coding(ArrayLayer[CodingState]):
    """VAMP with known atoms. Its estimate is the average of the codes once they have settled.

    A few samples never settle, but circle between their likely supports.
    """

    def __init__(self, parameters: Parameters, start: Message) -> None:
        super().__init__()
        self.known, self.start = parameters, start

    def init(self, data: Samples) -> CodingState:
        return CodingState(torch.from_numpy(self.start.centre), self.start, 0)

    def forward(self, state: CodingState, data: Samples) -> CodingState:
        posterior, message = vamp_step(data.Y, self.known, state.message, _CODING_DAMPING)
        codes, earlier = posterior.codes, state.clock - _CODING_STEPS  # in the average so far
        if earlier > 0:
            codes = _damped(codes, state.mean.numpy(), earlier / (earlier + 1))
        return CodingState(torch.from_numpy(codes), message, state.clock + 1)


def gauss_bernoulli(A: np.ndarray, B: np.ndarray, density: float) -> tuple[np.ndarray, ...]:
    """`priors.GaussBernoulli.denoise`, and the probability that x is not zero."""
    variance = 1 / (1 + A)
    slab = B * variance
    odds = np.exp(np.maximum(B * slab * -0.5, LEAST_EXPONENT))
    odds *= (1 - density) / density * np.sqrt(1 + A)
    activity = 1 / (1 + odds)
    mean = activity * slab
    return mean, activity * variance + mean * (slab - mean), activity


def vamp_step(
    Y: np.ndarray, parameters: Parameters, message: Message, damping: float
) -> tuple[Posterior, Message]:
    """One step of VAMP, with a precision for each sample. `damping` is the old message's weight."""
    (atoms, density, noise), (centre, spread) = parameters, message
    powers, axes = np.linalg.eigh(atoms @ atoms.T)
    powers, atoms, Y, count = powers.clip(min=0), axes.T @ atoms, axes.T @ Y, len(centre)

    def whitened_residual(centre: np.ndarray, spread: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """C^-1 (y - atoms centre) and C^-1, for C = spread atoms atoms^T + noise."""
        inverse = 1 / (powers[:, None] * spread + noise)
        return inverse * (Y - atoms @ centre), inverse

    residual, inverse = whitened_residual(centre, spread)
    information = powers @ inverse / count
    unexplained = np.maximum(1 - information * spread, np.finfo(Y.dtype).eps * 8)
    A = information / unexplained
    B = atoms.T @ residual
    B += information * centre
    B /= unexplained
    mean, variance, activity = gauss_bernoulli(A, B, density)

    slope = (A * variance.mean(0)).clip(*_SLOPES)
    centre = _damped((mean - slope / A * B) / (1 - slope), centre, damping)
    spread = _damped(slope / (1 - slope) / A, spread, damping)

    residual, inverse = whitened_residual(centre, spread)
    codes = spread * (atoms.T @ residual)
    codes += centre
    gram = codes @ codes.T - (atoms.T * (inverse @ spread**2)) @ atoms
    gram.flat[:: count + 1] += spread.sum()
    misfit = noise * (noise * np.vdot(residual, residual) + powers @ inverse @ spread)
    return Posterior(codes, activity, gram, float(misfit) / Y.size), Message(centre, spread)


def _damped(new: np.ndarray, old: np.ndarray, damping: float) -> np.ndarray:
    """It overwrites `new`, since a fresh array costs as much as the arithmetic."""
    new -= old
    new *= 1 - damping
    new += old
    return new


def sum_over_supports(samples: Samples, parameters: Parameters) -> Posterior:
    """The exact posterior, but for the largest supports if there are too many."""
    count, density = parameters.atoms.shape[1], parameters.density
    supports = _smallest_supports(count)
    sizes = supports.sum(1)
    log_priors = sizes * math.log(density) + (count - sizes) * math.log1p(-density)
    return sum_over_states(samples, parameters, supports, log_priors)


def normal_laws(parameters: Parameters, variances: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """C^-1 and ln det(2 pi C) for each row v of `variances`; C = atoms diag(v) atoms^T + noise."""
    atoms, _, noise = parameters
    covariances = atoms * variances[:, None] @ atoms.T + noise * np.eye(len(atoms))
    return np.linalg.inv(covariances), np.linalg.slogdet(2 * math.pi * covariances)[1]


def sum_over_states(
    samples: Samples, parameters: Parameters, variances: np.ndarray, log_priors: np.ndarray
) -> Posterior:
    """The posterior if x is N(0, diag(variances[s])) with the chance exp(log_priors[s])."""
    (atoms, _, noise), dtype = parameters, samples.Y.dtype
    (sensors, count), states = atoms.shape, len(variances)
    inverses, log_determinants = normal_laws(parameters, variances)
    used = atoms * variances[:, None]
    gains = used.mT @ inverses  # E x = gain y
    forms, flat_gains, marks, offsets = (
        part.reshape(states, -1).astype(dtype)
        for part in (-inverses / 2, gains, variances > 0, log_priors - log_determinants / 2)
    )

    codes, activity, log_likelihood = [], [], 0.0
    scatters, shares = np.zeros(forms.shape), np.zeros(states)
    for first in range(0, samples.Y.shape[1], _SAMPLES_AT_ONCE):
        Y, outer = (
            part[:, first : first + _SAMPLES_AT_ONCE] for part in (samples.Y, samples.outer)
        )
        weights = forms @ outer
        weights += offsets
        weights -= (top := weights.max(0))
        np.exp(np.maximum(weights, LEAST_EXPONENT, out=weights), out=weights)
        weights /= (total := weights.sum(0))
        log_likelihood += float((top + np.log(total)).sum())
        codes.append(((flat_gains.T @ weights).reshape(count, sensors, -1) * Y).sum(1))
        activity.append(marks.T @ weights)
        scatters += weights @ outer.T
        shares += weights.sum(1)

    # In a state, x has the covariance diag(v) - gain used, and y - atoms E x is noise C^-1 y.
    scatters, weighted = scatters.reshape(inverses.shape), shares[:, None, None]
    gram = (gains @ (scatters @ gains.mT - weighted * used)).sum(0) + np.diag(shares @ variances)
    excess = np.einsum("sii", inverses @ scatters @ inverses - weighted * inverses).sum()
    misfit = noise * (1 + noise * float(excess) / samples.Y.size)
    return Posterior(
        np.concatenate(codes, 1),
        np.concatenate(activity, 1),
        gram.astype(dtype),
        misfit,
        log_likelihood,
    )


@functools.lru_cache(16)
def _smallest_supports(count: int) -> np.ndarray:
    """As rows of 0 and 1: every support, up to the largest size whose total is not too many."""
    found: list[tuple[int, ...]] = []
    for size in range(count + 1):
        if size > 1 and len(found) + math.comb(count, size) > MOST_SUPPORTS:
            break
        found += itertools.combinations(range(count), size)
    return np.array([[atom in support for atom in range(count)] for support in found], float)

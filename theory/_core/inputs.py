"""What the theory needs of a model's inputs: their spectrum, and the teacher's place in it."""

from typing import Any, NamedTuple

import numpy as np

from theory._core.arguments import float64
from torchamp import GLM
from torchamp._core.gaussian_rules import hermite_grid, normal_points
from torchamp.inputs import Clusters, Covariates, Gaussian

# A direction of the clusters' means counts as none below the first multiple of the noise's largest
# variance. Above the second it is learned from a vanishing share of the samples.
_NO_DIRECTION, _CLEAR_DIRECTION = 1e-6, 5.0
# Gauss-Hermite nodes for the teacher's place along each of one or two such directions.
_NODES, _SOBOL_POINTS = {1: 8, 2: 5}, 32


class Modes(NamedTuple):
    """An entry for each eigenvector of the covariance of a student's inputs."""

    values: np.ndarray
    explained: np.ndarray  # N times the variance of the teacher's field that it accounts for
    teacher: np.ndarray | None  # the square of the teacher's component, if it has one
    rho: float  # the variance of the teacher's field, within a cluster


class Offsets(NamedTuple):
    """What the clusters add to the teacher's field. It differs between teachers, at any N."""

    shifts: np.ndarray  # (teachers, clusters)
    weights: np.ndarray  # of the teachers
    probs: np.ndarray  # of the clusters
    basis: np.ndarray  # (clusters, rank): what a student can add at no cost; orthonormal in probs


def require_white(model: GLM, what: str) -> None:
    if model.inputs is not None:
        raise NotImplementedError(
            f"{what} is for white, real inputs, and this model has {model.inputs}."
        )


def as_teacher(model: GLM, teacher: Any) -> np.ndarray:
    weights, inputs = float64(teacher).detach().numpy(), model.inputs
    size = weights.size if inputs is None else inputs.nearest_size(weights.size)
    if isinstance(inputs, Covariates):
        size = len(inputs.teacher)
    if weights.shape != (size,) or not np.isfinite(weights).all() or not weights.any():
        raise ValueError(
            f"teacher must be one vector of {size} finite weights, not all zero; got the shape "
            f"{weights.shape}."
        )
    return weights


def modes_of(model: GLM, teacher: np.ndarray | None = None) -> Modes:
    """For this teacher, or on average over the prior."""
    inputs, (mean, variance) = model.inputs, map(float, model.prior.mean_and_variance())
    if isinstance(inputs, Covariates):
        known = np.full(len(inputs.teacher), mean) if teacher is None else teacher
        return _covariate_modes(inputs, known, variance * (teacher is None))
    if not isinstance(inputs, Gaussian):
        power = mean**2 + variance if teacher is None else np.mean(teacher**2)
        values, squares = np.ones(1), np.array([power])
    elif teacher is None and (inputs.is_rotated or not mean):
        values = inputs.spectrum.numpy()
        squares = np.full(len(values), mean**2 + variance)
    else:
        known = np.full(len(inputs.spectrum), mean) if teacher is None else teacher
        values, components = (part.numpy() for part in inputs.modes(float64(known)))
        squares = components**2 + variance * (teacher is None)
    return Modes(values, values * squares, squares, float(np.mean(values * squares)))


def _covariate_modes(inputs: Covariates, known: np.ndarray, variance: float) -> Modes:
    values, basis = np.linalg.eigh(inputs.student.numpy())
    values = values * (values > len(values) * np.finfo(float).eps * values.max())
    cross, own = inputs.cross.numpy() @ basis, inputs.teacher.numpy()
    squares = (known @ cross) ** 2 + variance * np.square(cross).sum(0)
    explained = np.divide(squares, values, out=np.zeros_like(values), where=values > 0)
    rho = (known @ own @ known + variance * own.trace()) / len(own)
    return Modes(values, explained * len(values) / len(own), None, float(rho))


def offsets_of(model: GLM, teacher: np.ndarray | None = None) -> Offsets:
    """For this teacher, or for the nodes of a rule over the prior."""
    if not isinstance(inputs := model.inputs, Clusters):
        return Offsets(np.zeros((1, 1)), np.ones(1), np.ones(1), np.zeros((1, 0)))
    probs = np.array(inputs.probs)
    means, probs = inputs.means.numpy()[probs > 0], probs[probs > 0]
    n, roots = means.shape[-1], np.sqrt(probs)[:, None]
    powers, vectors = np.linalg.eigh(roots * (means @ means.T) * roots.T)
    strengths = powers / inputs.spectrum.max().item()
    is_clear = strengths >= _CLEAR_DIRECTION
    if (strengths[~is_clear] > _NO_DIRECTION * max(strengths.max(), 1)).any():
        raise NotImplementedError(
            "Along some direction, the means of these clusters do not stand out from the noise. "
            "The theory is for means with entries of the noise's size; for smaller ones, use "
            "inputs.Gaussian with the covariance of the whole mixture."
        )
    basis = vectors[:, is_clear] / roots
    if teacher is not None:
        return Offsets((means @ teacher)[None] / np.sqrt(n), np.ones(1), probs, basis)
    mean, variance = map(float, model.prior.mean_and_variance())
    nodes, weights = _normal_rule(int(is_clear.sum()))
    random = (nodes * np.sqrt(variance * powers[is_clear] / n)) @ basis.T
    return Offsets(mean * means.sum(-1) / np.sqrt(n) + random, weights, probs, basis)


def _normal_rule(rank: int) -> tuple[np.ndarray, np.ndarray]:
    if rank <= max(_NODES):
        return hermite_grid([_NODES[rank] for _ in range(rank)])
    normal = normal_points(rank, _SOBOL_POINTS).numpy()
    return normal / np.sqrt(np.mean(normal**2, 0)), np.full(_SOBOL_POINTS, 1 / _SOBOL_POINTS)

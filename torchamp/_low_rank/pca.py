"""The estimate that PCA gives, as a baseline."""

import dataclasses
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchamp._core.random import Stream, generator
from torchamp._core.tensors import require_entries
from torchamp._low_rank.data import SpikedData, as_spiked_data
from torchamp._low_rank.model import LowRankModel, as_low_rank_model

_STARTS, _ROUNDS = 6, 15  # of the search for a rotation
_MOST_OVERLAP = 1 - 1e-6


@torch.no_grad()
def pca(model: LowRankModel, data: SpikedData) -> Tensor:
    """Estimate a spike linearly, from the leading eigenvectors or singular vectors of Y.

    How far each stands out from the bulk of the spectrum gives its overlap with the signal, and so
    its scale. For a symmetric matrix whose bulk ends at 2, with the eigenvector v::

        eigenvalue = t + 1 / t,    (v . x)^2 / |x|^2 = 1 - 1 / t^2

    The sign or rotation is the one that the prior finds likeliest. A channel's entries are first
    replaced by their scores, and a tensor is unfolded into a matrix.

    Args:
        model: a spiked model, which gives the rank and the priors.
        data: one instance, or a batch.

    Returns:
        The estimate, shaped like the teacher.

    References:
        Benaych-Georges and Nadakuditi, arXiv:0910.2120.

    >>> import torchamp as ta
    >>> model = ta.SpikedMatrix(ta.priors.Gaussian())
    >>> teacher, data = model.sample(n=1000, noise=0.2, seed=0)
    >>> round(ta.metrics.mse(model, pca(model, data), teacher).item(), 1)
    0.2
    """
    model, units = as_low_rank_model(model), model._units
    model._check(as_spiked_data(data).Y)
    if len(data.Y.shape) > model.order:
        require_entries(data.Y, "PCA of a batch")
        return torch.stack([pca(model, dataclasses.replace(data, Y=Y)) for Y in data.Y])
    bases, overlaps = _leading_vectors(model, model._gaussian_form(data)[0])
    fitted = []
    for basis, target in zip(bases, _posterior_means(model, bases, overlaps), strict=True):
        design = np.column_stack([basis, np.ones(len(basis))])
        weights = np.linalg.lstsq(design, target.numpy())[0]
        fitted.append(units.vectors(torch.from_numpy(design @ weights)))
    return torch.cat(fitted).to(data.Y.device, data.Y.dtype)


def _leading_vectors(model: LowRankModel, Y: Any) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """For each factor, unit vectors as columns, and the squared overlap of each with the signal.

    On the scale at which noise has entries of variance 1 / n, a spike of strength t gives a
    symmetric matrix the eigenvalue t + 1 / t, with the squared overlap 1 - 1 / t^2. It gives one of
    b n rows the squared singular value (1 + t^2)(b + t^2) / t^2, with the squared overlaps
    (t^4 - b) / (t^4 + b t^2) for the rows and (t^4 - b) / (t^4 + t^2) for the columns.
    """
    from scipy.sparse.linalg import eigsh, svds

    (matrix, total), n = _for_scipy(Y), Y.shape[-1]
    # Centred groups span one direction fewer than their number.
    count = min(model.rank - getattr(model.priors[0], "centred", False), min(matrix.shape) - 1)
    start = np.cos(np.arange(min(matrix.shape)) ** 2.0)

    def in_noise_units(values: np.ndarray, rows: float) -> np.ndarray:
        bulk = max(total - np.square(values, dtype=float).sum(), 1e-12 * total) / (rows - count)
        return values / math.sqrt(bulk or 1)

    if len(model.priors) == 1 and model.order == 2:
        values, basis = eigsh(matrix, count, which="LA", v0=start, tol=1e-4)
        value = in_noise_units(values, n).clip(min=2)
        return [basis], [1 - 4 / (value + np.sqrt(value**2 - 4)) ** 2]
    left, values, right = svds(matrix, count, v0=start, tol=1e-2)
    rows = matrix.shape[0] if model.order == 2 else n * (n - 1) / 2  # a tensor holds each row twice
    if model.order == 3:  # an odd order fixes the sign: Y . (x, x, x) is positive
        right = right * np.sign(right[0] @ left.reshape(n, n) @ right[0])
    b = rows / n
    excess = (in_noise_units(values, rows) ** 2 - 1 - b).clip(min=2 * math.sqrt(b))
    t2 = (excess + np.sqrt((excess**2 - 4 * b).clip(min=0))) / 2
    overlaps = [((t2**2 - b) / (t2**2 + side * t2)).clip(min=0) for side in (b, 1)]
    return [left, right.T][-len(model.priors) :], overlaps[-len(model.priors) :]


def _for_scipy(Y: Any) -> tuple[Any, float]:
    """As a matrix, with the sum of its squares."""
    from scipy.sparse.linalg import LinearOperator

    if isinstance(Y, Tensor):
        total = torch.linalg.vector_norm(Y, dim=-1).double().square().sum().item()
        return Y.flatten(0, -2).cpu().numpy(), total
    matrix = LinearOperator(
        tuple(Y.shape),
        matvec=lambda x: Y.multiply(x.ravel()).cpu().numpy(),
        rmatvec=lambda y: Y.multiply_transposed(y.ravel()).cpu().numpy(),
    )
    return matrix, Y._row_squares().double().sum().item()


def _posterior_means(
    model: LowRankModel, bases: list[np.ndarray], overlaps: list[np.ndarray]
) -> list[Tensor]:
    """Of each factor, given its vectors r = c (whitened signal) R + sqrt(1 - c^2) noise.

    The rotation R is found by EM from several starts. Regressing these means on r gives the same
    linear estimate as regressing the teacher would, up to chance.
    """
    units, sides = model._units, []
    for prior, moment, basis, overlap in zip(
        model.priors, model.second_moments(), bases, overlaps, strict=True
    ):
        values, axes = torch.linalg.eigh(moment.view(units.k, units.k))
        whitening = (axes * values.clamp(min=1e-30).rsqrt())[:, values > 1e-9 * values.max()]
        c2 = torch.from_numpy(overlap).double().clamp(max=_MOST_OVERLAP)
        r = torch.from_numpy(math.sqrt(len(basis)) * basis).double()
        sides.append((prior, whitening, r * c2.sqrt() / (1 - c2), c2 / (1 - c2)))

    source, shape = generator(0, Stream.PROBE), (sides[0][1].shape[1], bases[0].shape[1])
    pull = torch.randn(_STARTS // 2, *shape, generator=source, dtype=torch.float64, device="cpu")
    pull = torch.cat([pull, -pull]) if model.order == 2 else torch.cat([pull, pull]).abs()
    for _ in range(_ROUNDS if units.k > 1 else 1):
        left, _, right = torch.linalg.svd(pull, full_matrices=False)
        rotation, means, evidence, pull = left @ right, [], 0 * pull[:, 0, 0], 1e-9 * pull
        for prior, whitening, field, snr in sides:
            W = whitening @ rotation
            A, B = (
                ((W * snr) @ W.mT).view(_STARTS, 1, *units.shape * 2),
                units.vectors(field @ W.mT),
            )
            mean = units.denoise(prior, A, B)[0]
            means.append(units.columns(mean))
            pull = pull + whitening.T @ units.columns(model._signal(prior, mean)).mT @ field
            try:
                evidence = evidence + units.log_partition(prior, A, B).sum(-1)
            except NotImplementedError:  # its slope in the overlap is the next best thing
                evidence = evidence + (mean * B).sum(-1)
    return [mean[evidence.argmax()] for mean in means]

"""One-pass SGD in the erf committee: the differential equations of Saad and Solla."""

import functools
from typing import Any

import numpy as np
import torch

from theory._core.arguments import as_alphas, as_count, as_float, as_glm
from theory._core.inputs import require_white
from theory._core.results import StudentPrediction
from theory._students.one_pass import first_covariance, follow
from torchamp import GLM
from torchamp.channels import SoftCommittee

_SOLVER: dict[str, Any] = {"method": "DOP853", "rtol": 1e-10, "atol": 1e-13}


@torch.no_grad()
def saad_solla(
    model: GLM,
    alpha: Any,
    lr: float,
    *,
    k: int | None = None,
    weight_decay: float = 0.0,
    overlap: Any = None,
    self_overlap: Any = None,
    teacher_overlap: Any = None,
) -> StudentPrediction:
    """A `Student` after alpha N samples, each used once, with the square loss and a constant `lr`.

    With x_i the field of the student's unit i, v_i its output weight, and the error
    e = y - sum_i v_i erf(x_i / sqrt 2), let d_i = lr v_i e erf'(x_i). For fields a of either net::

        d Cov(x_i, a) / d alpha   = E d_i a                          (a of the teacher)
        d Cov(x_i, x_j) / d alpha = E (d_i x_j + d_j x_i + d_i d_j)

    Args:
        model: has a `SoftCommittee` with erf units.
        alpha: the samples seen so far, over N, as a number or an array.
        lr: the learning rate.
        k: the student's hidden units, by default as many as the teacher's.
        weight_decay: as in `Student.fit`, on a training set of max(alpha) N samples.
        overlap: at the start, w^T x / N, of shape (k, K). By default 1e-3 on the diagonal. The time
            spent on the plateau depends on it, so pass a real run's own to compare with that run.
        self_overlap: at the start, w^T w / N. By default that of a new `Student`.
        teacher_overlap: x^T x / N. By default its mean under the prior.

    Returns:
        A `StudentPrediction`, whose fields have the shape of `alpha`.

    References:
        Saad and Solla, Phys. Rev. E 52, 4225.

        Goldt, Advani, Saxe, Krzakala and Zdeborová, arXiv:1906.08632.

    >>> import torchamp as ta
    >>> model = ta.GLM(ta.priors.Gaussian(), ta.channels.SoftCommittee(2, noise=0.01))
    >>> saad_solla(model, [0, 50, 1000], lr=1.0).label_mse.round(3)
    array([0.395, 0.028, 0.012])
    """
    channel, alphas = as_glm(model).channel, as_alphas(alpha)
    if not (isinstance(channel, SoftCommittee) and channel.activation == "erf"):
        raise NotImplementedError(
            f"These equations are for SoftCommittee(k, activation='erf'), got {channel}. For "
            "any other, use online_sgd."
        )
    require_white(model, "One-pass theory")
    if k is None:
        k = channel.k if overlap is None else len(np.atleast_1d(overlap))
    start = first_covariance(
        model, as_count("k", k, channel.k), overlap, self_overlap, teacher_overlap
    )
    # The error is sum_a weights[a] erf(a / sqrt 2) + noise, over the student's units and then the
    # teacher's.
    weights = np.array([*(-w for w in (channel.output_weights * k)[:k]), *channel.output_weights])
    noise = as_float("noise", channel.noise)

    def errors(C: np.ndarray) -> tuple[float, float]:
        return _correlations(C) @ weights @ weights + noise, 0.0

    averages = functools.partial(_drift_and_diffusion, k=k, weights=weights, noise=noise)
    return follow(model, start, averages, errors, alphas, lr, weight_decay, **_SOLVER)


def _correlations(C: np.ndarray) -> np.ndarray:
    """E erf(a / sqrt 2) erf(b / sqrt 2), for each pair of fields with covariance C."""
    scale = np.sqrt(1 + np.diagonal(C, axis1=-2, axis2=-1))
    return 2 / np.pi * np.arcsin(C / (scale[..., :, None] * scale[..., None, :]))


def _tilted(C: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    """Weighting by a unit's slope leaves the fields normal: its mean, and their new covariance.

    Both gain an axis over the k units that may be the one.
    """
    rows, own = C[..., :k, :], 1 + np.diagonal(C, axis1=-2, axis2=-1)[..., :k]
    reduction = rows[..., :, None] * rows[..., None, :] / own[..., None, None]
    return np.sqrt(2 / np.pi / own), C[..., None, :, :] - reduction


def _drift_and_diffusion(
    C: np.ndarray, k: int, weights: np.ndarray, noise: float
) -> tuple[np.ndarray, np.ndarray]:
    """As in `one_pass.py`, in closed form."""
    output = -weights[:k]
    slope, once = _tilted(C, k)
    # By Stein's lemma, E a erf(b / sqrt 2) is Cov(a, b) times the mean slope at b.
    drift = np.einsum("iab,ib,b->ia", once, _tilted(once, len(C))[0], weights)
    second_slope, twice = _tilted(once, k)
    error = _correlations(twice) @ weights @ weights + noise
    diffusion = np.outer(output * slope, output) * second_slope * error
    return (output * slope)[:, None] * drift, diffusion

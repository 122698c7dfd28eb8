"""Completing a table of low rank, with each row's factors as one joint Gaussian.

    Y_ij = u_i . v_j + (the row's offset) + (the column's) + N(0, noise)

Real ratings have rows with one or two known entries, where BiGAMP's expansion in small terms fails.
So the messages are the variational ones, and each keeps its whole covariance::

    A_i = (sum_j E v_j v_j^T) / noise,    B_i = (sum_j Y_ij E v_j) / noise

over the known entries of row i, and likewise for the columns. The offsets are further factors,
whose partner is the constant 1. EM learns the noise, and the mean and covariance of each side.
"""

import dataclasses
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from torchamp._bilinear.array_layer import ArrayLayer

_LEAST_NOISE = 1e-10  # of the variance of the entries
_IMAGINED_VARIANCE = 1e-6  # of one more row of factors, which keeps their covariance invertible
_FIRST_NOISE = 0.05  # a high one would switch off weak factors before they had been found
_IN_USE = 1e-3  # the least variance that a factor adds to an entry, over that of the noise


class Known(NamedTuple):
    """Sparse tables, each (rows, columns): of ones, and of the entries."""

    mask: Any
    values: Any

    @classmethod
    def of(cls, table: np.ndarray) -> "Known":
        """All but its NaN."""
        where = np.nonzero(~np.isnan(table))
        parts = np.ones(len(where[0])), table[where]
        return cls(*(scipy.sparse.csr_array((part, where), table.shape) for part in parts))


class Gaussians(NamedTuple):
    """One for each row, or one for all. The last coordinate is the offset."""

    mean: np.ndarray
    covariance: np.ndarray

    @property
    def second_moments(self) -> np.ndarray:
        return self.covariance + self.mean[..., :, None] * self.mean[..., None, :]


@dataclasses.dataclass(frozen=True, kw_only=True)
class CompletionState:
    rows: Gaussians
    columns: Gaussians
    row_prior: Gaussians
    noise: float
    mean: Tensor  # the fit to the known entries

    @property
    def rank(self) -> int:
        """The number of factors that are in use. The data switch the others off."""
        u, v = (side.mean[:, :-1] - side.mean[:, :-1].mean(0) for side in (self.rows, self.columns))
        powers = np.linalg.eigvals(u.T @ u @ v.T @ v).real / (len(u) * len(v))
        return int((powers > _IN_USE * self.noise).sum())

    @property
    def evidence(self) -> float:
        """The variational bound on ln P(Y) at EM's fixed point, less a constant for each entry."""
        divergence = sum(
            (
                np.linalg.slogdet(_learned(side).covariance)[1]
                - np.linalg.slogdet(side.covariance)[1]
            ).sum()
            for side in (self.rows, self.columns)
        )
        return -float(len(self.mean) * np.log(self.noise) + divergence) / 2


def posterior(known: Known, others: Gaussians, prior: Gaussians, noise: float) -> Gaussians:
    """Of each row's factors and offset, given those of the columns."""
    A, B = _message(known, others)[:2]
    precision = np.linalg.inv(prior.covariance)
    covariance = np.linalg.inv(precision + A / noise)
    return Gaussians(
        (covariance @ (precision @ prior.mean + B / noise)[..., None])[..., 0], covariance
    )


def entries(rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """The whole table, from the means of both sides."""
    return rows[:, :-1] @ columns[:, :-1].T + rows[:, -1:] + columns[:, -1]


class Completion(ArrayLayer[CompletionState]):
    """Its data are the `Known` entries, standardised."""

    def __init__(self, rank: int, source: np.random.Generator) -> None:
        super().__init__()
        self.rank, self.source = rank, source

    def init(self, data: Known) -> CompletionState:
        """At the leading singular vectors, with the counts of known entries evened out."""
        from sklearn.utils.extmath import randomized_svd

        left, right = (
            scipy.sparse.diags_array(data.mask.sum(axis).clip(min=1) ** -0.5) for axis in (1, 0)
        )
        seed = int(self.source.integers(2**31))
        U, _, Vt = randomized_svd(left @ data.values @ right, self.rank, random_state=seed)
        rows, columns = (
            Gaussians(np.c_[mean, np.zeros(len(mean))], np.zeros((len(mean), *[self.rank + 1] * 2)))
            for mean in (U * len(U) ** 0.5, Vt.T * (Vt.shape[1] / self.rank) ** 0.5)
        )
        unit = Gaussians(np.zeros(self.rank + 1), np.eye(self.rank + 1))
        mean = torch.zeros(data.values.nnz, dtype=torch.float64, device="cpu")
        return CompletionState(
            rows=rows, columns=columns, row_prior=unit, noise=_FIRST_NOISE, mean=mean
        )

    def forward(self, state: CompletionState, data: Known) -> CompletionState:
        is_first = not state.rows.covariance.any()
        prior = state.row_prior if is_first else _learned(state.columns)
        columns = posterior(Known(data.mask.T, data.values.T), state.rows, prior, state.noise)
        rows = posterior(data, columns, state.row_prior, state.noise)

        A, B, squares = _message(data, columns)
        misfit = (rows.second_moments * A).sum() - 2 * (rows.mean * B).sum() + squares
        row, column = data.mask.nonzero()
        u, v = rows.mean[row], columns.mean[column]
        fitted = np.einsum("ek,ek->e", u[:, :-1], v[:, :-1]) + u[:, -1] + v[:, -1]
        return CompletionState(
            rows=rows,
            columns=columns,
            row_prior=_learned(rows),
            noise=max(misfit / len(row), _LEAST_NOISE),
            mean=torch.from_numpy(fitted),
        )

    def change(self, old: CompletionState, new: CompletionState, data: Known) -> Tensor:
        """In units of the entries' deviation, since the fit to pure noise fades away."""
        return (new.mean - old.mean).square().mean().sqrt()


def _message(known: Known, others: Gaussians) -> tuple[np.ndarray, np.ndarray, float]:
    """A and B for each row, at a noise of 1; and the sum of E (Y - the column's offset)^2."""
    moments, size = others.second_moments, others.mean.shape[-1]
    # What multiplies a row's factors and offset: the column's factors, and 1.
    w = np.c_[others.mean[:, :-1], np.ones(len(moments))]
    ww, with_offset = moments.copy(), np.c_[moments[:, :-1, -1], others.mean[:, -1]]
    ww[:, -1], ww[:, :, -1] = w, w
    A = (known.mask @ ww.reshape(len(ww), -1)).reshape(-1, size, size)
    squares = np.square(known.values.data).sum() - 2 * (known.values @ others.mean[:, -1]).sum()
    return (
        A,
        known.values @ w - known.mask @ with_offset,
        squares + (known.mask @ moments[:, -1, -1]).sum(),
    )


def _learned(side: Gaussians) -> Gaussians:
    mean = side.mean.mean(0)
    spread = side.second_moments.mean(0) - np.outer(mean, mean)
    return Gaussians(mean, spread + _IMAGINED_VARIANCE / len(side.mean) * np.eye(len(mean)))

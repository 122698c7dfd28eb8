"""Correlated Gaussian inputs, and mixtures of them."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchamp._core.arguments import as_count, as_number, as_probabilities, constant
from torchamp._core.normal import cdf
from torchamp._core.random import Stream, generator
from torchamp.inputs._base import (
    Inputs,
    as_array,
    decomposed,
    joint_fields,
    nonnegative,
    standard_normal,
)


class Gaussian(Inputs):
    """Rows N(0, covariance / N).

    Args:
        covariance: an N x N matrix, or the N entries of a diagonal one.
        spectrum: instead, its eigenvalues, with random eigenvectors. N may be any multiple of their
            number, and each then takes an equal share of the directions.
        seed: of those eigenvectors. Every instance of one size has the same.

    Attributes:
        spectrum: the eigenvalues, in either case.
        is_rotated: whether the eigenvectors are random.

    >>> import torchamp as ta
    >>> model = ta.GLM(ta.priors.Gaussian(), ta.channels.Sign(), inputs=Gaussian(spectrum=[1, 9]))
    >>> round(model.sample(n=50, alpha=40.0, seed=0)[1].F.square().sum(-1).mean().item())
    5
    """

    def __init__(self, covariance: Any = None, *, spectrum: Any = None, seed: int = 0) -> None:
        if (covariance is None) == (spectrum is None):
            raise TypeError("Give either a covariance or a spectrum.")
        self.is_rotated, self.seed = covariance is None, as_count("seed", seed, 0)
        self._basis: Tensor | None = None
        if self.is_rotated:
            name, given = "spectrum", as_array("spectrum", spectrum, (1,), "a list of eigenvalues")
        else:
            name = "covariance"
            given = as_array(name, covariance, (1, 2), "a matrix or its diagonal")
        if given[0].dim() == 1:
            self.spectrum = nonnegative(name, *given)
        else:
            self.spectrum, self._basis = decomposed(name, *given)

    def nearest_size(self, n: int) -> int:
        count = len(self.spectrum)
        return count * max(round(n / count), 1) if self.is_rotated else count

    def modes(self, vectors: Tensor) -> tuple[Tensor, Tensor]:
        """Write vectors in the eigenbasis of the covariance.

        Args:
            vectors: of shape (..., N), in float64 on the CPU.

        Returns:
            All N eigenvalues, and the vectors' components along their eigenvectors, (..., N).
        """
        self._check_size(vectors.shape[-1])
        values, basis = self._eigen(vectors.shape[-1])
        return values, vectors if basis is None else vectors @ basis

    def _eigen(self, n: int) -> tuple[Tensor, Tensor | None]:
        basis = _rotation(n, self.seed) if self.is_rotated else self._basis
        return self.spectrum.repeat(n // len(self.spectrum)), basis

    def _mean_square(self) -> float:
        """Of a row's norm."""
        return self.spectrum.mean().item()

    def _diagonal(self, values: Tensor) -> Tensor:
        """That of the matrix with these eigenvalues, (..., N), and the covariance's vectors."""
        basis = self._eigen(values.shape[-1])[1]
        return values if basis is None else values @ basis.square().T.to(values)

    def _rows(self, normal: Tensor) -> tuple[Tensor, Tensor]:
        values, basis = self._eigen(normal.shape[-1])
        rows = normal * (values / len(values)).sqrt().to(normal)
        rows = rows if basis is None else rows @ basis.T.to(normal)
        return rows, rows

    def _fields(
        self, truth: Tensor, columns: Tensor, count: int, source: torch.Generator
    ) -> tuple[Tensor, ...]:
        found = [self.modes(weights.mT) for weights in (truth, columns)]
        whitened = [(parts * (values / len(values)).sqrt()).mT for values, parts in found]
        return joint_fields(whitened, count, source, torch.float64)

    def __repr__(self) -> str:
        return (
            f"Gaussian({'spectrum' if self.is_rotated else 'covariance'} of {len(self.spectrum)})"
        )


class PowerLaw(Gaussian):
    """The spectrum 1, 2^-exponent, ..., n^-exponent, scaled to a mean of 1.

    Args:
        n: the number of eigenvalues, which is N.
        exponent: 0 or more. At 0 the inputs are white.
        seed: of the random eigenvectors.

    >>> PowerLaw(3, 1.0).spectrum.round(decimals=3).tolist()
    [1.636, 0.818, 0.545]
    """

    def __init__(self, n: int, exponent: float, *, seed: int = 0) -> None:
        self.exponent = as_number("exponent", exponent, "[0, inf)", "The k-th is k^-exponent.")
        ranks = torch.arange(1, as_count("n", n) + 1, dtype=torch.float64, device="cpu")
        values = ranks**-self.exponent
        super().__init__(spectrum=values / values.mean(), seed=seed)

    def nearest_size(self, n: int) -> int:
        return len(self.spectrum)

    def __repr__(self) -> str:
        return f"PowerLaw(n={len(self.spectrum)}, exponent={self.exponent})"


class Clusters(Gaussian):
    """A mixture: with probability probs[c], a row is N(means[c] / sqrt(N), covariance / N).

    The teacher labels the row and not its cluster, so each cluster shifts the teacher's field by
    means[c] . x / sqrt(N).

    Args:
        means: (clusters, N), with entries of the size of the noise's.
        probs: by default all alike.
        covariance, spectrum, seed: as in `Gaussian`. By default the identity.

    >>> Clusters([[1.0, 1.0, 1.0], [-1.0, 0.0, 2.0]]).probs
    (0.5, 0.5)
    """

    def __init__(
        self,
        means: Any,
        probs: Sequence[float] | None = None,
        covariance: Any = None,
        *,
        spectrum: Any = None,
        seed: int = 0,
    ) -> None:
        self.means = as_array("means", means, (2,), "a matrix with a row for each cluster")[0]
        count, n = self.means.shape
        self.probs = as_probabilities(
            "probs", [1 / count] * count if probs is None else probs, count
        )
        is_white = covariance is None and spectrum is None
        super().__init__([1.0] * n if is_white else covariance, spectrum=spectrum, seed=seed)
        if super().nearest_size(n) != n:
            raise ValueError(
                f"The means have {n} entries, and the covariance has the size "
                f"{len(self.spectrum)}. They must describe the same inputs."
            )

    def nearest_size(self, n: int) -> int:
        return self.means.shape[-1]

    def _width(self, n: int) -> int:
        return n + 1  # the last chooses the cluster

    def _mean_square(self) -> float:
        centres = constant(self.probs, self.means) @ self.means.square().mean(-1)
        return super()._mean_square() + centres.item()

    def _chosen(self, normal: Tensor) -> Tensor:
        return torch.bucketize(cdf(normal), constant(self.probs, normal).cumsum(0)[:-1])

    def _rows(self, normal: Tensor) -> tuple[Tensor, Tensor]:
        centres = (self.means * self.means.shape[-1] ** -0.5).to(normal)
        rows = super()._rows(normal[..., :-1])[0] + centres[self._chosen(normal[..., -1])]
        return rows, rows

    def _fields(
        self, truth: Tensor, columns: Tensor, count: int, source: torch.Generator
    ) -> tuple[Tensor, ...]:
        around = super()._fields(truth, columns, count, source)
        chosen = self._chosen(standard_normal(count, 1, source, torch.float64)[:, 0])
        centres = self.means * self.means.shape[-1] ** -0.5
        pairs = zip(around, (truth, columns), strict=True)
        return tuple(field + (centres @ weights)[..., chosen, :] for field, weights in pairs)

    def fingerprint(self) -> list[float]:
        return [*super().fingerprint(), *self.probs]

    def __repr__(self) -> str:
        return f"Clusters({len(self.means)} in {self.means.shape[-1]} dimensions)"


@functools.lru_cache(maxsize=2)
@torch.inference_mode(False)
def _rotation(n: int, seed: int) -> Tensor:
    """Uniform among the orthogonal matrices."""
    normal = standard_normal(n, n, generator(seed, Stream.ROTATION), torch.float64)
    basis, triangle = torch.linalg.qr(normal)
    return basis * triangle.diagonal().sign()

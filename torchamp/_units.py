"""The algebra of per-unit means and covariances: the one place that branches on K.

With one hidden unit a "vector" and a "matrix" are both plain numbers, so that tensors have shape
(*batch, N). The step and the operators are written against this interface alone.
"""

import torch
from torch import Tensor


class Units:
    """K = 1. Covariances shared by all rows keep a row axis of length 1."""

    k = 1
    shape: tuple[int, ...] = ()

    def columns(self, vectors: Tensor) -> Tensor:
        """As (*batch, rows, K), the form that operators take."""
        return vectors[..., None]

    def vectors(self, columns: Tensor) -> Tensor:
        return columns[..., 0]

    def average(self, matrices: Tensor) -> Tensor:
        """The mean over rows."""
        return matrices.mean(-1, keepdim=True)

    def apply(self, matrix: Tensor, vectors: Tensor) -> Tensor:
        return matrix * vectors

    def gram(self, left: Tensor, right: Tensor) -> Tensor:
        """The mean over rows of left right^T."""
        return self.average(left * right)

    def identity(self, multiple: Tensor) -> Tensor:
        """`multiple`, of shape (*batch,), times the identity."""
        return multiple[..., None]

    def size(self, matrix: Tensor) -> Tensor:
        """The mean eigenvalue, of shape (*batch,)."""
        return matrix[..., 0]

    def at_least(self, matrix: Tensor, floor: Tensor) -> Tensor:
        """The matrix with no eigenvalue below `floor`, of shape (*batch,)."""
        return torch.maximum(matrix, floor[..., None])

    def mean_square(self, vectors: Tensor) -> Tensor:
        """Over rows and units, of shape (*batch,)."""
        return self.columns(vectors).square().mean((-2, -1))


def per_member(value: Tensor, like: Tensor) -> Tensor:
    """`value`, of shape (*batch,), with axes added to broadcast against `like`."""
    return value.reshape(value.shape + (1,) * (like.dim() - value.dim()))

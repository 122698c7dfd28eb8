"""The exact posterior of weights x_j ~ N(guess_j, spread_j), seen through Gaussian labels.

Row i has the noise `noise / precisions_i`, and there is an intercept with a flat prior. Each
solution factorises a matrix of side min(M, N).
"""

import torch
from torch import Tensor


class Rows:
    """Centring with the rows' precisions makes the intercept independent of the weights."""

    def __init__(self, F: Tensor, targets: Tensor, precisions: Tensor) -> None:
        self.precisions, self.total = precisions, float(precisions.sum())
        self.centre = precisions @ F / self.total
        self.level = float(precisions @ targets) / self.total
        self.roots = precisions.sqrt()
        self.F = (F - self.centre).mul_(self.roots[:, None])
        self.y = (targets - self.level) * self.roots
        self.gram = self.F.T @ self.F if F.shape[0] > F.shape[1] else None


class Solution:
    """`A` and `B` are what the labels and the other weights say of each: exp(B x - A x^2 / 2)."""

    def __init__(self, rows: Rows, guess: Tensor, spread: Tensor, noise: float) -> None:
        self.rows, self.spread, self.noise = rows, spread, noise
        self.scales = scales = (spread / noise).sqrt()
        F, residual = rows.F, rows.y - rows.F @ guess
        if rows.gram is None:
            scaled = F * scales
            self.root = _root_of_identity_plus(scaled @ scaled.T)
            self.whitened = torch.linalg.solve_triangular(self.root, F, upper=False)
            gain = torch.linalg.vector_norm(self.whitened, dim=0).square() / noise
            retained = 1 - spread * gain
            pull = self._solve(residual) @ F / noise
        else:
            self.root = _root_of_identity_plus(rows.gram * scales * scales[:, None])
            retained = torch.cholesky_inverse(self.root).diagonal()
            gain = (1 - retained) / spread
            pull = self._solve(scales * (residual @ F)) / (scales * noise)
        eps = torch.finfo(F.dtype).eps
        retained = retained.clamp(eps, 1)
        self.mean, self.variance = guess + spread * pull, spread * retained
        self.A = gain.clamp(min=0) / retained
        self.B = self.A * guess + pull / retained
        self.freedom = float((1 - retained).sum())
        self.fitted = F @ self.mean
        self.misfit = float((rows.y - self.fitted).square().sum())
        # ln of the integral of the prior times exp(-|y - F x|^2 / (2 noise)).
        self.log_z = -0.5 * (self.misfit / noise + float(spread @ pull.square()))
        self.log_z -= float(self.root.diagonal().log().sum())

    def fields(self) -> tuple[Tensor, Tensor]:
        """The mean and variance of each row's field."""
        rows = self.rows
        if rows.gram is None:
            leverage = 1 - torch.cholesky_inverse(self.root).diagonal()
        else:
            whitened = torch.linalg.solve_triangular(
                self.root.T, rows.F * self.scales, upper=True, left=False
            )
            leverage = whitened.square().sum(-1)
        variance = self.noise * (leverage.clamp(min=0) / rows.precisions + 1 / rows.total)
        return rows.level + self.fitted / rows.roots, variance

    def known(self) -> Tensor:
        """The weights have the covariance diag(spread) - known^T known."""
        if self.rows.gram is None:
            return self.whitened * self.spread / self.noise**0.5
        return known_from(self.rows.gram / self.noise, self.spread)

    def _solve(self, vector: Tensor) -> Tensor:
        return torch.cholesky_solve(vector[:, None], self.root)[:, 0]


def known_from(precision: Tensor, spread: Tensor) -> Tensor:
    """(diag(1 / spread) + precision)^-1 = diag(spread) - known^T known."""
    roots = spread.sqrt()
    values, basis = torch.linalg.eigh(precision * roots * roots[:, None])
    values = values.clamp(min=0)
    return (values / (1 + values)).sqrt()[:, None] * basis.T * roots


def _root_of_identity_plus(matrix: Tensor) -> Tensor:
    matrix.diagonal().add_(1)
    root, has_failed = torch.linalg.cholesky_ex(matrix)
    return root * torch.nan if has_failed else root  # which ends the run as diverged

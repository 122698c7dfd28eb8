"""Multinomial logistic regression on a small table, with the whole covariance of its weights.

The weights, with the intercepts as one more feature, are W ~ N(mean, covariance). They live in the
K - 1 directions that the softmax can see. Each label is replaced by the Gaussian site that has its
slope and curvature, averaged over that law of its fields z (Opper and Archambeau, Neural Comput.
21, 786). With p = softmax(z)::

    L = E (diag p - p p^T),    pull = L E z + onehot(y) - E p

A sparse prior gets a site for each feature, as in `ep.py`.
"""

import dataclasses
import math
from typing import Any

import scipy.linalg
import torch
from torch import Tensor

from torchamp._engine.layer import Layer
from torchamp._tabular.baselines import IMAGINED_VARIANCE
from torchamp._tabular.ep_remedies import SURENESS, VISIBLE, imagined_zeros, tamed
from torchamp._tabular.parts import LEVEL_VARIANCE
from torchamp._tabular.table import Table

# The most weights, and multiplications in a step: about a tenth of a second's worth.
_MOST_WEIGHTS, _MOST_WORK = 1000, 2e9
_POINTS = 32  # of Sobol's sequence, each with its mirror image
_BLOCK = 2**18  # numbers, which stay in the cache
_PACE = 0.6  # the share of its move that a site takes
_LEAST_SPREAD = 1e-8  # of a site, over the slab


def suits(table: Table, k: int) -> bool:
    m, n = table.F.shape
    count = (n + 1) * (k - 1)
    return count <= _MOST_WEIGHTS and m * count**2 <= _MOST_WORK


@dataclasses.dataclass(frozen=True, kw_only=True)
class ClassState:
    density: float
    slab: float
    # The sites: N(guess, spread) for each feature, and exp(pulls . z - z . L z / 2) for each row.
    guess: Tensor
    spread: Tensor
    pulls: Tensor
    L: Tensor
    # What the last step found.
    mean: Tensor  # (N + 1, K - 1)
    covariance: Tensor | None = None  # (N + 1, K - 1, N + 1, K - 1)
    inclusion: Tensor | None = None
    fields: tuple[Tensor, Tensor] | None = None  # each row's mean and covariance
    mismatch: float = 0.0


class ClassEP(Layer[ClassState]):
    def __init__(self, table: Table, k: int, density: float) -> None:
        super().__init__()
        self.density, self.F = density, torch.nn.functional.pad(table.dense, (0, 1), value=1.0)
        self.basis = torch.from_numpy(scipy.linalg.helmert(k).T)  # (K, K - 1), orthonormal
        self.labels = torch.nn.functional.one_hot(table.y.long(), k).double()
        self.pairs = first, second = tuple(torch.triu_indices(k - 1, k - 1, device="cpu"))
        self.places = first.new_empty(k - 1, k - 1)  # of each pair, either way round
        self.places[first, second] = self.places[second, first] = torch.arange(
            len(first), device="cpu"
        )
        self.rows = max(_BLOCK // (self.F.shape[1] * len(first)), 1)
        with torch.device("cpu"):
            sobol = torch.quasirandom.SobolEngine(k - 1, True, 0).draw(_POINTS, dtype=torch.float64)
        points = torch.special.ndtri(sobol.clamp(min=1e-12))
        whitening = torch.linalg.cholesky(points.T @ points / _POINTS).inverse().T
        self.points = torch.cat([points, -points]) @ whitening

    def init(self, data: Table) -> ClassState:
        """With the labels' sites at the classes' shares, and every feature given its chance."""
        shares, (m, n) = data.weights @ self.labels / data.count, self.F.shape
        L = self.basis.T @ (shares.diag() - shares.outer(shares)) @ self.basis
        zeros = self.F.new_zeros(n, len(L))
        return ClassState(
            density=self.density,
            slab=1 / self.density,
            guess=zeros,
            spread=zeros.new_tensor([1.0] * (n - 1) + [LEVEL_VARIANCE]),
            pulls=(self.labels - shares) @ self.basis + L @ (shares.log() @ self.basis),
            L=L.expand(m, -1, -1),
            mean=zeros,
        )

    def forward(self, state: ClassState, data: Table) -> ClassState:
        F, (n, d) = self.F, state.mean.shape
        precision = self._to_weights(data.weights[:, None, None] * state.L).reshape(n * d, -1)
        precision.diagonal().add_(1 / state.spread.repeat_interleave(d))
        covariance = torch.cholesky_inverse(torch.linalg.cholesky_ex(precision).L)
        pull = F.T @ (data.weights[:, None] * state.pulls) + state.guess / state.spread[:, None]
        mean = (covariance @ pull.flatten()).view(n, d)
        V = self._to_rows(covariance.reshape(n, d, n, d))
        solved = dataclasses.replace(
            state, mean=mean, covariance=covariance.reshape(n, d, n, d), fields=(F @ mean, V)
        )
        return self._prior_matched(self._labels_matched(solved), data)

    def change(self, old: ClassState, new: ClassState, data: Table) -> Tensor:
        """That of the probabilities, since the weights of separable classes creep for long."""
        before, after = ((self.F @ s.mean @ self.basis.T).softmax(-1) for s in (old, new))
        moved = (data.weights @ (after - before).square().sum(-1) / data.count).sqrt()
        return (moved + new.mismatch).clamp(min=math.log(new.slab / old.slab) ** 2)

    def left_out_fit(self, state: ClassState, data: Table, share: float = 1.0) -> float:
        """The sum of ln P(a label | the other rows), with this share of the fields' variance."""
        assert state.fields is not None
        (z, V), own = state.fields, data.weights.clamp(max=1)[:, None, None]
        V = torch.linalg.inv(torch.linalg.inv(V) - own * state.L)
        omega = z - (own * V @ (state.pulls[..., None] - state.L @ z[..., None]))[..., 0]
        chances = (self._chances(omega, share * V).mean(1) * self.labels).sum(-1)
        return float(data.weights @ chances.nan_to_num(0).clamp(min=1e-30).log())

    def _to_weights(self, L: Tensor) -> Tensor:
        """The sum over rows of f f^T (x) L. Each pair of classes is worked out once."""
        blocks = zip(*(part.split(self.rows) for part in (self.F, L[:, *self.pairs])), strict=True)
        total: Any = sum(F.T @ (F[:, :, None] * one[:, None]).flatten(1) for F, one in blocks)
        return total.view(len(total), len(total), -1)[..., self.places].transpose(1, 2)

    def _to_rows(self, covariance: Tensor) -> Tensor:
        """f . covariance f for each row, (M, K - 1, K - 1)."""
        halves, n = covariance.transpose(1, 2)[:, :, *self.pairs].flatten(1), len(covariance)
        found = [F[:, None] @ (F @ halves).view(len(F), n, -1) for F in self.F.split(self.rows)]
        return torch.cat(found)[:, 0, self.places]

    def _chances(self, z: Tensor, V: Tensor) -> Tensor:
        """The softmax at each point of each row's law, (M, points, K)."""
        return (
            (z[:, None] + self.points @ torch.linalg.cholesky_ex(V).L.mT) @ self.basis.T
        ).softmax(-1)

    def _labels_matched(self, state: ClassState) -> ClassState:
        assert state.fields is not None
        z, p = state.fields[0], self._chances(*state.fields)
        L = self.basis.T @ (p.mean(1).diag_embed() - p.mT @ p / p.shape[1]) @ self.basis
        pulls = (L @ z[..., None])[..., 0] + (self.labels - p.mean(1)) @ self.basis
        return dataclasses.replace(
            state, L=state.L.lerp(L, _PACE), pulls=state.pulls.lerp(pulls, _PACE)
        )

    def _prior_matched(self, state: ClassState, table: Table) -> ClassState:
        """New sites for the features; and the slab and density, by the rules of `ep_remedies`."""
        assert state.covariance is not None
        m, spread, (n, d) = state.mean[:-1], state.spread[:-1, None], state.mean[:-1].shape
        own, one = state.covariance.diagonal(0, 0, 2).movedim(-1, 0)[:-1], self.basis.T @ self.basis
        precision = torch.linalg.inv(own)
        A = precision - one / spread[..., None]
        B = (precision @ m[..., None])[..., 0] - state.guess[:-1] / spread
        width = state.slab * torch.linalg.inv(one + state.slab * A)  # of a feature that matters
        present = (width @ B[..., None])[..., 0]
        odds = ((present * B).sum(-1) + (width / state.slab).logdet()) / 2
        chances = (odds + odds.new_tensor(state.density).logit()).sigmoid()[:, None]

        squares, freedom = (
            (chances * present.square()).sum(),
            (chances[..., None] * A * width).sum(),
        )
        imagined = IMAGINED_VARIANCE if state.density == 1 else VISIBLE * n * (d + 1) / table.count
        slab = tamed(float((squares + imagined) / (freedom + 1)), state.slab)
        if state.density == 1:
            spreads = state.spread.index_fill(0, torch.arange(n, device="cpu"), slab)
            return dataclasses.replace(state, slab=slab, spread=spreads, inclusion=chances[:, 0])

        a = chances * present
        v = chances * (width.diagonal(0, 1, 2) + (1 - chances) * present.square()).mean(
            -1, keepdim=True
        )
        new = v.lerp(v.new_tensor(slab), chances**SURENESS).clamp(min=_LEAST_SPREAD * slab)
        # Both are damped as moments, and the site's mean is the one that gives that mean.
        new, a = spread.lerp(new, _PACE), m.lerp(a, _PACE)
        guess = a + new * ((A @ a[..., None])[..., 0] - B)
        return dataclasses.replace(
            state,
            slab=slab,
            density=(float(chances.sum()) + 1) / (n + 2 + imagined_zeros(table)),
            guess=torch.cat([guess, state.guess[-1:]]),
            spread=torch.cat([new[:, 0], state.spread[-1:]]),
            inclusion=chances[:, 0],
            mismatch=float((a - m).norm() / (m.square().sum() + v.sum()).sqrt()),
        )

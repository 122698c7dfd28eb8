"""A raw table as AMP sees it: whitened, with a signal whose amplitude differs from row to row."""

import dataclasses
import math
from collections.abc import Collection, Sequence
from typing import Self

import torch
from torch import Tensor

from torchamp._core.tensors import require_entries
from torchamp._low_rank.data import SpikedData
from torchamp._low_rank.model import LowRankModel
from torchamp._low_rank.observations import Observations
from torchamp._low_rank.spectrum import noise_edge
from torchamp._low_rank.whitening import Whitening, centred_logs, inverse, whiten
from torchamp.operators._dense import Dense
from torchamp.operators._products import Products

# In units of Tracy and Widom's law. White noise passes it once in a hundred.
_STANDS_OUT = 2.0
# If nothing stands out, the first guess of 1 / noise is this share of the spectral threshold.
_UNSEEN = 0.5
# Column means with this many times the power that the prior's mean explains are offsets.
_UNEXPLAINED = 2.0


class RawTable(Observations):
    """W = (s u) (t v)^T / sqrt(N) + Z, with amplitudes s and t for each row and column.

    Attributes:
        scales: of the noise, for each factor.
        quietness: -ln scales, less its mean.
        first_snr: a first guess of the mean of (s t)^2, from the spectrum.
    """

    least_variance = 1.0
    amplitudes: Sequence[Tensor] = ()
    _level: Tensor | None = None  # the unit column along which offsets were taken out of W

    def __init__(
        self, model: LowRankModel, data: SpikedData, backend: str, learn: Collection[str]
    ) -> None:
        require_entries(data.Y, "EM for a spiked model")
        model._check(data.Y)
        Y = model._gaussian_form(dataclasses.replace(data, noise=1.0))[0]
        self.order, self.units, self.sizes, self.n = 2, model._units, Y.shape[-2:], Y.shape[-1]
        self.observed, self._is_gaussian = data.observed, Y is data.Y
        self._is_symmetric = len(model.priors) == 1
        if self._is_symmetric and not model.priors[0].has_zero_mean():
            learn = set(learn) - {"offsets"}
        found = whiten(Y, model.rank, self._is_symmetric, data.observed < 1, learn)
        if not Y.is_meta and not (found.top.values[..., 0] > 0).all():
            raise ValueError("Y is constant along each column, so there is nothing to find.")

        moments = [self._matrix(moment) for moment in model.second_moments(Y)]
        self.offsets, W = found.offsets, found.W
        if "offsets" in learn and not self._is_symmetric:
            zero = Y.new_zeros(1, *self.units.shape)
            prior = model.priors[0]
            mean = model._signal(prior, self.units.denoise(prior, self.units.outer(zero), zero)[0])
            fixed = self._matrix(self.units.outer(mean))
            moments[0] = moments[0] - fixed
            ratio = (fixed * moments[1]).sum() / _largest(moments)
            W = self._with_the_means_explained(found, Y, ratio * (not prior.has_zero_mean()))

        self.products = Products(Dense(W, self._is_symmetric), self.units, backend)
        self.scales = [found.rows, found.columns][: len(model.priors)]
        self.quietness = [-centred_logs(scales) for scales in self.scales]
        self.snr = self.gain = torch.ones_like(W[..., 0, 0])
        self.diagonal = None
        self.first_snr = self._spike(found) / (self.sizes[0] * _largest(moments))

    def with_amplitudes(self, amplitudes: Sequence[Tensor]) -> Self:
        other = object.__new__(type(self))  # since `torch.compile` cannot follow `copy`
        vars(other).update(vars(self))
        other.amplitudes = amplitudes
        return other

    def entering(self, side: int, a: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
        factors = self._factors(side)
        scaled = factors * a
        return scaled - self._along_offsets(side, scaled), self.units.outer(factors) * variance

    def message(
        self, a: Tensor, variance: Tensor, memory: Tensor, transpose: bool
    ) -> tuple[Tensor, Tensor]:
        own = int(transpose)
        factors = self._factors(own)
        taken = self._along_offsets(own, factors * memory)
        other = self.entering(len(self.scales) - 1 - own, a, variance)
        A, B = super().message(*other, factors * memory - taken, transpose)
        # Along the offsets W says nothing, and the estimate keeps what it had. Any remnant of the
        # centring would push it on at every step.
        B = B - self._along_offsets(own, B) + self.units.apply(A, taken)
        return self.units.outer(factors) * A, factors * B

    def _factors(self, side: int) -> Tensor:
        amplitudes = self.amplitudes[side]
        return self.units.vectors(amplitudes[..., None].expand(*amplitudes.shape, self.units.k))

    def _along_offsets(self, side: int, vectors: Tensor) -> Tensor:
        if side == 1 or self._level is None:
            return torch.zeros_like(vectors)
        columns = self.units.columns(vectors)
        return self.units.vectors(self._level * (self._level * columns).sum(-2, keepdim=True))

    def _with_the_means_explained(self, found: Whitening, Y: Tensor, ratio: Tensor) -> Tensor:
        """W, with the column means put back if they could be the mean of the rows' prior at work.

        `ratio` is the power that this mean gives Y, over that of its strongest other direction.
        """
        level, means = inverse(found.rows), found.offsets * inverse(found.columns)
        length = torch.linalg.vector_norm(level, dim=-1, keepdim=True)
        explained = self.n + ratio * found.top.values[..., :1].square()
        power = (length * means).square().sum(-1, keepdim=True)
        is_signal = (ratio > 0) & (power < _UNEXPLAINED * explained)
        self.offsets, self._level = (
            ~is_signal * found.offsets,
            (~is_signal * level / length)[..., None],
        )
        restored = level[..., None] * (is_signal * means)[..., None, :]
        return found.W + restored * (Y != 0) if self.observed < 1 else found.W + restored

    def _spike(self, found: Whitening) -> Tensor:
        """The signal's top squared singular value l, which shows in W as (l + M) (l + N) / l."""
        (m, n), top = self.sizes, found.top.values[..., 0]
        excess = top.square() - m - n
        spike = (excess + (excess.square() - 4 * m * n).relu().sqrt()) / 2
        stands_out = top > noise_edge(m, n, self._is_symmetric, _STANDS_OUT)
        return torch.where(stands_out, spike, _UNSEEN * math.sqrt(m * n))

    def _matrix(self, shared: Tensor) -> Tensor:
        return shared.reshape(self.units.k, self.units.k)


def _largest(moments: Sequence[Tensor]) -> Tensor:
    """The power of the signal's strongest direction."""
    return torch.linalg.matrix_norm(moments[0] @ moments[-1], 2)

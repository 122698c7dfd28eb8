"""Some rows of a fast unitary transform. F is never formed."""

import abc
import math
from typing import Any, Self

import torch
from torch import Tensor

from torchamp._core.arguments import as_count
from torchamp._core.random import Stream, generator
from torchamp._core.tensors import as_tensor
from torchamp._core.tracing import complex_type, kept
from torchamp.operators._base import Operator

_HADAMARD_BLOCK = 32  # the size of each factor of the Kronecker product


class _Transform(Operator):
    _has_orthonormal_rows = True
    _is_complex = False

    def __init__(self, mask: Any, *, scramble: int | None = None) -> None:
        mask = as_tensor("mask", mask)
        if mask.dtype != torch.bool or mask.dim() == 0 or not mask.any():
            raise ValueError(
                "mask must be a boolean array shaped like the signal, and True for each "
                f"coefficient that is measured; got {mask.dtype} of shape {tuple(mask.shape)}, "
                f"with {int(mask.count_nonzero())} nonzero entries."
            )
        self._grid, self._kept = mask.shape, mask.flatten().nonzero()[:, 0]
        self._axes, n = tuple(range(-mask.dim(), 0)), mask.numel()
        self.shape = torch.Size((len(self._kept), n))
        self._order = self._signs = None
        if scramble is not None:
            source = generator(as_count("scramble", scramble, 0), Stream.MATRIX)
            self._order = torch.randperm(n, generator=source, device="cpu")
            self._signs = 2 * torch.randint(2, (n,), generator=source, device="cpu").char() - 1
        self._place(mask.device, torch.get_default_dtype())

    @abc.abstractmethod
    def _forward(self, signals: Tensor) -> Tensor: ...

    @abc.abstractmethod
    def _inverse(self, coefficients: Tensor) -> Tensor: ...

    def _place(self, device: torch.device, precision: torch.dtype) -> Self:
        self.device, self.dtype = device, complex_type(precision) if self._is_complex else precision
        self._kept = self._kept.to(device)
        if self._order is not None and self._signs is not None:
            self._order, self._signs = self._order.to(device), self._signs.to(device)
        return self

    def _times(self, rows: Tensor, transpose: bool, backend: str) -> Tensor:
        batch, n = rows.shape[:-1], self.shape[-1]
        if not transpose:
            if self._order is not None and self._signs is not None:
                rows = rows.index_select(-1, self._order) * self._signs
            whole = self._forward(rows.reshape(*batch, *self._grid))
            return whole.reshape(*batch, n).index_select(-1, self._kept)
        whole = rows.new_zeros(*batch, n).index_copy(-1, self._kept, rows)
        rows = self._inverse(whole.view(*batch, *self._grid)).reshape(*batch, n)
        if self._order is not None and self._signs is not None:
            rows = torch.zeros_like(rows).index_copy(-1, self._order, rows * self._signs)
        return rows


class Fourier(_Transform):
    """The coefficients of the unitary discrete Fourier transform that `mask` picks out.

    A product takes O(N log N) time and O(N) memory. Signals are flattened, and coefficients are in
    the order of `torch.fft.fftn(signal)[mask]`. F is complex: use a complex prior, or for a real
    signal `GLMData.as_real`.

    Args:
        mask: boolean and shaped like the signal, with any number of axes.
        scramble: a seed. The signal is then shuffled and its signs flipped before the transform,
            after which theory holds for any signal and any mask.

    >>> F = Fourier(torch.tensor([True, False, True, False]))
    >>> F.multiply(torch.tensor([1.0, 2.0, 3.0, 4.0]))
    tensor([ 5.+0.j, -1.+0.j])
    """

    _is_complex = True

    def _forward(self, signals: Tensor) -> Tensor:
        return torch.fft.fftn(signals, dim=self._axes, norm="ortho")

    def _inverse(self, coefficients: Tensor) -> Tensor:
        return torch.fft.ifftn(coefficients, dim=self._axes, norm="ortho")


class Cosine(_Transform):
    """As `Fourier`, for the orthonormal cosine transform of type II. F is real.

    Its squared entries are taken to be equal, as they are on average.

    Args:
        mask, scramble: as in `Fourier`.

    >>> Cosine(torch.tensor([True, False, False, False])).to_dense()
    tensor([[0.5000, 0.5000, 0.5000, 0.5000]])
    """

    def _forward(self, signals: Tensor) -> Tensor:
        for axis in self._axes:
            x = signals.movedim(axis, -1)
            spectrum = torch.fft.rfft(x, 2 * x.shape[-1])[..., :-1]
            signals = (spectrum * _half_shift(x)).real.movedim(-1, axis)
        return signals

    def _inverse(self, coefficients: Tensor) -> Tensor:
        for axis in self._axes:
            c = coefficients.movedim(axis, -1)
            padded = torch.fft.fft(c * _half_shift(c), 2 * c.shape[-1])
            coefficients = padded[..., : c.shape[-1]].real.movedim(-1, axis)
        return coefficients


class Hadamard(_Transform):
    """As `Fourier`, for the Walsh-Hadamard transform in Sylvester's order. N is a power of two.

    Args:
        mask, scramble: as in `Fourier`.

    >>> Hadamard(torch.tensor([False, True, False, False])).to_dense()
    tensor([[ 0.5000, -0.5000,  0.5000, -0.5000]])
    """

    def __init__(self, mask: Any, *, scramble: int | None = None) -> None:
        super().__init__(mask, scramble=scramble)
        if (n := self.shape[-1]).bit_count() != 1:
            raise ValueError(
                f"A Hadamard transform needs a power of two, got {n} entries. Pad the signal to "
                f"{2 ** n.bit_length()}, or use Cosine."
            )
        self._grid = torch.Size((n,))

    def _forward(self, signals: Tensor) -> Tensor:
        shape, left = signals.shape, self.shape[-1]
        while left > 1:  # each round transforms the last few bits of the index, and rotates them
            size = min(left, _HADAMARD_BLOCK)
            block = _sylvester(size, signals.dtype, signals.device)
            signals = (block @ signals.reshape(*shape[:-1], -1, size).mT).reshape(shape)
            left //= size
        return signals

    def _inverse(self, coefficients: Tensor) -> Tensor:
        return self._forward(coefficients)


def _half_shift(like: Tensor) -> Tensor:
    """Moves the Fourier transform of the padded signal by half a sample, and normalises it."""
    n = like.shape[-1]
    k = torch.arange(n, dtype=like.dtype, device=like.device)
    return torch.polar(((1 + k.clamp(max=1)) / n).sqrt(), -math.pi / (2 * n) * k)


@kept(64)
def _sylvester(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    signs = pair = torch.tensor([[1, 1], [1, -1]], dtype=dtype, device=device)
    while len(signs) < size:
        signs = torch.kron(pair, signs)
    return signs / math.sqrt(size)

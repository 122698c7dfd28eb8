"""F as a layer sees it: two products, and one sweep that may fuse them."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchamp._core.units import Units, per_member, squared_modulus
from torchamp.channels import Channel, Linear
from torchamp.operators._base import Operator
from torchamp.operators._device_sweep import sweep_on_device
from torchamp.operators._intake import as_operator

_MOST_LABELS = 8  # in a table of one unit's score, which has a curve for each


class Sweep(NamedTuple):
    omega: Tensor  # for this process's rows
    V: Tensor  # as the channel saw it
    g: Tensor  # for this process's rows
    Ft_g: Tensor  # F^T g
    A: Tensor  # -|F|^2^T dg, for each column or for all alike
    power: Tensor  # the same with g g^T for -dg; under the model the two agree


class Products:
    """F of shape (*batch, M, N). Vectors may have more batch axes in front, which share it."""

    parts = 1  # real measurements in a sample, for each real number in a weight

    def __init__(self, F: Tensor | Operator, units: Units, backend: str = "auto") -> None:
        self.F, self.units, self.backend = as_operator(F), units, backend
        self.m, self.n = self.F.shape[-2:]

    def multiply(self, a: Tensor) -> Tensor:
        """F a."""
        return self._product(a, transpose=False)

    def multiply_transposed(self, g: Tensor) -> Tensor:
        """F^T g."""
        return self._product(g, transpose=True)

    def multiply_squared(self, variances: Tensor, transpose: bool = False) -> Tensor:
        """|F|^2 v, entry by entry, for a variance or covariance in each row."""
        units, axes = self.units, 2 * len(self.units.shape)
        columns = variances.reshape(*variances.shape[: variances.dim() - axes], -1)
        product = self.F._on_columns(columns, transpose, squared=True)
        return product.reshape((*product.shape[:-1], *units.shape, *units.shape))

    def local(self) -> "Products":
        """This process's rows alone."""
        return type(self)(self.F._local, self.units, self.backend)

    def own(self, whole: Tensor) -> Tensor:
        """The vectors of this process's rows."""
        return self.F._own(whole, -1 - len(self.units.shape))

    def whole(self, own: Tensor) -> Tensor:
        return self.F._whole(own, -1 - len(self.units.shape))

    def mean_square(self, own: Tensor) -> Tensor:
        """Over the rows of all processes."""
        share = self.F._local.shape[-2] / self.m
        return self.F._summed(share * self.units.mean_square(own))[0]

    def sweep(
        self,
        a: Tensor,
        offset: Tensor,
        channel: Channel,
        y: Tensor,
        V: Tensor,
        scale: Tensor | None,
        backward: Tensor | None = None,
    ) -> Sweep:
        """g, dg = channel.score(y, F a - offset, V), and all that a step needs of them.

        `offset` and `y` cover this process's rows. `scale` is N times the variance of the entries;
        without it, each column gets its own A. A `backward` matrix takes the place of F in the
        second product.
        """
        units, local, fused = self.units, self.local(), None
        if scale is not None and backward is None:
            fused = local._one_pass(a, offset, channel, y, V, scale)
        omega, g, dg, field = fused or local._two_passes(a, offset, channel, y, V, backward)
        if scale is None:
            terms = torch.stack([-dg, squared_modulus(g)])
            A, power = self.parts * local.multiply_squared(terms, transpose=True)
        else:
            share = per_member(self.parts * local.m / self.n * scale, V)
            A, power = -share * units.average(dg), share * units.gram(g, g)
        return Sweep(omega, V, g, *self.F._summed(field, A, power))

    def _two_passes(
        self,
        a: Tensor,
        offset: Tensor,
        channel: Channel,
        y: Tensor,
        V: Tensor,
        backward: Tensor | None,
    ) -> tuple[Tensor, ...]:
        omega = self.multiply(a) - offset
        g, dg = channel._served_by(self.backend).score(y, omega, V)
        second = self
        if backward is not None:
            second = type(self)(backward.to(omega), self.units, self.backend)
        return omega, g, dg, second.multiply_transposed(g)

    def _one_pass(
        self, a: Tensor, offset: Tensor, channel: Channel, y: Tensor, V: Tensor, scale: Tensor
    ) -> tuple[Tensor, ...] | None:
        """omega, g, dg and F^T g in one read of F, where that can be done."""
        is_single = a.dim() == 1 + len(self.units.shape)
        if not (is_single and a.dtype == offset.dtype == torch.float32):
            return None
        has_curves = isinstance(channel, Linear) or 0 < len(channel.labels or ()) <= _MOST_LABELS
        if a.dim() == 1 and not has_curves:
            return None
        if a.dim() == 1 and (stored := self.F._for_triton(self.backend, a, offset, y, V)):
            return sweep_on_device(stored, a, offset, channel, y, V, _reach(a, offset, scale))
        if (stored := self.F._for_kernels(self.backend, a, offset, y, V)) is None:
            return None
        from torchamp.operators._host_sweep import sweep_on_host, sweep_units_on_host  # loads Numba

        if a.dim() == 1:
            return sweep_on_host(stored, a, offset, channel, y, V, _reach(a, offset, scale))
        return sweep_units_on_host(stored, a, offset, channel, y, V)

    def _product(self, vectors: Tensor, transpose: bool) -> Tensor:
        product = self.F._on_columns(self.units.columns(vectors), transpose, self.backend)
        return self.units.vectors(product)


def _reach(a: Tensor, offset: Tensor, scale: Tensor) -> Tensor:
    """A bound on nearly every |omega|."""
    return 6 * (scale * a.square().mean()).sqrt() + offset.abs().max()


class OfRealWeights(Products):
    """For a complex F. A real x then has the weight exp(2 Re(B) x - A x^2), so A and B double."""

    parts = 2

    def multiply_transposed(self, g: Tensor) -> Tensor:
        return 2 * super().multiply_transposed(g).real

"""The contract of a form of F."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor
from torch.testing import assert_close

from torchamp._core.random import Stream, generator
from torchamp.checks import _devices
from torchamp.checks._promises import NotApplicable, kept, require
from torchamp.operators import Custom, Sparse
from torchamp.operators._intake import as_matrix, as_operator

_VECTORS = 3
_ROUNDINGS = 1000  # that a product may be off by, relative to its size


def check_operator(F: Any, *, skip: Collection[str] = ()) -> list[str]:
    """Check the products of anything that `GLMData` takes as F, such as an `operators.Custom`.

    They must be linear, repeatable, alike for one vector and for many, and adjoint::

        <y, F x> = <F^H y, x>

    Args:
        F: the matrix or operator. It is tried on a few random vectors, and never formed.
        skip: names of checks to leave out.

    Returns:
        The names of the checks that ran. "device" does not run for `Custom` and `Sparse`.

    >>> import torchamp as ta
    >>> check_operator(ta.operators.Cosine(torch.arange(8) < 5))
    ['purity', 'linearity', 'adjoint', 'batches', 'dtypes', 'gradients', 'device']
    """
    F = as_operator(as_matrix(F))
    source, (*batch, m, n) = generator(0, Stream.PROBE), F.shape
    y, x = (
        torch.randn(_VECTORS, *batch, size, generator=source, dtype=F.dtype, device="cpu").to(
            F.device
        )
        for size in (m, n)
    )
    products = (F.multiply, x), (F.multiply_transposed, y)

    def agree(found: Tensor, expected: Tensor) -> None:
        precision = max(torch.finfo(t.dtype).eps for t in (found, expected))
        atol = _ROUNDINGS * precision * expected.abs().max().item()
        assert_close(found.to(expected), expected, rtol=0, atol=atol)

    def purity() -> None:
        for product, vectors in products:
            given = vectors.clone()
            first = product(given).clone()
            require(torch.equal(given, vectors), "a product writes into its argument")
            agree(product(given), first)

    def linearity() -> None:
        for product, v in products:
            agree(product(2 * v - 3 * v.roll(1, 0)), 2 * product(v) - 3 * product(v.roll(1, 0)))

    def adjoint() -> None:
        left = torch.linalg.vecdot(y[:, None], F.multiply(x))
        agree(torch.linalg.vecdot(F.multiply_transposed(y)[:, None], x), left)

    def batches() -> None:
        for product, vectors in products:
            agree(torch.stack([product(one) for one in vectors]), product(vectors))

    def dtypes() -> None:
        for precision in torch.float32, torch.float64:
            found = F.to(precision).multiply(x)
            require(found.dtype.to_real() == precision, f"a product is not in {precision}")
            agree(found, F.multiply(x))

    def gradients() -> None:
        leaf = x.clone().requires_grad_()
        with torch.enable_grad():
            agree(torch.autograd.grad(F.multiply(leaf), leaf, y)[0], F.multiply_transposed(y))

    def device() -> None:
        # Torch has no sparse products on the meta device, and a user's functions have their own.
        if isinstance(F, Custom | Sparse):
            raise NotApplicable
        there, vectors = F.to("meta"), x.to("meta")
        there.multiply_transposed(there.multiply(vectors))
        with _devices.stays_on_device():
            there.multiply_transposed(there.multiply(vectors))

    promises = {
        "purity": (purity, "Return a new tensor, and draw any randomness beforehand."),
        "linearity": (linearity, "Take any offset or clipping out of the products."),
        "adjoint": (adjoint, "One product must be the conjugate transpose of the other."),
        "batches": (batches, "Act on the last axis, and on each vector alone."),
        "dtypes": (dtypes, ""),
        "gradients": (gradients, ""),
        "device": (device, _devices.ADVICE),
    }
    return kept(F, promises, skip)

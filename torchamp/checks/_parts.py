"""The contract of a prior or a channel."""

import copy
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor
from torch.testing import assert_close

from torchamp._core.random import Stream, generator
from torchamp._core.ranges import bounded, ranges_of
from torchamp._engine.learnable import Learnable, with_values
from torchamp.channels import Channel
from torchamp.checks import _devices
from torchamp.checks._identities import check_derivatives, check_nishimori, is_on_a_lattice
from torchamp.checks._promises import NotApplicable, kept, require
from torchamp.priors import Prior

# Each gives the arguments of `denoise` or `score`, for a few values of A or V.
Inputs = Callable[[list[float]], tuple[Tensor, ...]]

_ORDINARY = [0.3, 2.0]
_EXTREME = [1e-6, 1e6]
_FLOAT32_ERROR = 1e-3


def check_prior(prior: Prior, *, skip: Collection[str] = ()) -> list[str]:
    """Check a prior's formulas, and that it broadcasts, keeps its dtype and device, and can learn.

    Args:
        prior: the prior to check.
        skip: names of checks to leave out.

    Returns:
        The names of the checks that ran. "derivatives" is `check_derivatives` and "sampler" is
        `check_nishimori`; both need `sample`. "parameters" needs one that can be learned.
    """
    if not isinstance(prior, Prior):
        raise TypeError(f"Expected a prior, got {prior!r}.")

    def inputs(precisions: list[float]) -> tuple[Tensor, ...]:
        A = torch.tensor(precisions, dtype=torch.float64, device="cpu")[:, None]
        r = torch.linspace(-3.1, 2.9, prior._whole_size(12), dtype=torch.float64, device="cpu")
        return A, (A + A.sqrt()) * (r + 0.5j * r.flip(0) if prior.complex_valued else r)

    return _check_part(prior, "denoise", inputs, [0.0, *_EXTREME], skip)


def check_channel(channel: Channel, *, skip: Collection[str] = ()) -> list[str]:
    """Check a channel's formulas, and that it broadcasts, keeps dtype and device, and can learn.

    Args:
        channel: the channel to check.
        skip: names of checks to leave out.

    Returns:
        The names of the checks that ran, as in `check_prior`.
    """
    if not isinstance(channel, Channel):
        raise TypeError(f"Expected a channel, got {channel!r}.")

    def inputs(variances: list[float]) -> tuple[Tensor, ...]:
        y = channel._probe_labels()[:4]
        V = torch.tensor(variances, dtype=torch.float64, device="cpu")
        omega = channel._probe_fields(len(y))
        return y, omega.expand(len(V), *omega.shape), channel._units.identity(V)

    return _check_part(channel, "score", inputs, _EXTREME, skip)


def _check_part(
    part: Any, method: str, inputs: Inputs, extremes: list[float], skip: Collection[str]
) -> list[str]:
    def needs_sampler(check: Callable[[Any], object]) -> None:
        if isinstance(part, Prior) and part.is_penalty:
            raise NotApplicable
        try:
            check(part)
        except NotImplementedError:
            raise NotApplicable from None

    def shapes_and_dtypes() -> None:
        wide = inputs(_ORDINARY)
        narrow = [t.to(torch.complex64 if t.is_complex() else torch.float32) for t in wide]
        exact, single = (getattr(part, method)(*arguments) for arguments in (wide, narrow))
        shape = wide[1].shape
        needed = [shape, shape + shape[2:]]  # with K units, dg is a matrix
        require([t.shape for t in exact] == needed, f"{method} must return the shapes {needed}")
        for low, high in zip(single, exact, strict=True):
            precisions = low.dtype.to_real(), high.dtype.to_real()
            require(precisions == (torch.float32, torch.float64), f"{method} changes the dtype")
            assert_close(low.to(high), high, rtol=_FLOAT32_ERROR, atol=_FLOAT32_ERROR)

    def stays_finite() -> None:
        first, field, *rest = inputs(extremes)
        field = field.clone().requires_grad_()
        found = getattr(part, method)(first, field, *rest)
        require(all(t.isfinite().all() for t in found), f"{method} is not finite")
        (gradient,) = torch.autograd.grad(found[0].real.sum(), field)
        require(gradient.isfinite().all(), f"the gradient of {method} is not finite")

    def stays_on_device() -> None:
        there = getattr(copy.deepcopy(part).to("meta"), method)
        arguments = [t.to("meta") for t in inputs(_ORDINARY)]
        there(*arguments)  # the first call may place its constants
        with _devices.stays_on_device():
            require(all(t.is_meta for t in there(*arguments)), f"{method} leaves the device")

    promises = {
        "derivatives": (lambda: needs_sampler(check_derivatives), ""),
        "sampler": (lambda: needs_sampler(check_nishimori), ""),
        "shapes and dtypes": (
            shapes_and_dtypes,
            "Both results take the common shape and the precision of the arguments.",
        ),
        "extremes": (
            stays_finite,
            f"It was tried with {'A' if method == 'denoise' else 'V'} in {extremes}, which runs "
            "reach. Work with logarithms, as by softmax or log_ndtr.",
        ),
        "device": (stays_on_device, _devices.ADVICE),
        "parameters": (
            lambda: _check_parameters(part, method, inputs(_ORDINARY)),
            "A parameter is a tensor while it is learned. Read it anew in each call, and pass it "
            "only to torch's functions, not to math's.",
        ),
    }
    with torch.enable_grad():
        return kept(part, promises, skip)


def _check_parameters(part: Any, method: str, arguments: tuple[Tensor, ...]) -> None:
    entries = {name: Learnable(name, bounds) for name, bounds in ranges_of(part).items()}
    movable = {name: entry for name, entry in entries.items() if entry.is_movable(part)}
    if not movable:
        raise NotApplicable
    # A part may use other formulas when a gradient is asked for, so the reference asks for one too.
    first, field, *rest = arguments
    expected = getattr(part, method)(first, field.clone().requires_grad_(), *rest)[0].real.detach()
    weights = torch.randn(
        expected.shape, generator=generator(0, Stream.PROBE), device="cpu"
    ).double()
    for name, entry in movable.items():

        def output(raw: Tensor, name: str = name, bounds: Any = entry.bounds) -> Tensor:
            tuned = with_values(part, {name: bounded(raw, bounds)})
            return (weights * getattr(tuned, method)(*arguments)[0].real).sum()

        raw = entry.start(part).clone().requires_grad_()
        found = output(raw)
        require(found.requires_grad, f"{method} has no gradient in {name}")
        assert_close(found, (weights * expected).sum(), rtol=1e-6, atol=1e-6)
        rtol = 0.05 if is_on_a_lattice(part) else 1e-3
        is_right = torch.autograd.gradcheck(output, raw, rtol=rtol, raise_exception=False)
        require(is_right, f"the gradient in {name} is wrong")

"""How often a decoder fails, measured on random frames."""

import dataclasses
import math
import operator
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchamp._core.arguments import as_count, as_floats
from torchamp._core.random import Stream, derived_seed
from torchamp._engine.layer import Layer
from torchamp._engine.learnable import with_values
from torchamp._engine.loop import ConvergenceWarning, solve
from torchamp._engine.model import estimate_of
from torchamp._engine.result import Status
from torchamp._engine.states import mapped
from torchamp._factor_graphs.codes import LDPC
from torchamp._factor_graphs.factors import Parity
from torchamp._factor_graphs.graph import FactorGraph
from torchamp._factor_graphs.layer import BP, kernel
from torchamp._factor_graphs.model import share_wrong

_BITS_IN_A_BATCH = 2**18  # enough to hide Python's cost, and few enough to stay in the cache
# Each batch lays the code out anew, and Numba decodes 16 frames in the time of one. So a long code
# gets a larger batch, as far as memory allows.
_LEAST_FRAMES = 64
_MOST_BITS_IN_A_BATCH = 2**21
_FIRST_STEPS = 4  # after these, and again at twice as many, frames that are done leave the batch


@dataclasses.dataclass(frozen=True, kw_only=True)
class ErrorRates:
    """Each array has an entry for each noise. Intervals, (2, noises), cover 68%.

    Attributes:
        bit_errors: the share of the message's bits that are wrong. An erased one counts as half.
        frame_errors: the share of frames with such a bit.
        bit_interval: from the spread between frames, since a frame's bits fail together.
        frame_interval: Clopper and Pearson's, which bounds the rate even if no frame failed.
    """

    noise: np.ndarray
    frames: np.ndarray
    bit_errors: np.ndarray
    frame_errors: np.ndarray
    bit_interval: np.ndarray
    frame_interval: np.ndarray


@torch.no_grad()
def error_rates(
    code: LDPC,
    noises: Any,
    decoder: Layer[Any] | Callable[[FactorGraph], Any] | None = None,
    *,
    n: int | None = None,
    punctured: Iterable[int] = (),
    max_steps: int = 100,
    failures: int = 100,
    max_frames: int = 10_000,
    seed: int = 0,
    device: torch.device | str | None = None,
) -> ErrorRates:
    """Measure a decoder's bit and frame error rates, on random codewords.

    Args:
        noises: of the code's channel, one for each point of the curve.
        decoder: a layer to run for `max_steps`, by default `BP(code)`. Or any function from the
            data to marginals, such as an `Unrolled` net. One seed sends each the same frames.
        n: the length, if the code is an ensemble.
        punctured: the bits that are not sent, counted from 0. The decoder gets them as erased.
        failures, max_frames: a point ends with the batch in which this many frames have failed,
            or once this many are sent.

    Returns:
        The rates at each noise, with their intervals.

    >>> rates = error_rates(LDPC(3, 6), [0.2, 0.6], n=500, max_frames=20)
    >>> rates.frame_errors.tolist()
    [0.0, 1.0]
    """
    if not isinstance(code, LDPC):
        raise TypeError(f"code must be an LDPC, got {code!r}.")
    noises = [code._as_noise(noise) for noise in as_floats("noises", np.atleast_1d(noises))]
    failures, max_frames = as_count("failures", failures), as_count("max_frames", max_frames)
    n = as_count("n", n or code.length)
    size = max(1, min(max(_BITS_IN_A_BATCH // n, _LEAST_FRAMES), _MOST_BITS_IN_A_BATCH // n))
    unsent = [as_count("A punctured bit", bit, 0) for bit in punctured]
    if max(unsent, default=0) >= n:
        raise ValueError(f"Bit {max(unsent)} is punctured, and the code has bits 0 to {n - 1}.")
    decoder = decoder or BP(code)
    counted = slice(None) if code.message_bits is None else code.message_bits.numpy()
    measured = []
    for noise in noises:
        wrong = np.empty(0)
        while np.count_nonzero(wrong) < failures and len(wrong) < max_frames:
            own_seed = derived_seed(as_count("seed", seed, 0), Stream.TEST, len(wrong))
            batch = min(size, max_frames - len(wrong))
            sent, data = code.sample(n, noise, own_seed, batch=batch, device=device)
            if unsent:
                data = _erased(data, unsent)
            is_layer = isinstance(decoder, Layer)
            found = _decoded(decoder, data, max_steps) if is_layer else estimate_of(decoder(data))
            of_bits = share_wrong(found, sent).cpu().numpy()
            wrong = np.append(wrong, of_bits[:, counted].mean(-1))
        measured.append(_summary(wrong))
    columns = {name: np.array([row[name] for row in measured]).T for name in measured[0]}
    return ErrorRates(noise=np.array(noises), **columns)


def _erased(data: FactorGraph, bits: list[int]) -> FactorGraph:
    fields = data.fields.clone()
    fields[..., bits, :] = -math.log(2)
    return dataclasses.replace(data, fields=fields)


def _decoded(layer: Any, data: FactorGraph, max_steps: int) -> Tensor:
    """The marginals that `solve` gives, without its steps on frames that are already done."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)  # failures are what is being counted
        if type(layer) is not BP:
            return solve(layer, data, max_steps=max_steps).mean
        if kernel(layer, layer.init(data), data):  # and so for the last few frames too
            layer = with_values(layer, {"backend": "numba"})
        mean, state, taken = torch.empty_like(data.fields), None, 0
        frames = torch.arange(len(mean), device=mean.device)
        while True:
            steps = min(max(_FIRST_STEPS, taken), as_count("max_steps", max_steps) - taken)
            result = solve(layer, data, max_steps=steps, state=state)
            mean[frames], taken = result.mean, taken + steps
            is_open = torch.from_numpy(result.status == Status.MAX_STEPS).to(mean.device)
            if taken == max_steps or not is_open.any():
                return mean
            state = result.state
            if not is_open.all():
                frames, data = frames[is_open], _some_frames(data, is_open)
                state = mapped(operator.itemgetter(is_open), state, shared=False)
                state = dataclasses.replace(state, _origin=None)


def _some_frames(data: FactorGraph, chosen: Tensor) -> FactorGraph:
    groups: Any = data.factors
    checks = [Parity(g.variables, g.odd[chosen] if g.odd.dim() > 1 else g.odd) for g in groups]
    return FactorGraph(data.fields[chosen], checks)


def _summary(wrong: np.ndarray) -> dict[str, Any]:
    """`wrong` holds the share of wrong bits in each frame."""
    from scipy.special import betaincinv, ndtr

    frames, failed, tail = len(wrong), np.count_nonzero(wrong), ndtr(-1)
    low = betaincinv(failed, frames - failed + 1, tail) if failed else 0.0
    high = betaincinv(failed + 1, frames - failed, 1 - tail) if failed < frames else 1.0
    # With no failure, nothing says how many bits one would spoil, so it may be half.
    spread = wrong.std() / np.sqrt(frames) if failed else high / 2
    return {
        "frames": frames,
        "bit_errors": wrong.mean(),
        "frame_errors": failed / frames,
        "bit_interval": (max(wrong.mean() - spread, 0), wrong.mean() + spread),
        "frame_interval": (low, high),
    }

"""Random streams that depend only on the seed and on what is being drawn."""

import enum
import functools

import numpy as np
import torch
from torch import Tensor

from torchamp._core.arguments import as_count


class Stream(enum.IntEnum):
    TEACHER = 0
    MATRIX = 1
    LABELS = 2
    START = 3
    PROBE = 4
    TEST = 5
    VALIDATION = 6
    TRAINING = 7
    STUDENT = 8
    ROTATION = 9


def as_seed(seed: int | None) -> int:
    """Without one, it comes from torch's global generator."""
    return (
        int(torch.randint(2**62, (), device="cpu")) if seed is None else as_count("seed", seed, 0)
    )


@functools.lru_cache(maxsize=64)  # the checks of every run ask for the same one
def derived_seed(seed: int, stream: Stream, *index: int) -> int:
    """Hashed, since torch keeps only the low 32 bits of a seed."""
    sequence = np.random.SeedSequence(seed, spawn_key=(stream, *index))
    return int(sequence.generate_state(1, np.uint64)[0])


def generator(
    seed: int, stream: Stream, *index: int, device: torch.device | str = "cpu"
) -> torch.Generator:
    return _unseeded(torch.device(device)).manual_seed(derived_seed(seed, stream, *index))


def _unseeded(device: torch.device) -> torch.Generator:
    # The meta device has no generator of its own and draws nothing.
    return torch.Generator("cpu" if device.type == "meta" else device)


def normal_like(tensor: Tensor, source: torch.Generator | None) -> Tensor:
    """Drawn in float32, so that one seed gives one instance in both precisions."""
    single = torch.complex64 if tensor.is_complex() else torch.float32
    draw = torch.randn(tensor.shape, generator=source, device=tensor.device, dtype=single)
    return draw.to(tensor.dtype)


def uniform_like(tensor: Tensor, source: torch.Generator | None) -> Tensor:
    draw = torch.rand(tensor.shape, generator=source, device=tensor.device, dtype=torch.float32)
    return draw.to(tensor.dtype)

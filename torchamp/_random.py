"""Random streams that depend only on the seed and on what is being drawn."""

import enum
import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

# Entries in one separately seeded block of F. Changing it changes every sampled instance.
_BLOCK_ENTRIES = 2**18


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


def derived_seed(seed: int, stream: Stream, *index: int) -> int:
    """Hashed, since torch keeps only the low 32 bits of a seed."""
    sequence = np.random.SeedSequence(seed, spawn_key=(stream, *index))
    return int(sequence.generate_state(1, np.uint64)[0])


def generator(
    seed: int, stream: Stream, *index: int, device: torch.device | str = "cpu"
) -> torch.Generator:
    device = torch.device(device)
    # The meta device has no generator of its own and draws nothing.
    source = torch.Generator("cpu" if device.type == "meta" else device)
    return source.manual_seed(derived_seed(seed, stream, *index))


def normal_like(tensor: Tensor, source: torch.Generator | None) -> Tensor:
    """Drawn in float32, so that one seed gives one instance in both precisions."""
    draw = torch.randn(tensor.shape, generator=source, device=tensor.device, dtype=torch.float32)
    return draw.to(tensor.dtype)


def uniform_like(tensor: Tensor, source: torch.Generator | None) -> Tensor:
    draw = torch.rand(tensor.shape, generator=source, device=tensor.device, dtype=torch.float32)
    return draw.to(tensor.dtype)


def fill_matrix(F: Tensor, seed: int, member: int) -> None:
    """Fill the M x N matrix F with N(0, 1 / N) entries, in parallel and in place.

    Each block of rows has its own stream, so a row depends neither on M nor on the threads.
    """
    m, n = F.shape
    rows = math.ceil(_BLOCK_ENTRIES / n)
    inference = torch.is_inference_mode_enabled()

    def fill(first: int) -> None:
        source = generator(seed, Stream.MATRIX, member, first, device=F.device)
        with torch.inference_mode(inference):  # the mode is local to each thread
            block = F[first : first + rows]
            if len(block) == rows and F.dtype == torch.float32:
                block.normal_(std=n**-0.5, generator=source)
            else:
                whole = torch.empty(rows, n, dtype=torch.float32, device=F.device)
                block.copy_(whole.normal_(std=n**-0.5, generator=source)[: len(block)])

    starts = range(0, m, rows)
    if F.device.type == "cpu" and len(starts) > 1:
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            list(pool.map(fill, starts))
    else:
        for first in starts:
            fill(first)

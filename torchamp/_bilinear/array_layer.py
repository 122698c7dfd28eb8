"""What the estimator's layers share. Their arrays are small and their steps many, hence NumPy."""

import dataclasses
import functools
from typing import Any, TypeVar

import numpy as np
import torch
from threadpoolctl import ThreadpoolController
from torch import Tensor

from torchamp._engine.layer import Layer
from torchamp._engine.loop import solve_quietly
from torchamp._engine.result import Result, Status

State = TypeVar("State")
_thread_pools = functools.cache(ThreadpoolController)


@dataclasses.dataclass(frozen=True)
class Samples:
    Y: np.ndarray  # a column for each sample

    @functools.cached_property
    def outer(self) -> np.ndarray:
        """y y^T, flattened, for each sample."""
        return (self.Y[:, None] * self.Y).reshape(-1, self.Y.shape[1])


class ArrayLayer(Layer[State]):
    """A layer on one instance, whose state's `mean` shares its memory with an array."""

    def change(self, old: Any, new: Any, data: Any) -> Tensor:
        """|new - old| / |new|, in a fraction of the time that torch takes on a small array."""
        after = new.mean.numpy()
        moved = after - old.mean.numpy()
        ratio = np.vdot(moved, moved) / (np.vdot(after, after) or 1)
        return torch.from_numpy(np.array(ratio**0.5))

    def run(self, data: Any, steps: int, tol: float = 0.0) -> Result:
        """By default a schedule of so many steps. A run that breaks off has nothing to return."""
        # NumPy's threads follow torch's. On a busy machine, too many cost four times the time.
        with _thread_pools().limit(limits=torch.get_num_threads(), user_api="blas"):
            result = solve_quietly(self, data, max_steps=steps, tol=tol)
        if result.status is Status.OUT_OF_MEMORY:
            raise MemoryError(*result.doubts)
        if result.status is Status.DIVERGED:
            raise FloatingPointError("The codes overflowed. Leave out any sample of extreme size.")
        return result

"""What the models on sparse graphs share: one-hot teachers, and how estimates are scored."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchamp._core.arguments import as_shape, describe
from torchamp._core.devices import as_device
from torchamp._core.random import Stream, as_seed, derived_seed
from torchamp._core.tensors import as_precision
from torchamp._engine.model import Model, estimate_of
from torchamp._factor_graphs.graph import require_room_to_run
from torchamp._factor_graphs.messages import TIE


class Draw(NamedTuple):
    """The checked arguments of `sample`. NumPy draws, so a seed means the same on any device."""

    source: np.random.Generator
    batch: tuple[int, ...]
    device: torch.device
    dtype: torch.dtype

    def tensor(self, values: Any) -> Tensor:
        return torch.as_tensor(values, dtype=self.dtype, device=self.device)

    def stacked(self, members: Sequence[np.ndarray]) -> Tensor:
        """One array for each member of the batch, as one tensor on the CPU."""
        return torch.from_numpy(np.stack(members).reshape(*self.batch, *members[0].shape))


class GraphModel(Model):
    """A teacher is one-hot, (*batch, N, q), and an estimate holds each variable's probabilities.

    Errors are scaled as for a spin. The overlap is (q P(the teacher's state) - 1) / (q - 1), and
    the mse is q |estimate - teacher|^2 / (q - 1), so ignorance has overlap 0 and mse 1.
    """

    _states = 2
    _is_symmetric = False  # whether the data are blind to a permutation of the states
    _has_false_mirror = False  # whether BP may head for the teacher with every bit flipped
    _usual_damping = 0.0
    _usual_start = "uniform"
    _stops_at_a_codeword = False

    @property
    def unit_count(self) -> int:
        """q, the number of states."""
        return self._states

    @property
    def has_classes(self) -> bool:
        return True

    def errors(
        self, learner: Any, teacher: Tensor, test_samples: int, seed: int
    ) -> dict[str, Tensor | None]:
        """Score marginals against the teacher, as `Model.errors` does.

        Returns:
            The mse, the overlap, and as the misclassification the share of wrong variables. A tie
            counts as a fair guess.
        """
        estimate = self._checked_align(estimate_of(learner), teacher)
        misclassification = share_wrong(estimate, teacher).mean(-1)
        return {**self._scored(estimate, teacher), "misclassification": misclassification}

    def extra_repr(self) -> str:
        return describe(self)

    def align(self, estimate: Tensor, teacher: Tensor) -> Tensor:
        return super().align(estimate, teacher) if self._is_symmetric else estimate

    def _doubts(self, marginals: Tensor) -> dict[str, Tensor]:
        """Ways in which marginals at rest belie the model."""
        return {}

    def _best_symmetry(self, overlap: np.ndarray) -> np.ndarray:
        from scipy.optimize import linear_sum_assignment

        return np.eye(len(overlap))[linear_sum_assignment(overlap, maximize=True)[1]]

    def _weight_errors(self, estimate: Tensor, teacher: Tensor) -> dict[str, Any]:
        return self._scored(self._checked_align(estimate, teacher), teacher)

    def _scored(self, estimate: Tensor, teacher: Tensor) -> dict[str, Any]:
        q = self._states
        return {
            "mse": q / (q - 1) * (estimate - teacher).square().sum(-1).mean(-1),
            "overlap": (q * (estimate * teacher).sum(-1).mean(-1) - 1) / (q - 1),
        }

    def _draw(self, size: tuple[int, int], seed: Any, batch: Any, device: Any, dtype: Any) -> Draw:
        """`size` counts the variables and the edges of one member."""
        source = np.random.default_rng(derived_seed(as_seed(seed), Stream.MATRIX))
        dtype = as_precision(dtype or torch.get_default_dtype())
        draw = Draw(source, as_shape("batch", batch), as_device(device), dtype)
        variables, edges = (math.prod(draw.batch) * count for count in size)
        require_room_to_run(variables, edges, self._states, draw.dtype, draw.device, "A run")
        return draw

    def _one_hot(self, states: Tensor, draw: Draw) -> Tensor:
        return torch.nn.functional.one_hot(states.long(), self._states).to(draw.device, draw.dtype)


def share_wrong(estimate: Tensor, teacher: Tensor) -> Tensor:
    """For each variable, the chance that its likeliest state is wrong, with ties drawn by lot."""
    estimate, teacher = estimate.mT.contiguous(), teacher.mT  # so that sums run over whole rows
    is_likeliest = estimate >= estimate.amax(-2, keepdim=True) - TIE
    return 1 - (is_likeliest * teacher).sum(-2) / is_likeliest.sum(-2)

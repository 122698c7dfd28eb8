"""What the theories of a linear student share: its order parameters, and its errors.

A sample pulls on the student's field with a force f. Along an eigenvector of the inputs'
covariance, with eigenvalue e and the teacher's part t, the weights are then

    (signal t + sqrt(noise e) w) / (weight_decay + stiffness e),

where signal = alpha E g f, noise = alpha E f^2, and stiffness = -alpha E df / d field.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from theory._core.arguments import float64
from theory._core.field_pairs import FieldPairs, linear_part
from theory._core.inputs import as_teacher, modes_of, offsets_of
from theory._core.quadrature import both_sides
from torchamp import GLM


class Trained(NamedTuple):
    """An entry for each problem. The first three describe the student's field on a new input."""

    m: np.ndarray  # its covariance with the teacher's, within a cluster
    q: np.ndarray  # its variance
    unknown: np.ndarray  # the variance of the teacher's, given it
    offsets: np.ndarray  # its mean in each cluster
    overlap: np.ndarray | None  # w . x / N
    self_overlap: np.ndarray
    label_mse: np.ndarray | None = None  # of the field itself, as a prediction
    training_loss: np.ndarray | None = None


class Task:
    """A teacher with one unit. With clusters there are several, and each problem has its own."""

    def __init__(self, model: GLM, teacher: Any) -> None:
        if model.has_complex_fields:
            raise NotImplementedError("Students are real, and this model is complex.")
        if model.unit_count > 1:
            raise NotImplementedError(
                f"{model.channel} has several hidden units, and this theory is for one. For a "
                "single pass, see theory.online_sgd."
            )
        weights = None if teacher is None else as_teacher(model, teacher)
        self.channel, self.modes = model.channel, modes_of(model, weights)
        self.clusters = clusters = offsets_of(model, weights)
        self.classifies = sorted(self.channel.labels or ()) == [-1, 1]

        # For each teacher, y = (what a student can fit of its cluster's mean) + slope z + the rest.
        parts = linear_part(self.channel, self.modes.rho, float64(clusters.shifts.ravel()))
        means, slopes, rests = (part.numpy().reshape(clusters.shifts.shape) for part in parts)
        self.slope = slopes @ clusters.probs
        self.fitted_means = (means * clusters.probs) @ clusters.basis @ clusters.basis.T
        uneven = self.modes.rho * (slopes - self.slope[:, None]) ** 2
        missed = (means - self.fitted_means) ** 2 + uneven
        self.unexplained = (rests + missed) @ clusters.probs

    def pairs(self, student: Trained, teachers: np.ndarray) -> FieldPairs:
        """One for each problem and cluster."""
        norm = np.sqrt(np.maximum(student.q, 1e-300))
        parts = norm, student.m / norm, np.maximum(student.unknown, 1e-30 * self.modes.rho)
        shifts = self.clusters.shifts[teachers]
        spread = (float64(part.repeat(shifts.shape[-1])) for part in parts)
        return FieldPairs(*spread, float64(student.offsets.ravel()), float64(shifts.ravel()))  # type: ignore[call-arg]

    def errors(self, student: Trained, teachers: np.ndarray) -> dict[str, Any]:
        """The fields of a `StudentPrediction` that follow from the weights."""
        overlap, power, squares = student.overlap, student.self_overlap, self.modes.teacher
        found = {"self_overlap": power, "training_loss": student.training_loss, "mse": None}
        if self.classifies:
            wrong = self._misclassification(student, teachers)
            found |= {"label_mse": 4 * wrong, "misclassification": wrong}
        else:
            found |= {"label_mse": student.label_mse, "misclassification": None}
        if overlap is None or squares is None:
            return found | {"overlap": None}
        if self.classifies:  # whose weights are scored at the norm that suits them best
            overlap = power = np.maximum(overlap, 0) ** 2 / np.maximum(power, 1e-300)
        return found | {
            "overlap": overlap,
            "mse": np.maximum(squares.mean() - 2 * overlap + power, 0),
        }

    def _misclassification(self, student: Trained, teachers: np.ndarray) -> np.ndarray:
        def is_wrong(y: Tensor, omega: Tensor, *_: Tensor) -> list[Tensor]:
            return [((omega < 0) == (y > 0)).to(torch.float64)]

        pairs = self.pairs(student, teachers)
        (wrong,) = pairs.over_labels(
            self.channel, is_wrong, both_sides().expand(len(pairs.norm), -1)
        )
        return wrong.numpy().reshape(len(teachers), -1) @ self.clusters.probs

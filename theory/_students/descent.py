"""Full-batch gradient descent on least squares, exactly, from the Marchenko-Pastur law."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from theory._core.arguments import as_array, as_glm, as_number, float64
from theory._core.inputs import require_white
from theory._core.quadrature import integrate
from theory._core.results import StudentPrediction, shaped
from theory._students.linear import Task, Trained
from torchamp import GLM, Student

_LONGEST = 1e9  # steps, in the search for the best
_GRID, _ROUNDS = 40, 4
# Slow modes lie at the lower edge of the spectrum, so the panels of its angle shrink towards that.
_EDGES = math.pi * float64([0, *np.logspace(-6, -1, 6), 0.3, 0.6, 0.9, 1])


@torch.no_grad()
def gradient_descent(
    model: GLM,
    alpha: float,
    lr: float,
    steps: Any = None,
    *,
    weight_decay: float = 0.0,
    self_overlap: float | None = None,
) -> StudentPrediction:
    """A linear student after `steps` of `fit(loss="square", batch_size=None, anneal=False)`.

    Along an eigenvector of F^T F with eigenvalue e, each step multiplies the distance from the
    minimum by 1 - lr (e + weight_decay).

    Args:
        model: any real teacher with one hidden unit and white inputs.
        alpha: M / N.
        lr: the learning rate, at most 2 / ((1 + sqrt(alpha))^2 + weight_decay).
        steps: a number or an array. By default, the one at which to stop: that with the least
            error on new labels. It is at most 1e9, where stopping early gains nothing.
        weight_decay: as in `convex_student`.
        self_overlap: w . w / N of the random start. By default that of a new `Student`.

    Returns:
        A `StudentPrediction`, whose fields have the shape of `steps`.

    References:
        Advani, Saxe and Sompolinsky, Neural Networks 132, 428.

    >>> import torchamp as ta
    >>> model = ta.GLM(ta.priors.Gaussian(), ta.channels.Linear(noise=0.5))
    >>> best = gradient_descent(model, alpha=1.0, lr=0.05, self_overlap=0)
    >>> best.steps, round(best.label_mse, 2)
    (25.0, 1.01)
    """
    require_white(as_glm(model), "The theory of gradient descent")
    task, alpha = Task(model, None), as_number("alpha", alpha, "(0, inf)")
    decay = as_number("weight_decay", weight_decay, "[0, inf)")
    stable = 2 / ((1 + math.sqrt(alpha)) ** 2 + decay)
    lr = as_number("lr", lr, f"(0, {stable}]", "Beyond 2 / (the largest curvature), it diverges.")
    if self_overlap is None:
        self_overlap = Student.start_scale**2 * task.modes.rho
    start = as_number("self_overlap", self_overlap, "[0, inf)")

    def errors(counts: np.ndarray) -> dict[str, Any]:
        student = _after(float64(counts), task, alpha, lr, decay, start)
        return task.errors(student, np.zeros(len(counts), int))

    if steps is None:
        low, high = 1.0, _LONGEST
        for _ in range(_ROUNDS):
            grid = np.unique(np.geomspace(low, high, _GRID).round())
            best = int(np.argmin(errors(grid)["label_mse"]))
            low, steps, high = grid[np.clip([best - 1, best, best + 1], 0, len(grid) - 1)]
    counts = as_array("steps", steps)
    if (counts < 0).any() or (counts % 1).any():
        raise ValueError(f"steps must be whole numbers from 0 up, got {steps}.")
    flat = counts.ravel()
    given = {"alpha": np.full_like(flat, alpha), "weight_decay": np.full_like(flat, decay)}
    return StudentPrediction(**shaped(given | {"steps": flat} | errors(flat), counts.shape))


def _after(
    steps: Tensor, task: Task, alpha: float, lr: float, decay: float, start: float
) -> Trained:
    rho, slope, noise = task.modes.rho, float(task.slope[0]), float(task.unexplained[0])
    root = math.sqrt(alpha)

    def terms(value: Tensor, count: Tensor) -> Tensor:
        forgotten = (1 - lr * (value + decay)) ** count
        gain = (1 - forgotten) / (value + decay).clamp(min=1e-300)
        missed = torch.where(value > 0, forgotten + decay * gain, 1)  # which is 1 - value gain
        spread = noise * value * gain.square() + start * forgotten.square()
        residual = (slope**2 * rho * value + noise * (value > 0)) * missed.square()
        residual = residual + start * value * forgotten.square()
        return torch.stack([value * gain, missed.square(), spread, residual])

    def integrand(angle: Tensor, owner: Tensor) -> Tensor:
        value = (1 - root) ** 2 + 4 * root * torch.sin(angle / 2).square()
        density = 2 * alpha / math.pi * angle.sin().square() / value
        return density * terms(value, steps[owner, None])

    bulk = integrate(integrand, _EDGES.expand(len(steps), -1), 1e-6, 1e-20)
    found = bulk + max(1 - alpha, 0) * terms(torch.zeros_like(steps), steps)
    learned, missed, spread, residual = found.numpy()
    m = slope * rho * learned
    # The teacher's modes are learned unevenly, and that too is noise in the student's field.
    spread = spread + slope**2 * rho * np.maximum(missed - (1 - learned) ** 2, 0)
    q = m**2 / rho + spread
    return Trained(
        m=m,
        q=q,
        unknown=np.where(q > 0, rho * spread / np.maximum(q, 1e-300), rho),
        offsets=np.zeros((len(q), 1)),
        overlap=m,
        self_overlap=q,
        label_mse=noise + slope**2 * rho * (1 - learned) ** 2 + spread,
        training_loss=(residual + max(alpha - 1, 0) * noise) / (2 * alpha),
    )

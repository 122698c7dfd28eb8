"""One-pass SGD for any differentiable student and loss, as differential equations."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from theory._core.arguments import as_alphas, as_count, as_glm, float64
from theory._core.inputs import require_white
from theory._core.results import StudentPrediction
from theory._students.one_pass import first_covariance, follow
from theory._students.sample_rules import Labels, PairRule, Samples, SobolRule, network_of
from torchamp import GLM, GLMData, priors

# Where the usual activations and losses have their corners.
_MARGINS: tuple[float, ...] = (-1.0, 0.0, 1.0)
# Relative, for the two rules. A corner makes the flow on Sobol points jump by about the second.
_TOLERANCES = {PairRule: 1e-7, SobolRule: 3e-5}


@torch.no_grad()
def online_sgd(
    model: GLM,
    alpha: Any,
    lr: float,
    *,
    student: GLM | Callable[[Tensor], Tensor] | None = None,
    k: int | None = None,
    loss: str | Callable[[Tensor, Tensor], Tensor] | None = None,
    weight_decay: float = 0.0,
    spherical: bool = False,
    overlap: Any = None,
    self_overlap: Any = None,
    teacher_overlap: Any = None,
) -> StudentPrediction:
    """A student after alpha N samples, each used once, at a constant `lr`.

    With x_i the field of its unit i, let d_i = -lr d loss / d x_i. For any field a of the teacher::

        d Cov(x_i, a) / d alpha   = E d_i a
        d Cov(x_i, x_j) / d alpha = E (d_i x_j + d_j x_i + d_i d_j)

    The averages have six digits for one unit on each side, and otherwise about three.

    Args:
        model: any real teacher.
        alpha, lr: as in `saad_solla`.
        student: the model of a `Student`, by default the teacher's. Or any differentiable function
            from fields (..., k) to an output (...), whose loss is by default the square.
        loss: as in `Student.fit`.
        spherical: each unit is scaled back to its first norm after each step.
        k, weight_decay, overlap, self_overlap, teacher_overlap: as in `saad_solla`.

    Returns:
        A `StudentPrediction`, whose fields have the shape of `alpha`.

    References:
        Goldt, Advani, Saxe, Krzakala and Zdeborová, arXiv:1906.08632.

    >>> import torchamp as ta
    >>> model = ta.GLM(ta.priors.Gaussian(), ta.channels.Abs())
    >>> online_sgd(model, [0, 10, 100], lr=0.5, overlap=0.03).overlap.round(2)
    array([0.03, 0.8 , 1.  ])
    """
    require_white(as_glm(model), "One-pass theory")
    if model.complex_valued:
        raise NotImplementedError(f"Students are real, and {model.prior} is complex.")
    alphas, student = as_alphas(alpha), model if student is None else student
    if k is None:
        usual = (student if isinstance(student, GLM) else model).unit_count
        k = usual if overlap is None else len(np.atleast_1d(overlap))
    start = first_covariance(model, as_count("k", k), overlap, self_overlap, teacher_overlap)
    learner, labels = _Learner(student, k, loss), Labels(model, start[-1, -1])
    rule = (
        PairRule(labels, learner.bends) if len(start) == 2 else SobolRule(labels, k, start[k:, k:])
    )

    def averages(C: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        samples = rule(C)
        forces = learner.forces(samples)
        weighted = samples.weights * forces.T
        return (weighted @ samples.fields).numpy(), (weighted @ forces).numpy()

    def errors(C: np.ndarray) -> tuple[float, float]:
        return learner.errors(rule(C), model)

    solver = {"rtol": _TOLERANCES[type(rule)], "atol": 1e-3 * _TOLERANCES[type(rule)]}
    return follow(model, start, averages, errors, alphas, lr, weight_decay, spherical, **solver)


class _Learner:
    def __init__(self, student: Any, k: int, loss: Any) -> None:
        self._k, self._loss, self._network, self.bends = k, loss, student, _MARGINS
        self._is_a_student = isinstance(student, GLM)
        if self._is_a_student:
            if isinstance(student.prior, priors.Discrete) or student.has_complex_fields:
                raise NotImplementedError(
                    f"These equations are for real, free weights, and not for {student.prior}. "
                    "Pass student=GLM(Gaussian(), channel)."
                )
            self._network = network_of(student.channel, k)
            self.bends += tuple(student.channel.kinks)
        elif not callable(student) or not (callable(loss) or loss in (None, "square")):
            raise TypeError(
                "student must be a GLM, or a function of the fields. For a function, loss must be "
                "'square' or a function of (output, y)."
            )

    def forces(self, samples: Samples) -> Tensor:
        """-d loss / d field, (points, k)."""
        with torch.enable_grad():
            fields, y = samples.fields[:, : self._k].clone().requires_grad_(), samples.y
            if self._is_a_student:
                total = len(y) * self._network.loss(GLMData(fields, y), self._loss)
            elif callable(self._loss):
                total = self._loss(self._output(fields), y).sum()
            else:
                total = 0.5 * (self._output(fields) - y).square().sum()
            if not total.requires_grad:
                raise ValueError("This student's loss has no gradient in its fields.")
            (gradient,) = torch.autograd.grad(total, fields)
        if not gradient.isfinite().all():
            raise ArithmeticError("The gradient of this student's loss is not finite. Lower lr.")
        return -gradient

    def errors(self, samples: Samples, model: GLM) -> tuple[float, float]:
        output, y, weights = self._output(samples.fields[:, : self._k]), samples.y, samples.weights
        labels = float64(model.channel.labels or (0.0,))
        nearest = labels[(output[:, None] - labels).abs().argmin(-1)]
        return float(weights @ (output - y).square()), float(weights @ (nearest != y).double())

    def _output(self, fields: Tensor) -> Tensor:
        output = self._network(fields)
        if getattr(output, "shape", None) not in ((len(fields),), (len(fields), 1)):
            raise ValueError("student must map fields (..., k) to one output each. Sum its units.")
        return output.view(-1)

"""Inputs of which the teacher and the student see different features."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchamp._core.arguments import as_choice, as_count
from torchamp._core.gaussian_rules import hermite_projection
from torchamp._core.random import Stream, generator
from torchamp.inputs._base import Inputs, as_array, decomposed, joint_fields, standard_normal

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": torch.relu,
    "tanh": torch.tanh,
    "erf": lambda z: torch.erf(z * math.sqrt(0.5)),
    "sign": torch.sign,
}
# Of the Hermite series of an activation, and of the midpoint rule that gives its coefficients.
_DEGREES, _NODES, _REACH = 12, 20_000, 10.0


class Covariates(Inputs):
    """The Gaussian covariate model: the teacher sees u, with P entries, and the student v, with N.

    The teacher has P weights, F holds the rows v / sqrt(N), and alpha is still M / N. The prior
    does not describe the student's weights, so this is for `Student` and not for AMP.

    Args:
        teacher, student, cross: E u u^T, E v v^T and E u v^T. They are kept under these names.

    References:
        Loureiro, Gerbelot, Cui, Goldt, Krzakala, Mézard and Zdeborová, arXiv:2102.08127.

    >>> import torchamp as ta
    >>> first_two = Covariates(torch.eye(3), torch.eye(2), torch.eye(3, 2))
    >>> model = ta.GLM(ta.priors.Gaussian(), ta.channels.Linear(), inputs=first_two)
    >>> teacher, data = model.sample(n=2, alpha=5.0, seed=0)
    >>> teacher.shape, data.F.shape
    (torch.Size([3]), torch.Size([10, 2]))
    """

    def __init__(self, teacher: Any, student: Any, cross: Any) -> None:
        given = {"teacher": teacher, "student": student, "cross": cross}
        arrays = [as_array(name, value, (2,), "a matrix") for name, value in given.items()]
        (self.teacher, self.student, self.cross), roundings = zip(*arrays, strict=True)
        p, n = len(self.teacher), len(self.student)
        shapes = [tuple(array.shape) for array, _ in arrays]
        if shapes != [(p, p), (n, n), (p, n)]:
            raise ValueError(
                "teacher, student and cross must have the shapes (P, P), (N, N) and (P, N); got "
                f"{shapes[0]}, {shapes[1]} and {shapes[2]}."
            )
        halves = (
            torch.cat([self.teacher, self.cross], 1),
            torch.cat([self.cross.T, self.student], 1),
        )
        name = "The joint covariance, [[teacher, cross], [cross^T, student]],"
        values, basis = decomposed(name, torch.cat(halves), max(roundings))
        root = basis * values.sqrt()
        self._roots = root[:p] / math.sqrt(p), root[p:] / math.sqrt(n)

    def nearest_size(self, n: int) -> int:
        return len(self.student)

    def _width(self, n: int) -> int:
        return len(self.teacher) + n

    def _teacher_size(self, n: int) -> int:
        return len(self.teacher)

    def _rows(self, normal: Tensor) -> tuple[Tensor, Tensor]:
        return normal @ self._roots[0].T.to(normal), normal @ self._roots[1].T.to(normal)

    def _fields(
        self, truth: Tensor, columns: Tensor, count: int, source: torch.Generator
    ) -> tuple[Tensor, ...]:
        whitened = [self._roots[0].T @ truth, self._roots[1].T @ columns]
        return joint_fields(whitened, count, source, torch.float64)

    def __repr__(self) -> str:
        return f"Covariates({len(self.teacher)} for the teacher, {len(self.student)} for a student)"


class RandomFeatures(Covariates):
    """The teacher sees white inputs u, and the student activation(W u), less its mean.

    W has n random rows of length 1. Samples are the true features. Theory takes them for Gaussian
    ones with the same covariances, which is exact as the sizes grow.

    Args:
        dimension: of u.
        n: the number of features, which is N.
        activation: "relu", "tanh", "erf" for erf(z / sqrt 2), or "sign".
        seed: of W.

    >>> round(RandomFeatures(10, 4, "sign").student.trace().item(), 6)
    4.0
    """

    def __init__(self, dimension: int, n: int, activation: str = "relu", *, seed: int = 0) -> None:
        self.activation = as_choice("activation", activation, _ACTIVATIONS)
        source = generator(as_count("seed", seed, 0), Stream.ROTATION)
        sizes = as_count("n", n), as_count("dimension", dimension)
        self._weights = torch.nn.functional.normalize(
            standard_normal(*sizes, source, torch.float64)
        )
        series, power = _hermite_series(_ACTIVATIONS[activation])
        self._mean, cosines = series[0], self._weights @ self._weights.T
        self.teacher = torch.eye(dimension, dtype=torch.float64, device="cpu")
        self.cross = series[1] * self._weights.T
        # Mehler's formula: two features have the covariance sum_k series[k]^2 cosine^k.
        self.student = torch.zeros_like(cosines)
        for coefficient in series[:0:-1]:
            self.student.add_(coefficient**2).mul_(cosines)
        self.student.fill_diagonal_(power - self._mean**2)

    def _width(self, n: int) -> int:
        return len(self.teacher)

    def _rows(self, normal: Tensor) -> tuple[Tensor, Tensor]:
        features = _ACTIVATIONS[self.activation](normal @ self._weights.T.to(normal)) - self._mean
        return normal * normal.shape[-1] ** -0.5, features * features.shape[-1] ** -0.5

    def _fields(
        self, truth: Tensor, columns: Tensor, count: int, source: torch.Generator
    ) -> tuple[Tensor, ...]:
        return Inputs._fields(self, truth, columns, count, source)

    def __repr__(self) -> str:
        sizes = f"dimension={len(self.teacher)}, n={len(self.student)}"
        return f"RandomFeatures({sizes}, activation={self.activation!r})"


def _hermite_series(activation: Callable[[Tensor], Tensor]) -> tuple[list[float], float]:
    """Its orthonormal coefficients, and its mean square."""
    z = _REACH * ((2 * torch.arange(_NODES, dtype=torch.float64, device="cpu") + 1) / _NODES - 1)
    values, projection = activation(z), hermite_projection(z, _DEGREES)
    return (values @ projection).tolist(), float(values.square() @ projection[:, 0])

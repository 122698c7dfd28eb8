"""Several classes: the label names the unit whose field is the largest."""

import abc
import functools
from collections.abc import Callable

import torch
from torch import Tensor

from torchamp._core.arguments import Parameter, as_count, as_parameter, constant
from torchamp._core.precision import full_precision
from torchamp._core.random import uniform_like
from torchamp._core.ranges import POSITIVE
from torchamp.channels._evidence import Evidence
from torchamp.channels._integrators.blocks import Accuracy, grouped, in_blocks
from torchamp.channels._integrators.class_noise import (
    DIRECT_COST,
    TABLE_COST,
    Normal,
    NormalPlusGumbel,
)
from torchamp.channels._integrators.race import RULES, Noise, all_labels, one_label
from torchamp.channels._vector import VectorChannel

_MOST_CLASSES = 256
# Each unit's own variance is kept above this share of their mean, so that one rule serves all.
_NARROWEST = 0.1
_TEMPORARIES = 4  # for each node and unit, as far as the cache is concerned


class Race(VectorChannel):
    """Labels 0 ... k - 1. They depend only on the differences between the fields."""

    def __init__(self, k: int) -> None:
        super().__init__(as_count("k", k, 2), most=_MOST_CLASSES)
        self.labels = tuple(map(float, range(k)))

    @abc.abstractmethod
    def _noise(self, deviation: Tensor, evaluations: int) -> tuple[Noise, int]:
        """For so many values of each unit and group; and the temporary entries that each takes."""

    def _gain(self, like: Tensor) -> Tensor:
        return constant(1.0, like)

    def is_sign_symmetric(self) -> bool:
        return False

    def predictive_probabilities(self, omega: Tensor, V: Tensor) -> Tensor:
        return self._for_all_labels(omega, V, with_information=False)[0]

    def fisher_information(self, omega: Tensor, V: Tensor) -> tuple[Tensor, ...]:
        """The information in a label, summed over all classes at the cost of a single one.

        Args:
            omega, V: as in `score`.

        Returns:
            Each label's probability, (..., k), and E g g^T over the labels, (..., k, k).
        """
        return self._for_all_labels(omega, V, with_information=True)

    def _visible(self, matrices: Tensor) -> Tensor:
        rows = matrices - matrices.mean(-1, keepdim=True)
        return rows - rows.mean(-2, keepdim=True)

    def _deviations(self, V: Tensor) -> Tensor:
        """Those of independent units whose differences vary most like the true ones."""
        k, own = self.k, self._visible(V).diagonal(dim1=-2, dim2=-1)
        mean = (own.sum(-1, keepdim=True) / (k - 1)).clamp(min=torch.finfo(V.dtype).tiny ** 0.25)
        if k == 2:
            return mean.expand_as(own).sqrt()
        return torch.maximum((k * own - mean) / (k - 2), _NARROWEST * mean).sqrt()

    def _grouped(self, y: Tensor, omega: Tensor, V: Tensor, accuracy: Accuracy) -> Evidence:
        gain, nodes = self._gain(omega), RULES[accuracy.precise][0]
        wins = y[..., None] == constant(self.labels or (), y)
        deviations = gain * self._deviations(V)
        block = functools.partial(one_label, precise=accuracy.precise)
        log_z, g, dg = self._in_blocks(block, nodes, deviations, gain * omega, wins)
        return Evidence(log_z, gain * g, gain.square() * dg)

    def _for_all_labels(
        self, omega: Tensor, V: Tensor, with_information: bool
    ) -> tuple[Tensor, ...]:
        shape, (_, fields, V) = grouped(self.k, omega.new_zeros(()), omega, V)
        precise, gain = omega.dtype == torch.float64, self._gain(fields := fields.double())
        block = functools.partial(all_labels, precise=precise, with_information=with_information)
        with full_precision(omega):
            deviations = gain * self._deviations(V.double())
            probs, *rest = self._in_blocks(block, RULES[precise][0], deviations, gain * fields)
        parts = probs, *(gain.square() * information for information in rest)
        return tuple(part.reshape(*shape, *part.shape[2:]).to(omega.dtype) for part in parts)

    def _in_blocks(
        self,
        function: Callable[..., tuple[Tensor, ...]],
        nodes: int,
        deviations: Tensor,
        *rows: Tensor,
    ) -> list[Tensor]:
        groups, count = rows[0].shape[:2]
        noise, each = self._noise(deviations[:1], count * nodes)

        def block(*parts: Tensor) -> tuple[Tensor, ...]:
            own = noise if groups == 1 else self._noise(parts[-1], count * nodes)[0]
            return function(own, *parts[:-1])

        return in_blocks(block, each * nodes * self.k, rows, (deviations,))


class Argmax(Race):
    """y = argmax_l z_l, a label in 0 ... k - 1, with shapes as in `Committee`.

    For k > 3, the score takes the units for independent but for a part that they all share. That
    is exact as N grows.

    Args:
        k: the number of classes, from 2 to 256.

    References:
        Cornacchia, Mignacco, Veiga, Gerbelot, Loureiro and Zdeborová, arXiv:2203.12094.

    >>> Argmax(3).sample(torch.tensor([[0.3, 1.0, -2.0]]))
    tensor([1.])
    """

    def sample(self, z: Tensor, generator: torch.Generator | None = None) -> Tensor:
        return z.argmax(-1).to(z.dtype)

    def _noise(self, deviation: Tensor, evaluations: int) -> tuple[Noise, int]:
        return Normal(deviation), _TEMPORARIES


class Softmax(Race):
    """P(y | z) = exp(gain z_y) / sum_l exp(gain z_l), and otherwise as `Argmax`.

    Args:
        k: the number of classes, from 2 to 256.
        gain: an inverse temperature. As it grows, the channel becomes `Argmax`.

    >>> Softmax(4).log_partition(torch.tensor(2.0), torch.zeros(4), torch.eye(4)).exp()
    tensor(0.2500)
    """

    parameter_ranges = {"gain": POSITIVE}

    def __init__(self, k: int, gain: Parameter = 1.0) -> None:
        super().__init__(k)
        self.gain = as_parameter("gain", gain, "(0, inf)")

    def sample(self, z: Tensor, generator: torch.Generator | None = None) -> Tensor:
        cumulative = (self._gain(z) * z).softmax(-1).cumsum(-1)[..., :-1]
        return (uniform_like(z[..., 0], generator)[..., None] >= cumulative).sum(-1).to(z.dtype)

    def label_log_likelihood(self, y: Tensor, z: Tensor) -> Tensor:
        wins = y[..., None] == constant(self.labels or (), z)
        return (wins * (self._gain(z) * z).log_softmax(-1)).sum(-1)

    def _gain(self, like: Tensor) -> Tensor:
        return constant(self.gain, like)

    def _noise(self, deviation: Tensor, evaluations: int) -> tuple[Noise, int]:
        """The softmax is the argmax of the fields plus Gumbel noise."""
        is_tabulated = evaluations > TABLE_COST
        cost = _TEMPORARIES if is_tabulated else DIRECT_COST
        return NormalPlusGumbel(deviation, is_tabulated), cost

"""What all spiked models share: factors with priors, a signal made of them, and noise."""

import abc
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchamp._core.arguments import FLOAT64, as_count, as_shape, constant, describe
from torchamp._core.devices import as_device, require_room
from torchamp._core.random import Stream, as_seed, generator, normal_like
from torchamp._core.tensors import as_inputs, as_precision, require_entries
from torchamp._engine.model import PROBES, Model, estimate_of
from torchamp._low_rank.data import SpikedData, as_spiked_noise
from torchamp._low_rank.fisher import Entrywise
from torchamp._low_rank.groups import Groups
from torchamp._low_rank.lazy import LazySpiked
from torchamp.channels import Channel
from torchamp.channels._symmetry import best_assignment
from torchamp.operators._lazy import LazyGaussian
from torchamp.priors import Gaussian, Prior


class LowRankModel(Model):
    """A symmetric model has one factor. A rectangular one has two, stacked: rows, then columns."""

    control_name, control_label, control_helps = "noise", "variance of the noise", False
    order = 2
    observed = 1.0
    _has_gaussian_entries = True  # unless it has a channel
    _prior_names: tuple[str, ...] = ("prior",)  # under which a subclass stores them

    def __init__(self, priors: Sequence[Prior], rank: int, channel: Channel | None) -> None:
        super().__init__()
        self.rank = as_count("rank", rank)
        for prior in priors:
            if not isinstance(prior, Prior):
                raise TypeError(f"Expected a prior such as priors.Rademacher(), got {prior!r}.")
            if prior.complex_valued or prior.is_penalty or prior._whole_size(1) > 1:
                raise TypeError(f"A spiked model needs the law of one real number, not {prior}.")
            if self.rank > 1:
                prior._check_units(self.rank)
        self.channel = channel
        self._entrywise = None if channel is None else Entrywise(channel)

    @property
    def priors(self) -> tuple[Prior, ...]:
        """One for each factor."""
        return tuple(getattr(self, name) for name in self._prior_names)

    @property
    def unit_count(self) -> int:
        return self.rank

    @property
    def has_classes(self) -> bool:
        prior = self.priors[0]
        return isinstance(prior, Groups) or (self.rank == 1 and prior.has_two_values())

    def sample(
        self,
        n: int,
        noise: float,
        seed: int | None = None,
        *,
        batch: int | Sequence[int] = (),
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        lazy: bool = False,
    ) -> tuple[Tensor, SpikedData]:
        """Draw a teacher and its noisy data. One seed gives the same draws at every noise.

        Args:
            n, noise: the number of columns, and the variance of the noise.
            seed, batch, device, dtype: as in `GLM.sample`.
            lazy: never store Y, as in `GLM.sample`. It is for a matrix with Gaussian noise.

        Returns:
            The teacher, (*batch, rows) or (*batch, rows, rank), and its `SpikedData`.
        """
        noise, seed, shape = as_spiked_noise(noise), as_seed(seed), as_shape("batch", batch)
        sizes = self.data_shape(as_count("n", n, self.order))
        dtype, device = as_precision(dtype or torch.get_default_dtype()), as_device(device)
        if lazy:
            self._check_lazy()
        needed = (*shape, sum(sizes), self.rank) if lazy else (*shape, *sizes)
        require_room(needed, dtype, device, "fewer instances", "The teacher" if lazy else "Y")
        with torch.no_grad():
            teachers = [self._teacher(sizes, seed, member) for member in range(math.prod(shape))]
            teacher = torch.stack(teachers).to(device, dtype).view(*shape, *teachers[0].shape)
            signals = [self._units.columns(part) for part in self._signals(teacher, n)]
            if lazy:
                is_symmetric = len(signals) == 1
                Z = LazyGaussian((*shape, *sizes), noise, seed, dtype, device, is_symmetric)
                left, right = self._strength(n) * signals[0], signals[-1].clone()
                return teacher, SpikedData(LazySpiked(left, right, Z, is_symmetric), noise)
            Y = torch.zeros(*shape, *sizes, dtype=dtype, device=device)
            for member, index in enumerate(np.ndindex(shape)):
                source = generator(seed, Stream.LABELS, member, device=device)
                self._fill(Y[index], [signal[index] for signal in signals], noise, source)
        return teacher, SpikedData(Y, noise, self.observed)

    def _check_lazy(self) -> None:
        """Raise unless `sample` takes lazy=True."""
        if self.order != 2 or self.channel is not None or not self._has_gaussian_entries:
            raise ValueError(
                f"lazy is for a matrix with Gaussian noise, and this {type(self).__name__} needs "
                "its single entries. Leave it out."
            )

    def _teacher(self, sizes: Sequence[int], seed: int, member: int) -> Tensor:
        source, pairs = (
            generator(seed, Stream.TEACHER, member),
            zip(self.priors, sizes, strict=False),
        )
        return torch.cat([p._drawn((size, *self._units.shape), source) for p, size in pairs])

    def _strength(self, n: int) -> float:
        """Of the product of the factors, in an entry of a matrix."""
        return n**-0.5

    def errors(
        self, learner: Any, teacher: Tensor, test_samples: int, seed: int
    ) -> dict[str, Tensor | None]:
        """Score an estimate against the teacher, as `Model.errors` does.

        Returns:
            The errors by name. `label_mse` is that of the entries of the signal, and needs no test
            samples.
        """
        estimate = as_inputs("learner", estimate_of(learner))
        teacher, units = teacher.to(estimate), self._units
        estimate, n = self._checked_align(estimate, teacher), self._columns_in(teacher)
        guesses, truths = (self._signals(stacked.double(), n) for stacked in (estimate, teacher))

        def inner(left: list[Tensor], right: list[Tensor]) -> Tensor:
            """The mean product of the entries of two signals, from their factors' overlaps."""
            first, last = (units.gram(*torch.broadcast_tensors(left[i], right[i])) for i in (0, -1))
            return (first ** (self.order - 1) * last).flatten(-1 - 2 * len(units.shape)).sum(-1)

        entries = inner(guesses, guesses) - 2 * inner(guesses, truths) + inner(truths, truths)
        found = self._weight_errors(estimate, teacher)
        found["label_mse"] = entries.clamp(min=0).to(estimate)
        if self.has_classes:
            guess, truth = (self._classes(self._parts(x, n)[0]) for x in (estimate, teacher))
            found["misclassification"] = (guess != truth).to(estimate).mean(-1)
        return found

    @torch.no_grad()
    def fingerprint(self) -> list[float]:
        x = torch.tensor(PROBES, dtype=torch.float64, device="cpu")[:, None]
        priors = [prior for prior in self.priors if not isinstance(prior, Groups)]
        moments = [moment for prior in priors for moment in prior.denoise(x, x.flip(0))]
        return [number for moment in moments for number in moment.flatten().tolist()]

    def data_shape(self, n: int) -> tuple[int, ...]:
        """Work out the size of an instance with n columns.

        Returns:
            The shape of Y, without batch axes.
        """
        return (n,) * self.order

    def _classes(self, rows: Tensor) -> Tensor:
        prior: Any = self.priors[0]
        return rows.argmax(-1) if isinstance(prior, Groups) else rows > sum(prior.values) / 2

    @abc.abstractmethod
    def _fill(
        self, Y: Tensor, signals: list[Tensor], noise: float, source: torch.Generator
    ) -> None:
        """Draw one instance into zeros, given each factor as columns."""

    @abc.abstractmethod
    def _check(self, Y: Any) -> None:
        """Raise unless Y has this model's shape and symmetry."""

    def _observe(self, signal: Tensor, noise: float, source: torch.Generator) -> Tensor:
        if self._entrywise is not None:
            return self._entrywise.sample(signal, noise, source)
        return signal.add_(normal_like(signal, source), alpha=math.sqrt(noise)).to(signal)

    def _gaussian_form(self, data: SpikedData) -> tuple[Any, float | None]:
        """A matrix that acts, up to a factor, as the signal with Gaussian noise; and that noise."""
        if self._entrywise is None:
            return data.Y, data.noise
        require_entries(data.Y, "A channel")
        if data.observed < 1:
            raise NotImplementedError("Missing entries need Gaussian noise; leave out the channel.")
        scores = self._entrywise.scores(data.Y, is_symmetric=len(self.priors) == 1)
        return scores, data.noise or 1 / self._entrywise.information

    def _parts(self, stacked: Tensor, n: int, axes: int = 1) -> tuple[Tensor, ...]:
        """Each factor. A row has `axes` of K entries: one for a mean, and two for a variance."""
        axis = -1 - axes * len(self._units.shape)
        return stacked.split([stacked.shape[axis] - n, n][-len(self.priors) :], axis)

    def _columns_in(self, stacked: Tensor) -> int:
        """N, given a teacher."""
        return self._units.columns(stacked).shape[-2]

    def _signals(self, stacked: Tensor, n: int) -> list[Tensor]:
        """The factors as they enter the signal."""
        pairs = zip(self.priors, self._parts(stacked, n), strict=True)
        return [self._signal(prior, part) for prior, part in pairs]

    @staticmethod
    def _signal(prior: Prior, factor: Tensor) -> Tensor:
        is_centred = isinstance(prior, Groups) and prior.centred
        return factor - constant(prior.probs, factor) if is_centred else factor  # type: ignore[arg-type]

    def second_moments(self, like: Tensor = FLOAT64) -> list[Tensor]:
        """Compute E x x^T for the signal of each factor, in the dtype and on the device of `like`.

        Returns:
            For each factor, the matrix that its rows share, (1, rank, rank), or at rank one (1,).
        """
        units, found = self._units, []
        for prior in self.priors:
            zero = like.new_zeros(1, *units.shape)
            mean, variance = units.denoise(prior, units.outer(zero), zero)
            found.append(units.outer(self._signal(prior, mean)) + variance)
        return found

    def _is_blind_at_zero(self) -> bool:
        return self.rank > 1 or all(prior.has_zero_mean() for prior in self.priors)

    def _may_start_mirrored(self) -> bool:
        """Whether Y hides a sign on which the priors have a view."""
        if isinstance(groups := self.priors[0], Groups):
            return groups.centred and len(set(groups.probs)) > 1
        return self.order == 2 and not self._hides_sign()

    def _hides_sign(self) -> bool:
        return self.order % 2 == 0 and all(prior.is_sign_symmetric() for prior in self.priors)

    def _best_symmetry(self, overlap: np.ndarray) -> np.ndarray:
        if all(isinstance(prior, Gaussian) for prior in self.priors) and self._hides_sign():
            left, _, right = np.linalg.svd(overlap)  # any rotation is a symmetry
            return left @ right
        signs = np.where(self._hides_sign() & (overlap < 0), -1.0, 1.0)
        if isinstance(groups := self.priors[0], Groups):
            signs = signs * np.isclose(*np.meshgrid(groups.probs, groups.probs))
        return best_assignment(overlap, signs)

    def extra_repr(self) -> str:
        return describe(self)


def as_low_rank_model(model: Any) -> LowRankModel:
    if not isinstance(model, LowRankModel):
        raise TypeError(f"Expected a spiked model such as SpikedMatrix(prior), got {model!r}.")
    return model

"""The generalised linear model."""

import math
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchamp._core.arguments import as_shape, is_zero
from torchamp._core.devices import as_device, require_room
from torchamp._core.precision import full_precision
from torchamp._core.random import Stream, as_seed, generator
from torchamp._core.tensors import as_precision
from torchamp._core.tracing import complex_type, real_type
from torchamp._engine.model import PROBES, Model
from torchamp._glm import errors
from torchamp._glm.data import GLMData, as_new_inputs
from torchamp._glm.sampling import draw_matrix, draw_shard, draw_structured, matrix_shape
from torchamp.channels import Channel, ComplexQuantiser, Linear
from torchamp.channels._classes import Race
from torchamp.inputs import Complex, Covariates, Gaussian, Inputs
from torchamp.operators._base import Operator, in_precision
from torchamp.operators._lazy import LazyGaussian
from torchamp.operators._products import OfRealWeights, Products
from torchamp.operators._sharded import from_each_rank
from torchamp.priors import L1, QAM, Prior
from torchamp.priors import Gaussian as GaussianPrior

# Labels are drawn in whole blocks, so that the first of them do not depend on how many follow.
_LABEL_BLOCK, _DEVICE_LABEL_BLOCK = 4096, 65_536
_VECTORS_TO_LABEL = 16  # that are in memory at once


class GLM(Model):
    """The generalised linear model: a teacher x that labels the rows of a matrix F::

        x_i ~ prior,    F_ij ~ N(0, 1 / N),    y ~ channel(F x)

    Args:
        prior: the law of each weight, one of `torchamp.priors`.
        channel: the law of a label given its field, one of `torchamp.channels`. With K hidden
            units, x has K columns.
        inputs: one of `torchamp.inputs`, to give the rows of F another law.

    References:
        Barbier, Krzakala, Macris, Miolane and Zdeborová, PNAS 116, 5451 (2019).

    >>> from torchamp import channels, priors
    >>> model = GLM(priors.Gaussian(), channels.Sign())
    >>> teacher, data = model.sample(n=100, alpha=2.0, seed=0)
    >>> teacher.shape, data.F.shape, data.y.shape
    (torch.Size([100]), torch.Size([200, 100]), torch.Size([200]))
    """

    inputs: Inputs | None = None

    def __init__(self, prior: Prior, channel: Channel, inputs: Inputs | None = None) -> None:
        super().__init__()
        if not isinstance(prior, Prior) or not isinstance(channel, Channel):
            raise TypeError(
                "GLM takes a prior and then a channel, both instances, as in "
                f"GLM(priors.Gaussian(), channels.Sign()); got {prior!r} and {channel!r}."
            )
        if channel.k > 1:
            prior._check_units(channel.k)
        if not (inputs is None or isinstance(inputs, Inputs)):
            raise TypeError(
                "inputs must be one of torchamp.inputs, such as inputs.Gaussian(covariance); got "
                f"{type(inputs).__name__}."
            )
        if prior.complex_valued or isinstance(inputs, Complex) or channel._needs_complex:
            inputs = _complex_inputs(prior, channel, inputs)
        if isinstance(prior, L1) and (type(channel) is not Linear or is_zero(channel.noise)):
            raise TypeError(
                f"L1 makes a LASSO, which needs Linear(noise) with noise > 0; got {channel}."
            )
        self.prior = prior
        self.channel = channel
        self.inputs = inputs

    @property
    def unit_count(self) -> int:
        return self.channel.k

    @property
    def complex_valued(self) -> bool:
        return self.prior.complex_valued

    @property
    def has_complex_fields(self) -> bool:
        return self.prior.complex_valued or isinstance(self.inputs, Complex)

    @property
    def has_white_inputs(self) -> bool:
        return self.inputs is None or isinstance(self.inputs, Complex)

    @property
    def has_classes(self) -> bool:
        return self.channel.labels is not None

    def sample(
        self,
        n: int,
        alpha: float,
        seed: int | None = None,
        *,
        batch: int | Sequence[int] = (),
        shared_matrix: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        bits: int | None = None,
        file: str | os.PathLike[str] | None = None,
        sharded: Any = False,
        lazy: bool = False,
    ) -> tuple[Tensor, GLMData]:
        """Draw a teacher, (*batch, n) or for K units (*batch, n, K), and round(alpha n) samples.

        One seed gives the same instance in float32 and float64 and on any number of ranks, and a
        larger alpha only adds samples. Without a seed, one is drawn from torch's global generator.

        Args:
            n, alpha: N, and the samples for each weight, M / N.
            batch: the number of instances, or their shape.
            device, dtype: of the data; by default torch's own.
            shared_matrix: one F for the whole batch, rather than one for each member.
            bits: 8 or 16, to store F as an `operators.Compact`. The teacher labels the stored
                entries, so the rounding adds no noise.
            file: a new .npy file to hold F, which is then mapped from disk.
            sharded: True, or a process group, to draw only this rank's rows, as an
                `operators.Sharded`. Every rank must make the same call.
            lazy: never store F, but draw it along the directions that it multiplies. This is exact
                in law, and takes M + N numbers for each product. The instance then depends on the
                order of the products, so let learners share one `data`.

        Returns:
            The teacher, and its `GLMData`.
        """
        if lazy and (bits is not None or file is not None or sharded):
            raise ValueError("A lazy matrix is not stored, so leave out bits, file and sharded.")
        if not self.has_white_inputs and (lazy or bits is not None or file is not None or sharded):
            raise NotImplementedError(
                f"lazy, bits, file and sharded are for white inputs, and these are {self.inputs}. "
                "Leave them out."
            )
        shape, dtype = as_shape("batch", batch), dtype or torch.get_default_dtype()
        precision = as_precision(real_type(dtype) if self.has_complex_fields else dtype)
        dtype = self._field_type(precision)
        size, device = (
            (*(() if shared_matrix else shape), *matrix_shape(n, alpha)),
            as_device(device),
        )
        group = None if sharded is True else sharded
        if seed is None and sharded:
            seed = from_each_rank(as_seed(None), group)[0]
        seed = as_seed(seed)
        if not self.has_white_inputs:
            return self._structured_sample(size, shape, seed, dtype, device)
        self.prior._check_size(n)
        request = size, seed, dtype, device, bits, file
        if lazy:
            F: Tensor | Operator = LazyGaussian(size, 1 / n, seed, dtype, device)
            vectors = (*shape, _VECTORS_TO_LABEL * self.unit_count, sum(size[-2:]))
            require_room(vectors, dtype, device, "fewer instances", "Even a set of vectors")
        else:
            F = draw_shard(*request, group) if sharded else draw_matrix(*request)
        teacher = self._teachers(n, seed, shape).to(device, self._weight_type(precision))
        return teacher, self._labelled(F, teacher, seed)

    def _structured_sample(
        self,
        size: tuple[int, ...],
        batch: tuple[int, ...],
        seed: int,
        dtype: torch.dtype,
        device: torch.device,
    ) -> tuple[Tensor, GLMData]:
        assert self.inputs is not None
        seen, F = draw_structured(self.inputs, size, seed, dtype, device)
        self.prior._check_size(seen.shape[-1])
        teacher = self._teachers(seen.shape[-1], seed, batch).to(device, dtype)
        return teacher, GLMData(F, self._labelled(seen, teacher, seed).y)

    def errors(
        self, learner: Any, teacher: Tensor, test_samples: int, seed: int
    ) -> dict[str, Tensor | None]:
        return errors.of_learner(self, learner, teacher, test_samples, seed)

    def predict(self, mean: Tensor, variance: Tensor | None, inputs: Any) -> Tensor:
        if isinstance(self.channel, Race):  # the mean of the classes' numbers would mean nothing
            chances = self.label_probabilities(mean, variance, inputs)
            return chances.argmax(-1).to(chances)
        return self.channel.predictive_moments(*self._field(mean, variance, inputs))[0]

    def label_probabilities(self, mean: Tensor, variance: Tensor | None, inputs: Any) -> Tensor:
        return self.channel.predictive_probabilities(*self._field(mean, variance, inputs))

    @torch.no_grad()
    def fingerprint(self) -> list[float]:
        x, channel = torch.tensor(PROBES, dtype=torch.float64, device="cpu")[:, None], self.channel
        omega, V = channel._probe_fields(4)[:, None], self._units.identity(x[:, 0])
        parts = (
            *self.prior.denoise(x, x.flip(0).expand(-1, self.prior._whole_size(1))),
            channel.log_partition(channel._probe_labels(), omega, V),
        )
        own = torch.cat([part.flatten() for part in parts]).nan_to_num().tolist()
        return own + (self.inputs.fingerprint() if self.inputs else [])

    def extra_repr(self) -> str:
        return "" if self.inputs is None else f"inputs={self.inputs}"

    def _as_independent(self, field_variance: Tensor, like: Tensor) -> Tensor:
        """The variance of each weight, shaped `like`, that gives a typical row's field this one."""
        power = self.inputs._mean_square() if isinstance(self.inputs, Gaussian) else 1.0
        shared = field_variance.unsqueeze(-1 - 2 * len(self._units.shape))
        return (shared / power).expand_as(like)

    def _field(self, mean: Tensor, variance: Tensor | None, inputs: Any) -> tuple[Tensor, Tensor]:
        """Posterior mean and variance of the teacher's field on each new input."""
        units = self._units
        *batch, n, _ = units.columns(mean).shape
        rows = as_new_inputs(inputs, tuple(batch), n, mean, self.channel._takes_complex)
        F = Products(rows, units, "torch")
        omega = F.multiply(mean)
        V = units.outer(0 * omega) if variance is None else F.multiply_squared(variance)
        return omega, self._off_zero(V)

    @torch.no_grad()
    def _teachers(self, n: int, seed: int, batch: tuple[int, ...]) -> Tensor:
        shape = (n, *self._units.shape)
        weights = [
            self.prior._drawn(shape, generator(seed, Stream.TEACHER, member))
            for member in range(math.prod(batch))
        ]
        return torch.stack(weights).view(*batch, *shape)

    @torch.no_grad()
    def _labelled(self, F: Tensor | Operator, teacher: Tensor, seed: int) -> GLMData:
        units = self._units
        products = Products(F, units, "torch")
        # Summed in float64, so that no label depends on how the rows are split or stored.
        fields = products.multiply(teacher.to(self._weight_type(torch.float64)))
        fields = in_precision(fields, teacher)
        *batch, m, _ = units.columns(fields).shape
        members = enumerate(fields.reshape(-1, m, *units.shape))
        with full_precision(fields):
            y = torch.stack([self._label(z, seed, member) for member, z in members])
        return GLMData(F, products.F._own(y.view(*batch, m), -1).contiguous())

    def _label(self, z: Tensor, seed: int, member: int) -> Tensor:
        source = generator(seed, Stream.LABELS, member, device=z.device)
        size = _LABEL_BLOCK if z.is_cpu else _DEVICE_LABEL_BLOCK
        padded = torch.cat([z, z.new_zeros(-len(z) % size, *z.shape[1:])])
        blocks = [self.channel.sample(block, source) for block in padded.split(size)]
        return torch.cat(blocks)[: len(z)]

    def _weight_type(self, precision: torch.dtype) -> torch.dtype:
        return complex_type(precision) if self.prior.complex_valued else precision

    def _field_type(self, precision: torch.dtype) -> torch.dtype:
        return complex_type(precision) if self.has_complex_fields else precision

    def _products(self, F: Tensor | Operator, backend: str) -> Products:
        is_mixed = F.dtype.is_complex and not self.prior.complex_valued
        return (OfRealWeights if is_mixed else Products)(F, self._units, backend)

    def _check_numbers(self, data: GLMData) -> None:
        """Raise if the data are complex where the model is real, or of another size."""
        if self.inputs is not None:
            self.inputs._check_size(data.F.shape[-1])
        is_complex = data.F.dtype.is_complex
        if is_complex and (not self.channel._takes_complex or self.prior.is_penalty):
            raise TypeError(
                f"F is complex, and {self.channel} with {self.prior} is for real fields. Complex "
                "ones need Linear, Abs or ComplexQuantiser. For a LASSO, use data.as_real()."
            )
        has_complex_labels = isinstance(self.channel, Linear | ComplexQuantiser)
        if (
            not self.prior.complex_valued
            and has_complex_labels
            and is_complex != data.y.is_complex()
        ):
            raise TypeError(
                f"The weights are real, so F and y must be both real or both complex; got "
                f"{data.F.dtype} and {data.y.dtype}. Take the real part of the complex one, or "
                "use a prior such as ComplexGaussian."
            )
        if isinstance(self.inputs, Complex) and not is_complex:
            raise TypeError("This model's inputs are complex, and F is real. Leave out inputs=.")
        if data.y.is_complex() and not has_complex_labels:
            raise TypeError(f"y is complex, and {self.channel} gives real labels; pass y.abs().")

    def _off_zero(self, V: Tensor) -> Tensor:
        """A variance of the field that channels can divide by, even after exact recovery."""
        return self._units.invertible(V, self._resolution(V) * self.prior.second_moment(V))

    def _resolution(self, like: Tensor) -> float:
        """The relative variance below which rounding error, in F a or in the score, takes over."""
        rounding = (10 * torch.finfo(real_type(like.dtype)).eps) ** 2
        # One unit may be certain long before the rest, and its precision must not drown theirs
        # in the prior's sum over units.
        coupling = 1e-16 if self.channel.k > 1 else 0.0
        return max(rounding, coupling, self.channel.smallest_variance)

    def _certainty(self, like: Tensor) -> float:
        """The relative error at which the teacher counts as found.

        The noise of a sampled score keeps the error some way above the resolution.
        """
        return self._resolution(like) * (100 if self.channel.is_sampled else 1)

    def _is_blind_at_zero(self) -> bool:
        """Whether the estimate 0 is a fixed point of AMP, from which it needs a push."""
        found = self.channel._symmetries
        is_blind = self.channel.is_sign_symmetric() or (
            found is not None and found.fix_no_direction
        )
        return is_blind and self.prior.has_zero_mean()

    def _hides_sign(self) -> bool:
        return self.prior.is_sign_symmetric() and self.channel.is_sign_symmetric()

    def _has_round_prior(self) -> bool:
        """Whether it stays the same when the units are mixed by a rotation."""
        return isinstance(self.prior, GaussianPrior) and self.prior.has_zero_mean()

    def _best_symmetries(self, overlaps: np.ndarray) -> list[np.ndarray]:
        signs, found = self.prior.is_sign_symmetric(), self.channel._symmetries
        if found is not None and self._has_round_prior():
            return [found.best(overlap, signs, turns=True) for overlap in overlaps]
        return [self.channel.best_symmetry(overlap, signs) for overlap in overlaps]


def _complex_inputs(prior: Prior, channel: Channel, inputs: Inputs | None) -> Inputs | None:
    """Those that a model with complex fields keeps. A complex prior implies its own."""
    if not channel._takes_complex or prior.is_penalty:
        raise TypeError(
            f"The fields are complex, and {channel} with {prior} is for real ones. Complex "
            "signals need Linear, Abs or ComplexQuantiser, and a prior that is no penalty."
        )
    if not (inputs is None or isinstance(inputs, Complex)):
        raise NotImplementedError(f"Complex fields need white inputs, and these are {inputs}.")
    if isinstance(prior, QAM) and channel.is_sign_symmetric():
        raise NotImplementedError(
            f"{channel} hides the phase, which {prior} needs. Use ComplexGaussian, and round the "
            "result."
        )
    return None if prior.complex_valued else Complex()


def as_amp_model(model: object) -> GLM:
    if isinstance((checked := as_model(model)).inputs, Covariates):
        raise NotImplementedError(
            f"With {checked.inputs}, the prior does not describe the student's weights, so AMP has "
            "none to use. Train a Student, or give the layer a GLM without inputs=."
        )
    return checked


def as_model(model: object) -> GLM:
    if not isinstance(model, GLM):
        layer = getattr(getattr(model, "default_layer", None), "__name__", None)
        advice = f" This one has its own layer, {layer}." if layer else ""
        raise TypeError(f"Expected a model such as GLM(prior, channel), got {model!r}.{advice}")
    return model

"""Several networks that predict together."""

import dataclasses
import math
from typing import Any

import torch
from torch import Tensor

from torchamp._core.arguments import as_number, constant
from torchamp._core.units import units_for
from torchamp._engine.result import WithArrays
from torchamp._glm import soft_labels
from torchamp._glm.architectures import architecture
from torchamp._glm.data import as_new_inputs
from torchamp._glm.errors import Network
from torchamp._glm.model import GLM, as_model
from torchamp.channels._classes import Race
from torchamp.operators._products import Products

_BLOCK_ENTRIES = 2**18  # of the members' fields, so that they stay in the cache


@dataclasses.dataclass(frozen=True)
class Ensemble(WithArrays):
    """Weights of the teacher's shape, such as samples from the posterior, that vote on each label.

    For an input f, P(y | f) is the mean of P(y | f . w) over the members w.

    Attributes:
        model: gives each member its labels.
        members: (count, *batch, N), or for K units (count, *batch, N, K).
        gain: each member votes with the probabilities that it gives the labels if a sign unit is
            positive with probability sigmoid(gain z). By default it votes for its own label.
        status: from a sampler: CONVERGED if its chains have mixed, and otherwise MAX_STEPS. For a
            batch, an array of them. None if that was not tested.

    >>> import torchamp as ta
    >>> model = ta.GLM(ta.priors.Gaussian(), ta.channels.Sign())
    >>> Ensemble(model, torch.tensor([[1.0], [2.0], [3.0], [-1.0]])).predict([[1.0]])
    tensor([0.5000])
    """

    model: GLM
    members: Tensor
    gain: float | None = None
    status: Any = None

    def __post_init__(self) -> None:
        shape = as_model(self.model)._units.shape
        if (
            self.members.dim() < 2 + len(shape)
            or self.members.shape[self.members.dim() - len(shape) :] != shape
        ):
            raise ValueError(
                f"members must have the shape {('count', '*batch', 'N', *shape)}, got "
                f"{tuple(self.members.shape)}."
            )
        if self.gain is not None:
            as_number("gain", self.gain, "(0, inf)")

    @property
    def mean(self) -> Tensor:
        """The members' mean, once each is aligned with the last by a symmetry of the model."""
        return self._aligned().mean(0)

    @property
    def variance(self) -> Tensor:
        """The variance of each weight over the members, aligned as in `mean`."""
        return self._aligned().var(0, correction=0)

    def predict(self, F: Any) -> Tensor:
        """Predict E[y | f], the mean label over the members, for each row f of F.

        Args:
            F: new inputs, (M, N) or (*batch, M, N).

        Returns:
            The mean labels, (*batch, M); or for `Argmax` and `Softmax`, the likeliest classes.
        """
        network = self._as_network()
        *batch, n, width = network.columns.shape
        F = as_new_inputs(F, tuple(batch), n, self.members)
        units = units_for(width)
        fields = Products(F, units, "torch").multiply(units.vectors(network.columns))
        mean, likeliest = network.labels(units.columns(fields))
        return likeliest if likeliest is not None and isinstance(self.model.channel, Race) else mean

    def _aligned(self) -> Tensor:
        return self.model.align(self.members, self.members[-1].expand_as(self.members))

    def _as_network(self) -> Network:
        columns = self.model._units.columns(self.members).movedim(0, -2).flatten(-2)

        def labels(fields: Tensor) -> tuple[Tensor, Tensor | None]:
            rows = math.ceil(_BLOCK_ENTRIES * fields.shape[-2] / fields.numel())
            votes = torch.cat([self._votes(block) for block in fields.split(rows, -2)], -2)
            if self.model.channel.labels is None:
                return votes[..., 0], None
            choices = constant(self.model.channel.labels, votes)
            return votes @ choices, choices[votes.argmax(-1)]

        return Network(columns, labels, estimate=self.model._units.columns(self.mean))

    def _votes(self, fields: Tensor) -> Tensor:
        """The mean probability of each label, or the mean of a continuous one."""
        channel = self.model.channel
        fields = fields.unflatten(-1, (len(self.members), channel.k)).to(self.members.dtype)
        if channel.labels is not None and self.gain is not None:
            return soft_labels.probabilities(channel, fields, constant(self.gain, fields)).mean(-2)
        own = architecture(channel, channel.k, 1.0).labels(fields)[..., None]
        if channel.labels is not None:
            own = (own == constant(channel.labels, own)).to(own)
        return own.mean(-2)

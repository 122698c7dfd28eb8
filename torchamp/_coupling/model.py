"""A generalised linear model whose F is a band of blocks."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchamp._core.arguments import as_count, as_number, as_shape
from torchamp._core.devices import as_device
from torchamp._core.random import as_seed
from torchamp._core.tensors import as_precision
from torchamp._coupling.layout import Layout
from torchamp._coupling.sampling import draw_band
from torchamp._engine.model import Model, estimate_of
from torchamp._engine.result import Result
from torchamp._glm.data import GLMData
from torchamp._glm.model import GLM
from torchamp._glm.sampling import matrix_shape
from torchamp.channels import Channel
from torchamp.priors import Prior


class CoupledGLM(Model):
    """A `GLM` whose F is cut into L x L blocks, so that AMP recovers one block after another.

    Row block r has the weight 1 on the column blocks r - width ... r, and `forward` on r + 1. The
    weights of a row are scaled to sum to 1, and an entry's variance is its weight times L / N. The
    first row block has extra rows, which seed a wave of recovery. `theory.coupled_design` finds
    the four numbers for a given alpha.

    Args:
        blocks: L.
        seed_alpha: the rows of the first block, over N / L. The other blocks share the rest.

    Attributes:
        uncoupled: the `GLM` with the same prior and channel. New inputs, on which labels are
            scored, are drawn from it.

    References:
        Krzakala, Mézard, Sausset, Sun and Zdeborová, Phys. Rev. X 2, 021005 (2012).

    >>> from torchamp import channels, priors
    >>> design = {"blocks": 8, "width": 2, "forward": 0.1, "seed_alpha": 0.8}
    >>> model = CoupledGLM(priors.GaussBernoulli(0.4), channels.Linear(), **design)
    >>> teacher, data = model.sample(n=800, alpha=0.5, seed=0)
    >>> data.F, model.block_alphas(0.5)[:3].round(3)
    (Blocks(shape=(400, 800)), array([0.8  , 0.457, 0.457]))
    """

    def __init__(
        self,
        prior: Prior,
        channel: Channel,
        *,
        blocks: int,
        width: int,
        forward: float,
        seed_alpha: float,
    ) -> None:
        super().__init__()
        self.uncoupled = GLM(prior, channel)
        if channel.k > 1 or prior.is_penalty or self.uncoupled.has_complex_fields:
            raise NotImplementedError(
                "Coupling is for one hidden unit, real weights and a prior that is no penalty; "
                f"got {prior} with {channel}."
            )
        if self.uncoupled.channel.is_sign_symmetric():
            raise NotImplementedError(
                f"{channel} cannot tell x from -x, so distant blocks would settle on opposite "
                "signs. Use an uncoupled GLM."
            )
        self.blocks, self.width = as_count("blocks", blocks), as_count("width", width, 0)
        # `forward` is a module's own method.
        self.forward_weight = as_number("forward", forward, "[0, inf)", "It is a weight.")
        self.seed_alpha = as_number("seed_alpha", seed_alpha, "(0, inf)", "It is a share of rows.")

    @property
    def prior(self) -> Prior:
        return self.uncoupled.prior

    @property
    def channel(self) -> Channel:
        return self.uncoupled.channel

    @property
    def has_classes(self) -> bool:
        return self.uncoupled.has_classes

    def block_weights(self) -> np.ndarray:
        """Lay out the design's weights.

        Returns:
            An (L, L) array, with a row for each block of rows.
        """
        lag = np.subtract.outer(*2 * [np.arange(self.blocks)])
        weights = ((lag >= 0) & (lag <= self.width)) + self.forward_weight * (lag == -1)
        return weights / weights.sum(-1, keepdims=True)

    def block_alphas(self, alpha: Any) -> np.ndarray:
        """Share out the rows. The first block gets `seed_alpha`, but from `alpha` up to all.

        Returns:
            The rows of each block over N / L, along a new last axis. Their mean is `alpha`.
        """
        alpha = np.asarray(alpha, dtype=float)[..., None]
        first = np.clip(self.seed_alpha, alpha, self.blocks * alpha)
        others = (self.blocks * alpha - first) / max(self.blocks - 1, 1)
        return np.where(np.arange(self.blocks) == 0, first, others)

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
        lazy: bool = False,
    ) -> tuple[Tensor, GLMData]:
        """Draw an instance, with the arguments of `GLM.sample`.

        Returns:
            The teacher, (*batch, n), and a `GLMData` whose F is an `operators.Blocks`.
        """
        shape, dtype = as_shape("batch", batch), as_precision(dtype or torch.get_default_dtype())
        layout, seed, device = (
            self._layout(*matrix_shape(n, alpha)),
            as_seed(seed),
            as_device(device),
        )
        F = draw_band(layout, () if shared_matrix else shape, seed, dtype, device, lazy)
        teacher = self.uncoupled._teachers(n, seed, shape).to(device, dtype)
        return teacher, self.uncoupled._labelled(F, teacher, seed)

    def block_mse(self, learner: Any, teacher: Tensor) -> Tensor:
        """Score a `Result`, or an estimate, block by block.

        Returns:
            The squared error per weight in each block, (*batch, L).
        """
        estimate = estimate_of(learner)
        truth = teacher.to(estimate)
        return self._block_means((self._checked_align(estimate, truth) - truth).square())

    def errors(
        self, learner: Any, teacher: Tensor, test_samples: int, seed: int
    ) -> dict[str, Tensor | None]:
        if isinstance(learner, Result) and isinstance(learner.model, CoupledGLM):
            learner = dataclasses.replace(learner, model=learner.model.uncoupled)
        return self.uncoupled.errors(learner, teacher, test_samples, seed)

    def predict(self, mean: Tensor, variance: Tensor | None, inputs: Any) -> Tensor:
        return self.uncoupled.predict(mean, variance, inputs)

    def label_probabilities(self, mean: Tensor, variance: Tensor | None, inputs: Any) -> Tensor:
        return self.uncoupled.label_probabilities(mean, variance, inputs)

    def fingerprint(self) -> list[float]:
        return self.uncoupled.fingerprint()

    def extra_repr(self) -> str:
        return (
            f"blocks={self.blocks}, width={self.width}, forward={self.forward_weight}, "
            f"seed_alpha={self.seed_alpha}"
        )

    def _block_means(self, values: Tensor) -> Tensor:
        parts = values.split(self._columns(values.shape[-1]), -1)
        return torch.stack([part.mean(-1) for part in parts], -1)

    def _layout(self, m: int, n: int) -> Layout:
        columns, variances = self._columns(n), self.block_weights() * self.blocks / n
        rows = _shares(m, self.block_alphas(m / n))
        return Layout(rows, columns, tuple(map(tuple, variances.tolist())))

    def _columns(self, n: int) -> tuple[int, ...]:
        """In each block. They are as even as whole sections of the prior allow."""
        self.prior._check_size(n)
        section = self.prior._whole_size(1)
        if n < self.blocks * section:
            raise ValueError(
                f"n = {n} cannot fill {self.blocks} blocks; it must be at least "
                f"{self.blocks * section}, and hundreds of times that for AMP to follow its theory."
            )
        return tuple(section * count for count in _shares(n // section, np.ones(self.blocks)))


def _shares(total: int, weights: np.ndarray) -> tuple[int, ...]:
    """Whole numbers in about these proportions, which add up to `total`."""
    edges = [0, *(math.floor(e + 0.5) for e in total * weights.cumsum() / weights.sum())]
    return tuple(stop - start for start, stop in itertools.pairwise(edges))

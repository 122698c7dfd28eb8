"""AMP for spiked matrices and tensors."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from torchamp._core.arguments import Parameter
from torchamp._core.precision import full_precision
from torchamp._core.random import Stream, generator
from torchamp._engine.amp_layer import AMPLayer, AMPState
from torchamp._engine.learnable import Offer
from torchamp._engine.states import DERIVED, SHARED, dimension
from torchamp._engine.step import InPasses, Step
from torchamp._low_rank.beliefs import beliefs_of
from torchamp._low_rank.bethe import free_entropy
from torchamp._low_rank.data import SpikedData, as_spiked_data
from torchamp._low_rank.diagnosis import doubts
from torchamp._low_rank.mirrors import DECISIVE, LIKELIER, MirroredFactors
from torchamp._low_rank.model import LowRankModel, as_low_rank_model
from torchamp._low_rank.observations import Observations
from torchamp._low_rank.step import PlainLowRank, stack
from torchamp._remedies.damped import Adapted, Damped


@dataclasses.dataclass(frozen=True, kw_only=True)
class LowRankState(AMPState):
    """A rectangular model's fields hold the rows' part, and then the columns'."""

    _memory: Tensor = dimension(1)  # a_previous: the estimate that the last B was made from
    _may_be_mirrored: bool = dataclasses.field(metadata=SHARED)
    _observations: Observations | None = dataclasses.field(metadata=DERIVED)
    _least_odds: float = dataclasses.field(default=LIKELIER, metadata=SHARED)

    def _free_entropy(self, model: LowRankModel, data: SpikedData) -> Tensor:
        seen = self._observations or Observations(model, data, "auto")
        return free_entropy(seen, beliefs_of(model, self, seen.n))


class LowRankAMP(AMPLayer[LowRankState]):
    """One step of Bayes-optimal AMP for a spiked model. For a symmetric matrix::

        A    = mean(a a^T) / noise
        B    = Y a / (noise sqrt(N)) - mean(v) a_previous / noise
        a, v = prior.denoise(A, B)

    A rectangular one updates its columns and then its rows, and a tensor takes a twice.

    Args:
        model: a spiked model, such as `SpikedMatrix`.
        damping, seed, backend: as in `GAMP`.
        start: "auto" is the prior's mean, or "random" where AMP would be stuck there. An estimate
            shaped like the teacher is an informed start.

    References:
        Lesieur, Krzakala and Zdeborová, J. Stat. Mech. 073403 (2017). For tensors, Lesieur et al.,
        arXiv:1701.08010.

    >>> import torchamp as ta
    >>> model = ta.SpikedMatrix(ta.priors.Rademacher())
    >>> teacher, data = model.sample(n=500, noise=0.05, seed=0)
    >>> bool(ta.metrics.mse(model, ta.solve(LowRankAMP(model), data).mean, teacher) < 1e-3)
    True
    """

    model: LowRankModel
    _offer = Offer(hidden=("channel",))  # which acts on Y only once, before the first step

    def __init__(
        self,
        model: LowRankModel,
        *,
        damping: Parameter | None = None,
        start: Any = "auto",
        seed: int = 0,
        backend: str = "auto",
    ) -> None:
        super().__init__(as_low_rank_model(model), damping, start, None, seed, backend)

    def init(self, data: SpikedData) -> LowRankState:
        return self._first_state(self._observations(data), data)

    def _step(self, state: LowRankState, data: SpikedData) -> Step[LowRankState]:
        model, seen = self.model, state._observations or self._observations(data)
        sides = [PlainLowRank(model, seen, own) for own in reversed(range(len(model.priors)))]
        step: Step[LowRankState] = InPasses(sides[-1], [Damped(s, state._damping) for s in sides])
        if state._may_be_mirrored:
            step = MirroredFactors(step, model, state, seen.n)
        return Adapted(step, model._units, self.damping)

    def _diagnose(self, state: LowRankState, data: SpikedData) -> dict[str, Tensor]:
        model, seen = self.model, state._observations or self._observations(data)
        return doubts(model, seen, beliefs_of(model, state, seen.n), state._may_be_mirrored)

    def _observations(self, data: SpikedData) -> Observations:
        with full_precision(as_spiked_data(data).Y):
            return Observations(self.model, data, self.backend)

    def _first_state(self, seen: Observations, data: SpikedData) -> LowRankState:
        model, units = self.model, self.model._units
        is_centred = all(prior.has_zero_mean() for prior in model.priors)
        with full_precision(data.Y):
            mean, variance = self._first_estimate(seen)
            sizes = [units.size(moment) for moment in model.second_moments(mean)]
        zeros = torch.zeros_like(seen.snr)
        return LowRankState(
            mean=mean,
            variance=variance,
            A=stack(model, [units.identity(zeros)] * len(sizes), 2),
            B=torch.zeros_like(mean),
            _update=torch.zeros_like(mean),
            _damping=zeros,
            _rho=torch.stack(sizes).mean(),
            _memory=torch.zeros_like(mean),
            _may_be_mirrored=model._may_start_mirrored(),
            _least_odds=LIKELIER if is_centred else DECISIVE,
            _observations=seen,
            _origin=data._sketch,
        )

    def _first_estimate(self, seen: Observations) -> tuple[Tensor, Tensor]:
        model, units, batch = self.model, self.model._units, seen.snr.shape
        is_random = isinstance(self.start, str) and (
            self.start == "random" or model._is_blind_at_zero()
        )
        source, means, variances = generator(self.seed, Stream.START), [], []
        moments = model.second_moments(seen.snr)
        for prior, size, moment in zip(model.priors, seen.sizes, moments, strict=False):
            # So small that it turns towards the signal, as in power iteration, before it is large
            # enough for the prior to bend it. A larger one can lock on to noise.
            A = is_random * 0.01 / size / units.size(moment).detach()
            noise = torch.randn(
                size, *units.shape, generator=source, dtype=torch.float32, device="cpu"
            )
            mean, variance = units.denoise(prior, units.identity(A), A.sqrt() * noise.to(A))
            means.append(mean.expand(*batch, *mean.shape))
            variances.append(variance.expand(*batch, *variance.shape))
        mean, variance = stack(model, means), stack(model, variances, 2)
        if isinstance(self.start, str):
            return mean, variance
        if self.start.shape not in (mean.shape, mean.shape[len(batch) :]):
            raise ValueError(
                f"start has shape {tuple(self.start.shape)}, but these data need "
                f"{tuple(mean.shape)}."
            )
        # It was not made from Y, so there is no reaction to take away.
        return self.start.to(mean).expand_as(mean), torch.zeros_like(variance)

"""Learning the noise of a spiked matrix: its level, and its scale in each row and column."""

import dataclasses
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from torchamp._core.precision import full_precision
from torchamp._engine.layer import Layer
from torchamp._engine.origins import Sketch
from torchamp._engine.result import Result
from torchamp._engine.states import DERIVED, with_derived
from torchamp._low_rank.beliefs import beliefs_of
from torchamp._low_rank.data import SpikedData, as_spiked_data
from torchamp._low_rank.layer import LowRankAMP, LowRankState
from torchamp._low_rank.raw_table import RawTable
from torchamp._low_rank.step import stack, with_moments
from torchamp._low_rank.whitening import inverse

_NAMES = ("noise", "row_scales", "column_scales", "offsets")
# Each of the two factors, and each of their two parameters, answers to the same misfit.
_RATE = 0.5
# No amplitude changes by more than this in a step, as a logarithm.
_FASTEST = 0.2
# Added to each row's information, so that an estimate near zero moves nothing.
_INERTIA = 0.01
# The scores mean little while the estimate grows or turns. At this relative move they count half.
_SETTLED = 0.1
# A total score within so many of its roundings counts as zero.
_ROUNDINGS = 4


@dataclasses.dataclass(frozen=True, kw_only=True)
class LowRankEMState:
    """The noise of Y_ij has the mean offsets_j and the deviation row_scales_i column_scales_j.

    `noise` is the variance, in the prior's units, of even noise that is as strong on average.
    """

    noise: Tensor
    row_scales: Tensor
    column_scales: Tensor
    offsets: Tensor
    _inner: LowRankState
    # For each factor, (*batch, factors): ln amplitude = level + exponent quietness. The exponent is
    # 0 if the signal scales with the noise, as in a change of units, and 1 if it does not.
    _levels: Tensor
    _exponents: Tensor
    _table: RawTable | None = dataclasses.field(metadata=DERIVED)

    @property
    def mean(self) -> Tensor:
        return self._inner.mean

    @property
    def variance(self) -> Tensor:
        return self._inner.variance

    @property
    def _origin(self) -> Sketch | None:
        return self._inner._origin


class LowRankEM(Layer[LowRankEMState]):
    """What `EM` does around `LowRankAMP`. Each member of a batch learns its own noise."""

    def __init__(self, layer: LowRankAMP, learn: Collection[str] | None = None) -> None:
        super().__init__()
        self.layer = layer
        self.learn = _checked_names(layer, learn)

    def init(self, data: SpikedData) -> LowRankEMState:
        """Whiten Y, and guess the strength of its signal from its spectrum."""
        table = self._table_of(data)
        count = len(table.scales)
        levels = (table.first_snr.log() / 4)[..., None].repeat_interleave(count, -1)
        exponents = torch.zeros_like(levels)
        inner = self.layer._first_state(table, data)
        precision = torch.zeros_like(inner.variance)  # each row has its own
        return LowRankEMState(
            noise=table.observed / table.first_snr,
            row_scales=table.scales[0],
            column_scales=table.scales[-1],
            offsets=table.offsets,
            _inner=dataclasses.replace(inner, A=precision, _observations=None),
            _levels=levels,
            _exponents=exponents,
            _table=table,
        )

    def forward(self, state: LowRankEMState, data: SpikedData) -> LowRankEMState:
        layer, model, units = self.layer, self.layer.model, self.layer.model._units
        before, table = self._attached(state, data)
        inner, n = layer(before, data), table.n
        beliefs = beliefs_of(model, inner, n)
        means, variances = model._parts(inner.mean, n), model._parts(inner.variance, n, 2)
        moves = [
            _scoring_step(*belief.scores(mean, variance), quietness)
            for belief, mean, variance, quietness in zip(
                beliefs, means, variances, table.quietness, strict=True
            )
        ]
        size, moved = _SETTLED**2 * units.mean_square(inner.mean), units.mean_square(inner._update)
        trust = ((1 - before._damping) * size * inverse(size + moved))[..., None]
        rises, tilts = (trust * torch.stack(part, -1) for part in zip(*moves, strict=True))
        levels, exponents = state._levels + rises, (state._exponents + tilts).clamp(0, 1)

        amplitudes = _amplitudes(table, levels, exponents)
        pairs = zip(amplitudes, table.amplitudes, strict=True)
        ratios = [(new * inverse(old))[..., None] for new, old in pairs]
        beliefs = [belief.scaled(ratio) for belief, ratio in zip(beliefs, ratios, strict=True)]
        with full_precision(inner.mean):
            inner = with_moments(model, inner, beliefs)
        A, B = stack(model, [b.A for b in beliefs], 2), stack(model, [b.B for b in beliefs])
        # The reaction is to the signal as it entered the last step, at its old amplitude.
        memory = inner._memory * units.vectors(inverse(torch.cat(ratios, -2)))
        powers = [part.square().sum(-1) / (part > 0).sum(-1) for part in amplitudes]
        return dataclasses.replace(
            state,
            noise=table.observed / (powers[0] * powers[-1]),
            _inner=dataclasses.replace(inner, A=A, B=B, _memory=memory, _observations=None),
            _levels=levels,
            _exponents=exponents,
            _table=table,
        )

    def change(self, old: LowRankEMState, new: LowRankEMState, data: SpikedData) -> Tensor:
        """Discrete values may stand still while the noise moves. With no signal it is moot."""
        units, inner = self.layer.model._units, new._inner
        strength = (units.size(units.average(inner.A)) * inner._rho).clamp(max=1)
        moved = strength * (new.noise / old.noise).log().abs() / 4
        return torch.maximum(self.layer.change(old._inner, inner, data), moved)

    def doubts(self, state: LowRankEMState, data: SpikedData) -> dict[str, Tensor]:
        return self.layer.doubts(self._attached(state, data)[0], data)

    def _table_of(self, data: SpikedData) -> RawTable:
        with full_precision(as_spiked_data(data).Y), torch.no_grad():
            return RawTable(self.layer.model, data, self.layer.backend, self.learn)

    def _attached(self, state: LowRankEMState, data: SpikedData) -> tuple[LowRankState, RawTable]:
        """The layer's own state, and in it the table with the amplitudes learned so far."""
        table = state._table or self._table_of(data)
        table = table.with_amplitudes(_amplitudes(table, state._levels, state._exponents))
        return dataclasses.replace(state._inner, _observations=table), table

    def result(self, state: LowRankEMState, steps: Any, status: Any) -> Result:
        result = self.layer.result(state._inner, steps, status)
        return dataclasses.replace(result, state=with_derived(state, None))


def _amplitudes(table: RawTable, levels: Tensor, exponents: Tensor) -> list[Tensor]:
    return [
        (scales > 0) * (levels[..., side, None] + exponents[..., side, None] * quietness).exp()
        for side, (scales, quietness) in enumerate(zip(table.scales, table.quietness, strict=True))
    ]


def _scoring_step(scores: Tensor, claims: Tensor, quietness: Tensor) -> tuple[Tensor, Tensor]:
    """The moves of a factor's level and exponent, by Fisher scoring.

    EM proper would divide by the sum of `claims`, and crawl where the signal is strong.
    """
    moves, spread = [], (scores - scores.mean(-1, keepdim=True)).square()
    for slope in torch.ones_like(quietness), quietness:
        measured, most = ((slope.square() * (part + _INERTIA)).sum(-1) for part in (spread, claims))
        total = (slope * scores).sum(-1)
        rounding = _ROUNDINGS * torch.finfo(total.dtype).eps * (slope * claims).norm(dim=-1)
        total = total - total.clamp(-rounding, rounding)
        move = _RATE * total * inverse(torch.minimum(measured, most))
        limit = _FASTEST / slope.abs().amax(-1).clamp(min=1)
        moves.append(move.clamp(-limit, limit))
    return moves[0], moves[1]


def _checked_names(layer: LowRankAMP, learn: Collection[str] | None) -> tuple[str, ...]:
    if layer.model.order != 2:
        raise NotImplementedError(
            "EM learns the noise of a matrix, and not of a tensor. Use LowRankAMP alone, with "
            "SpikedData(Y, noise)."
        )
    is_symmetric = len(layer.model.priors) == 1
    offered = [name for name in _NAMES if not (is_symmetric and name == "column_scales")]
    if learn is None:
        return tuple(offered)
    names = tuple(dict.fromkeys([learn] if isinstance(learn, str) else learn))
    if "noise" not in names or not set(names) <= set(offered):
        raise ValueError(
            f"For {type(layer.model).__name__}, EM learns 'noise' and any of {offered[1:]}; got "
            f"{list(names)}. Unrolled can learn the prior."
        )
    return names

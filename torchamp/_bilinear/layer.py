"""AMP for a product of two unknown matrices."""

import dataclasses
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize

from torchamp._bilinear.data import DictionaryData
from torchamp._bilinear.diagnosis import doubts
from torchamp._bilinear.model import Dictionary
from torchamp._bilinear.state import BiGAMPState, parts
from torchamp._bilinear.step import WARMING_STEPS, PlainBiGAMP, Sheared, Warmed, labels_of
from torchamp._core.arguments import Parameter, as_count, as_parameter, constant, describe
from torchamp._core.precision import full_precision
from torchamp._core.random import Stream, generator
from torchamp._core.tensors import as_inputs
from torchamp._engine.amp_layer import BLOWN_UP
from torchamp._engine.layer import Layer
from torchamp._engine.origins import require_own_data
from torchamp._engine.step import InPasses, Pass, Step
from torchamp._remedies.damped import Damped
from torchamp.channels import Linear

_DAMPING = 0.75
# The heat, as a share of E z^2, falls geometrically between these while the run cools,
_HOT, _COOL = 0.3, 0.01
_QUENCH = 0.85  # and from then on by this factor in each step.
_OTHER_UNITS = 10.0  # a ratio of powers beyond which Y is not in the units of the priors
_START_VARIANCE = 0.1  # of an entry of a random D, as a share of its prior's


class BiGAMP(Layer[BiGAMPState]):
    """One step of bilinear AMP. With D and its variances v_D scaled by 1 / sqrt(N) and 1 / N::

        R      = D^2 v_X + v_D X^2
        g, dg  = channel.score(Y, D X - R g_previous, R + v_D v_X + heat)
        A      = -(D^2)^T dg
        B      = D^T g + X (A + v_D^T dg)
        X, v_X = prior.denoise(A, B)

    and likewise for D. Squares are taken entry by entry, and g and dg are 0 where Y is missing.

    From a random start no atom is found unless the `heat`, an extra noise, falls slowly. Atoms
    that hold a part of another are then cleared of it. A run stops once the heat is gone and the
    atoms and most codes are still. If it ends in doubt, `solve` tries other starts. Linear data
    that are ten times stronger or weaker than the priors say are taken to be in other units, and
    the prior of the codes is scaled to match.

    Args:
        model: a `Dictionary`.
        damping: the old value's weight; by default 0.75. Below 0.5 most runs diverge.
        cooling: the steps over which the heat falls from 0.3 to 0.01 of E z^2, after which it soon
            vanishes. More find more atoms. It is 400 by default, or 0 given a `start`.
        start: "random", or the atoms to start from, (M, N) or (*batch, M, N).
        seed: of the random start.

    References:
        Parker, Schniter and Cevher, IEEE Trans. Signal Process. 62, 5839 (2014). Kabashima et al.,
        IEEE Trans. Inf. Theory 62, 4228 (2016).

    >>> import torchamp as ta
    >>> model = ta.Dictionary(ta.priors.GaussBernoulli(0.15), ta.channels.Linear(1e-4))
    >>> teacher, data = model.sample(n=16, alpha=32.0, seed=0)
    >>> result = ta.solve(BiGAMP(model), data)
    >>> result.status.name, ta.metrics.evaluate(model, result, teacher).misclassification.item()
    ('CONVERGED', 0.0)
    """

    parameter_ranges = {"damping": (0, 1)}

    def __init__(
        self,
        model: Dictionary,
        *,
        damping: Parameter | None = None,
        cooling: int | None = None,
        start: Any = "random",
        seed: int = 0,
    ) -> None:
        super().__init__()
        if not isinstance(model, Dictionary):
            raise TypeError(f"Expected a model such as Dictionary(prior, channel), got {model!r}.")
        if isinstance(start, str) and start != "random":
            raise ValueError(f"start must be 'random' or the atoms to start from, got {start!r}.")
        self.model, self.seed = model, as_count("seed", seed, 0)
        self.start = start if isinstance(start, str) else as_inputs("start", start)
        self.damping = as_parameter(
            "damping",
            _DAMPING if damping is None else damping,
            "[0, 1)",
            "It is the old value's weight.",
        )
        usual = 400 * isinstance(start, str)
        self.cooling = usual if cooling is None else as_count("cooling", cooling, 0)

    def init(self, data: DictionaryData) -> BiGAMPState:
        if not isinstance(data, DictionaryData):
            raise TypeError(f"data must be a DictionaryData(Y, atoms), got {type(data).__name__}.")
        Y, model = data.Y, self.model
        if not Y.is_meta:
            model.channel._check_labels(labels_of(model, data))
        shape = (*data.batch_shape, Y.shape[-1], data.atoms)
        (a, v), unit = model.prior.mean_and_variance(Y), _unit(model, data)[..., None, None]
        codes, code_variance = (unit * a).expand(shape), (unit.square() * v).expand(shape)
        D = self._first_atoms(data)
        share = _START_VARIANCE * isinstance(self.start, str)
        atom_variance = (share * model.atom_prior.mean_and_variance(Y)[1]).expand_as(D)
        mean, zeros = torch.cat([D, codes], -2), torch.zeros_like(Y)
        return BiGAMPState(
            mean=mean,
            variance=torch.cat([atom_variance, code_variance], -2),
            _memory=mean.clone(),
            A=torch.zeros_like(mean),
            B=torch.zeros_like(mean),
            g=zeros,
            c=zeros,
            R=zeros,
            V=zeros,
            _clock=Y.new_zeros(data.batch_shape),
            _origin=data._sketch,
            _unit=unit,
            _is_confirmed=Y.new_zeros(data.batch_shape, dtype=torch.bool),
        )

    def _first_atoms(self, data: DictionaryData) -> Tensor:
        shape = (*data.batch_shape, data.Y.shape[-2], data.atoms)
        if isinstance(self.start, str):
            drawn = self.model.atom_prior._drawn(shape[-2:], generator(self.seed, Stream.START))
            return drawn.to(data.Y).expand(shape)
        if self.start.shape not in (shape, shape[-2:]):
            raise ValueError(
                f"start has shape {tuple(self.start.shape)}, but these data need atoms of shape "
                f"{shape}. Of a stacked estimate, pass model.split(estimate)[0]."
            )
        return self.start.to(data.Y).expand(shape)

    def forward(self, state: BiGAMPState, data: DictionaryData) -> BiGAMPState:
        require_own_data(state, data)
        with full_precision(data.Y):
            return self._step(state, data)(state, data)

    def _step(self, state: BiGAMPState, data: DictionaryData) -> Step[BiGAMPState]:
        least = max(torch.finfo(data.Y.dtype).eps, self.model.channel.smallest_variance)
        heat = (self._power(state, data) * (self._heat(state) + least))[..., None, None]
        plain, weight = PlainBiGAMP(self.model, heat), constant(self.damping, data.Y)
        of_variances = weight * (state._clock > 0)  # the first have nothing to be damped towards
        variances = Damped(Pass(plain.variances), of_variances, ("R", "V"))
        scores = Damped(Damped(Pass(plain.scores), weight, ("g", "_memory")), of_variances, ("c",))
        step = Warmed(InPasses(plain, [variances, scores, plain]))
        return Sheared(step, self.model, first=self.cooling)

    def shortcut(self, state: BiGAMPState, data: DictionaryData) -> BiGAMPState:
        with full_precision(data.Y):
            return self._step(state, data).shortcut(state, data)

    def _power(self, state: BiGAMPState, data: DictionaryData) -> Tensor:
        """E z^2, (*batch,), for a D or an X of zero mean."""
        return (_prior_power(self.model, data)[None, None] * state._unit**2)[..., 0, 0]

    def _heat(self, state: BiGAMPState) -> Tensor:
        progress = ((state._clock + 1) / (self.cooling + 1)).clamp(max=1)
        return _HOT * (_COOL / _HOT) ** progress * _QUENCH ** (state._clock - self.cooling).relu()

    def change(self, old: BiGAMPState, new: BiGAMPState, data: DictionaryData) -> Tensor:
        """Measure how far a step went, as if undamped.

        An atom's scale, which its codes can make up for, is left out.

        Returns:
            The largest of the atoms' turn, the median sample's move, and the heat's share of V.
        """
        (D_old, codes_old), (D, codes) = parts(old.mean, data), parts(new.mean, data)
        turned = (normalize(D, dim=-2) - normalize(D_old, dim=-2)).square().sum(-2).mean(-1)
        power = self._power(new, data)
        before, after = (
            rows * atoms.square().mean(-2, keepdim=True).sqrt()
            for atoms, rows in ((D_old, codes_old), (D, codes))
        )
        moved = (after - before).square().mean(-1).median(-1).values / power
        moves = torch.maximum(turned, moved).sqrt() / (1 - constant(self.damping, data.Y))
        heat = power * self._heat(old) * new.c.mean((-2, -1)).abs()
        size = after.square().mean((-2, -1)) + new.V.mean((-2, -1))
        is_bounded = (size < BLOWN_UP * power) & new.variance.sum((-2, -1)).isfinite()
        change = torch.maximum(moves, heat) + (new._clock <= WARMING_STEPS)
        return torch.where(is_bounded, change, torch.inf)

    def doubts(self, state: BiGAMPState, data: DictionaryData) -> dict[str, Tensor]:
        with full_precision(data.Y):
            unit = state._unit  # the checks read only the codes' A and B
            seen = dataclasses.replace(state, A=unit**2 * state.A, B=unit * state.B)
            return doubts(self.model, seen, data) | self._step(state, data).doubts(state, data)

    def extra_repr(self) -> str:
        return describe(self)


def _prior_power(model: Dictionary, data: DictionaryData) -> Tensor:
    return model.prior.second_moment(data.Y) * model.atom_prior.second_moment(data.Y)


def _unit(model: Dictionary, data: DictionaryData) -> Tensor:
    """That of the codes, (*batch,). It is 1, unless linear data are clearly in other units."""
    power = _prior_power(model, data).detach()
    if not isinstance(model.channel, Linear):
        return power.new_ones(data.batch_shape)
    seen = data.Y.detach().square().mean((-2, -1)) / data._known().mean((-2, -1))
    noise = constant(model.channel.noise, power).detach()
    is_stronger = seen > _OTHER_UNITS * power + 2 * noise
    is_weaker = (seen > 0) & (_OTHER_UNITS * seen < power + noise)
    signal = torch.maximum(seen - noise, seen / _OTHER_UNITS)
    return torch.where(is_stronger | is_weaker, signal / power, 1).sqrt()

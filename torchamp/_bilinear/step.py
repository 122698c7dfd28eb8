"""The equations of bilinear AMP. `BiGAMP` states them."""

import dataclasses
import math

import torch
from torch import Tensor

from torchamp._bilinear.data import DictionaryData
from torchamp._bilinear.model import Dictionary
from torchamp._bilinear.shears import Entries, Shears, best_shears
from torchamp._bilinear.state import LEAST_PRECISION, BiGAMPState, parts
from torchamp._core.tracing import may_ask
from torchamp._engine.step import Step, Wrapper

# The steps in which the codes catch up with atoms that stand still.
WARMING_STEPS = 10


class PlainBiGAMP(Step[BiGAMPState]):
    """`variances`, `scores` and `messages`, in that order. `heat` is added to the noise."""

    def __init__(self, model: Dictionary, heat: Tensor) -> None:
        self.model, self.heat = model, heat

    def variances(self, state: BiGAMPState, data: DictionaryData) -> BiGAMPState:
        (D2, X2), (vD, vX) = parts(state.mean.square(), data), parts(state.variance, data)
        D2, vD = D2 / data.atoms, vD / data.atoms
        R = D2 @ vX.mT + vD @ X2.mT
        return dataclasses.replace(state, R=R, V=R + vD @ vX.mT)

    def scores(self, state: BiGAMPState, data: DictionaryData) -> BiGAMPState:
        D, X = parts(state.mean, data)
        omega = (D / math.sqrt(data.atoms)) @ X.mT - state.R * state.g
        g, dg = self.model.channel.score(labels_of(self.model, data), omega, state.V + self.heat)
        if data.observed is not None:
            g, dg = g.where(data.observed, 0), dg.where(data.observed, 0)
        return dataclasses.replace(state, g=g, c=-dg, _memory=state.mean)

    def messages(self, state: BiGAMPState, data: DictionaryData) -> BiGAMPState:
        def gathered(entries: Tensor, stacked: Tensor) -> Tensor:
            """For each factor, the sum over its row or column of Y, weighted by the other."""
            D, X = parts(stacked, data)
            return torch.cat([entries @ X, entries.mT @ D], -2)

        a, n = state._memory, data.atoms
        A = gathered(state.c, a.square()).relu() / n
        echo = gathered(state.c, state.variance) / n
        B = gathered(state.g, a) / math.sqrt(n) + a * (A - echo).relu()
        return dataclasses.replace(state, A=A, B=B)

    def estimate(self, state: BiGAMPState, data: DictionaryData) -> BiGAMPState:
        (A_D, A_X), (B_D, B_X) = parts(state.A, data), parts(state.B, data)
        D, vD = self.model.atom_prior.denoise(A_D, B_D)
        X, vX = self.model.prior.denoise(state._unit**2 * A_X, state._unit * B_X)
        a, v = torch.cat([D, state._unit * X], -2), torch.cat([vD, state._unit**2 * vX], -2)
        return dataclasses.replace(state, mean=a, variance=v, _clock=state._clock + 1)


class Warmed(Wrapper[BiGAMPState]):
    """The atoms stand still for the first `WARMING_STEPS`."""

    def estimate(self, state: BiGAMPState, data: DictionaryData) -> BiGAMPState:
        new = self.inner.estimate(state, data)
        is_atom = torch.arange(new.mean.shape[-2], device=new.mean.device) < data.Y.shape[-2]
        is_held = is_atom[:, None] & (state._clock[..., None, None] < WARMING_STEPS)
        a, v = state.mean.where(is_held, new.mean), state.variance.where(is_held, new.variance)
        return dataclasses.replace(new, mean=a, variance=v)


class Sheared(Wrapper[BiGAMPState]):
    """From the step `first` on, a shortcut takes the `shears` that make the estimate likelier."""

    def __init__(self, inner: Step[BiGAMPState], model: Dictionary, first: int) -> None:
        super().__init__(inner)
        self.model, self.first = model, first

    def shortcut(self, state: BiGAMPState, data: DictionaryData) -> BiGAMPState:
        is_cool = state._clock >= self.first
        if may_ask(is_cool) and not is_cool.any():
            return state
        if (shears := self.shears(state, data)) is None:
            return state
        is_taken = shears.is_taken & is_cool[..., None]
        if may_ask(is_taken) and not is_taken.any():
            return state
        change = shears.matrix(is_taken).to(state.mean)
        inverse = torch.linalg.inv_ex(change).inverse

        def moved(stacked: Tensor) -> Tensor:
            D, codes = parts(stacked, data)
            return torch.cat([D @ change, codes @ inverse.mT], -2)

        return dataclasses.replace(state, mean=moved(state.mean), _memory=moved(state._memory))

    def doubts(self, state: BiGAMPState, data: DictionaryData) -> dict[str, Tensor]:
        if (shears := self.shears(state, data)) is None:
            return {}
        return {
            "Some atom explains its samples about as well with a part of another atom added. Give "
            "more samples.": shears.is_ambiguous.any(-1)
        }

    def shears(self, state: BiGAMPState, data: DictionaryData) -> Shears | None:
        """None unless the prior lets codes be exactly zero."""
        prior, A = self.model.prior, state.A.double().clamp(min=LEAST_PRECISION)
        if data.atoms < 2 or (0.0, 0.0) not in prior.quadrature_landmarks():
            return None
        whole = state.mean.double(), state.variance.double(), state.B / A, 1 / A
        atoms, codes = zip(*(parts(part, data) for part in whole), strict=True)
        in_units = (part / state._unit**n for part, n in zip(codes, (1, 2, 1, 2), strict=True))
        try:
            return best_shears(self.model.atom_prior, Entries(*atoms), prior, Entries(*in_units))
        except NotImplementedError:  # a user's prior need have no ln Z
            return None


def labels_of(model: Dictionary, data: DictionaryData) -> Tensor:
    """Y, with a possible label where it is missing."""
    labels = model.channel.labels
    return data.Y if data.observed is None or not labels else data.Y.where(data.observed, labels[0])

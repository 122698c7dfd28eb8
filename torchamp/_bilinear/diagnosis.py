"""Signs, which need no teacher, that a run has settled on something other than the dictionary."""

import math

import torch
from torch import Tensor
from torch.nn.functional import normalize

from torchamp._bilinear.angles import twin_limit
from torchamp._bilinear.data import DictionaryData
from torchamp._bilinear.model import Dictionary, is_normal
from torchamp._bilinear.state import LEAST_PRECISION, BiGAMPState, parts
from torchamp.priors import Gaussian

_MOST_MISFIT = 2.0  # E g^2 / E -dg, which under the model is 1
# Priors with these shares of a normal law mixed in, or of zeros, are tried against the model's, on
# each atom.
_NORMAL_SHARES = (0.05, 0.2, 0.5)
_ZERO_SHARES = (0.6, 0.8, 0.95)
_VARIANCE_OF_ZEROS = 1e-20
# Under the model a likelihood ratio has mean 1, so it passes this no oftener than once in as many.
_DECISIVE_RATIO = 1e5
# The use of two true atoms is correlated by up to this much if they are alike, and by chance up to
# this many times 1 / sqrt(P).
_MOST_CORRELATION, _CHANCE = 0.5, 6
# A wrong atom can pass every test if few samples use it: in one run of 3 at 13, and of 17 at 38.
_LEAST_USES = 50


def doubts(model: Dictionary, state: BiGAMPState, data: DictionaryData) -> dict[str, Tensor]:
    sensors, samples = data.Y.shape[-2:]
    unknowns = model._unknowns(data.atoms, sensors, samples)
    squares, expected = (part.sum((-2, -1)) for part in (state.g.square(), state.c))
    found = {
        f"Y has fewer known entries than there are unknowns, {unknowns:.0f}. Give more samples, "
        "or ask for fewer atoms.": has_too_few_entries(model, data),
        "The residuals are larger than the model allows. Raise the channel's noise, or the number "
        "of atoms.": squares > _MOST_MISFIT * expected,
    }
    if model._hides_rotations():
        return found
    advice = "Give more samples."
    if needs_confirming(model, data):
        found[
            "Too few samples use each atom to tell a true one from a blend, and no second start "
            "found the same atoms. Give more samples."
        ] = torch.ones_like(squares, dtype=torch.bool) > state._is_confirmed
    D = normalize(parts(state.mean, data)[0], dim=-2)
    closest = 1 - (D.mT @ D).square().triu(1).amax((-2, -1))
    found[f"Two atoms are all but the same. {advice}"] = closest < twin_limit(sensors, data.atoms)
    if (both := _log_ratios_for_other_codes(model, state, data)) is None:
        return found
    ratios, for_zeros = both
    # An atom has M entries to fit with, each worth up to ln P.
    is_empty = -ratios.sum(-2) < sensors * math.log(samples)
    is_dense = _prefers_a_mixture(ratios, _NORMAL_SHARES)
    is_rare = _prefers_a_mixture(for_zeros, _ZERO_SHARES)
    # Two blends of the same pair of true atoms are in use together. Discrete codes show no use.
    usage = ratios.sigmoid()
    usage = normalize(usage - usage.mean(-2, keepdim=True), dim=-2)
    has_slab = any(variance for _, variance in model.prior.quadrature_landmarks())
    together = has_slab * (usage.mT @ usage).triu(1).amax((-2, -1))
    return found | {
        f"Some atom's codes are no better explained by the prior than by a normal law. {advice}": (
            is_empty.any(-1)
        ),
        "Some atom's codes are denser than the prior allows, so either it blends true atoms or the "
        f"prior is too sparse. {advice}": (is_dense & ~is_empty).any(-1),
        "Some atom is used far less than the prior allows, so either it is no true atom or the "
        f"prior is too dense. {advice}": (is_rare & ~is_empty).any(-1),
        f"Two atoms are nearly always used together, so they blend true ones. {advice}": (
            together > max(_MOST_CORRELATION, _CHANCE / math.sqrt(samples))
        ),
    }


def has_too_few_entries(model: Dictionary, data: DictionaryData) -> Tensor:
    count = data._known().count_nonzero((-2, -1)).expand(data.batch_shape)
    return count < model._unknowns(data.atoms, *data.Y.shape[-2:])


def needs_confirming(model: Dictionary, data: DictionaryData) -> bool:
    return bool(getattr(model.prior, "density", 1) * data.Y.shape[-1] < _LEAST_USES)


def _prefers_a_mixture(log_ratios: Tensor, shares: tuple[float, ...]) -> Tensor:
    """For each atom, whether its codes are far likelier with some share of the other law."""
    mixed = [
        torch.logaddexp(log_ratios + math.log(share), log_ratios.new_tensor(math.log1p(-share)))
        for share in shares
    ]
    return torch.stack(mixed).sum(-2).amax(0) > math.log(_DECISIVE_RATIO)


def _log_ratios_for_other_codes(
    model: Dictionary, state: BiGAMPState, data: DictionaryData
) -> list[Tensor] | None:
    """For each code, ln Z less the prior's: for a normal law with its moments, and for zeros."""
    if is_normal(model.prior):  # and the atoms are told apart by their own prior
        return None
    A, B = (parts(part, data)[1].double() for part in (state.A, state.B))
    A, normal = A.clamp(min=LEAST_PRECISION), Gaussian(*map(float, model.prior.mean_and_variance()))
    try:
        own = model.prior.log_noisy_density(A, B)
    except NotImplementedError:  # a user's prior need have no ln Z
        return None
    return [law.log_noisy_density(A, B) - own for law in (normal, Gaussian(0, _VARIANCE_OF_ZEROS))]

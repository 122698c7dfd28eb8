"""Blends that a run cannot leave by small steps, and that every start may end on.

While the noise is high only the largest codes show. An atom that few samples use then takes in a
part of another atom that happens to share those samples. The shear

    d_j <- d_j + amount d_k,    x_k <- x_k - amount x_j

undoes that, and leaves D X as it was. So the priors alone tell how much likelier it makes the
estimate. The right amount is a ratio x_k / x_j, since it takes some of the codes of k to zero.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchamp._bilinear.model import FOUND
from torchamp.priors import Prior

# An atom is in doubt unless it is this much likelier than each of its shears.
_LEAST_ODDS = 20.0
# For each atom: the other atoms that are tried, and the samples whose ratios are.
_PARTNERS, _SAMPLES = 6, 16
# Roughly what a code that is not zero costs in log density. It serves only to rank the amounts.
_COST_OF_A_CODE = 5.0
# A shear counts if its squared sine is this many times the atom's own error, within these limits.
_BEYOND_ERROR, _LEAST_TURNS = 4.0, (FOUND, 0.1)


class Entries(NamedTuple):
    """Of D or X^T, (*batch, rows, N). Each is seen as r = x + N(0, noise), with this posterior."""

    mean: Tensor
    variance: Tensor
    r: Tensor
    noise: Tensor

    def at(self, rows: Tensor, columns: Tensor) -> "Entries":
        """For indices that broadcast, with the same batch axes as the factor's."""
        places = rows * self.mean.shape[-1] + columns
        flat = places.flatten(self.mean.dim() - 2)
        return Entries(*(part.flatten(-2).gather(-1, flat).view_as(places) for part in self))

    def of(self, atoms: Tensor) -> "Entries":
        return Entries(*(part.take_along_dim(atoms[..., None, :], -1) for part in self))


class Shears(NamedTuple):
    """The best one for each atom j, all of shape (*batch, N)."""

    partner: Tensor  # k
    amount: Tensor
    stretch: Tensor  # of d_j, which a rescaling takes back
    gain: Tensor  # the logarithm of the ratio of the posteriors

    @property
    def is_ambiguous(self) -> Tensor:
        return self.gain > -math.log(_LEAST_ODDS)

    @property
    def is_taken(self) -> Tensor:
        """Of two atoms that would each gain by the other, only one may."""
        return self.gain > self.gain.gather(-1, self.partner).relu()

    def matrix(self, is_taken: Tensor) -> Tensor:
        """T, for D <- D T and X <- T^-1 X."""
        one = torch.eye(self.gain.shape[-1], dtype=self.gain.dtype, device=self.gain.device)
        sheared = (one + self.amount[..., None] * one[self.partner]) / self.stretch[..., None]
        return sheared.where(is_taken[..., None], one).mT


@torch.no_grad()
def best_shears(atom_prior: Prior, atoms: Entries, prior: Prior, codes: Entries) -> Shears:
    """They are chosen on a few samples, and judged on all. There must be two atoms or more."""
    partners, amounts, promise = _proposals(codes)
    stretches, is_far = _turns(atoms, partners, amounts)
    promise = promise.where(is_far & promise.isfinite(), -math.inf)
    best = promise.flatten(-2).argmax(-1, keepdim=True)
    choices = partners[..., None].expand_as(amounts), amounts, stretches, is_far
    partner, amount, stretch, is_far = (x.flatten(-2).gather(-1, best)[..., 0] for x in choices)

    by, over = amount[..., None, :], stretch[..., None, :]
    gain = _log_ratio(prior, codes.of(partner), codes, -by).sum(-2)
    gain += _log_ratio(atom_prior, atoms, atoms.of(partner), by, over).sum(-2)
    return Shears(partner, amount, stretch, gain.where(is_far & gain.isfinite(), -math.inf))


def _proposals(codes: Entries) -> tuple[Tensor, Tensor, Tensor]:
    """Each atom's partners; and for each of those some amounts, with a guess of their gains."""
    (samples, n), squares = codes.mean.shape[-2:], codes.mean.square()
    own = torch.arange(n, device=squares.device)[:, None]
    use = (squares / (squares + codes.variance)).nan_to_num()
    partners = (use.mT @ use).masked_fill(own == own.T, -1).topk(min(_PARTNERS, n - 1)).indices
    largest = squares.mT.topk(min(_SAMPLES, samples)).indices

    # Axes from here on: atom, partner, amount, sample.
    rows = largest[..., None, None, :]
    first, second = codes.at(rows, own[..., None, None]), codes.at(rows, partners[..., None, None])
    amounts = (second.mean / first.mean).mT

    def cost(r: Tensor) -> Tensor:
        return (r.square() / (2 * second.noise.float())).clamp_(max=_COST_OF_A_CODE).sum(-1)

    r = second.r.float()
    return partners, amounts[..., 0], cost(r) - cost(r - amounts.float() * first.mean.float())


def _turns(atoms: Entries, partners: Tensor, amounts: Tensor) -> tuple[Tensor, Tensor]:
    """How much each shear lengthens its atom, and whether it turns it far enough to count."""
    gram = atoms.mean.mT @ atoms.mean
    lengths = gram.diagonal(0, -2, -1)[..., None]  # squared
    along = amounts * (gram / lengths).gather(-1, partners)[..., None]
    added = amounts.square() * (lengths.mT / lengths).gather(-1, partners)[..., None]
    stretches = (1 + 2 * along + added).sqrt()
    least = (_BEYOND_ERROR * atoms.variance.sum(-2)[..., None] / lengths).clamp(*_LEAST_TURNS)
    return stretches, 1 - ((1 + along) / stretches).square() > least[..., None]


def _log_ratio(
    prior: Prior, target: Entries, source: Entries, amount: Tensor, stretch: Tensor | float = 1.0
) -> Tensor:
    """What each entry gains in log density, if target <- (target + amount source) / stretch."""
    r = (target.r + amount * source.mean) / stretch
    noise = (target.noise + amount.square() * source.variance) / stretch**2
    before = prior.log_noisy_density(1 / target.noise, target.r / target.noise)
    return prior.log_noisy_density(1 / noise, r / noise) - before

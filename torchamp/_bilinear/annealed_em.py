"""EM on the atoms, at a noise that falls: a search from a random start, and its refinement.

The samples are columns, scaled so that their entries have a mean square of 1.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchamp._bilinear.angles import squared_sines, twin_limit, unit
from torchamp._bilinear.array_layer import ArrayLayer, Samples
from torchamp._bilinear.coders import (
    Message,
    Parameters,
    Posterior,
    first_message,
    gauss_bernoulli,
    sum_over_supports,
    vamp_step,
)
from torchamp._bilinear.shears import Entries, Shears, best_shears
from torchamp.priors import GaussBernoulli, Gaussian

_SEARCH_NOISES = (0.25, 0.01)  # at its first step and its last
_ROUND, _STEPS_AFTER_SEEDING = 10, 20  # steps of EM between seedings, and after the last
_WHITENING_RIDGE = 0.02  # so that a direction that holds only noise is not blown up
_WEAK = 0.2  # of the median energy, below which an atom is seeded anew
_SURELY_ACTIVE = 0.95  # only codes this likely to be nonzero count as explaining a sample
_HARDEST_SHARE = 0.05  # of the samples, whose residuals seed new atoms
# EM's steps are short, and may be stretched by any factor below 2.
_SEARCH_STRETCH, _REFINING_STRETCH = 1.8, 1.5
_WARMING_STEPS = 4  # in which the codes catch up with atoms that stand still
_DAMPING = 0.2
_DENSITIES = (1e-4, 0.99)
_RESCALINGS = np.square([0.8, 1.25])  # one step rescales the squared length of an atom within these


class EMState(NamedTuple):
    atoms: np.ndarray
    density: float
    message: Message | None
    noise: float = 0.0
    posterior: Any = None  # from the last step
    clock: int = 0

    @property
    def mean(self) -> Tensor:
        return torch.from_numpy(self.atoms)

    @property
    def parameters(self) -> Parameters:
        return Parameters(self.atoms, self.density, self.noise)

    def expected(self, data: Samples, noise: float, damping: float) -> "EMState":
        """The E step at this noise: the exact posterior, or one more step of VAMP."""
        parameters = Parameters(self.atoms, self.density, noise)
        if self.message is None:
            posterior, message = sum_over_supports(data, parameters), None
        else:
            posterior, message = vamp_step(data.Y, parameters, self.message, damping)
        return self._replace(posterior=posterior, message=message, clock=self.clock + 1)

    def maximised(self, data: Samples, stretch: float, together: bool) -> "EMState":
        """The M step. It also moves the codes' scale into the atoms: `together`, or one by one.

        At a low noise the codes follow the atoms' lengths, so plain EM would hardly change those.
        """
        atoms, posterior = self.atoms, self.posterior
        slab_variances = posterior.gram.diagonal() / (posterior.activity.sum(1) + 1e-3)
        scales = np.sqrt(slab_variances.clip(*_RESCALINGS)).astype(atoms.dtype)
        if together:
            scales[:] = np.exp(np.log(scales).mean())
        atoms = scales * (atoms + stretch * (regressed(data.Y, posterior) - atoms))
        return self.with_atoms(atoms, 1 / scales)

    def with_atoms(self, atoms: np.ndarray, factors: np.ndarray) -> "EMState":
        """What the message holds of each atom's codes is multiplied by `factors`."""
        old = self.message
        message = old and Message(old.centre * factors[:, None], old.spread)
        return self._replace(atoms=atoms, message=message)


class Search(ArrayLayer[EMState]):
    """EM from `count` random atoms, at a fixed density and a noise that falls over `steps` of EM.

    One step of this layer is a round of them, after which idle atoms are seeded anew. The start and
    the seeds are drawn from `rng`, so each search differs from the last.
    """

    def __init__(self, count: int, density: float, steps: int, rng: np.random.Generator) -> None:
        super().__init__()
        self.count, self.density, self.rng = count, density, rng
        self.noises = np.geomspace(*_SEARCH_NOISES, steps).tolist()

    def init(self, data: Samples) -> EMState:
        count, density = self.count, self.density
        atoms = (
            self.rng.standard_normal((len(data.Y), count), np.float32) / (count * density) ** 0.5
        )
        return EMState(atoms, density, first_message(data.Y, count, density))

    def forward(self, state: EMState, data: Samples) -> EMState:
        for noise in self.noises[state.clock : state.clock + _ROUND]:
            state = state.expected(data, noise, damping=0.0)
            state = state.maximised(data, _SEARCH_STRETCH, together=True)
        has_time = state.clock <= len(self.noises) - _STEPS_AFTER_SEEDING
        return _reseeded(state, data.Y, self.rng) if has_time else state


class Refinement(ArrayLayer[EMState]):
    """EM on the atoms, the density and the noise, which at each step is at least `noises`."""

    def __init__(self, atoms: np.ndarray, density: float, noises: list[float]) -> None:
        super().__init__()
        self.atoms, self.density, self.noises = atoms, density, noises

    def init(self, data: Samples) -> EMState:
        message = first_message(data.Y, self.atoms.shape[1], self.density)
        return EMState(self.atoms.astype(data.Y.dtype), self.density, message)

    def forward(self, state: EMState, data: Samples) -> EMState:
        least = self.noises[state.clock]
        state = state.expected(data, max(state.noise, least), _DAMPING)
        if state.clock <= _WARMING_STEPS:
            return state
        return state.maximised(data, _REFINING_STRETCH, together=False)._replace(
            density=float(np.clip(state.posterior.activity.mean(), *_DENSITIES)),
            noise=max(state.posterior.misfit, self.noises[-1]),
        )


def search(
    Y: np.ndarray, count: int, density: float, steps: int, rng: np.random.Generator
) -> np.ndarray:
    """`count` candidate atoms, the most useful first. It runs on whitened samples."""
    powers, axes = np.linalg.eigh(Y @ Y.T / Y.shape[1])
    deviations = np.sqrt(powers + _WHITENING_RIDGE)
    deviations *= np.sqrt(np.mean(powers / deviations**2))
    white = Samples(((axes / deviations).T @ Y).astype(np.float32))
    state = Search(count, density, steps, rng).run(white, steps // _ROUND).state
    return (axes * deviations) @ strongest_first(state)


def refine(Y: np.ndarray, atoms: np.ndarray, density: float, noises: list[float]) -> EMState:
    return Refinement(atoms, density, noises).run(Samples(Y), len(noises)).state


def shears_of(Y: np.ndarray, state: EMState) -> Shears:
    """What each entry was seen as follows from its mean, by AMP's r = mean + noise score."""
    (atoms, density, noise), (codes, activity, gram, *_) = state.parameters, state.posterior
    sensors = len(atoms)
    # The other atoms of a sample absorb their share of what it tells of a code.
    left = (1 - (activity.sum(0) - activity) / sensors).clip(min=1 / sensors)
    blur = noise / (left * np.square(atoms).sum(0)[:, None])
    r = codes + blur * (atoms.T @ (Y - atoms @ codes)) / noise
    seen = codes, gauss_bernoulli(1 / blur, r / blur, density)[1], r, blur
    errors = np.tile(noise / (gram.diagonal() + noise), (sensors, 1))
    return best_shears(
        Gaussian(),
        Entries(*map(torch.from_numpy, (atoms, errors, atoms, errors))),
        GaussBernoulli(density),
        Entries(*(torch.from_numpy(part.T) for part in seen)),
    )


def strongest_first(state: EMState) -> np.ndarray:
    return state.atoms[:, np.argsort(-energies(state.atoms, state.posterior))]


def energies(atoms: np.ndarray, posterior: Posterior) -> np.ndarray:
    """What each atom explains. Of twins, the weaker counts for nothing."""
    energy = np.square(atoms).sum(0) * np.square(posterior.codes).mean(1)
    has_stronger_twin = (squared_sines(atoms, atoms) < twin_limit(*atoms.shape)) & (
        energy[:, None] < energy
    )
    return np.where(has_stronger_twin.any(1), 0, energy)


def regressed(Y: np.ndarray, posterior: Posterior) -> np.ndarray:
    """The atoms that maximise E ln P(Y | x). The ridge is for an atom that no sample uses."""
    gram = posterior.gram
    ridge = 16 * np.finfo(gram.dtype).eps * (gram.trace() + 1)
    return np.linalg.solve(
        gram + ridge * np.eye(len(gram), dtype=gram.dtype), posterior.codes @ Y.T
    ).T


def _reseeded(state: EMState, Y: np.ndarray, rng: np.random.Generator) -> EMState:
    """Weak atoms and twins are pointed at what is left unexplained, and forget their codes."""
    atoms, posterior = np.copy(state.atoms), state.posterior
    energy = energies(atoms, posterior)
    is_idle = energy <= _WEAK * np.median(energy)
    residuals = Y - atoms @ (posterior.codes * (posterior.activity > _SURELY_ACTIVE))
    hardest = np.argsort(-np.square(residuals).sum(0))[: 1 + int(_HARDEST_SHARE * Y.shape[1])]
    seeds = unit(residuals[:, rng.choice(hardest, is_idle.sum())])
    atoms[:, is_idle] = seeds * np.median(np.linalg.norm(atoms, axis=0))
    return state.with_atoms(atoms, ~is_idle)

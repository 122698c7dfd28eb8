"""Searches from several starts, until they agree on a dictionary.

Near the transition no single search finds every atom, so their atoms are pooled, not chosen among.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchamp._bilinear import annealed_em as em
from torchamp._bilinear.angles import chance_limit, squared_sines, twin_limit
from torchamp._bilinear.array_layer import ArrayLayer
from torchamp._bilinear.coders import Parameters, Posterior
from torchamp._bilinear.counting import least_samples_per_atom

_ATOMS_PER_SPARE = 6  # a search with a few atoms to spare is far less often stuck
_SEARCH_SAMPLES_PER_ATOM, _LEAST_SEARCH_SAMPLES = 100, 2000  # more add little but time
_FIRST_STEPS, _LATER_STEPS = 150, 300  # of a search; the later ones look for the weakest atoms
_FIRST_LOAD = 0.25  # atoms in a sample, for each sensor, until the density is learned
_MOST_LOAD = 0.35  # a search that assumes too many finds none, while too few does little harm
# The least noise of each step, while candidates compete and after the best are chosen.
_COMPETING_NOISES = np.geomspace(0.03, 0.003, 30).tolist()
_FINAL_NOISES = [*np.geomspace(0.03, 1e-4, 25).tolist(), *np.geomspace(1e-4, 1e-9, 20).tolist()]
_NOISES_AFTER_SHEARING = [noise for noise in _FINAL_NOISES if noise < 0.002]  # or it blends again
_MOST_SHEARINGS = 8
AGREEING = 2  # searches that must find an atom
_FALSE_VOTE = 0.1  # the chance that a search has an atom by luck, if that is within these limits:
_VOTE_SINES = (0.006, 0.1)  # squared


class ConsensusState(NamedTuple):
    mean: Tensor  # the pool of atoms
    density: float
    some: np.ndarray  # the samples that the searches see
    is_confirmed: np.ndarray  # for each atom
    searches: tuple[np.ndarray, ...] = ()
    refined: Any = None  # EM's last state on all the samples


class Consensus(ArrayLayer[ConsensusState]):
    """Each step is one more search, whose new atoms compete with the pool for `count` places.

    The pool is refined on all the samples once two searches have found each atom, or after
    `most_starts`. The data are the samples, as columns, which `sensors` saw before any projection.
    """

    def __init__(
        self, count: int, sensors: int, most_starts: int, rng: np.random.Generator
    ) -> None:
        super().__init__()
        self.count, self.sensors, self.most_starts, self.rng = count, sensors, most_starts, rng
        self.spares = math.ceil(count / _ATOMS_PER_SPARE)

    def init(self, data: np.ndarray) -> ConsensusState:
        enough = max(_SEARCH_SAMPLES_PER_ATOM * self.count, _LEAST_SEARCH_SAMPLES)
        chosen = self.rng.permutation(data.shape[1])[:enough]
        return ConsensusState(
            mean=torch.from_numpy(data[:, :0]),
            density=_FIRST_LOAD * self._aspect(data),
            some=np.ascontiguousarray(data[:, chosen], np.float32),
            is_confirmed=np.zeros(self.count, bool),
        )

    def _aspect(self, data: np.ndarray) -> float:
        return len(data) / (self.count + self.spares)

    def forward(self, state: ConsensusState, data: np.ndarray) -> ConsensusState:
        steps = _FIRST_STEPS if len(state.searches) < AGREEING else _LATER_STEPS
        density = min(state.density, _MOST_LOAD * self._aspect(data))
        found = em.search(state.some, self.count + self.spares, density, steps, self.rng)
        searches = (*state.searches, found)
        if not state.searches:
            return state._replace(mean=torch.from_numpy(found), searches=searches)

        rivals = _pooled(state.mean.numpy(), searches, self.count)
        rivals = rivals[:, : self.count + 2 * self.spares]
        contest = em.refine(state.some, rivals, state.density, _COMPETING_NOISES)
        pool = em.strongest_first(contest)[:, : self.count]
        state = state._replace(
            mean=torch.from_numpy(pool), density=contest.density, searches=searches
        )
        if len(searches) < self.most_starts and (_votes(pool, searches) < AGREEING).any():
            return state

        refined = em.refine(data, pool, state.density, _FINAL_NOISES)
        is_confirmed = _votes(refined.atoms, searches) >= AGREEING
        refined, is_ambiguous = _unblended(data, refined)
        is_confirmed |= _votes(refined.atoms, searches) >= AGREEING
        is_confirmed &= ~is_ambiguous & _is_needed(refined.parameters, refined.posterior)
        return state._replace(refined=refined, is_confirmed=is_confirmed)

    def change(self, old: ConsensusState, new: ConsensusState, data: np.ndarray) -> Tensor:
        """The number of atoms that are not yet confirmed."""
        return torch.from_numpy(np.array((~new.is_confirmed).sum(), float))

    def doubts(self, state: ConsensusState, data: np.ndarray) -> dict[str, Any]:
        if state.refined is None:  # memory ran out
            return {}
        parameters, posterior = state.refined.parameters, state.refined.posterior
        count, samples, missing = self.count, data.shape[1], (~state.is_confirmed).sum()
        least = count * least_samples_per_atom(self.sensors / count, parameters.density)
        return {
            f"After {len(state.searches)} starts, {missing} of the {count} atoms are not needed, "
            "may be blends, or were not found twice. Give more samples or a larger max_starts, or "
            "ask for fewer components.": missing > 0,
            f"At the learned density, {parameters.density:.2g}, these {samples} samples have fewer "
            "entries than there are unknowns. Give more samples, or ask for fewer components.": (
                samples < least
            ),
            "A normal law explains the samples as well as sparse codes do. Transform them first "
            "to a basis in which the sources are sparse.": _looks_normal(data, posterior),
        }


def _unblended(Y: np.ndarray, state: em.EMState) -> tuple[em.EMState, np.ndarray]:
    """After the shears that gain, which every search may miss; and the atoms still in doubt."""
    if state.atoms.shape[1] < 2:
        return state, np.zeros(1, bool)
    shears = em.shears_of(Y, state)
    for _ in range(_MOST_SHEARINGS):
        if not shears.is_taken.any():
            break
        atoms = state.atoms @ shears.matrix(shears.is_taken).numpy()
        state = em.refine(Y, atoms, state.density, _NOISES_AFTER_SHEARING)
        shears = em.shears_of(Y, state)
    return state, shears.is_ambiguous.numpy()


def _votes(atoms: np.ndarray, searches: tuple[np.ndarray, ...]) -> np.ndarray:
    """How many searches found each atom."""
    sensors, count = searches[0].shape
    limit = np.clip(chance_limit(sensors, _FALSE_VOTE / count), *_VOTE_SINES)
    return np.sum([squared_sines(atoms, found).min(1) < limit for found in searches], axis=0)


def _pooled(pool: np.ndarray, searches: tuple[np.ndarray, ...], count: int) -> np.ndarray:
    """The pool, joined by the last search's new atoms: first those that more searches found."""
    is_new = squared_sines(searches[-1], pool).min(1) > twin_limit(*pool.shape)
    joined = np.hstack([pool[:, :count], searches[-1][:, is_new], pool[:, count:]])
    return joined[:, np.argsort(-_votes(joined, searches), kind="stable")]


def _is_needed(parameters: Parameters, posterior: Posterior) -> np.ndarray:
    """Whether each atom is no twin, and raises the likelihood by more than its entries cost.

    Without an atom, a sample's likelihood is P(x = 0 | y) / P(x = 0) times what it was.
    """
    sensors, samples = len(parameters.atoms), posterior.codes.shape[1]
    idleness = (1 - posterior.activity).clip(min=np.finfo(float).eps)
    gains = np.log((1 - parameters.density) / idleness).sum(1)
    is_distinct = em.energies(parameters.atoms, posterior) > 0
    return is_distinct & (gains > sensors * math.log(samples))


def _looks_normal(Y: np.ndarray, posterior: Posterior) -> bool:
    """Schwarz's criterion, against the best normal law, which has no atoms to find."""
    if posterior.log_likelihood is None:
        return False
    sensors, samples = Y.shape
    powers = np.linalg.eigvalsh(Y @ Y.T / samples).clip(min=_FINAL_NOISES[-1])
    normal = -samples / 2 * np.log(2 * math.pi * math.e * powers).sum()
    more_parameters = sensors * len(posterior.codes) + 2 - sensors * (sensors + 1) / 2
    return posterior.log_likelihood - normal < more_parameters / 2 * math.log(samples)

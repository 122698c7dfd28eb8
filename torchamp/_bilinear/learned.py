"""Learning a dictionary with no tuning, from samples in any units and any number of sensors."""

from typing import Any, NamedTuple

import numpy as np

from torchamp._bilinear.angles import unit
from torchamp._bilinear.annealed_em import energies, regressed
from torchamp._bilinear.array_layer import Samples
from torchamp._bilinear.coders import Parameters, encode, sum_over_states
from torchamp._bilinear.searches import Consensus
from torchamp._bilinear.tails import Tails, learn_tails
from torchamp._engine.result import Status

# A sample is wild if it is this many times as long as the longest of this share of the samples.
_WILD, _USUAL, _SCREENINGS = 2.0, 0.98, 3
_ROUNDING = 1e-12


class Learned(NamedTuple):
    components: np.ndarray  # unit columns, the strongest first
    noise: float
    is_confirmed: np.ndarray  # for each atom
    starts: int
    status: Status
    doubts: tuple[str, ...]
    basis: np.ndarray  # of the space that holds the atoms
    scale: float
    parameters: Parameters  # for basis^T Y / scale
    tails: Tails | None

    def codes(self, Y: np.ndarray) -> np.ndarray:
        """The posterior mean of the codes of the unit atoms."""
        Y, parameters = self.basis.T @ Y / self.scale, self.parameters
        if self.tails is None:
            codes = encode(Y, parameters)
        else:
            codes = sum_over_states(Samples(Y), parameters, *self.tails).codes
        return self.scale * np.linalg.norm(parameters.atoms, axis=0)[:, None] * codes


class LearnedVersion0:
    """What a pickle with no record calls. It held one doubt, or none, and no status."""

    def __new__(cls, *fields: Any) -> Any:
        components, noise, is_confirmed, starts, doubt, *rest = fields
        failed = Status.UNRELIABLE if is_confirmed.all() else Status.MAX_STEPS
        ending = (failed, (doubt,)) if doubt else (Status.CONVERGED, ())
        return Learned(components, noise, is_confirmed, starts, *ending, *rest)


def learn(Y: np.ndarray, count: int, most_starts: int, rng: np.random.Generator) -> Learned:
    """`count` atoms for the columns of Y."""
    if not (peak := float(np.abs(Y).max())):
        raise ValueError("Every entry is zero, so there is no dictionary to learn.")
    Y = _without_wild_samples(Y / peak)  # in units in which no square overflows
    basis = np.eye(len(Y)) if len(Y) <= count else np.linalg.eigh(Y @ Y.T)[1][:, -count:]
    projected = basis.T @ Y
    scale = float(np.sqrt(np.square(projected).mean()))
    projected /= scale
    layer = Consensus(count, len(Y), most_starts, rng)
    result = layer.run(projected, most_starts, tol=0.5)  # until no atom is left to confirm
    parameters, posterior = result.state.refined.parameters, result.state.refined.posterior

    # Outside the basis there is only noise, and the little by which the basis missed the atoms.
    outside = Y - scale * basis @ projected
    atoms = scale * basis @ parameters.atoms + regressed(outside, posterior)
    noise = (parameters.noise * scale**2 * projected.size + np.square(outside).sum()) / Y.size
    order = np.argsort(-energies(parameters.atoms, posterior))
    signs = np.copysign(1, atoms[np.abs(atoms).argmax(0), range(count)])
    parameters = parameters._replace(atoms=(parameters.atoms * signs)[:, order])
    return Learned(
        components=unit(atoms * signs)[:, order],
        noise=float(noise) * peak * peak,
        is_confirmed=result.state.is_confirmed[order],
        starts=result.steps,
        status=result.status,
        doubts=result.doubts,
        basis=basis,
        scale=peak * scale,
        parameters=parameters,
        tails=learn_tails(projected, parameters),
    )


def _without_wild_samples(Y: np.ndarray) -> np.ndarray:
    """A wild cell has the energy to take an atom for itself, and leaving out a sample costs little.

    Samples are measured in units of their covariance, so that no sensor's own units hide one.
    """
    for _ in range(_SCREENINGS):  # a wilder sample may mask another
        _, values, modes = np.linalg.svd(Y, full_matrices=False)
        lengths = np.linalg.norm(modes[values > _ROUNDING * values[0]], axis=0)
        is_wild = lengths > _WILD * np.quantile(lengths[lengths > _ROUNDING], _USUAL)
        if not is_wild.any():
            break
        Y = Y[:, ~is_wild]
    return Y

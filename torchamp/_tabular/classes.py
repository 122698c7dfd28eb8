"""Multinomial logistic regression on a real table: VAMP on the softmax, with EM."""

import dataclasses
import math
import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchamp._core.arguments import as_choice, as_count, constant
from torchamp._core.ranges import REAL
from torchamp._engine import loop
from torchamp._engine.em import EM
from torchamp._engine.result import Status
from torchamp._glm.data import GLMData
from torchamp._glm.model import GLM
from torchamp._glm.spectrum import Decomposed, fixed
from torchamp._glm.vamp import VAMP
from torchamp._glm.vamp_units import mode_covariances
from torchamp._tabular.baselines import IMAGINED_VARIANCE
from torchamp._tabular.regression import MAX_STEPS, PRIORS, dense_blocks, in_best_form
from torchamp._tabular.table import Table, prepare
from torchamp.channels import Softmax
from torchamp.channels._evidence import Evidence
from torchamp.operators._dense import Dense
from torchamp.priors import GaussBernoulli

_TOLERANCE = 3e-3
# Tried in turn, until a run converges, each for at most so many steps. With less, digits oscillate.
_DAMPINGS = {0.6: 200, 0.85: math.inf}
# With prior="auto", the sparse prior must predict each left-out label this much better, in nats.
_DECISIVE = 0.01
_TALL = 4  # rows for each column, beyond which "auto" does not try it
_LEVEL_VARIANCE = 25.0  # of their hyperprior
_LONGEST_STEP = 0.6  # of a level, or of the logarithm of the gain
_PACE = 0.5  # of both, since the weights answer to the same misfit
_FEW = 0.05  # the sparse prior starts with at most this many features for each row
_SHARES, _CLEARLY_BETTER = (1.0, 0.7, 0.5, 0.35, 0.25), 3.0  # the second in nats
_POINTS = 256  # of Sobol's sequence, each with its mirror image, for the mean of a softmax
_ROWS = 256  # whose points are held at once


@dataclasses.dataclass(frozen=True, kw_only=True)
class ClassPosterior:
    """A Gaussian belief about the fields, intercept + weights x, in the table's own units.

    For x less the `centre` of the training set, they have the covariance
    |scales x|^2 spread - sum_j (known[j] . x)^2 gained[j].
    """

    weights: np.ndarray  # (classes, N), which sum to 0 over the classes
    deviations: np.ndarray
    inclusion: np.ndarray  # (N,): the probability that a feature matters to any class
    intercept: np.ndarray
    centre: np.ndarray
    scales: np.ndarray
    spread: np.ndarray
    known: np.ndarray
    gained: np.ndarray
    density: float
    method: str
    steps: int
    status: str
    notes: tuple[str, ...] = ()

    def field(self, X: Any) -> np.ndarray:
        return np.asarray(X @ self.weights.T) + self.intercept

    def probabilities(self, X: Any, doubt: np.ndarray | None = None) -> np.ndarray:
        """Averaged over the posterior. `doubt` is more variance for each row and class."""
        k, found, first = len(self.weights), [], 0
        with torch.device("cpu"):
            uniform = torch.quasirandom.SobolEngine(k, True, 0).draw(_POINTS, dtype=torch.float64)
        normal = torch.special.ndtri(uniform.clamp(min=1e-12))
        normal = torch.cat([normal, -normal])
        for block in dense_blocks(X):
            for rows in np.array_split(block, math.ceil(len(block) / _ROWS)):
                centred, own = rows - self.centre, slice(first, first := first + len(rows))
                covariance = np.square(centred * self.scales).sum(-1)[:, None, None] * self.spread
                covariance -= np.tensordot(np.square(centred @ self.known.T), self.gained, 1)
                covariance += 0 if doubt is None else doubt[own, :, None] * np.eye(k)
                values, basis = torch.linalg.eigh(torch.from_numpy(covariance))
                root = (basis * values.relu().sqrt()[:, None]) @ basis.mT
                fields = torch.from_numpy(self.field(rows))[:, None] + normal @ root
                found.append(fields.softmax(-1).mean(1).numpy())
        return np.concatenate(found)


@torch.no_grad()
def classify(
    X: Any,
    codes: np.ndarray,
    *,
    prior: str,
    max_steps: int = MAX_STEPS,
    tol: float | None = None,
    sample_weight: Any = None,
) -> ClassPosterior:
    """X is an array or a SciPy sparse matrix, and each of the codes 0, 1, ... has some weight."""
    prior, max_steps = as_choice("prior", prior, PRIORS), as_count("max_steps", max_steps)
    table = prepare(in_best_form(X), codes, sample_weight, is_binary=True)
    shares = torch.bincount(table.y.long(), table.weights) / table.count
    channel = _Readout(shares.log() - shares.log().mean(), table.weights)
    if not table.varies.any():
        return _in_table_units(table, None, channel)
    F = table.F
    data = GLMData(fixed(F.values) if isinstance(F, Dense) else F, table.y.to(F.dtype))
    few = min(_FEW * F.shape[0] / F.shape[1], 0.5)
    usual = (1.0,) if F.shape[0] > _TALL * F.shape[1] else (1.0, few)
    densities = {"auto": usual, "sparse": (few,), "gaussian": (1.0,)}[prior]
    models = [GLM(_Rows(density, variance=1 / density), channel) for density in densities]
    runs = [_solved(models[0], data, max_steps, tol or _TOLERANCE, _DAMPINGS)]
    first_only = dict(list(_DAMPINGS.items())[:1])  # a rival gets a single try
    runs += [_solved(model, data, max_steps, tol or _TOLERANCE, first_only) for model in models[1:]]

    def demerit(run: loop.Run) -> tuple[bool, float]:
        result, state = run.result(), run.state._inner
        # omega is each row's field as the other rows predict it.
        log_z = result.model.channel.log_partition(data.y, state._omega, state._V).nan_to_num(-1e30)
        loss = -float(log_z.sum()) / table.count + _DECISIVE * (result.model.prior.density < 1)
        return result.status is not Status.CONVERGED, loss

    best = min(runs, key=demerit)
    if best.result().status is Status.DIVERGED:
        raise ArithmeticError(
            "AMP diverged on these data. Look for extreme values in the features, and transform or "
            "drop them."
        )
    return _in_table_units(table, best, best.result().model.channel)


def _solved(
    model: GLM, data: GLMData, max_steps: int, tol: float, dampings: dict[float, float]
) -> loop.Run:
    learn = [
        "channel.readout",
        *["prior.density"] * (model.prior.density != 1),
    ]
    start = data.y.new_zeros(data.F.shape[-1], model.unit_count)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", loop.ConvergenceWarning)  # the status is returned
        for damping, most in dampings.items():
            layer = VAMP(model, damping=damping, start=start, start_variance=1.0)
            run, steps = loop._begin(EM(layer, learn), data, int(min(max_steps, most)), tol, False)
            list(steps)
            if run.result().status is Status.CONVERGED:
                break
    return run


def _calibration(table: Table, state: Any, channel: Any) -> float:
    """The share of the fields' variance with which the left-out labels are best predicted.

    It is 1 if the model holds. Real classes often cluster, and are then surer than it thinks.
    """
    y = table.y.to(state._V)
    fits = [
        float(channel.log_partition(y, state._omega, share * state._V).sum()) for share in _SHARES
    ]
    best = int(np.argmax(fits))
    return _SHARES[best] if fits[best] > fits[0] + _CLEARLY_BETTER else 1.0


def _in_table_units(table: Table, run: loop.Run | None, channel: Any) -> ClassPosterior:
    k, n = channel.k, int(table.varies.sum())
    mean = variances = table.y.new_zeros(n, k)
    inclusion, spread, known, gained = (
        mean[:, 0],
        mean.new_zeros(k, k),
        mean.new_zeros(0, n),
        mean.new_zeros(0, k, k),
    )
    about: dict[str, Any] = {
        "density": 0.0,
        "method": "the mean",
        "steps": 0,
        "status": "CONVERGED",
    }
    if run is not None:
        result, state = run.result(), run.state._inner
        prior, spectrum, mean = result.model.prior, state._spectrum, result.mean.double()
        inclusion = prior.posterior(state._precision[0].double(), state._field.double())[1]
        variances = channel._visible(result.variance.double()).diagonal(dim1=-2, dim2=-1)
        spread = state._V[0].double()  # that of a typical row, unless each mode is known
        if isinstance(spectrum, Decomposed):
            spread, known = state._guess_variance[0].double(), spectrum.right.values.double()
            gained = spread - mode_covariances(spectrum, spread, state._label_precision.double())
        spread, gained = channel._visible(spread), channel._visible(gained)
        if prior.density == 1 and len(known):
            variances = spread.diag() - known.square().T @ gained.diagonal(dim1=-2, dim2=-1)
        share = _calibration(table, state, channel)
        spread, gained = share * spread, share * gained
        about = {
            "density": prior.density,
            "method": f"VAMP with a {'sparse' if prior.density < 1 else 'Gaussian'} prior",
            "steps": result.steps,
            "status": result.status.name,
        }

    def whole(values: Tensor) -> np.ndarray:
        """With zeros for the constant columns."""
        filled = np.zeros((*values.shape[:-1], len(table.varies)))
        filled[..., table.varies.numpy()] = values.numpy()
        return filled

    log_gain, *levels = channel.readout
    factors, centre = math.exp(log_gain) * table.factors.numpy(), table.means.numpy()
    weights = factors * whole(mean.T - mean.mean(-1))
    return ClassPosterior(
        weights=weights,
        deviations=factors * whole(variances.T.relu().sqrt()),
        inclusion=whole(inclusion),
        intercept=math.hypot(1, math.exp(log_gain)) * (np.array(levels) - np.mean(levels))
        - weights @ centre,
        centre=centre,
        scales=factors,
        spread=spread.numpy(),
        known=factors * whole(known),
        gained=gained.numpy(),
        **about,
    )


class _Rows(GaussBernoulli):
    """A feature's weights are all zero, or with probability `density` all N(0, variance)."""

    def posterior(self, A: Tensor, B: Tensor) -> tuple[Tensor, ...]:
        """ln Z; the chance that a feature matters; and if it does, its mean and covariance."""
        density, variance = constant(self.density, B), constant(self.variance, B)
        system = torch.eye(B.shape[-1], dtype=B.dtype, device=B.device) + variance * A
        covariance = variance * torch.linalg.inv_ex(system).inverse
        mean = B @ covariance
        present = density.log() + 0.5 * ((B * mean).sum(-1) - system.logdet())
        log_z = torch.logaddexp(present, torch.log1p(-density))
        return log_z, (present - log_z).exp(), mean, covariance

    def denoise_coupled(self, A: Tensor, B: Tensor) -> tuple[Tensor, ...]:
        log_z, chance, mean, covariance = self.posterior(A, B)
        doubt = (1 - chance)[:, None, None] * mean[:, :, None] * mean[:, None]
        return log_z, chance[:, None] * mean, chance[:, None, None] * (covariance + doubt)

    def _check_units(self, k: int) -> None:
        """Any number will do."""

    def _em_terms(self, name: str, A: Tensor, B: Tensor) -> tuple[Tensor, Tensor]:
        """For the density. Two imagined features, one of each kind, keep it inside (0, 1)."""
        chance = self.posterior(A[0], B)[1]
        return chance + 1 / len(B), torch.ones_like(chance) + 2 / len(B)


class _Readout(Softmax):
    """The softmax of gain z + sqrt(1 + gain^2) levels. `readout` holds ln gain, and the levels.

    EM learns the gain and not the prior's variance. They are one and the same, but where classes
    hardly overlap, the variance would creep up with the weights for thousands of steps.
    """

    parameter_ranges = {"readout": REAL}
    _em_closed_forms = ("readout",)

    def __init__(self, intercepts: Tensor, copies: Tensor) -> None:
        super().__init__(len(intercepts))
        self.readout, self._copies = (0.0, *(intercepts / math.sqrt(2)).tolist()), copies

    def _gain(self, like: Tensor) -> Tensor:
        return constant(self.readout, like)[0].exp()

    def _once(self, y: Tensor, omega: Tensor, V: Tensor) -> Evidence:
        shifted = omega + constant(self.readout, omega)[1:] * (1 + self._gain(omega) ** -2).sqrt()
        found = super()._evidence(y, shifted.float(), V)  # whose rule is ample for a table
        return Evidence(*(part.to(omega) for part in found))

    def _evidence(self, y: Tensor, omega: Tensor, V: Tensor, tails: bool = True) -> Evidence:
        log_z, g, dg = found = self._once(y, omega, V)
        # Before the first step, a layer may also try the channel on labels of its own.
        if log_z.shape != self._copies.shape or (self._copies == 1).all():
            return found
        # The Gaussian that stands for the label is taken w times: w (1 - (w - 1) dg V)^-1.
        copies, identity = self._copies.to(g), torch.eye(self.k, dtype=g.dtype, device=g.device)
        factor = copies[:, None, None] * torch.linalg.inv(
            identity - (copies - 1)[:, None, None] * dg @ V
        )
        return Evidence(copies * log_z, (factor @ g[..., None])[..., 0], factor @ dg)

    def _em_terms(self, name: str, y: Tensor, omega: Tensor, V: Tensor) -> tuple[Tensor, Tensor]:
        """A step of Newton's method for each of the two, under weak hyperpriors."""
        (_, g, dg), old, gain = self._once(y, omega, V), constant(self.readout, V), self._gain(V)
        copies, unit = self._copies.to(g), (1 + gain**-2).sqrt()  # from a level to a field
        identity = torch.eye(self.k, dtype=g.dtype, device=g.device)
        bend = identity / _LEVEL_VARIANCE - unit**2 * torch.tensordot(copies, dg, 1)
        shift = torch.linalg.solve(bend, unit * copies @ g - old[1:] / _LEVEL_VARIANCE)
        spreading = self._deviations(V).square() * (g.square() + dg.diagonal(dim1=-2, dim2=-1))
        scores = (g * (omega + old[1:] / unit) + spreading).sum(-1)  # d ln Z / d ln gain
        imagined = IMAGINED_VARIANCE / gain**2  # one weight of that size
        rise = (copies @ scores + imagined - 1) / (copies @ scores.square() + 2 * imagined + 1)
        moves = (_PACE * torch.cat([rise[None], shift])).clamp(-_LONGEST_STEP, _LONGEST_STEP)
        return (old + moves)[:, None], torch.ones_like(old)[:, None]

"""`it` and `spinodal` of the Gaussian sign committee, by code that shares nothing with `theory`.

It uses no score and no state evolution. Label probabilities come from SciPy's Faddeeva function,
Phi_out is fitted by a polynomial, and the thresholds are read off the potential itself.
"""

import numpy as np
from numpy.polynomial import chebyshev
from scipy import optimize, special, stats

import theory
import torchamp as ta

# The specialised branch near both thresholds lies in this box of (ln vd, ln(vs / vd)).
LOW, HIGH = np.log([0.04, 0.12]), np.log([0.35, 0.9])
DEGREE = 7


def phi_out(omega: np.ndarray, vs: float, vd: float) -> np.ndarray:
    """Sum over y of Z ln Z for odd K, where V has eigenvalue vs along the sum and vd across."""
    k = omega.shape[-1]
    step = 1 / np.sqrt(vd / vs)
    t = np.arange(step / 2, 6, step)
    b, u = t * np.sqrt((vd / vs - 1) / k), omega.T[..., None] / np.sqrt(vd)
    tail = 0.5 * np.exp(-0.5 * u**2 - 1j * u * b)
    tail *= special.wofz(1j * np.copysign(1, u) * (u + 1j * b) / np.sqrt(2))
    whole = np.exp(-0.5 * b**2)
    counts = [1.0]
    for up in np.where(u >= 0, whole - tail, tail):
        pairs = zip([*counts, 0], [0, *counts], strict=True)
        counts = [same * (whole - up) + fewer * up for same, fewer in pairs]
    weights = 2 * step * np.sqrt(vd / vs) * stats.norm.pdf(t)
    p = (sum(counts[k // 2 + 1 :]).real @ weights).clip(0, 1)
    return -special.entr(p) - special.entr(1 - p)


def prior_part(k: int, vs: float, vd: float) -> float:
    return 0.5 * (1 - vs + np.log(vs) + (k - 1) * (1 - vd + np.log(vd)))


def plateau(k: int, alpha: float) -> float:
    v = np.linspace(-7, 7, 1401)

    def loss(log_vs: float) -> float:
        vs = np.exp(log_vs)
        omega = np.sqrt((1 - vs) / k) * v[:, None].repeat(k, 1)
        return -prior_part(k, vs, 1) - alpha * np.trapezoid(
            stats.norm.pdf(v) * phi_out(omega, vs, 1), v
        )

    return -optimize.minimize_scalar(loss, bounds=(-5, -1), options={"xatol": 1e-3}).fun


def thresholds(k: int, points: int, seed: int) -> tuple[float, float]:
    normal = special.ndtri(stats.qmc.Sobol(k, seed=100 + seed).random(points))
    common = normal.mean(-1, keepdims=True)

    def variances(x: np.ndarray) -> tuple[float, float]:
        log_vd, log_ratio = LOW + (HIGH - LOW) * (np.asarray(x) + 1) / 2
        return np.exp(log_vd + log_ratio), np.exp(log_vd)

    def average(vs: float, vd: float) -> float:
        return phi_out(
            np.sqrt(1 - vs) * common + np.sqrt(1 - vd) * (normal - common), vs, vd
        ).mean()

    grid = np.stack(np.meshgrid(*[chebyshev.chebpts1(DEGREE + 1)] * 2), -1).reshape(-1, 2)
    values = [average(*variances(x)) for x in grid]
    fit = np.linalg.solve(chebyshev.chebvander2d(*grid.T, [DEGREE] * 2), values)

    def profile(alpha: float, x: float) -> float:
        """The potential at one vd, maximised over vs."""

        def loss(y: float) -> float:
            phi = chebyshev.chebval2d(x, y, fit.reshape(DEGREE + 1, -1))
            return -prior_part(k, *variances([x, y])) - alpha * phi

        return -optimize.minimize_scalar(loss, bounds=(-1, 1), options={"xatol": 1e-9}).fun

    def stationary_alpha(x: float) -> float:
        return optimize.brentq(lambda a: profile(a, x + 1e-4) - profile(a, x - 1e-4), 2 * k, 20 * k)

    spinodal = optimize.minimize_scalar(stationary_alpha, bounds=(-1, 1))

    def lead(x: float) -> float:
        alpha = stationary_alpha(x)
        return profile(alpha, x) - plateau(k, alpha)

    return stationary_alpha(optimize.brentq(lead, -1, spinodal.x, xtol=1e-4)), spinodal.fun


def run() -> None:
    print("Gaussian sign committees: theory.thresholds, then the second method")
    for k in (3, 5, 7):
        t = theory.thresholds(ta.GLM(ta.priors.Gaussian(), ta.channels.Committee(k)))
        runs = np.array([thresholds(k, 2**14, seed) for seed in range(4)])
        for name, values in zip(("it", "spinodal"), runs.T, strict=True):
            first = f"{getattr(t, name):8.3f} +/- {getattr(t.standard_error, name):.3f}"
            second = f"{values.mean():10.3f} +/- {stats.sem(values):.3f}"
            print(f"  K = {k}, {name:<9}{first}{second}", flush=True)

"""The replica-symmetric solution of the Sherrington-Kirkpatrick model."""

import dataclasses
import math
from collections.abc import Callable

import numpy as np
from scipy import integrate, optimize

from theory._core.arguments import as_number
from torchamp import SherringtonKirkpatrick


@dataclasses.dataclass(frozen=True, kw_only=True)
class SpinGlass:
    """The replica-symmetric solution of the spin glass.

    Attributes:
        overlap, magnetisation: the means of m^2 and of m, over the spins' magnetisations m.
        free_energy: for each spin.
        stable: where it is not, replica symmetry breaks and these are not exact.
    """

    overlap: float
    magnetisation: float
    free_energy: float
    stable: bool


def spin_glass(model: SherringtonKirkpatrick) -> SpinGlass:
    """The replica-symmetric solution of the Sherrington-Kirkpatrick model.

    With b = 1 / temperature, a standard normal z, and u = b (field + sqrt(q) z)::

        q = E tanh(u)^2,      -b f = b^2 (1 - q)^2 / 4 + E ln(2 cosh u)

    Args:
        model: gives the temperature and the field.

    Returns:
        A `SpinGlass`, with the overlap q, the magnetisation E tanh(u) and the free energy f.

    References:
        Bolthausen, arXiv:1201.2891.

    >>> round(spin_glass(SherringtonKirkpatrick(temperature=2.0)).free_energy, 6)
    -1.511294
    """
    if not isinstance(model, SherringtonKirkpatrick):
        raise TypeError(f"Expected a SherringtonKirkpatrick model, got {model!r}.")
    T, field = model.temperature, model.field
    q = _overlap(T, field)
    log_z = ((1 - q) / T) ** 2 / 4 + _mean(lambda u: np.logaddexp(u, -u), T, field, q)
    return SpinGlass(
        overlap=q,
        magnetisation=_mean(math.tanh, T, field, q),
        free_energy=-T * log_z,
        stable=_growth(T, field) <= 0,
    )


def almeida_thouless(field: float) -> float:
    """The line below which replica symmetry breaks, and the TAP equations fail.

    With u as in `spin_glass`, it is where::

        E sech(u)^4 = temperature^2

    Args:
        field: the external field, from -10 to 10.

    Returns:
        The temperature on that line.

    References:
        Bolthausen, arXiv:1201.2891.

    >>> round(almeida_thouless(0.5), 6)
    0.535105
    """
    field = as_number("field", field, "[-10, 10]", "Beyond, the temperature is below 1e-22.")
    if field == 0:
        return 1.0
    lowest = math.log(0.1) - field**2 / 2
    return math.exp(optimize.brentq(lambda x: _growth(math.exp(x), field), lowest, 0, xtol=1e-12))


def _growth(T: float, field: float) -> float:
    return _mean(lambda u: _sech_squared(u) ** 2, T, field, _overlap(T, field)) / T**2 - 1


def _overlap(T: float, field: float) -> float:
    def excess(q: float) -> float:
        if q > 0.5:
            return 1 - _mean(_sech_squared, T, field, q) - q
        return _mean(lambda u: math.tanh(u) ** 2, T, field, q) - q

    # Without a field, 0 is always a solution, and the other one is wanted if there is one.
    least = 1e-14 * (field == 0)
    return 0.0 if excess(least) <= 0 else optimize.brentq(excess, least, 1, xtol=1e-15)


def _sech_squared(u: float) -> float:
    return math.cosh(min(abs(u), 300)) ** -2


def _mean(function: Callable[[float], float], T: float, field: float, q: float) -> float:
    """E function((field + sqrt(q) z) / T), which bends within a few units of zero."""
    if q < 1e-20:
        return float(function(field / T))
    centre, deviation = field / T, math.sqrt(q) / T
    low, high = centre - 12 * deviation, centre + 12 * deviation
    points = [u for u in (-30, -3, 0, 3, 30) if low < u < high]

    def integrand(u: float) -> float:
        return function(u) * math.exp(-0.5 * ((u - centre) / deviation) ** 2)

    scale = deviation * math.sqrt(2 * math.pi)
    total = integrate.quad(
        integrand,
        low,
        high,
        points=points or None,
        epsabs=1e-13 * min(scale, 1),
        epsrel=1e-11,
        limit=200,
        full_output=True,
    )[0]
    return total / scale

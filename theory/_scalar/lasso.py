"""Where the LASSO recovers a sparse signal exactly."""

from typing import Any

import numpy as np
from scipy import special
from scipy.optimize.elementwise import find_root

from theory._core.arguments import as_array_in


def donoho_tanner(alpha: Any) -> Any:
    """The most nonzero weights per sample that L1 minimisation recovers from noiseless samples.

    Times alpha, it is the largest density. With phi and Phi the normal density and distribution,
    and t the best threshold in units of the noise, the line is::

        alpha = 2 phi(t) / (t + 2 (phi(t) - t Phi(-t))),      nonzeros / M = 1 - t Phi(-t) / phi(t)

    Args:
        alpha: M / N, in (0, 1], as a number or an array.

    Returns:
        nonzeros / M, for each alpha.

    References:
        Donoho and Tanner, J. Amer. Math. Soc. 22, 1.

    >>> round(donoho_tanner(0.5), 6)
    0.38569
    """
    alphas = as_array_in("alpha", alpha, "(0, 1]", "From 1 on, any signal is recovered.")

    def per_sample(t: np.ndarray) -> np.ndarray:
        return 1 - t * np.sqrt(np.pi / 2) * special.erfcx(t / np.sqrt(2))

    def excess(t: np.ndarray, target: np.ndarray) -> np.ndarray:
        twice = np.sqrt(2 / np.pi) * np.exp(-0.5 * t**2)
        return twice / (t + twice * per_sample(t)) - target

    line = per_sample(find_root(excess, (0.0, 39.0), args=(alphas,)).x)
    return line if line.ndim else float(line)

"""The value of a student's parameter, such as its weight decay, that gives the least error."""

from collections.abc import Callable

import numpy as np
from scipy.optimize.elementwise import find_minimum


def best_on_grid(
    error: Callable[[np.ndarray, np.ndarray], np.ndarray],
    grid: np.ndarray,
    coarse: np.ndarray,
    alphas: np.ndarray,
) -> np.ndarray:
    """For each alpha, the x that minimises error(x, alpha), to 1e-3; or an end of the grid.

    `coarse` holds the errors on the grid, (len(grid), len(alphas)).
    """
    best = coarse.argmin(0)
    found, inside = grid[best], (best > 0) & (best < len(grid) - 1)
    if inside.any():
        bracket = tuple(grid[best[inside] + side] for side in (-1, 0, 1))
        tolerances = {"xatol": 1e-3, "fatol": 1e-9}
        search = find_minimum(error, bracket, args=(alphas[inside],), tolerances=tolerances)
        found[inside] = np.where(search.success, search.x, found[inside])
    return found

"""The jump of the uncoupled model, by which a block counts as recovered or not."""

import math
from typing import NamedTuple

import numpy as np

from theory._core.landscape import Landscape, choose, split_at_last_jump

# An error below this share of E x^2 counts as recovery.
RECOVERED = 1e-8
# Where AMP never jumps, its branch is followed to this multiple of the spinodal, plus one.
_FAR = 10.0
_INSIDE = 1e-9  # how far inside its branch, relatively, an end is read


class Jump(NamedTuple):
    algorithmic: float  # or a large alpha, if AMP never jumps
    poor_error: float  # the least on the poor branch
    good_error: float  # the largest on the good one, but at least RECOVERED

    @property
    def barrier(self) -> float:
        """An error between the two branches."""
        return math.sqrt(self.poor_error * self.good_error)


def last_jump(uncoupled: Landscape, rho: float) -> Jump | None:
    if (split := split_at_last_jump(uncoupled.arcs)) is None:
        return None
    poor, (good, *_) = split
    end = max(arc.high for arc in poor)
    end = end if end < math.inf else _FAR * (good.low + 1)
    least = choose(poor, np.array([end * (1 - _INSIDE)]), best=False).error[0]
    largest = good.at(np.array([good.low * (1 + _INSIDE)])).error[0]
    return Jump(end, float(least), max(float(largest), RECOVERED * rho))

"""Tuning by successive halving, on grids that widen when their best point lies on an edge."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

Setting = dict[str, float]
# From settings and a number of epochs to the validation errors, (settings, seeds), inf if diverged.
Trial = Callable[[list[Setting], int], np.ndarray]

_SHORT = 4  # every setting first gets the epochs over this
_FINALISTS = 3
_MOST_WIDENINGS = (4, 2)  # with few epochs, and with all
# A fall in the error by less than this share is within the noise of validation.
_NOTICEABLE = 0.01


@dataclasses.dataclass(frozen=True)
class Axis:
    """Rising values of one setting. If it `widens`, it goes on at either end by the last ratio."""

    values: tuple[float, ...]
    widens: bool = True

    def beyond(self, value: float) -> float | None:
        """The next value out from an edge. Zero is a real edge, and nothing lies beyond it."""
        positive = [v for v in self.values if v > 0]
        if not self.widens or len(positive) < 2 or value == 0:
            return None
        if value == self.values[0]:
            return float(f"{value * positive[0] / positive[1]:.2g}")
        if value == positive[-1]:
            return float(f"{value * positive[-1] / positive[-2]:.2g}")
        return None


class Grid(NamedTuple):
    """How a method is tuned: its trials' `name`, the arguments of `search`, and an epoch's cost."""

    name: str
    axes: Mapping[str, Axis]
    trial: Trial
    epochs: int
    products: int
    halves: bool = True


def search(
    axes: Mapping[str, Axis], trial: Trial, epochs: int, *, halves: bool
) -> list[dict[str, Any]]:
    """A row for each trial, one of which is `chosen`. Unless it `halves`, all get every epoch."""
    axes = dict(axes)
    grid = itertools.product(*(axis.values for axis in axes.values()))
    settings, rows = [dict(zip(axes, values, strict=True)) for values in grid], []
    if halves and epochs >= _SHORT and len(settings) > _FINALISTS + 1:
        # A short run can mislead, so the middle of the grid always gets a long one.
        middle = {name: axis.values[len(axis.values) // 2] for name, axis in axes.items()}
        rows = _round(axes, settings, trial, epochs // _SHORT, _MOST_WIDENINGS[0])
        settings = [_setting(row, axes) for row in sorted(rows, key=_merit)[:_FINALISTS]]
        settings += [middle] * (middle not in settings)
    last = _round(axes, settings, trial, epochs, _MOST_WIDENINGS[1])
    min(last + rows, key=_merit)["chosen"] = True  # stopping early may be the best of all
    return [{key: v for key, v in row.items() if key != "mean"} for row in rows + last]


def _round(
    axes: dict[str, Axis], settings: list[Setting], trial: Trial, epochs: int, widenings: int
) -> list[dict[str, Any]]:
    """Try these, and go on outwards for as long as that helps. `axes` are widened in place."""
    rows: list[dict[str, Any]] = []
    record = (math.inf, math.inf)
    for left in reversed(range(widenings + 1)):
        for setting, errors in zip(settings, trial(settings, epochs), strict=True):
            failed = int(np.isinf(errors).sum())
            mean = float(np.where(np.isinf(errors), 0, errors).mean())
            outcome = {"validation_error": None if failed else mean, "diverged": failed}
            rows.append({**setting, "epochs": epochs, **outcome, "mean": mean, "chosen": False})
        best = min(rows, key=_merit)
        if not left or _merit(best) >= (record[0], (1 - _NOTICEABLE) * record[1]):
            break
        record, settings = _merit(best), []
        if record == (0, 0):
            break
        for name, axis in axes.items():
            if (value := axis.beyond(best[name])) is not None:
                axes[name] = Axis(tuple(sorted([*axis.values, value])))
                settings.append(_setting(best, axes) | {name: value})
        if not settings:
            break
    return rows


def _merit(row: Mapping[str, Any]) -> tuple[float, float]:
    """The least mean error, among the settings that diverge for the fewest seeds."""
    return row["diverged"], row["mean"]


def _setting(row: Mapping[str, Any], names: Iterable[str]) -> Setting:
    return {name: row[name] for name in names}

"""Several runs on the same data, of which the best is kept."""

from collections.abc import Callable, Iterable
from typing import Any

from torchamp._engine.layer import Layer
from torchamp._engine.loop import solve_quietly
from torchamp._engine.result import Result, Status


def has_converged(result: Result) -> bool:
    return result.status is Status.CONVERGED


def best_run(
    layers: Iterable[Layer[Any]],
    data: Any,
    *,
    score: Callable[[Result], Any],
    is_enough: Callable[[Result], bool] = has_converged,
    **options: Any,
) -> Result:
    """Solve one instance with each layer in turn, until the best run so far is enough.

    A layer is asked for only when it is needed, so `layers` may be a generator that builds costly
    starts. The caller reports the status: no run warns.

    Args:
        layers: at least one. They differ in their start, or in anything else.
        score: the run with the highest is the best, and the earlier of two equal ones. It may be a
            tuple, such as (has converged, free entropy).
        options: those of `solve`, for each run.
    """
    best: tuple[Any, Result] | None = None
    for layer in layers:
        result = solve_quietly(layer, data, **options)
        found = score(result)
        if best is None or found > best[0]:
            best = found, result
        if is_enough(best[1]):
            break
    if best is None:
        raise ValueError("best_run needs at least one layer.")
    return best[1]

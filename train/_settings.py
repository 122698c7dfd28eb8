"""What a sweep is asked to do, and the defaults for what it is not told."""

import dataclasses
import math
import os
from collections.abc import Sequence
from typing import Any

import torch

import theory
import torchamp as ta
from theory._results import THRESHOLD_NAMES
from torchamp._glm import as_device
from torchamp._matrices import matrix_shape
from torchamp._parameters import as_choice, as_count, as_floats, as_number
from torchamp._storage import require_room
from torchamp.operators._compact import integer_type


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    n: int
    alphas: tuple[float, ...]
    seeds: int
    device: str
    dtype: str
    bits: int | None
    damping: float | None
    max_steps: int
    tol: float | None

    @property
    def placement(self) -> dict[str, Any]:
        return {"device": self.device, "dtype": getattr(torch, self.dtype), "bits": self.bits}

    def require_room(self, matrices: int, options: str) -> None:
        """For this many of the largest F, in each of the ranks that share the memory."""
        device, shape = torch.device(self.device), matrix_shape(self.n, self.alphas[-1])
        if device.type == "cpu":
            matrices *= int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        storage = self.placement["dtype"] if self.bits is None else integer_type(self.bits)
        require_room((matrices, *shape) if matrices > 1 else shape, storage, device, options)


def checked_settings(model: ta.GLM, defaults: dict[str, Any], **given: Any) -> Settings:
    """Refuses bad settings before anything is written. Those given as None take their defaults."""
    values = given | {key: value for key, value in defaults.items() if given.get(key) is None}
    ta.GAMP(model, damping=values["damping"])
    n, tol = as_count("n", values["n"], 2), values["tol"]
    alphas = as_grid("alphas", values["alphas"], "(0, inf)")
    if round(alphas[0] * n) == 0:
        raise ValueError(f"alpha = {alphas[0]} gives no samples; raise it or n.")
    dtype = str(values["dtype"]).removeprefix("torch.")
    return Settings(
        n=n,
        alphas=alphas,
        seeds=as_count("seeds", values["seeds"]),
        device=str(as_device(values["device"])),
        dtype=as_choice("dtype", dtype, ("float32", "float64")),
        bits=values.get("bits"),
        damping=values["damping"],
        max_steps=as_count("max_steps", values["max_steps"]),
        tol=None if tol is None else as_number("tol", tol, "[0, inf)"),
    )


def as_grid(name: str, values: Sequence[float], interval: str) -> tuple[float, ...]:
    grid = sorted({as_number(name, value, interval) for value in as_floats(name, values)})
    if not grid:
        raise ValueError(f"{name} is empty; give at least one value.")
    return tuple(grid)


def thresholds_if_any(model: ta.GLM) -> theory.Thresholds | None:
    try:
        return theory.thresholds(model)
    except NotImplementedError:
        if model.channel.k == 1:
            raise
        return None


def default_effort(model: ta.GLM) -> dict[str, Any]:
    """Less where a step costs more."""
    k = model.channel.k
    if k == 1:
        return {"n": 2000, "seeds": 5, "max_steps": 1000, "tol": None}
    if k == 2:
        return {"n": 1000, "seeds": 5, "max_steps": 300, "tol": 1e-4}
    return {"n": 400 if k == 3 else 200, "seeds": 3, "max_steps": 120, "tol": 1e-3}


def default_alphas(model: ta.GLM, count: int, reach: float) -> tuple[float, ...]:
    """About `count` round values, up to `reach` times the last transition."""
    found = thresholds_if_any(model)
    values = [getattr(found, name, None) for name in THRESHOLD_NAMES]
    end = reach * max((value for value in values if value), default=3.0)
    if found is not None and found.instability and not found.algorithmic:
        end *= 2  # a smooth transition takes longer to show
    scale = 10 ** math.floor(math.log10(end / count))
    step = scale * min(
        (1, 1.5, 2, 2.5, 5, 10), key=lambda s: abs(math.log(s * scale * count / end))
    )
    return tuple(round(step * i, 10) for i in range(1, math.ceil(end / step) + 1))

"""What a sweep is asked to do, and the defaults for what it is not told."""

import dataclasses
import os
from collections.abc import Sequence
from typing import Any

import torch

import torchamp as ta
from torchamp._core.arguments import as_choice, as_count, as_floats, as_number
from torchamp._core.devices import as_device, require_cuda, require_room

__all__ = ["Settings", "as_choice", "as_count", "as_grid", "checked_settings"]

_LAZY_VECTORS = 100  # of length M + N, which is what a few dozen steps keep


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    n: int
    control: str  # its name, such as "alpha"
    grid: tuple[float, ...]  # its values
    seeds: int
    device: str
    dtype: str
    bits: int | None
    damping: float | None
    max_steps: int
    tol: float | None
    lazy: bool | None = None  # never False, so that it matches a folder that does not name it

    @property
    def placement(self) -> dict[str, Any]:
        storage = {} if self.bits is None else {"bits": self.bits}
        storage |= {"lazy": True} if self.lazy else {}
        return {"device": self.device, "dtype": getattr(torch, self.dtype), **storage}

    def most_samples(self) -> int:
        """M at the largest alpha. The smallest must give some too."""
        if round(self.grid[0] * self.n) == 0:
            raise ValueError(f"alpha = {self.grid[0]} gives no samples; raise it or n.")
        return round(self.grid[-1] * self.n)

    def require_room(self, name: str, shape: tuple[int, ...], copies: int, remedy: str) -> None:
        """For this many copies of the data, in each of the ranks that share the memory."""
        device, storage = torch.device(self.device), self.placement["dtype"]
        if self.lazy:
            name, shape, remedy = "A run", (_LAZY_VECTORS, sum(shape)), "fewer ranks"
        if device.type == "cpu":
            copies *= int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        if self.bits is not None:
            storage = ta.operators.Compact(torch.ones(1, 1, device="cpu"), self.bits).values.dtype
        require_room((copies, *shape) if copies > 1 else shape, storage, device, remedy, name)


def checked_settings(model: Any, defaults: dict[str, Any], **given: Any) -> Settings:
    """Refuses bad settings before anything is written. Those given as None take their defaults."""
    values = given | {key: value for key, value in defaults.items() if given.get(key) is None}
    model.default_layer(model, damping=values["damping"])
    n, tol = as_count("n", values["n"], 2), values["tol"]
    grid = as_grid(f"{model.control_name}s", values["grid"], "(0, inf)")
    dtype, device = str(values["dtype"]).removeprefix("torch."), as_device(values["device"])
    if values.get("cuda_graph"):
        require_cuda(device)
    if values.get("lazy") and (values.get("bits") is not None or values.get("cuda_graph")):
        raise ValueError(
            "A lazy matrix is drawn as the run goes, so leave out bits and cuda_graph."
        )
    return Settings(
        n=n,
        control=model.control_name,
        grid=grid,
        seeds=as_count("seeds", values["seeds"]),
        device=str(device),
        dtype=as_choice("dtype", dtype, ("float32", "float64")),
        bits=values.get("bits"),
        damping=values["damping"],
        max_steps=as_count("max_steps", values["max_steps"]),
        tol=None if tol is None else as_number("tol", tol, "[0, inf)"),
        lazy=bool(values.get("lazy")) or None,
    )


def as_grid(name: str, values: Sequence[float], interval: str) -> tuple[float, ...]:
    grid = sorted({as_number(name, value, interval) for value in as_floats(name, values)})
    if not grid:
        raise ValueError(f"{name} is empty; give at least one value.")
    return tuple(grid)

"""Timing and reporting."""

import os
import platform
import statistics
import time
from collections.abc import Callable

import torch

import torchamp as ta


def machine() -> str:
    capability = torch.backends.cpu.get_cpu_capability()
    described = getattr(torch.cpu, "get_capabilities", dict)()  # which older versions lack
    name = described.get("cpu_name") or platform.machine()
    return f"{name}, {os.cpu_count()} cores, {capability}, torch {torch.__version__}"


def seconds(function: Callable[[], object], repeats: int = 7) -> float:
    """The median time of a call, after one that warms the caches."""
    _once(function)
    return statistics.median(_once(function) for _ in range(repeats))


def ratio(function: Callable[[], object], unit: Callable[[], object], repeats: int = 9) -> float:
    """The time of one call over that of the other. They alternate, so that drift cancels."""
    _once(function)
    return statistics.median(_once(function) / _once(unit) for _ in range(repeats))


def in_reads(function: Callable[[], object], data: ta.GLMData, repeats: int = 9) -> float:
    return ratio(function, data.F.sum, repeats)


def stepper(layer: ta.Layer, data: object) -> Callable[[], object]:
    """One whole step, from a state a few steps into the run."""
    state = layer.init(data)
    for _ in range(3):
        state = layer(state, data)
    return lambda: layer(state, data)


def report(
    what: str, value: float, unit: str, at_most: float | None = None, at_least: float | None = None
) -> None:
    target = ""
    if at_most is not None:
        target = f"at most {at_most:g}: {'met' if value <= at_most else 'MISSED'}"
    if at_least is not None:
        target = f"at least {at_least:g}: {'met' if value >= at_least else 'MISSED'}"
    print(f"  {what:<58}{value:>9.3g} {unit:<9}{target}".rstrip(), flush=True)


def _once(function: Callable[[], object]) -> float:
    start = time.perf_counter()
    function()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start

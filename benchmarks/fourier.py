"""Compressed sensing through a subsampled Fourier transform, across a factor of 64 in N."""

import math
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import torch

import torchamp as ta
from benchmarks._timing import report, seconds, stepper
from benchmarks.scaling import peak_bytes

MODEL = ta.GLM(ta.priors.ComplexGaussBernoulli(0.1), ta.channels.Linear(1e-4))
POWERS = (16, 18, 20, 22)


def problem(n: int) -> tuple[torch.Tensor, ta.GLMData]:
    source = torch.Generator().manual_seed(0)
    F = ta.operators.Fourier(torch.rand(n, generator=source) < 0.3)
    teacher = MODEL.prior.sample((n,), source)
    return teacher, ta.GLMData(F, MODEL.channel.sample(F.multiply(teacher), source))


def measure(n: int) -> tuple[float, float, int, float]:
    layer = ta.VAMP(MODEL)
    ta.solve(layer, problem(1024)[1], tol=1e-4)
    before, (teacher, data) = peak_bytes(), problem(n)
    result = ta.solve(layer, data, tol=1e-4)
    memory, error = (peak_bytes() - before) / n, ta.metrics.mse(MODEL, result.mean, teacher).item()
    return seconds(stepper(layer, data), 5), memory, result.steps, error


def run() -> None:
    print("VAMP on 30% of the Fourier coefficients, each size in a fresh process")
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), max_tasks_per_child=1
    ) as pool:
        for power in POWERS:
            step, memory, steps, error = pool.submit(measure, n := 2**power).result()
            report(f"N = 2^{power}: one step", 1e3 * step, "ms")
            report("  over N log2 N", 1e9 * step / (n * math.log2(n)), "ns")
            report("  peak memory over N", memory, "bytes")
            report(f"  error after {steps} steps", error, "")

"""Peak memory and time per step, across a factor of ten in M N."""

import multiprocessing
import resource
import sys
from concurrent.futures import ProcessPoolExecutor

import torchamp as ta
from benchmarks._timing import report, seconds, stepper

SIZES = (5_000, 10_000, 15_812)


def peak_bytes() -> int:
    if sys.platform == "linux":  # where getrusage would count the parent's peak too
        with open("/proc/self/status") as status:
            return 1024 * next(int(line.split()[1]) for line in status if "VmHWM" in line)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def measure(n: int) -> tuple[float, float, float]:
    """Peak memory over the size of F, without and with loading Numba; and ns per entry."""
    imported = peak_bytes()
    model = ta.GLM(ta.priors.Rademacher(), ta.channels.Sign())
    ta.solve(ta.GAMP(model, backend="numba"), model.sample(200, 3.0, seed=0)[1])
    warmed = peak_bytes()

    _, data = model.sample(n, 1.6, seed=0)
    data = ta.GLMData(data.F, data.y)
    ta.solve(ta.GAMP(model), data).predict(data.F)
    peak, size = peak_bytes(), data.F.nbytes
    step = seconds(stepper(ta.GAMP(model), data), 21)
    return (peak - warmed) / size, (peak - imported) / size, 1e9 * step / data.F.numel()


def run() -> None:
    print("Sampling, checking, solving and predicting, each size in a fresh process")
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        pool.submit(measure, 100).result()  # fills the cache of compiled kernels
        for n, (memory, cold, time) in zip(SIZES, pool.map(measure, SIZES), strict=True):
            entries = f"M N = {1.6 * n * n:.1e}:"
            report(f"{entries} peak memory", memory, "x F", at_most=1.2)
            report("  counting the loading of Numba too", cold, "x F")
            report("  one step, per entry of F", time, "ns")

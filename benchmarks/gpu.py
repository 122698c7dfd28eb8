"""Large steps, which are bound by reading F, and small ones, which are bound by launches."""

import functools

import torch

import torchamp as ta
from benchmarks._timing import in_reads, ratio, report, seconds, stepper
from benchmarks.compact import BINARY, COMMITTEE

N, ALPHA, BATCH = 50_000, 1.6, 64


def run() -> None:
    if not torch.cuda.is_available():
        raise SystemExit(f"torch {torch.__version__} sees no GPU; install a CUDA build of it.")
    print(f"One step at N = {N} and alpha {ALPHA}, on {torch.cuda.get_device_name()}")
    teacher, data = BINARY.sample(N, ALPHA, seed=0, device="cuda")
    report("one read, F.sum()", 1e3 * seconds(data.F.sum), "ms")
    report("sign channel", in_reads(stepper(ta.GAMP(BINARY), data), data, 41), "reads", at_most=2.3)
    fields = data.F @ torch.stack([teacher, teacher.roll(1)], -1)
    two = ta.GLMData(data.F, COMMITTEE.channel.sample(fields))
    report("committee of two", in_reads(stepper(ta.GAMP(COMMITTEE), two), data), "reads")
    compact = ta.GLMData(ta.operators.Compact(data.F, 8), data.y)
    report("sign channel, 8 bits", in_reads(stepper(ta.GAMP(BINARY), compact), data), "reads")

    print("200 steps at N = 500")
    solve = functools.partial(ta.solve, ta.GAMP(BINARY), max_steps=200, tol=0)
    one, many = (BINARY.sample(500, 1.0, 0, batch=b, device="cuda")[1] for b in ((), BATCH))
    plain = functools.partial(solve, one)
    report("speed-up from a CUDA graph", ratio(plain, lambda: solve(one, cuda_graph=True)), "times")
    report(f"speed-up from a batch of {BATCH}", BATCH * ratio(plain, lambda: solve(many)), "times")

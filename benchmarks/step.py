"""The cost of one GAMP step, in reads of F."""

from collections.abc import Callable

import numpy as np
from scipy import special

import torchamp as ta
from benchmarks._timing import in_reads, report, seconds, stepper

N, ALPHA, BATCH = 10_000, 1.6, 32


def numpy_step(data: ta.GLMData) -> Callable[[], object]:
    """The binary perceptron's step as a plain script would have it."""
    F, y = data.F.numpy().astype(np.float64), data.y.numpy().astype(np.float64)
    a, g = np.full(N, 0.5), np.zeros_like(y)

    def step() -> np.ndarray:
        V = np.mean(1 - a**2)
        u = y * (F @ a - V * g) / np.sqrt(V)
        hazard = np.sqrt(2 / np.pi) / special.erfcx(-u / np.sqrt(2))
        A = ALPHA * np.mean(hazard * (u + hazard)) / V
        return np.tanh(F.T @ (y * hazard / np.sqrt(V)) + A * a)

    return step


def run() -> None:
    model = ta.GLM(ta.priors.Rademacher(), ta.channels.Sign())
    teacher, data = model.sample(N, ALPHA, seed=0)
    print(f"One step at M = {len(data.y)}, N = {N}, float32")
    report("one read, F.sum()", 1e3 * seconds(data.F.sum), "ms")
    tuned, plain = ta.GAMP(model), ta.GAMP(model, backend="torch")
    report("sign channel", in_reads(stepper(tuned, data), data, 41), "reads", at_most=1.5)
    report("  with plain torch", in_reads(stepper(plain, data), data), "reads")
    report("  with NumPy in float64", in_reads(numpy_step(data), data), "reads")
    whole = in_reads(lambda: ta.solve(tuned, data), data, 3) / ta.solve(tuned, data).steps
    report("  a whole solve, with its checks, per step", whole, "reads")

    for channel in ta.channels.Linear(0.5), ta.channels.Logistic(), ta.channels.ReLU(0.5):
        other = ta.GLMData(data.F, channel.sample(data.F @ teacher))
        layer = ta.GAMP(ta.GLM(model.prior, channel))
        report(str(channel), in_reads(stepper(layer, other), other), "reads")

    del data, other
    _, data = model.sample(N, ALPHA, seed=0, batch=BATCH, shared_matrix=True)
    cost = in_reads(stepper(tuned, data), data) / BATCH
    report(f"sign channel, per signal in a batch of {BATCH} on one F", cost, "reads", at_most=0.5)
    report("  with plain torch", in_reads(stepper(plain, data), data, 3) / BATCH, "reads")
    drawing = in_reads(lambda: model.sample(N, ALPHA, seed=0), data, 3)
    report("drawing an instance", drawing, "reads")

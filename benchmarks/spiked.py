"""A step on a spiked matrix, and sparse PCA against the leading eigenvector."""

import numpy as np
import torch
from scipy.sparse.linalg import eigsh

import torchamp as ta
from benchmarks._timing import ratio, report, seconds, stepper

N, NOISE = 12_000, 0.005


def run() -> None:
    print(f"Sparse PCA at N = {N}, density 0.1 and noise {NOISE}, float32")
    model = ta.SparsePCA(0.1)
    (teacher, data), layer = model.sample(N, NOISE, seed=0), ta.LowRankAMP(model)
    report("one step", ratio(stepper(layer, data), data.Y.sum, 41), "reads", at_most=1.3)
    Y, start = data.Y.numpy(), np.random.default_rng(0).normal(size=N)

    def amp() -> torch.Tensor:
        return ta.solve(layer, ta.SpikedData(Y, NOISE), tol=1e-3).mean

    def eigenvector() -> torch.Tensor:
        return torch.from_numpy(eigsh(Y, 1, which="LA", v0=start, tol=1e-3)[1][:, 0])

    vector = eigenvector()
    theirs = ta.metrics.mse(model, vector * (vector @ teacher), teacher).item()
    report("eigsh, to a tolerance of 1e-3", seconds(eigenvector, 3), "s")
    report("  its error, at the best scale", theirs, "")
    report(
        "AMP with its checks, to the same tolerance", ratio(amp, eigenvector, 5), "times", at_most=3
    )
    report("  its error", ta.metrics.mse(model, amp(), teacher).item(), "", at_most=theirs)

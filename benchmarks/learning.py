"""The cost of training, and the layers that sparse recovery needs with and without it."""

import statistics

import torch
from torch import Tensor, nn

import torchamp as ta
from benchmarks._timing import ratio, report

# Borgerding and Schniter's problem: M = 250, N = 500, density 0.1, and 40 dB of signal to noise.
SPARSE = ta.GLM(ta.priors.GaussBernoulli(0.1), ta.channels.Linear(1e-5))
WRONG = ta.GLM(ta.priors.GaussBernoulli(0.4), ta.channels.Linear(1e-2))
UNINFORMED = ta.GAMP(ta.GLM(ta.priors.Gaussian(), ta.channels.Linear(1e-3)), damping=0)
MINIMAX_THRESHOLD = 1.1402


class SmoothThreshold(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.shape = nn.Parameter(torch.tensor([1.0, 2.0, 2.0]))

    def forward(self, r: Tensor) -> Tensor:
        gain, sharpness, threshold = self.shape
        return gain * r * torch.sigmoid(sharpness * (r.abs() - threshold))


def sparse_problem(seed: int, signals: int = 1000) -> tuple[Tensor, ta.GLMData]:
    return SPARSE.sample(500, 0.5, seed, batch=signals, shared_matrix=True)


@torch.no_grad()
def decibels(net: ta.Unrolled, teacher: Tensor, data: ta.GLMData) -> float:
    """The mean over signals of the relative squared error."""
    errors = (net(data) - teacher).square().sum(-1) / teacher.square().sum(-1)
    return 10 * errors.mean().log10().item()


def soft_threshold(depth: int) -> ta.Unrolled:
    return ta.Unrolled(UNINFORMED, depth, learn=(), denoiser=nn.Softshrink(MINIMAX_THRESHOLD))


def backward_cost(model: ta.GLM, n: int) -> float:
    _, data = model.sample(n, 1.6, seed=0)
    net = ta.Unrolled(ta.GAMP(model, backend="torch"), 10)
    return ratio(lambda: net(data).sum().backward(), torch.no_grad()(lambda: net(data)))


def batching_gain(model: ta.GLM, batch: tuple[int, ...]) -> float:
    """The first axis is that of settings, and any other that of seeds."""
    (_, single), (_, data) = (model.sample(1000, 3.0, 0, batch=shape) for shape in ((), batch[1:]))
    one, many = ta.Student(model, 1000), ta.Student(model, 1000, batch=batch)
    return 16 * ratio(lambda: one.fit(single, epochs=10), lambda: many.fit(data, epochs=10))


def run() -> None:
    model = ta.GLM(ta.priors.Gaussian(), ta.channels.Sign())
    print("Ten unrolled layers at alpha 1.6: forward and backward, over forward in plain torch")
    for n in 500, 10_000:
        report(f"N = {n}", backward_cost(model, n), "times", at_most=3)
    print("Sixteen students at N = 1000 and alpha 3: in turn, over in one batch")
    report("16 settings", batching_gain(model, (16,)), "times", at_least=4)
    report("4 settings for each of 4 seeds", batching_gain(model, (4, 4)), "times", at_least=4)
    report("16 seeds, which share no data", batching_gain(model, (1, 16)), "times")


def run_sparse() -> None:
    print("Sparse recovery at M = 250, N = 500: error of 1000 signals, median over 5 matrices")
    problems = [sparse_problem(seed) for seed in range(5)]

    def show(what: str, nets: list[ta.Unrolled], at_most: float | None = None) -> None:
        errors = [decibels(net, *problem) for net, problem in zip(nets, problems, strict=True)]
        report(what, statistics.median(errors), "dB", at_most=at_most)
        report("  the worst matrix", max(errors), "dB")

    for depth in 25, 26:
        show(f"soft thresholding, {depth} steps", [soft_threshold(depth)] * 5)
    for depth in 7, 9, 10:
        show(f"AMP that knows the model, {depth} steps", [ta.Unrolled(ta.GAMP(SPARSE), depth)] * 5)

    net = ta.Unrolled(ta.GAMP(WRONG), 10, learn=["prior.density", "channel.noise"], tied=True)
    show("density 0.4 and noise 0.01, 10 layers", [net] * 5)
    net.fit(SPARSE, 500, 0.5, steps=150, batch=32, lr=0.2)
    show("  after learning those two", [net] * 5)

    net = ta.Unrolled(UNINFORMED, 9, denoiser=SmoothThreshold())
    net.fit(SPARSE, 500, 0.5, steps=200, batch=64)
    show("a learned threshold, 9 layers", [net] * 5, at_most=-35)

    nets = []
    for _, data in problems:
        options = {"learn": ["damping", "onsager", "backward"], "tied": ["backward"], "F": data.F}
        nets.append(ta.Unrolled(UNINFORMED, 7, denoiser=SmoothThreshold(), **options))
        nets[-1].fit(SPARSE, F=data.F, steps=1200, batch=128)
    show("  and a learned backward matrix, 7 layers", nets, at_most=-35)

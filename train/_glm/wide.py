"""What a practitioner would train: a wide two-layer ReLU network, told nothing of the teacher."""

import math
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor, nn

import torchamp as ta
from train._glm.instances import Instances, Stopwatch
from train._sweeps.search import Axis, Grid, Setting
from train._sweeps.table import Row, as_network, errors_of

WIDTH = 16
AXES = {"lr": Axis((0.03, 0.1)), "weight_decay": Axis((0.3, 1.0, 3.0))}
_EPOCH_SHARE = 0.3  # of SGD's. Adam needs fewer, and each costs WIDTH times as much
_REPORTS = 4


class WideNets(nn.Module):
    """One network for each setting and seed, with one output for each label, or one in all."""

    def __init__(self, on: Instances, count: int) -> None:
        super().__init__()
        self.labels = on.data.y.new_tensor(on.model.channel.labels or [])
        source, n, outputs = torch.Generator().manual_seed(0), on.settings.n, len(self.labels) or 1
        starts = (
            0.3 * torch.randn(WIDTH, n, generator=source, device="cpu"),
            torch.zeros(WIDTH, 1, device="cpu"),
            torch.randn(outputs, WIDTH, generator=source, device="cpu") / math.sqrt(WIDTH),
            torch.zeros(outputs, 1, device="cpu"),
        )
        shape = (len(on.seeds), count)
        self.first, self.offsets, self.second, self.bias = (
            nn.Parameter(start.to(on.data.y).expand(*shape, -1, -1).clone()) for start in starts
        )

    def outputs(self, F: Tensor) -> Tensor:
        """(seeds, settings, outputs, M), with one read of each F for all the settings."""
        fields = (self.first.flatten(1, 2) @ F.mT).unflatten(1, (-1, WIDTH))
        return self.second @ (fields + self.offsets).relu() + self.bias

    def forward(self, F: Tensor) -> Tensor:
        """The likeliest label and the mean one, (2, settings, seeds, M)."""
        outputs = self.outputs(F).nan_to_num(0, 0, 0).permute(1, 0, 3, 2)
        if not len(self.labels):
            return outputs[..., 0].expand(2, -1, -1, -1)
        return torch.stack([self.labels[outputs.argmax(-1)], outputs.softmax(-1) @ self.labels])

    def loss(self, F: Tensor, y: Tensor) -> Tensor:
        outputs, y = self.outputs(F), y[:, None, None]
        if not len(self.labels):
            return (outputs - y).square().sum() / 2
        return -(outputs.log_softmax(-2) * (y == self.labels[:, None])).sum()

    def is_sound(self) -> np.ndarray:
        return self.second.isfinite().flatten(2).all(-1).T.cpu().numpy()


def grid(on: Instances) -> Grid:
    def trial(settings: list[Setting], epochs: int) -> np.ndarray:
        nets = _trained(on, settings, epochs)
        return np.where(nets.is_sound(), on.validation_errors(nets)[0], np.inf)

    # A square loss is larger than a log-likelihood by the noise, and so wants less decay.
    axes = AXES if on.model.has_classes else AXES | {"weight_decay": Axis((0.01, 0.04, 0.16))}
    return Grid("wide", axes, trial, math.ceil(_EPOCH_SHARE * on.learners.epochs), 2 * WIDTH)


def fit(on: Instances, best: Row) -> Iterator[Row]:
    with on.monitor() as monitor, Stopwatch() as watch:
        nets = _trained(on, [best], best["epochs"], watch.aside(monitor and monitor.log))
    found = ta.metrics.evaluate(on.model, nets, on.teachers)
    cost = on.cost(2 * WIDTH * best["epochs"], watch.seconds)
    for index, seed in enumerate(on.seeds):
        if not nets.is_sound()[0, index]:
            yield on.row(index, ta.Status.DIVERGED) | cost
            continue
        hard, soft = (errors_of(found, (readout, 0, index)) for readout in (0, 1))
        errors = hard | as_network(hard) | {"label_mse": soft["label_mse"]}
        yield {"seed": seed, "status": ta.Status.MAX_STEPS.name} | errors | cost


def _trained(
    on: Instances,
    settings: list[Setting],
    epochs: int,
    log: Callable[[int, Callable[[Tensor], Tensor]], object] | None = None,
) -> WideNets:
    """Adam along a cosine, on the summed loss + weight_decay |weights|^2 / 2."""
    nets, y = WideNets(on, len(settings)), on.data.y
    F = torch.as_tensor(on.data.F, device=y.device)
    lr, decay = (y.new_tensor([one[name] for one in settings])[:, None, None] for name in AXES)
    adam, source = torch.optim.Adam(nets.parameters(), lr=1.0), torch.Generator().manual_seed(0)
    (m, n), step = F.shape[-2:], 0
    steps = epochs * math.ceil(m / n)
    for _ in range(epochs):
        for index in torch.randperm(math.ceil(m / n), generator=source, device="cpu").tolist():
            inputs, labels = F[:, index * n : (index + 1) * n], y[:, index * n : (index + 1) * n]
            with torch.enable_grad():
                adam.zero_grad()
                penalty = sum((decay * w.square()).sum() for w in (nets.first, nets.second))
                (nets.loss(inputs, labels) + penalty * labels.shape[-1] / (2 * m)).backward()
            with torch.no_grad():
                before = [parameter.clone() for parameter in nets.parameters()]
                adam.step()
                # An optimiser has one rate, so each network scales the step that it took with 1.
                pace = lr * (1 + math.cos(math.pi * step / steps)) / 2
                for parameter, old in zip(nets.parameters(), before, strict=True):
                    parameter.copy_(old.lerp(parameter, pace))
            step += 1
            if log is not None and step * _REPORTS // steps > (step - 1) * _REPORTS // steps:
                log(step, lambda inputs: nets(inputs)[0, 0])
    return nets

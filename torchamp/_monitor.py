"""A run, step by step, in TensorBoard."""

import os
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from torchamp import metrics
from torchamp._result import Result

_TILE = np.ones((16, 16))  # pixels for one entry of an overlap matrix


class Monitor:
    """Logs the error, overlap and variance of every step, averaged over the batch.

    AMP and state evolution go to the runs `logdir/amp` and `logdir/state_evolution` under the same
    tags, so that TensorBoard draws them on one chart::

        prediction = theory.state_evolution(model, alpha, steps=30)
        with ta.Monitor("runs/perceptron", teacher, prediction) as monitor:
            ta.solve(ta.GAMP(model), data, monitor=monitor)

    With several hidden units, it also logs the overlap matrix, by entries and as an image.

    Args:
        teacher: without it, only the variance is known.
        prediction: has `mse` and `overlap`, with one value for each step.
        name: a prefix for the tags, to keep several experiments apart in one folder.
    """

    def __init__(
        self,
        logdir: str | os.PathLike[str],
        teacher: Tensor | None = None,
        prediction: Any = None,
        *,
        name: str = "",
    ) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._teacher, self._prefix = teacher, f"{name}/" if name else ""
        if prediction is not None:
            if np.ndim(getattr(prediction, "mse", 0)) != 1:
                raise TypeError("prediction must come from theory.state_evolution(model, alpha).")
            with SummaryWriter(Path(logdir, "state_evolution")) as writer:
                for step, mse in enumerate(prediction.mse):
                    # Under the model, the posterior variance is the error.
                    self._write(writer, step + 1, mse, mse, prediction.overlap[step])
        self._writer = SummaryWriter(Path(logdir, "amp"), flush_secs=2)

    @torch.no_grad()
    def __call__(self, result: Result) -> None:
        model, units = result.model, result.model._units
        variance = units.size(units.average(result.variance)).mean().item()
        mse = overlap = None
        if self._teacher is not None:
            teacher = self._teacher.to(result.mean)
            mse = metrics.mse(model, result.mean, teacher).mean().item()
            overlaps = metrics.overlap(model, result.mean, teacher)
            overlap = overlaps.reshape(-1, *units.shape, *units.shape).mean(0).cpu().numpy()
        self._write(self._writer, int(np.max(result.steps)), variance, mse, overlap)

    def _write(self, writer: Any, step: int, variance: float, mse: Any, overlap: Any) -> None:
        scalars = {"variance": variance, "mse": mse}
        if overlap is not None:
            scalars |= overlap_means(overlap)
        if np.ndim(overlap) == 2:
            for (row, column), entry in np.ndenumerate(overlap):
                if row == column or len(overlap) <= 4:  # while there are few enough to look at
                    scalars[f"overlap_entries/{row + 1},{column + 1}"] = entry
            shades = np.kron(np.clip(np.abs(overlap) / (np.abs(overlap).max() + mse), 0, 1), _TILE)
            writer.add_image(self._prefix + "overlap_matrix", shades, step, dataformats="HW")
        for tag, value in scalars.items():
            if value is not None:
                write_scalar(writer, self._prefix + tag, value, step)

    def close(self) -> None:
        self._writer.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def overlap_means(overlap: np.ndarray) -> dict[str, float]:
    """The overlap, or for a matrix its means on and off the diagonal."""
    if np.ndim(overlap) == 0:
        return {"overlap": float(overlap)}
    k, trace = len(overlap), overlap.trace()
    return {"overlap": trace / k, "overlap_off_diagonal": (overlap.sum() - trace) / (k * k - k)}


def write_scalar(writer: Any, tag: str, value: float, step: int) -> None:
    """In float64: the default would round errors below 1e-38 to zero."""
    writer.add_scalar(tag, float(value), step, new_style=True, double_precision=True)

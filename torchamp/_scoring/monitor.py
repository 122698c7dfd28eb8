"""A run or a training, step by step, in TensorBoard."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from torchamp._bilinear.layer import BiGAMP
from torchamp._core.arguments import as_count
from torchamp._core.tensors import tensor_of
from torchamp._coupling.model import CoupledGLM
from torchamp._engine.amp_layer import AMPLayer
from torchamp._engine.em import EM
from torchamp._engine.layer import model_of
from torchamp._engine.model import Model
from torchamp._engine.result import Result, Status, Training
from torchamp._learners.ensemble import Ensemble
from torchamp._learners.student import Student
from torchamp._scoring.evaluation import evaluate
from torchamp._scoring.wave import block_scalars, wave_image

ERRORS = ("mse", "label_mse", "misclassification")
_LEAST_SAMPLES = 2000
_TILE = np.ones((16, 16))  # pixels for one entry of an overlap matrix
_STEPS_BETWEEN_WAVES = 50  # the image is drawn once more at the end


class Monitor:
    """Logs errors and overlaps as `solve` or `fit` goes, averaged over the batch.

    Each method has its own run under `logdir` (amp, sgd, unrolled, state_evolution, and each of
    `levels`; a layer of your own goes by its class's name, in lower case). All use the same tags,
    so that TensorBoard draws them on one chart::

        prediction = theory.state_evolution(model, alpha, steps=30)
        with ta.Monitor("runs/perceptron", teacher, prediction) as monitor:
            ta.solve(ta.GAMP(model), data, monitor=monitor)
            ta.Student(model, n).fit(data, monitor=monitor)
            monitor.log(step, my_network, loss=loss)  # in a loop of your own

    With several hidden units, it also logs the overlap matrix, by entries and as an image. For a
    `CoupledGLM` it logs the error in each block, and the wave as an image, with the prediction to
    the right of it. Members that have diverged are left out.

    Args:
        logdir: the folder for TensorBoard's files, which is made if need be.
        teacher: without it, only the variance or the training loss is known.
        prediction: has `mse` and `overlap`, with one value for each step.
        name: a prefix for the tags, to keep several experiments apart in one folder.
        run: the name of the run, in place of the method's. For `log` it is "own" by default.
        levels: predictions at one alpha, by name, to draw as flat lines.
        test_samples: new inputs on which to measure the label errors at each step.
        model: the teacher's, if the learner assumes another.
        data: the teacher's samples, on which to score an unrolled net as it trains.
    """

    def __init__(
        self,
        logdir: str | os.PathLike[str],
        teacher: Tensor | None = None,
        prediction: Any = None,
        *,
        name: str = "",
        run: str | None = None,
        levels: Mapping[str, Any] | None = None,
        test_samples: int = 0,
        model: Model | None = None,
        data: Any = None,
    ) -> None:
        if prediction is not None and np.ndim(getattr(prediction, "mse", 0)) != 1:
            raise TypeError("prediction must come from theory.state_evolution(model, alpha).")
        self._levels = dict(levels or {})
        if any(np.ndim(getattr(level, "label_mse", ())) for level in self._levels.values()):
            raise TypeError(
                "Each level must be a prediction at one alpha, as from theory.bayes_optimal."
            )
        self._logdir, self._prefix = Path(logdir), f"{name}/" if name else ""
        self._teacher, self._model, self._data, self._run = teacher, model, data, run
        self._test_samples = as_count("test_samples", test_samples, 0)
        self._writers: dict[str, Any] = {}
        self._reach = -1  # the step up to which the levels are drawn
        self._predicted_wave = getattr(prediction, "block_mse", None)
        self._waves: dict[str, dict[int, np.ndarray]] = {}  # by run and by step
        self._logdir.mkdir(parents=True, exist_ok=True)
        for index, mse in enumerate(() if prediction is None else prediction.mse):
            believed = getattr(prediction, "variance", None)  # which under the model is the error
            values = self._predicted(prediction, index)
            values["variance"] = mse if believed is None else believed[index]
            if self._predicted_wave is not None:
                values["block_mse"] = self._predicted_wave[index]
            self._write("state_evolution", index + 1, values)

    @torch.no_grad()
    def __call__(self, progress: Result | Training) -> None:
        """Log one step. `solve` and `fit` call this.

        Args:
            progress: the run or the training so far, which gives the step's number.
        """
        learner: Any
        model = self._model
        if isinstance(progress, Result):
            run, learner = _name_of(progress.layer), progress
            values = {"variance": progress.mean_variance}
        elif isinstance(progress.module, Student):
            run, learner, values = "sgd", progress.module, {"loss": progress.loss}
        else:
            net: Any = progress.module
            run, learner = "unrolled", None if self._data is None else net.result(self._data)
            values, model = {"loss": progress.loss}, model or model_of(net.layer)

        status = learner.status if isinstance(learner, Result) else progress.status
        sound = np.asarray(status != Status.DIVERGED)
        if sound.any():
            values |= self._errors(learner, model, self._test_samples)
            values |= self._block_errors(learner, model)
            self._record(self._run or run, int(np.max(progress.steps)), values, sound)

    @torch.no_grad()
    def log(self, step: int, learner: Any = None, **scalars: Any) -> None:
        """Log one step of a loop of your own.

        Args:
            step: its place on the charts.
            learner: anything that `metrics.evaluate` takes, whose errors to log. A function is
                scored on 2000 inputs, unless the monitor has `test_samples`.
            scalars: other numbers by tag, such as `loss=`. An array is averaged.
        """
        if learner is not None and self._teacher is None:
            raise ValueError("To score a learner, give the monitor the teacher.")
        is_function = callable(learner) or hasattr(learner, "predict")
        is_function &= not isinstance(learner, Result | Student | Ensemble)
        if is_function and self._model is None:
            raise ValueError("To score a function, give the monitor the teacher's model=.")
        samples = self._test_samples or _LEAST_SAMPLES * is_function
        values = {tag: tensor_of(value).double().mean() for tag, value in scalars.items()}
        errors = self._errors(learner, self._model, samples)
        errors |= self._block_errors(learner, self._model)
        batch = next((errors[tag].shape for tag in ERRORS if errors.get(tag) is not None), ())
        self._record(
            self._run or "own", as_count("step", step, 0), values | errors, np.ones(batch, bool)
        )

    def _errors(self, learner: Any, model: Model | None, samples: int) -> dict[str, Any]:
        if self._teacher is None or learner is None:
            return {}
        model = model or model_of(learner) or Model()
        return vars(evaluate(model, learner, self._teacher, test_samples=samples))

    def _block_errors(self, learner: Any, model: Model | None) -> dict[str, Tensor]:
        """A coupled model's error in each block; or, without a teacher, its variance there."""
        model = model or model_of(learner)
        if not isinstance(model, CoupledGLM) or not isinstance(learner, Result | Tensor):
            return {}
        if self._teacher is not None:
            return {"block_mse": model.block_mse(learner, self._teacher)}
        variance = getattr(learner, "variance", None)
        return {} if variance is None else {"block_variance": model._block_means(variance)}

    def _record(self, run: str, step: int, values: dict[str, Any], sound: np.ndarray) -> None:
        """Write each value's mean over the `sound` members, and extend the wave and the levels."""
        arrays = {tag: value.cpu().numpy() for tag, value in values.items() if value is not None}
        means = {
            tag: array[sound].mean(0) if array.ndim else array for tag, array in arrays.items()
        }
        self._write(run, step, means)
        if (wave := means.get("block_mse", means.get("block_variance"))) is not None:
            self._waves.setdefault(run, {})[step] = wave
            if step % _STEPS_BETWEEN_WAVES == 0:
                self._draw_wave(run)
        if step > self._reach:
            for name, level in self._levels.items():
                self._write(name, step, self._predicted(level, ()), image=self._reach < 0)
            self._reach = step

    def _draw_wave(self, run: str) -> None:
        steps = np.array(sorted(self._waves[run]))
        waves = [np.array([self._waves[run][step] for step in steps])]
        if (predicted := self._predicted_wave) is not None:
            # The prediction at the same steps. If it ends early, its last row is repeated.
            waves.append(predicted[np.clip(steps, 1, len(predicted)) - 1])
        image = wave_image(waves)
        self._writers[run].add_image(self._prefix + "wave", image, steps[-1], dataformats="HWC")

    def _predicted(self, prediction: Any, index: Any) -> dict[str, Any]:
        tags = ["overlap", *(ERRORS if self._test_samples else ["mse"])]
        known = {tag: getattr(prediction, tag, None) for tag in tags}
        return {tag: np.asarray(value)[index] for tag, value in known.items() if value is not None}

    def _write(self, run: str, step: int, values: dict[str, Any], image: bool = True) -> None:
        from torch.utils.tensorboard import SummaryWriter

        if run not in self._writers:
            self._writers[run] = SummaryWriter(
                self._logdir / run, flush_secs=2, filename_suffix=event_suffix(self._prefix[:-1])
            )
        writer, overlap = self._writers[run], values.get("overlap")
        scalars = values if overlap is None else values | overlap_means(overlap)
        if overlap is not None and np.ndim(overlap) == 2:
            for (row, column), entry in np.ndenumerate(overlap):
                if row == column or len(overlap) <= 4:  # while there are few enough to look at
                    scalars[f"overlap_entries/{row + 1},{column + 1}"] = entry
            if image:
                full = np.abs(overlap).max() + values.get("mse", 0) + 1e-30
                shades = np.kron(np.abs(overlap) / full, _TILE)
                writer.add_image(self._prefix + "overlap_matrix", shades, step, dataformats="HW")
        for name, entries in scalars.items():
            by_tag = block_scalars(name, entries) if np.ndim(entries) else {name: entries}
            for tag, value in by_tag.items():
                write_scalar(writer, self._prefix + tag, value, step)

    def close(self) -> None:
        """Write out all that is pending. Leaving a `with` block does this."""
        for run in self._waves:
            self._draw_wave(run)
        self._waves.clear()
        for writer in self._writers.values():
            writer.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def event_suffix(name: str) -> str:
    """Ends the name of each event file, so that an experiment's own can be found."""
    return "." + re.sub(r"[^\w=.+-]", "_", name) if name else ""


def overlap_means(overlap: np.ndarray) -> dict[str, float]:
    """The overlap; or, for a matrix, its means over matched units and over the other pairs."""
    if np.ndim(overlap) == 0:
        return {"overlap": float(overlap)}
    rows, k = overlap.shape
    # In a wider student, each of the teacher's units is matched by the closest.
    matched = overlap.trace() if rows == k else np.abs(overlap).max(0).sum()
    rest = (overlap.sum() if rows == k else np.abs(overlap).sum()) - matched
    return {"overlap": float(matched / k), "overlap_off_diagonal": float(rest / (overlap.size - k))}


def write_scalar(writer: Any, tag: str, value: float, step: int) -> None:
    """In float32: the loader that TensorBoard uses by default drops float64 without a word."""
    writer.add_scalar(tag, float(value), step, new_style=True)


def _name_of(layer: object) -> str:
    """That of its run."""
    is_amp = layer is None or isinstance(layer, AMPLayer | BiGAMP | EM)
    return "amp" if is_amp else type(layer).__name__.lower()

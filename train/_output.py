"""The folder that a command writes: its settings, table, figure and TensorBoard events."""

import itertools
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.figure import Figure
from torch.utils.tensorboard import SummaryWriter

from torchamp._monitor import write_scalar
from train._curve import ERRORS

FORMAT_VERSION = 1
# TensorBoard's steps are integers.
_STEPS_PER_ALPHA = 1000


class Output:
    """Claims a folder. Results made with other settings are never overwritten or mixed in."""

    def __init__(self, requested: Path | None, name: str, settings: dict[str, Any]) -> None:
        self._settings = json.dumps({"format_version": FORMAT_VERSION, **settings}, indent=2) + "\n"
        if requested is None:
            names = itertools.chain([name], (f"{name}-{i}" for i in itertools.count(2)))
            requested = next(filter(self._is_free, (Path("runs", name) for name in names)))
        elif not self._is_free(requested):
            raise ValueError(
                f"{requested} holds results made with other settings. Choose another --out, or "
                "move them away."
            )
        self.folder, self.logdir = requested, requested / "tensorboard"
        self.folder.mkdir(parents=True, exist_ok=True)
        self._replace("settings.json", lambda path: path.write_text(self._settings, "utf-8"))
        for stale in self.logdir.glob("*/events.out.tfevents.*"):
            stale.unlink()

    def _is_free(self, folder: Path) -> bool:
        try:
            previous = (folder / "settings.json").read_text("utf-8", "replace")
        except FileNotFoundError:
            return not any(
                (folder / n).exists() for n in ("results.csv", "curve.png", "tensorboard")
            )
        ours_but_unfinished = (
            '"format_version"' in previous and not (folder / "results.csv").exists()
        )
        return previous == self._settings or ours_but_unfinished

    def save_table(self, table: pd.DataFrame) -> None:
        self._replace("results.csv", lambda path: table.to_csv(path, index=False))
        for method, rows in table.groupby("method"):
            means = rows.groupby("alpha")[list(ERRORS)].mean().stack().dropna()
            with SummaryWriter(self.logdir / str(method)) as writer:
                for (alpha, error), value in means.items():
                    tag = f"learning curve against {_STEPS_PER_ALPHA} alpha/{error}"
                    write_scalar(writer, tag, value, round(_STEPS_PER_ALPHA * alpha))

    def save_figure(self, figure: Figure) -> None:
        self._replace("curve.png", lambda path: figure.savefig(path, format="png", dpi=200))
        self._replace("curve.pdf", lambda path: figure.savefig(path, format="pdf"))

    def _replace(self, name: str, write: Callable[[Path], object]) -> None:
        """Whole or not at all."""
        partial = self.folder / f".{name}.partial"
        try:
            write(partial)
            os.replace(partial, self.folder / name)
        finally:
            partial.unlink(missing_ok=True)

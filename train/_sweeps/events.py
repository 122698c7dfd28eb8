"""A sweep's files for TensorBoard, named as `Monitor` names them."""

from pathlib import Path

import pandas as pd
from torch.utils.tensorboard import SummaryWriter

from torchamp._scoring.monitor import ERRORS, event_suffix, overlap_means, write_scalar

__all__ = ["ERRORS", "overlap_means", "write_scalar"]


def events_name(value: float, control: str = "alpha") -> str:
    return f"{control}={value:.12g}"


def forget_events(logdir: Path, name: str) -> None:
    """Delete those that an earlier try left under this name, which would be drawn twice."""
    for stale in logdir.rglob(f"events.out.tfevents.*{event_suffix(name)}"):
        stale.unlink()


def events_writer(logdir: Path, name: str) -> SummaryWriter:
    return SummaryWriter(logdir, filename_suffix=event_suffix(name))


def log_curves(logdir: Path, table: pd.DataFrame, control: str, steps_per_unit: int) -> None:
    """Each method's mean errors against the control parameter, scaled to whole steps."""
    name = f"learning curve against {steps_per_unit} {control}"
    errors = [column for column in table if column.removeprefix("network_") in ERRORS]
    forget_events(logdir, name)
    for method, rows in table.groupby("method"):
        means = rows.groupby(control)[errors].mean().stack().dropna()
        with events_writer(logdir / str(method), name) as writer:
            for (place, error), value in means.items():
                write_scalar(writer, f"{name}/{error}", value, round(steps_per_unit * place))

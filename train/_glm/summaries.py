"""What a comparison says of its tuning, and its lines and hyperparameters in TensorBoard."""

import math

import pandas as pd
from torch.utils.tensorboard.summary import hparams

from train._glm.instances import VALIDATION_SAMPLES, Contest
from train._sweeps.events import ERRORS, events_name, events_writer, forget_events, write_scalar
from train._sweeps.method import PREDICTIONS
from train._sweeps.table import Results

_STILL_FALLING = 0.97  # an error below this share of the short run's
_SOLVED = 1e-4
_EDGE = "* The edge of the grid. It is widened only while that helps, and never if you gave it.\n"


def format_tuning(tuning: pd.DataFrame, contest: Contest) -> str:
    if tuning.empty:
        return ""
    names, lines = [name for name in contest.recipe.axes if name in tuning], []
    least = 3 if contest.recipe.halves else 2  # values in a grid whose edge is worth a note
    for alpha, trials in tuning.groupby("alpha"):
        chosen, line = trials[trials.chosen].iloc[0], {"alpha": f"{alpha:g}"}
        for name in names:
            value, tried = chosen[name], trials[name]
            # Zero is a real edge, not one of the grid's making.
            is_edge = value > 0 and tried.nunique() >= least and value in (tried.min(), tried.max())
            line[name] = f"{value:g}{'*' if is_edge else ' '}"
        line |= {"trials": str(len(trials)), "diverged": str(trials.diverged.sum())}
        if "epochs" in trials and trials.epochs.nunique() > 1:
            errors = trials.groupby("epochs").validation_error.min()
            line |= {f"{epochs:g} epochs": f"{error:.4f}" for epochs, error in errors.items()}
            helps = errors.iloc[-1] < _STILL_FALLING * errors.iloc[0]
            line["more epochs"] = "still help" if helps else "no gain"
            if errors.min() < _SOLVED:
                line["more epochs"] = "not needed"
        lines.append(line)
    text = pd.DataFrame(lines).fillna("-").to_string(index=False, col_space=8)
    title = f"SGD's best setting and its error, on {VALIDATION_SAMPLES:,} new labels for each seed"
    return f"{title}\n{text}\n{_EDGE if '*' in text else ''}"


def log_levels(results: Results, contest: Contest) -> None:
    """Each prediction as a flat line, up to SGD's last step at its alpha."""
    table, tags = results.table, [*ERRORS, "overlap", "overlap_off_diagonal"]
    for (method, alpha), rows in table[table.method.isin(PREDICTIONS)].groupby(["method", "alpha"]):
        name, logdir = events_name(alpha), contest.output.logdir / method
        batches = math.ceil(round(alpha * contest.settings.n) / contest.recipe.batch_size)
        forget_events(logdir, name)
        with events_writer(logdir, name) as writer:
            for tag, value in rows[tags].mean().dropna().items():
                for step in 0, contest.learners.epochs * batches:
                    write_scalar(writer, f"{name}/{tag}", value, step)


def log_hyperparameters(results: Results, contest: Contest) -> None:
    _, settings, learners, recipe, output = contest
    shared = {key: v for key, v in vars(learners).items() if isinstance(v, int | str)}
    shared |= {"loss": recipe.loss, "batch_size": recipe.batch_size}
    forget_events(output.logdir, "hparams")
    errors = [error for error in ERRORS if results.having(error)]
    for (method, alpha), rows in results.runs.groupby(["method", "alpha"]):
        # TensorBoard takes its columns from one run, so every run must have them all.
        tuned = rows[["lr", "weight_decay"]].fillna(0).iloc[0].to_dict()
        values = {"method": method, "alpha": alpha, "n": settings.n, **tuned, **shared}
        means = {f"test/{error}": rows[error].mean() for error in errors}
        logdir = output.logdir / "hparams" / f"{method},alpha={alpha:g}"
        with events_writer(logdir, "hparams") as writer:
            for summary in hparams(values, means):
                writer._get_file_writer().add_summary(summary)
            for tag, mean in means.items():
                if pd.notna(mean):
                    write_scalar(writer, tag, mean, 0)

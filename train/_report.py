"""What the commands print."""

import pandas as pd

import theory
import torchamp as ta
from train._curve import shown_errors, summarise

_MEANINGS = {
    "it": "the best possible estimate jumps to the good branch",
    "algorithmic": "AMP from an uninformed start jumps to it",
    "spinodal": "the good branch first exists",
    "instability": "the symmetric fixed point turns unstable",
}


def model_title(model: ta.GLM) -> str:
    return f"{model.prior} weights, {model.channel} labels".replace("()", "")


def format_thresholds(thresholds: theory.Thresholds) -> str:
    lines = [f"{'threshold':<12} {'alpha':>10}"]
    for name, meaning in _MEANINGS.items():
        value = getattr(thresholds, name)
        text = "none" if value is None else f"{value:.6f}"
        error = getattr(thresholds.standard_error, name, None)
        spread = f" (+/- {error:.1g})" if error and error > 1e-7 else ""
        lines.append(f"{name:<12} {text:>10}  {meaning}{spread}")
    start, stop = thresholds.it, thresholds.algorithmic
    if start is None or start == stop:
        return "\n".join([*lines, "\nThere is no hard phase."])
    end = "on" if stop is None else f"to {stop:.6f}"
    return "\n".join([*lines, f"\nThe phase is hard from alpha = {start:.6f} {end}."])


def format_curve(model: ta.GLM, table: pd.DataFrame) -> str:
    blocks = []
    for error in shown_errors(model):
        summary = summarise(table, error)
        columns = {
            "alpha": [f"{alpha:g}" for alpha in summary.index],
            "Bayes": summary.bayes.map(_number),
            "state evolution": summary.state_evolution.map(_number),
            "AMP": summary.amp.map(_number),
            "+/-": summary.amp_error.map(_number),
            "converged": summary.converged.astype(str) + "/" + summary.runs.astype(str),
        }
        blocks.append(f"{error}\n{pd.DataFrame(columns).to_string(index=False, col_space=9)}")
    failures = table.status.dropna().loc[lambda status: status != "CONVERGED"].value_counts()
    if len(failures):
        counts = ", ".join(f"{count} {status}" for status, count in failures.items())
        blocks.append(
            f"Runs that did not converge: {counts}. Diverged runs are left out of the means.\n"
            "Near a threshold this is a finite-size effect; raise --n or --max-steps."
        )
    return "\n\n".join(blocks)


def _number(value: float) -> str:
    if pd.isna(value):
        return "-"
    return f"{value:.1e}" if 0 < value < 1e-3 else f"{value:.4f}"

"""`torchamp predict`."""

import dataclasses
import io
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from torchamp.channels import Logistic
from train._tables import limits, model_file
from train._tables.cell_text import counted, for_spreadsheet, say, shown
from train._tables.codings import MISSING, UNKNOWN, as_categories, spans
from train._tables.imputation import variance_between
from train._tables.model_file import Fitted
from train._tables.units import in_fitted_units
from train._tables.user_files import read_table
from train._tables.user_table import UserTable


def predict(
    model: Path,
    file: Path,
    *,
    keep: Sequence[str],
    missing: str | None,
    header: bool | None,
    **reading: str | None,
) -> None:
    fitted = model_file.load(model)
    if header is None:
        header = fitted.headerless_columns is None
    table = _aligned(read_table(file, [*fitted.features, *keep], header=header, **reading), fitted)
    if fitted.decimal == ",":  # then 1.234 may be a thousand here too
        table = dataclasses.replace(table, usual_decimal=None)
    copied = [(n, list(map(for_spreadsheet, table.text(n)))) for n in map(table.find, keep)]
    X, doubt, is_dropped = _features(table, fitted, missing or fitted.missing)
    predicted = _predictions(fitted, X, doubt)
    columns = copied + [(name, pd.Series(values).mask(is_dropped)) for name, values in predicted]
    frame = pd.DataFrame(dict(enumerate(values for _, values in columns)))
    names = [for_spreadsheet(name) for name, _ in columns]
    if isinstance(sys.stdout, io.TextIOWrapper):  # Windows redirects in a code page that lacks Δ
        sys.stdout.reconfigure(encoding="utf-8")
    sys.stdout.write(
        frame.to_csv(index=False, header=names, float_format="%.10g", lineterminator="\n")
    )


def _aligned(table: UserTable, fitted: Fitted) -> UserTable:
    """Without a header, columns go by their places, which shift if the target is absent."""
    width, then = table.cells.shape[1], fitted.headerless_columns
    if table.has_header or then is None or width == then:
        return table
    if width != then - 1:
        raise ValueError(
            f"{table.path} has {counted(width, 'column')}, and the model was fitted on {then} with "
            "no header. Give the same columns in the same order, with or without the target."
        )
    names = [name for name in map(str, range(1, then + 1)) if name != fitted.target]
    return dataclasses.replace(table, cells=table.cells.set_axis(names, axis=1))


def _features(
    table: UserTable, fitted: Fitted, missing: str
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """X; the variance that unknown cells add to each row's field; and the rows to leave empty."""
    codings = dict(zip(map(table.find, fitted.features), fitted.codings, strict=True))
    if len(codings) < len(fitted.features):
        raise ValueError(
            f"{table.path} has one column for two features whose names differ only in case."
        )
    rows, posterior = len(table.cells), fitted.posterior
    *classes, width = posterior.weights.shape
    limits.check_cells(table.path, rows * width)
    numeric = [name for name, coding in codings.items() if coding.categories is None]
    numbers = dict(zip(numeric, table.numbers(numeric).T, strict=True))

    X, doubt = np.zeros((rows, width)), np.zeros((rows, *classes))
    gaps, is_dropped = np.zeros(X.shape, bool), np.zeros(rows, bool)
    for (name, coding), own in zip(codings.items(), spans(fitted.codings), strict=True):
        if name in numbers:
            column = in_fitted_units(table, name, numbers[name], coding)
            is_missing = is_unknown = np.isnan(column)
        else:
            column = coding.indices(cells := as_categories(table.text(name)))
            is_missing, is_unknown = np.array([c == MISSING for c in cells]), column == UNKNOWN
            if (is_new := is_unknown & ~is_missing).any():
                first = int(is_new.argmax())
                say(
                    f"{table.path}, {table.place(first, name)}: '{shown(cells[first])}' was not in "
                    f"the training set ({is_new.sum()} such in this column). Took the average "
                    "category, with more uncertainty."
                )
        if is_missing.any():
            if missing == "refuse":
                raise table.refuse_missing(name, is_missing)
            if missing == "drop":
                is_dropped |= is_missing
                column, is_unknown = np.nan_to_num(column), is_unknown & ~is_missing
            elif coding.means is None:
                raise ValueError("A model of format 1 cannot fill missing cells. Fit it again.")
            else:
                say(f"Filled {counted(int(is_missing.sum()), 'missing cell')} of '{shown(name)}'.")
                if fitted.joint and own.start in fitted.joint.places:
                    gaps[:, own] = coding.gaps(column, is_missing)
        X[:, own] = coding.features(column)
        if (is_unknown := is_unknown & ~gaps[:, own].any(1)).any():
            effects = (
                np.atleast_2d(part)[:, own] for part in (posterior.weights, posterior.deviations)
            )
            doubt[is_unknown] += np.reshape(list(map(coding.effect_variance, *effects)), classes)
    if fitted.joint and gaps.any():
        doubt += fitted.joint.fill(X, gaps, posterior)
    if fitted.offsets is not None:
        doubt += variance_between(fitted.offsets, X)
    if is_dropped.any():
        say(
            f"Left the prediction empty for {counted(int(is_dropped.sum()), 'row')} with missing "
            f"cells. The first is row {table.cells.index[is_dropped.argmax()]}."
        )
    return X, doubt, is_dropped


def _predictions(fitted: Fitted, X: np.ndarray, doubt: np.ndarray) -> list[tuple[str, Any]]:
    posterior = fitted.posterior
    if isinstance(posterior, model_file.ClassPosterior):
        probabilities = posterior.probabilities(X, doubt)
        return _classified(fitted.labels or [], probabilities.argmax(-1), probabilities)
    field = posterior.field(X)
    if fitted.labels is None:
        return [("prediction", field), ("std", np.hypot(posterior.label_deviation(X), doubt**0.5))]
    probabilities = posterior.probabilities(X)
    if (unsure := doubt > 0).any():
        variance = posterior.field_variance(X[unsure]) + doubt[unsure]
        omega, V = torch.from_numpy(field[unsure]), torch.from_numpy(variance)
        probabilities[unsure] = Logistic().predictive_probabilities(omega, V).detach().numpy()
    return _classified(fitted.labels, field > 0, probabilities)


def _classified(
    labels: list[Any], codes: np.ndarray, probabilities: np.ndarray
) -> list[tuple[str, Any]]:
    chosen = [for_spreadsheet(labels[int(code)]) for code in codes]
    names = [f"probability_{label}" for label in labels]
    return [("prediction", chosen), *zip(names, probabilities.T, strict=True)]

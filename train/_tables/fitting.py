"""`torchamp fit`."""

import io
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from train._tables import model_file
from train._tables.cell_text import counted, shown
from train._tables.codings import spans
from train._tables.imputation import JointModel, impute, joint_features, pooled
from train._tables.training_set import TrainingSet, training_set
from train._tables.user_files import read_table

_SHOWN = 10  # weights
_BY_THE_MEAN = "with its mean, since the rows are too few, or the columns too many, for more"


def fit(
    file: Path,
    target: str,
    out: Path,
    *,
    task: str,
    prior: str,
    ignore: Sequence[str],
    categorical: Sequence[str],
    missing: str,
    header: bool | None,
    **reading: str | None,
) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # Windows redirects in a code page that lacks Δ
        sys.stdout.reconfigure(errors="backslashreplace")
    with model_file.claimed(out):
        table = read_table(file, [target, *ignore, *categorical], header=header, **reading)
        target = table.find(target)
        left_out = {target, *map(table.find, ignore)}
        columns = [name for name in table.cells.columns if name not in left_out]
        if not columns or len(table.cells) < 2:
            raise ValueError(
                f"A fit needs two rows and a column beside '{shown(target)}', and {file} has "
                f"{len(table.cells)} and {len(columns)}."
            )
        named = [table.find(name) for name in categorical]
        data = training_set(table, columns, target, task=task, categorical=named, missing=missing)
        joint, draws = _imputed(data)
        if notes := [*data.notes, *_notes_on_gaps(data, joint, len(draws))]:
            print(*notes, sep="\n", end="\n\n", flush=True)
        posterior, offsets = _posterior(data, joint, draws, prior)
        fitted = model_file.Fitted(
            features=list(data.codings),
            codings=list(data.codings.values()),
            target=target,
            labels=data.labels,
            missing=missing,
            headerless_columns=None if table.has_header else table.cells.shape[1],
            decimal=data.decimal,
            posterior=posterior,
            joint=joint,
            offsets=offsets,
        )
        earlier = fitted.save(out)
    print(f"{_summary(fitted, len(data.y))}\n\nWrote {out}")
    if earlier:
        print(f"The model that was there is now {earlier}")


def _imputed(data: TrainingSet) -> tuple[JointModel, list[np.ndarray]]:
    """Even with no gaps here, `predict` may need the joint model."""
    targets = data.y[:, None]
    if data.labels:
        targets = (targets == np.unique(data.y)[1:]).astype(float)
    codings = data.codings.values()
    places = joint_features(data.X, data.gaps, targets, spans(codings))
    is_category = np.repeat([bool(c.categories) for c in codings], [c.width for c in codings])
    return impute(data.X, data.gaps, targets, places, is_category & data.gaps.any(0))


def _notes_on_gaps(data: TrainingSet, joint: JointModel, draws: int) -> Iterator[str]:
    for (name, coding), own in zip(data.codings.items(), spans(data.codings.values()), strict=True):
        if coding.categories is None and (count := int(data.gaps[:, own].sum())):
            way = "from the other columns" if own.start in joint.places else _BY_THE_MEAN
            yield f"Filled {counted(count, 'missing cell')} of '{shown(name)}' {way}."
    if draws:
        yield f"The fit pools {draws} draws of the missing cells, so its std includes their doubt."


def _posterior(
    data: TrainingSet, joint: JointModel, draws: list[np.ndarray], prior: str
) -> tuple[Any, np.ndarray | None]:
    def fit_once() -> Any:
        if len(data.labels or ()) > 2:
            return model_file.classify(data.X, data.y, prior=prior)
        return model_file.regress(data.X, data.y, is_binary=bool(data.labels), prior=prior)

    fits = [] if draws else [fit_once()]
    rows, at = np.nonzero(data.gaps[:, joint.places])
    for draw in draws:
        data.X[rows, joint.places[at]] = draw
        fits.append(fit_once())
    failed = [fit for fit in fits if fit.status != "CONVERGED"]
    if 2 * len(failed) >= len(fits):
        raise ArithmeticError(
            f"{failed[0].method} ended with status {failed[0].status}, so nothing was written. Try "
            "--prior gaussian, and look for extreme values in the features."
        )
    if failed:
        print(f"Left out {counted(len(failed), 'draw')} whose fit did not converge.\n")
    return pooled([fit for fit in fits if fit.status == "CONVERGED"]) if draws else (fits[0], None)


def _summary(fitted: model_file.Fitted, rows: int) -> str:
    found: Any = fitted.posterior
    what = f"'{shown(fitted.target)}'"
    classes = [shown(label) for label in fitted.labels or ()]
    if len(classes) > 2:
        what = f"the {len(classes)} classes in {what}"
    elif fitted.labels is not None:
        negative, positive = map(shown, fitted.labels)
        what = f"the log odds of {positive} against {negative} in {what}"
    learned = f"Share of features that matter: {found.density:.2f}."
    if fitted.labels is None:
        learned += f" Standard deviation of the noise: {found.noise**0.5:.4g}."
    learned = "\n".join([learned, *getattr(found, "notes", ())])

    pairs = zip(fitted.features, fitted.codings, strict=True)
    names = [feature for name, coding in pairs for feature in coding.feature_names(name)]
    columns = {"weight": found.weights, "std": found.deviations}
    if (inclusion := getattr(found, "inclusion", None)) is not None:
        columns["inclusion"] = np.broadcast_to(inclusion.round(3), found.weights.shape)
    index = (
        [f"{name}, for {one}" for one in classes for name in names] if len(classes) > 2 else names
    )
    weights = pd.DataFrame({name: values.ravel() for name, values in columns.items()}, index)
    clarity = (np.abs(found.weights) / np.maximum(found.deviations, 1e-300)).ravel()
    clearest = weights.iloc[np.argsort(-clarity)[:_SHOWN]].to_string(float_format="{:.4g}".format)
    return (
        f"Fitted {what} on {rows} rows and {len(names)} features, by {found.method}.\n"
        f"{learned}\n\nThe clearest weights:\n{clearest}"
    )

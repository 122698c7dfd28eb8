"""From a user's table to X and y, with a sentence on each thing that was done to it."""

import collections
import dataclasses
import enum
from collections.abc import Sequence
from typing import Any

import numpy as np

from train._tables import limits
from train._tables.cell_text import counted, listed, name_key, shown, unit_of
from train._tables.codings import (
    MISSING,
    Coding,
    as_categories,
    code_categories,
    code_numbers,
    label,
    spans,
)
from train._tables.summary_rows import refuse_unlabelled_summary
from train._tables.user_table import UserTable

_MOST_CATEGORIES = 1000
_FEW_VALUES = 12  # so few, as in "36 months" and "60 months", are categories
_MOST_CLASSES = 256
_ADVICE = ", leave the column out with --ignore, or name it in --categorical"


class _Kind(enum.Enum):
    NUMBERS = enum.auto()
    CATEGORIES = enum.auto()
    IDS = "nearly all its values differ, as ids do. To use it, name it in --categorical"
    EMPTY = "it has no values"


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainingSet:
    X: np.ndarray  # with first guesses in the gaps
    gaps: np.ndarray  # which of its entries are unknown
    y: np.ndarray
    labels: list[Any] | None  # for -1 and for 1, for 0, 1, 2, ..., or None for regression
    codings: dict[str, Coding]  # by column
    decimal: str  # the mark that its numbers use
    notes: list[str]


def training_set(
    table: UserTable,
    columns: Sequence[str],
    target: str,
    *,
    task: str,
    categorical: Sequence[str],
    missing: str,
) -> TrainingSet:
    kinds = {n: _Kind.CATEGORIES if n in categorical else _kind(table, n) for n in columns}
    notes = [
        f"Left out '{shown(name)}': {kind.value}."
        for name, kind in kinds.items()
        if kind in (_Kind.IDS, _Kind.EMPTY)
    ]
    numeric = [name for name in columns if kinds[name] is _Kind.NUMBERS]
    classes = None if task == "regression" else _classes(table, target)
    parsed = numeric + [target] * (classes is None)
    values = table.numbers(parsed, [_ADVICE] * len(numeric))
    refuse_unlabelled_summary(table, values)

    numbers = dict(zip(parsed, values.T, strict=True))
    texts = {n: as_categories(table.text(n)) for n in columns if kinds[n] is _Kind.CATEGORIES}
    if classes is not None:
        texts[target] = classes
    gaps = {name: np.isnan(column) for name, column in numbers.items()}
    gaps |= {name: np.array([c == MISSING for c in cells]) for name, cells in texts.items()}
    kept = _kept_rows(table, gaps, target, missing, notes)

    codings: dict[str, Coding] = {}
    coded: dict[str, np.ndarray] = {}
    for name in (name for name in columns if name in gaps):
        if gaps[name][kept].all():
            notes.append(f"Left out '{shown(name)}': {_Kind.EMPTY.value}.")
        elif name in numbers:
            coded[name] = numbers[name] if len(kept) == len(values) else numbers[name][kept]
            codings[name] = code_numbers(coded[name], table.symbol(name))
            notes += _notes_on_numbers(name, coded[name])
        else:
            coding = code_categories(cells := [texts[name][row] for row in kept])
            if coding.width >= _MOST_CATEGORIES and name not in categorical:
                raise ValueError(
                    f"{table.path}: '{shown(name)}' has {coding.width + 1} categories, which is "
                    f"over {_MOST_CATEGORIES}. Leave it out with --ignore, or name it in "
                    "--categorical."
                )
            notes += _notes_on_categories(name, cells, coding)
            if coding.width:
                codings[name], coded[name] = coding, coding.indices(cells)
    if not codings:
        raise ValueError(" ".join([f"{table.path} has no column to fit on.", *notes]))
    width = sum(coding.width for coding in codings.values())
    limits.check_cells(table.path, len(kept) * width)
    X, unknown = np.empty((len(kept), width), order="F"), np.empty((len(kept), width), bool)
    for (name, coding), own in zip(codings.items(), spans(codings.values()), strict=True):
        X[:, own] = coding.features(coded[name])
        unknown[:, own] = coding.gaps(coded[name], gaps[name][kept])

    outcomes = [classes[row] for row in kept] if classes else numbers[target][kept].tolist()
    if classes is None and (task == "regression" or (task == "auto" and len(set(outcomes)) != 2)):
        distinct = set(outcomes)
        if (
            task == "auto"
            and 2 < len(distinct) <= _FEW_VALUES < len(outcomes)
            and not np.any(np.mod(outcomes, 1))
        ):
            notes.append(
                f"'{shown(target)}' takes {len(distinct)} whole values, and is fitted as a number. "
                "If they name classes, pass --task classification."
            )
        y, labels = np.array(outcomes), None
    else:
        y, labels = _coded_labels(table, target, outcomes, kept)
    mark = table.decimal_mark(parsed)
    return TrainingSet(
        X=X, gaps=unknown, y=y, labels=labels, codings=codings, decimal=mark, notes=notes
    )


def _kind(table: UserTable, name: str) -> _Kind:
    """A column that is meant to be numbers counts as such, so that its typos are refused."""
    is_number, is_missing = table.survey(name)
    if is_missing.all():
        return _Kind.EMPTY
    if 2 * is_number.sum() >= (~is_missing).sum():
        return _Kind.NUMBERS
    cells = table.text(name)
    counts = collections.Counter(cells[row] for row in np.flatnonzero(~is_missing))
    numbers = {cells[row] for row in np.flatnonzero(is_number)}
    if len(numbers) > 2 and 2 * len(numbers) >= len(counts):  # the rest may all say "n.d."
        return _Kind.NUMBERS
    is_distinct = 2 * sum(count == 1 for count in counts.values()) > counts.total()
    units = collections.Counter(unit for unit in map(unit_of, counts) if unit is not None)
    if 2 * max(units.values(), default=0) > len(counts) and (
        is_distinct or len(counts) > _FEW_VALUES
    ):
        return _Kind.NUMBERS
    return _Kind.IDS if is_distinct else _Kind.CATEGORIES


def _classes(table: UserTable, target: str) -> list[str] | None:
    """The target's cells, if they are names and not numbers."""
    is_number, is_missing = table.survey(target)
    cells = table.text(target)
    keys = {name_key(cell) for cell in as_categories(cells)} - {MISSING}
    if (is_number | is_missing).all():
        return as_categories(cells) if keys and keys <= {"true", "false"} else None
    if len(keys) > 2 and _kind(table, target) is _Kind.NUMBERS:
        return None
    # Beside one other label, NA can only be the second: North America, say.
    return cells if len(keys) == 1 and "NA" in cells else as_categories(cells)


def _kept_rows(
    table: UserTable, gaps: dict[str, np.ndarray], target: str, missing: str, notes: list[str]
) -> np.ndarray:
    """Their positions. A target is never filled in."""
    fatal = {n: g for n, g in gaps.items() if g.any() and (missing != "fill" or n == target)}
    if not fatal:
        return np.arange(len(table.cells))
    if missing == "refuse":
        name = min(fatal, key=lambda name: int(fatal[name].argmax()))
        raise table.refuse_missing(name, fatal[name])
    is_dropped = np.any(list(fatal.values()), axis=0)
    worst = sorted(fatal, key=lambda name: -int(fatal[name].sum()))
    causes = listed([f"{fatal[name].sum()} in '{shown(name)}'" for name in worst])
    rows = listed([str(number) for number in table.cells.index[is_dropped]])
    if (~is_dropped).sum() < 2:
        raise ValueError(
            f"A fit needs two rows, and {table.path} has {(~is_dropped).sum()} without missing "
            f"cells ({causes}). Leave columns out with --ignore, or pass --missing fill."
        )
    dropped = counted(int(is_dropped.sum()), "row")
    notes.append(f"Dropped {dropped} ({rows}) for missing cells: {causes}.")
    return np.flatnonzero(~is_dropped)


def _coded_labels(
    table: UserTable, target: str, outcomes: list[Any], kept: np.ndarray
) -> tuple[np.ndarray, list[Any]]:
    keys = [name_key(value) if isinstance(value, str) else value for value in outcomes]
    counts = collections.Counter(keys)
    rarest, least = counts.most_common()[-1]
    if not 2 <= len(counts) <= _MOST_CLASSES or (len(counts) > 2 and least == 1):
        row = int(kept[keys.index(rarest)])
        cell = shown(table.text(target)[row])
        reason = f"a classifier needs 2 to {_MOST_CLASSES} labels, and with '{cell}' there are "
        reason += f"{len(counts)}."
        if 2 < len(counts) <= _MOST_CLASSES:
            reason = f"no other row has the label '{cell}'. Correct it, merge it or drop the row."
        raise table.refuse(row, target, reason)
    places = {key: place for place, key in enumerate(sorted(counts))}
    codes, labels = np.array([places[key] for key in keys], float), []
    for place in places.values():
        spellings = collections.Counter(
            sorted(outcomes[row] for row in np.flatnonzero(codes == place))
        )
        value = spellings.most_common(1)[0][0]
        labels.append(int(value) if isinstance(value, float) and value.is_integer() else value)
    return 2 * codes - 1 if len(labels) == 2 else codes, labels


def _notes_on_numbers(name: str, values: np.ndarray) -> list[str]:
    if len(values) > _FEW_VALUES and (np.diff(values) == 1).all():
        return [f"'{shown(name)}' counts the rows. If it is an id, leave it out with --ignore."]
    return []


def _notes_on_categories(name: str, cells: list[str], coding: Coding) -> list[str]:
    name, categories = shown(name), coding.categories or []
    if not coding.width:
        return [f"Left out '{name}': it is the same in every row."]
    notes = [f"Encoded '{name}' as {len(categories)} categories, against '{label(categories[0])}'."]
    if others := sorted(set(cells) - set(categories)):
        pairs = zip(others, coding.indices(others), strict=True)
        merged = listed([f"'{shown(cell)}' as '{shown(categories[k])}'" for cell, k in pairs])
        notes.append(f"In '{name}', read {merged}.")
    if count := cells.count(MISSING):
        notes.append(f"Filled {counted(count, 'missing cell')} of '{name}' with a new category.")
    return notes

"""A user's table, whatever file it came from: its columns by name, and its cells as numbers."""

import dataclasses
import difflib
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from train._tables.cell_text import MARKS, as_number, lacks_number, name_key, shown

_LARGEST = float(np.finfo(np.float64).max) ** 0.25
_LISTED_NAMES = 12
_SYMBOLS = "$€£¥%"


class _Reading(NamedTuple):
    values: dict[str, np.ndarray]  # with each decimal mark; NaN where that gives no number
    is_missing: np.ndarray
    symbol: str = ""


@dataclasses.dataclass(frozen=True)
class UserTable:
    """`cells` holds text or numbers. Its index is each row's number, as a spreadsheet shows it.

    `decimal` is "." or ",", or None if the numbers themselves must tell.
    """

    path: Path
    cells: pd.DataFrame
    decimal: str | None = None
    usual_decimal: str | None = "."  # for numbers that could be read both ways
    has_header: bool = True  # if not, the columns are named 1, 2, ...
    _readings: dict[str, _Reading] = dataclasses.field(default_factory=dict, init=False, repr=False)

    def find(self, name: str) -> str:
        if name in self.cells.columns:
            return name
        names, key = list(self.cells.columns), name_key(name)
        matches = [n for n in names if name_key(n) == key]
        if len(matches) == 1:
            return matches[0]
        if matches:
            raise ValueError(f"{self.path}: '{name}' could mean any of {matches}. Rename them.")
        close = difflib.get_close_matches(name, names, 1)
        listed = ", ".join(map(shown, names[:_LISTED_NAMES]))
        listed += ", ..." * (len(names) > _LISTED_NAMES)
        hint = f" Did you mean '{shown(close[0])}'?" if close else ""
        raise ValueError(
            f"{self.path} has no column '{shown(name)}'. Its columns are {listed}.{hint}"
        )

    def place(self, position: int, name: str) -> str:
        return f"row {self.cells.index[position]}, column '{shown(name)}'"

    def refuse(self, position: int, name: str, problem: str) -> ValueError:
        return ValueError(f"{self.path}, {self.place(position, name)}: {problem}")

    def refuse_missing(self, name: str, is_missing: np.ndarray) -> ValueError:
        cell = self.text(name)[first := int(is_missing.argmax())]
        marked = f", marked '{cell}'" if cell else ""
        return self.refuse(
            first,
            name,
            f"the value is missing{marked} ({is_missing.sum()} in this column). Fill it in, or "
            "pass --missing drop or --missing fill.",
        )

    def text(self, name: str) -> list[str]:
        cells = self.cells[name].tolist()
        return cells if name in self._texts else ["" if c != c else str(c) for c in cells]

    def survey(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """Which cells are numbers, with either decimal mark, and which stand for a missing one."""
        values, is_missing, _ = self._read(name)
        return ~(np.isnan(values["."]) & np.isnan(values[","])), is_missing

    def symbol(self, name: str) -> str:
        """The currency or percent sign on all of the column's numbers, if there is one."""
        return self._read(name).symbol

    def numbers(self, names: Sequence[str], advice: Sequence[str] = ()) -> np.ndarray:
        """Of shape (rows, columns), with NaN for a missing cell. All must use one decimal mark.

        `advice` has a further remedy for text in each of the first columns.
        """
        mark = self.decimal_mark(names)
        values = np.empty((len(self.cells), len(names)), order="F")
        for j, name in enumerate(names):
            readings, is_missing, _ = self._read(name)
            values[:, j] = column = readings[mark]
            if (unread := np.isnan(column) & ~is_missing).any():
                cell = shown(self.text(name)[first := int(unread.argmax())])
                problem = (
                    f"does not use the decimal mark '{mark}'. Use one mark throughout"
                    if self.survey(name)[0][first]
                    else f"is not a number. Correct it{advice[j] if j < len(advice) else ''}"
                )
                raise self.refuse(first, name, f"'{cell}' {problem}.")
            if (huge := np.abs(values[:, j]) >= _LARGEST).any():
                problem = "is too large to use. Correct it, or rescale the column."
                raise self.refuse(int(huge.argmax()), name, f"{column[huge][0]} {problem}")
        return values

    def decimal_mark(self, names: Sequence[str]) -> str:
        if self.decimal:
            return self.decimal
        readings = {name: self._read(name) for name in names if name in self._texts}
        unread = {
            mark: sum((np.isnan(r.values[mark]) & ~r.is_missing).sum() for r in readings.values())
            for mark in MARKS
        }
        if not any(unread.values()):
            for name, (values, is_missing, _) in readings.items():
                for position in np.flatnonzero((values["."] != values[","]) & ~is_missing)[:1]:
                    cell = self.text(name)[position]
                    if self.usual_decimal is None or "," in cell:
                        problem = "decimals or thousands. Pass --decimal . or --decimal ,"
                        raise self.refuse(int(position), name, f"'{cell}' could have {problem}")
        return min(MARKS, key=unread.__getitem__)

    @functools.cached_property
    def _texts(self) -> set[str]:
        kinds = self.cells.dtypes.items()
        return {name for name, kind in kinds if not pd.api.types.is_numeric_dtype(kind)}

    def _read(self, name: str) -> _Reading:
        if name not in self._readings:
            if name in self._texts:
                self._readings[name] = _read_text(self.text(name))
            elif np.iscomplexobj(values := self.cells[name].to_numpy()):
                raise TypeError(f"{self.path} holds complex numbers; fit takes real ones.")
            else:
                self._readings[name] = _Reading(dict.fromkeys(MARKS, values), np.isnan(values))
        return self._readings[name]


def _read_text(cells: list[str]) -> _Reading:
    is_missing = np.array([lacks_number(cell) for cell in cells])
    filled = [cell for cell, lacks in zip(cells, is_missing, strict=True) if not lacks]
    # A format of the whole column. On some cells alone, it may be another unit.
    symbol = next((s for s in _SYMBOLS if filled and all(s in cell for cell in filled)), "")
    cells, divisor = [c.replace(symbol, "", 1).strip() for c in cells], 100 if symbol == "%" else 1
    values = {mark: np.array([as_number(cell, mark) for cell in cells]) / divisor for mark in MARKS}
    return _Reading(values, is_missing, symbol)

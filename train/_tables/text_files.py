"""CSV and TSV files, as spreadsheets and people save them."""

import collections
import itertools
import statistics
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from train._tables import limits
from train._tables.cell_text import is_number, name_key, shown
from train._tables.headers import check_header
from train._tables.summary_rows import refuse_labelled_summary
from train._tables.text_rows import (
    FIRST_LINES,
    SEPARATORS,
    checked_rows,
    find_separator,
    parsed_rows,
)
from train._tables.user_table import UserTable

Rows = dict[int, list[str]]  # by their numbers, as a spreadsheet shows them


def read_text_table(
    path: Path, lines: list[str], wanted: Sequence[str], decimal: str | None, header: bool | None
) -> UserTable:
    """The header is the row that best matches the `wanted` names. Rows above it are titles."""
    keys = set() if header is False else set(map(name_key, wanted))
    separator = find_separator(lines, _separators_that_name(lines[:FIRST_LINES], keys))
    numbered = enumerate(checked_rows(path, lines, separator), 1)
    rows = {number: row.cells for number, row in numbered if any(row.cells)}
    if not rows:
        raise ValueError(f"{path} is empty.")
    first = _header_number(rows, keys, separator)
    names = _uncommented(rows[first])
    if sum(map(bool, names)) > 1:  # drop the comments
        rows = {n: row for n, row in rows.items() if any(row[1:]) or row[0][0] != "#"}
    if header is False:
        width = max((j + 1 for row in rows.values() for j, c in enumerate(row) if c), default=0)
        first, names = 0, [str(j + 1) for j in range(width)]
    elif not (header and _named(names, keys)):
        check_header(path, first, rows | {first: names})

    limits.check_cells(path, len(rows) * len(names))
    body = {n: row + [""] * (len(names) - len(row)) for n, row in rows.items() if n > first}
    body = {n: row for n, row in body.items() if header is False or row[: len(names)] != names}
    if not body:
        raise ValueError(f"{path} has no rows below its header, which is row {first}.")
    _check_names(path, first, names, body, separator)
    cells = pd.DataFrame([row[: len(names)] for row in body.values()], list(body), names, object)
    refuse_labelled_summary(path, cells)
    usual_decimal = None if separator == ";" else "."
    named = cells.loc[:, list(map(bool, names))]
    return UserTable(path, named, decimal, usual_decimal, has_header=header is not False)


def _uncommented(row: list[str]) -> list[str]:
    """NumPy writes its header as a comment."""
    return [row[0].removeprefix("# "), *row[1:]]


def _named(row: list[str], keys: set[str]) -> int:
    return len(keys & set(map(name_key, _uncommented(row))))


def _separators_that_name(lines: list[str], keys: set[str]) -> str:
    """Those that cut the most `keys` out of one row of several cells. A lone column needs none."""
    found = {
        s: max((_named(r, keys) for r, _ in parsed_rows(lines, s) if len(r) > 1), default=0)
        for s in SEPARATORS
    }
    if not any(found.values()) and any(_named([line.strip('"')], keys) for line in lines):
        return SEPARATORS[0]
    return "".join(s for s in SEPARATORS if found[s] == max(found.values()))


def _header_number(rows: Rows, keys: set[str], separator: str) -> int:
    counts = {n: sum(map(bool, rows[n])) for n in itertools.islice(rows, FIRST_LINES)}
    usual = statistics.mode(reversed(counts.values()))

    def merit(number: int) -> tuple[bool, int, bool, int]:
        """A title may mention a column, but has too few cells, or as many as it has words."""
        count, found = counts[number], _named(rows[number], keys)
        spans = count >= usual - (usual > 2 or bool(found))
        return separator != " " or (spans and count <= usual), found, spans, count * bool(found)

    return max(counts, key=merit)


def _check_names(path: Path, first: int, names: list[str], body: Rows, separator: str) -> None:
    """Every cell has a name of its own, except the labels of rows that pandas and R write first."""
    nameless = [j for j, name in enumerate(names) if not name]
    if nameless[:1] == [0]:
        labels = [row[0] for row in body.values() if row[0]]
        if len(set(labels)) == len(labels) and all(c.isdigit() or not is_number(c) for c in labels):
            del nameless[0]
    for number, row in body.items():
        for j in (*nameless, *range(len(names), len(row))):
            if row[j]:
                raise ValueError(
                    f"{path}, row {number}, column {j + 1}: '{shown(row[j])}' has no name in the "
                    f"header, row {first}. Name that column, or look in this row for a stray "
                    f"{separator!r}."
                )
    if twice := [name for name, count in collections.Counter(names).items() if name and count > 1]:
        raise ValueError(
            f"{path}, row {first}: two columns are named '{shown(twice[0])}'. Rename one."
        )

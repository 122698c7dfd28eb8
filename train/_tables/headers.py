"""Telling a table's header from a sample."""

from pathlib import Path

import numpy as np

from train._tables.cell_text import as_number, is_number, lacks_number, say

_COMPARED_CELLS = 20_000
_FEWEST_COMPARED_ROWS, _MOST_COMPARED_ROWS = 10, 200
_SHORTEST_PAGE = 10  # rows between repeats of a header
_MOSTLY = 0.9


def check_header(path: Path, first: int, rows: dict[int, list[str]]) -> None:
    """Refuse the row numbered `first` as the header if it is a sample, or has samples above it."""
    header, above = rows[first], [number for number in rows if number < first]
    count = np.clip(_COMPARED_CELLS // len(header), _FEWEST_COMPARED_ROWS, _MOST_COMPARED_ROWS)
    below = list(rows.values())[len(above) + 1 :][:count]
    samples = [row for row in below if row != header] or [rows[number] for number in above]
    columns = {
        j: cells
        for j in range(len(header))
        if (cells := [row[j] for row in samples if j < len(row) and not lacks_number(row[j])])
    }
    numeric = {j for j, cells in columns.items() if 2 * sum(map(is_number, cells)) > len(cells)}
    named = {j: cells for j, cells in columns.items() if not lacks_number(header[j])}
    numbers = {j: cells for j, cells in named.items() if j in numeric}
    # For each column of categories, whether its name is one of them.
    recurs = [
        header[j] in cells
        for j, cells in named.items()
        if j not in numeric and 2 * len(set(cells)) <= len(cells)
    ]
    if numbers:
        is_sample = all(is_number(header[j]) for j in numbers)
        if is_sample and not any(recurs) and _are_labels(header, numbers):
            is_sample = False
            say(f"Took the numbers in row {first} for the header. If not, pass --no-header.")
    else:
        is_frequent = below.count(header) > max(2, len(below) / _SHORTEST_PAGE)
        is_sample = 2 * sum(recurs) > len(recurs) or is_frequent
    if is_sample:
        raise ValueError(
            f"{path}: there is no header, since row {first} looks like a sample. Add a row of "
            "column names, or pass --no-header to call the columns 1, 2, ... If that row does hold "
            "the names, pass --header."
        )

    def is_like_samples(row: list[str]) -> bool:
        return all(j < len(row) and row[j] and is_number(row[j]) == (j in numeric) for j in columns)

    stray = [number for number in above if is_like_samples(rows[number])]
    if len(numeric) > 1 and len(stray) > 1:
        raise ValueError(
            f"{path}, row {stray[0]}: there are samples above the header, which is row {first}. "
            "Move the header to the top, or pass --header to skip them."
        )


def _are_labels(header: list[str], columns: dict[int, list[str]]) -> bool:
    """Years, wavelengths and pandas' 0, 1, 2 are evenly spaced, or unlike the numbers below."""
    labels = _values([header[j] for j in columns])
    if len(set(labels)) < len(labels):
        return False
    if len(labels) > 2 and np.ptp(np.diff(labels)) == 0:
        return not all(header[j] in cells for j, cells in columns.items())
    unlike = 0
    for label, values in zip(labels, map(_values, columns.values()), strict=True):
        is_far = abs(label - np.median(values)) > 2 * np.ptp(values)
        is_round = label % 1 == 0 and np.mean(values % 1 != 0) > _MOSTLY
        unlike += len(values) > 2 and bool(is_far or is_round)
    return 2 * unlike > len(labels)


def _values(cells: list[str]) -> np.ndarray:
    pairs = np.array([(as_number(c, "."), as_number(c, ",")) for c in cells if is_number(c)])
    return np.where(np.isnan(pairs[:, 0]), pairs[:, 1], pairs[:, 0]).clip(-1e300, 1e300)

"""Cutting lines into rows of cells, for tables and edge lists alike."""

import csv
import itertools
import re
import statistics
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import clevercsv

from train._tables import limits
from train._tables.cell_text import is_number

SEPARATORS = "\t;,| "  # names hold the later ones more often
FIRST_LINES = 100  # which stand for the whole file
_FIRST_CHARACTERS = 500  # of each, since sniffing is slow


class Row(NamedTuple):
    cells: list[str]
    lines: range  # of the file, counted from 0. A quoted cell may span several


def find_separator(lines: Iterable[str], separators: str = SEPARATORS) -> str:
    """One of the `separators` that most lines hold, or else the last of them."""
    first = "\n".join(itertools.islice(filter(str.strip, lines), FIRST_LINES))
    sample = [line[:_FIRST_CHARACTERS] for line in re.sub('"[^"]*"', "text", first).split("\n")]
    usual = [s for s in separators if 2 * sum(s in line for line in sample) > len(sample)]
    # The sniffer would cut "Lee, Ann" at its comma and "gi|123" at its bar, even between tabs. So
    # a tab wins, a comma in prose is hidden, and a bar competes only with commas in numbers.
    text = "\n".join(sample).replace(", ", " ")
    may_be_bar = "," in usual and not re.search(r"\D,|,\D", text)
    rivals = [s for s in usual if s in (";,|" if may_be_bar else ";,")]
    if len(rivals) > 1 and "\t" not in usual:
        found = clevercsv.Sniffer().sniff(text, rivals)
        return (found and found.delimiter) or rivals[0]
    return usual[0] if usual else separators[-1]


def parsed_rows(lines: list[str], separator: str) -> Iterator[Row]:
    csv.field_size_limit(limits.TEXT_BYTES)
    ended, start = (line + "\n" for line in lines), 0
    reader = csv.reader(ended, delimiter=separator, skipinitialspace=True)
    for cells in reader:
        yield Row([cell.strip() for cell in cells], range(start, start := reader.line_num))


def checked_rows(path: Path, lines: list[str], separator: str) -> list[Row]:
    """All the rows, empty ones too, unless a stray quote would make one of several."""

    def stray_quote(number: int, column: int, harm: str) -> ValueError:
        return ValueError(
            f"{path}, row {number}, column {column}: a stray quote {harm}. Delete it, or write "
            'the cell as a spreadsheet does: a lone " becomes """".'
        )

    *rows, last = parsed_rows([*lines, ""], separator)
    if last.cells:  # the empty line that was added belongs to a cell
        raise stray_quote(len(rows) + 1, len(last.cells), "is never closed")
    sample = [row.cells for row in rows[:FIRST_LINES] if any(row.cells)] or [[]]
    width = statistics.mode(map(len, reversed(sample)))
    has_numbers = any(map(is_number, sample[-1]))

    def is_whole_row(line: str) -> bool:
        """A true cell of several lines leaves its row's numbers spread over them."""
        cells = [cell.strip(' "') for cell in line.split(separator)]
        if not has_numbers:
            return len(cells) == width
        numbers = [sum(map(is_number, row)) for row in (cells, sample[-1])]
        return len(cells) >= width and 2 * numbers[0] > numbers[1]

    for number, (cells, span) in enumerate(rows, 1):
        if len(span) > 1 and sum(is_whole_row(lines[i]) for i in span) > 1:
            column = len(next(parsed_rows([lines[span.start]], separator)).cells)
            raise stray_quote(number, column, f"joins lines {span.start + 1} to {span.stop}")
        if len(cells) < width:
            unquoted = [cell.strip() for cell in lines[span.start].split(separator)]
            if unquoted.count('"') > 1:  # ditto marks
                raise stray_quote(number, unquoted.index('"') + 1, "joins several cells")
    return rows

"""Where an edge list's edges are: below which header, and in which two columns."""

import decimal
import itertools
import re

from train._factor_graphs.edge_rows import EdgeFile, named_ends
from train._tables.cell_text import is_number, lacks_number, say

_MOST_TITLE_ROWS = 20
_FEWEST_ROWS = 5  # to tell anything from how columns overlap
_OVERLAP = 0.2  # the least share of their names that the two columns of ends usually have in common
_FLOAT = re.compile(r"-?\d+[.,]0+|-?\d(\.\d+)?[eE]\+\d\d")  # from pandas, NumPy and R
_COUNTS = re.compile(r"\d{1,12}( \d{1,12}){1,2} *")
_PASS_HEADER = "Pass --header or --no-header"

Ends = tuple[int, int]


def whole_number(name: str) -> str:
    """Without the form of a float, as in 3.0 and 1e+05. Any other name stays as it is."""
    if not _FLOAT.fullmatch(name):
        return name
    value = decimal.Decimal(name.replace(",", "."))
    return f"{value.to_integral_value():f}" if value == value.to_integral_value() else name


def below_header(file: EdgeFile, header: bool | None) -> tuple[EdgeFile, list[str]]:
    """The rows of edges, and the header above them, which is empty if there is none."""
    if header is False or not file.rows:
        return file, []
    numbers, top = list(file.rows), list(file.rows)[:_MOST_TITLE_ROWS]
    named = next((n for n in top if _is_named_header(file, n)), None)
    first = named or _last_title(file, top)
    row = file.rows[first]
    body = file.only([n for n in numbers if n > first and file.rows[n] != row])
    if not (named or header or (body.rows and _is_header(body, first, row))):
        return file.only([n for n in numbers if n >= first]), []
    if len(row) == body.width - 1 > 1 and not is_number(row[0]) and _starts_with_labels(body):
        row = ["", *row]  # R leaves the column of its rows' labels out of the header
    if is_number(row[-1]):  # rows that repeat a header such as pandas' 0,1 are edges
        return file.only([n for n in numbers if n > first]), row
    rest = body.only(list(body.rows)[1:])
    return rest if rest.rows and _is_counts(rest, *next(iter(body.rows.items()))) else body, row


def _names(file: EdgeFile) -> set[str]:
    return set(map(whole_number, {*file.column(0), *file.column(1)}))


def _starts_with_labels(body: EdgeFile) -> bool:
    """Or is it the last column that the header leaves out, as it might with weights?"""
    labels, second, third = (body.column(j) for j in range(3))
    if len(set(labels)) < len(labels):
        return False
    if all(map(str.isdigit, labels)):
        return not any("." in whole_number(cell) and is_number(cell) for cell in third)
    return not set(second).isdisjoint(third)


def _is_named_header(file: EdgeFile, number: int) -> bool:
    """Nodes too may be called "to" or "v1", but then they turn up in other rows."""
    if not (ends := named_ends(row := file.rows[number])):
        return False
    words = {row[end] for end in ends}
    recurs = any(words.intersection(other) for other in file.rows.values() if other != row)
    is_on_top = number == next(iter(file.rows)) and not row[ends[0]].endswith("1")
    return is_on_top or not recurs


def _last_title(file: EdgeFile, top: list[int]) -> int:
    """The first row that may be a header or an edge. Lone cells and prose above it are titles."""
    width = file.width

    def is_prose(number: int) -> bool:
        numbers = sum(map(is_number, (row := file.rows[number])[:2]))
        return numbers == 0 or (numbers == 1 and len(row) != width)

    prose = list(itertools.takewhile(is_prose, top))
    below = file.only(list(file.rows)[len(prose) :])
    if prose and len(below.rows) > len(prose) and all(map(is_number, _names(below))):
        return prose[-1]
    if file.separator == " " and not is_number(file.rows[top[0]][0]):
        return top[0]  # a lone word may head one column of names such as "Ann Lee"
    return next((n for n in top if sum(map(bool, file.rows[n])) > 1), top[0])


def _is_header(body: EdgeFile, number: int, row: list[str]) -> bool:
    """Whether `row`, which names no ends, is anything but the first edge."""
    names = _names(body)
    if len(row) < 2:
        return all(map(is_number, names))
    if not row[0] or (len(row) != body.width and not names.intersection(row[:2])):
        return True
    if body.lines[number - 1].replace('"', "") == body.separator.join(map(str, range(len(row)))):
        return _is_default_header(body, number, row, names)
    if _is_counts(body, number, row):
        return True
    above_numbers = {  # the columns with a word above numbers
        j
        for j, cell in enumerate(row[: body.width])
        if not (is_number(cell) or lacks_number(cell)) and all(map(is_number, set(body.column(j))))
    }
    is_linked = names.intersection(map(whole_number, row[:2])) or any(map(is_number, row))
    if above_numbers - {0, 1} or (above_numbers and not is_linked):
        return True
    if is_linked:
        return False
    raise body.refuse(number, f"this may be a header or a lone edge. {_PASS_HEADER}")


def _is_default_header(body: EdgeFile, number: int, row: list[str], names: set[str]) -> bool:
    """pandas calls columns 0, 1, ..., and many a network's first edge is from 0 to 1."""
    has_decimals = any("." in weight for weight in body.column(2))
    if not names & {"0", "1"} and not (body.separator == " " and all(map(is_number, names))):
        return True
    if body.separator != " " and (len(row) > 2 or "0" not in names):
        if has_decimals:
            return True
        raise body.refuse(number, f"this may be pandas' header or an edge. {_PASS_HEADER}")
    if body.separator != " " or "0" not in names:
        say(f"Took line {number} for an edge from 0 to 1. If it is pandas' header, pass --header.")
    return False


def _is_counts(body: EdgeFile, number: int, row: list[str]) -> bool:
    """The numbers of nodes and edges, in either order, or a matrix's rows, columns and entries."""
    if not _COUNTS.fullmatch(" ".join(row)):
        return False
    counts, names = [int(count) for count in " ".join(row).split()], _names(body)
    nodes, edges = min(counts), max(counts)
    listed = len(body.rows), len(body.rows) / 2  # each edge may be listed both ways
    if edges in listed and edges > nodes >= len(names) and str(edges) not in names:
        return True
    may_be_sparse = counts[0] >= len(names) and counts[-1] in listed
    may_be_stale = nodes == len(names) < edges - 1 and str(edges) not in names
    if len(body.rows) >= _FEWEST_ROWS and (may_be_sparse or may_be_stale):
        cause = f"this may count the nodes and edges, or be an edge. {_PASS_HEADER}"
        raise body.refuse(number, cause)
    return False


def find_ends(body: EdgeFile, header: list[str]) -> Ends:
    """The first two columns, unless the header or the names themselves point to others."""
    if ends := named_ends(header):
        return ends
    if header[:1] == [""]:  # pandas and R write the rows' labels first, under an empty name
        return 1, 2
    if body.width < 3 or len(body.rows) < _FEWEST_ROWS:
        return 0, 1
    columns = [set(map(whole_number, set(body.column(j)))) for j in range(3)]

    def overlap(ends: Ends) -> float:
        one, other = (columns[end] for end in ends)
        return len(one & other) / len(one | other)

    labels = body.column(0)
    counts_rows = any(labels == list(map(str, range(k, len(labels) + k))) for k in (0, 1))
    ends = (1, 2) if counts_rows else max((1, 2), (0, 2), key=overlap)
    # Each sign alone also fits some network: a tree, a bipartite one, one with whole weights.
    signs = [counts_rows, overlap((0, 1)) == 0, overlap(ends) > _OVERLAP]
    if sum(signs) < 2:
        return 0, 1
    # The column left over holds labels, times or arrows. Is it plainly unlike the other two?
    first, third = next(iter(body.rows)), columns[1 - ends[0]]
    kinds = {all(map(is_number, names)) for names in (third, columns[ends[0]] | columns[ends[1]])}
    is_label = counts_rows and re.fullmatch(r'"\d+"[^"]*', body.lines[first - 1])  # R quotes them
    if len(kinds) == 2 or len(third) == 1 or is_label:
        return ends
    choice = f"{ends[0] + 1},{ends[1] + 1}"
    cause = f"which two columns are the edge? Pass --columns 1,2 or --columns {choice}"
    raise body.refuse(first, cause)

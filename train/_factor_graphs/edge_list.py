"""From a user's file to a network, with a sentence on what was read and what was not."""

import itertools
import re
import unicodedata
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse

from torchamp._core.files import read_lines
from train._factor_graphs.edge_columns import Ends, below_header, find_ends, whole_number
from train._factor_graphs.edge_rows import EdgeFile, named_ends, one_edge_a_line, split_lines
from train._factor_graphs.network_formats import Network, read_format, two_sided
from train._tables.cell_text import (
    MARKS,
    NO_CATEGORY,
    as_number,
    counted,
    is_number,
    listed,
    say,
    shown,
)

_WIDEST_SMALL_LIST = 4  # with more columns and no more rows, a file is something else
_EXACT_DIGITS = 15  # of a float
_MOSTLY = 0.9
_WEIGHTS = ("weight", "weights", "value", "count", "strength", "w")
_KONECT_BIPARTITE = re.compile(r"%\s*bip\b")


def read_edge_list(
    path: Path,
    header: bool | None = None,
    encoding: str | None = None,
    *,
    columns: Ends | None = None,
    comments: bool | None = None,
    bipartite: bool | None = None,
) -> tuple[list[str], Any]:
    """The nodes, sorted so that the order of the lines does not matter, and their adjacency."""
    lines, skipped = read_lines(path, encoding), []
    if (network := read_format(path, lines)) is None:
        file = split_lines(path, one_edge_a_line(lines), comments)
        body, titles = below_header(file if columns else _without_empty_columns(file), header)
        edges, weights = _edges(body, titles, columns)
        skipped = [n for n, line in enumerate(file.lines, 1) if n not in body.rows and line.strip()]
        if bipartite is None:
            bipartite = any(_KONECT_BIPARTITE.match(file.lines[n - 1]) for n in skipped)
            _mention_two_kinds(titles, edges)
        network = two_sided(edges, weights) if bipartite else Network(edges, [], weights)
    if not network.edges:
        raise ValueError(f"{path} has no edges. Each line needs the names of two nodes.")

    names = sorted(
        {*network.nodes, *itertools.chain(*network.edges)},
        key=lambda name: (len(name) if name.isdigit() else np.inf, name),
    )
    places = {name: place for place, name in enumerate(names)}
    pairs = np.sort([(places[one], places[other]) for one, other in network.edges])
    # Only the order of the weights counts. Of an edge's repeats, the heaviest is kept.
    ranks = np.unique(network.weights or np.ones(len(pairs)), return_inverse=True)[1] + 1.0
    order = np.argsort(-ranks, kind="stable")
    order = order[pairs[order, 0] != pairs[order, 1]]
    pairs, first = np.unique(pairs[order], axis=0, return_index=True)
    counts = f"{counted(len(names), 'node')} and {counted(len(pairs), 'edge')}"
    if rest := len(network.edges) - len(pairs):
        counts += f", beside {rest} that repeat or are loops"
    say(f"Read {counts}. Skipped {_spans(skipped)}.")
    _mention_odd_names(names)
    return names, scipy.sparse.coo_array((ranks[order][first], tuple(pairs.T)), (len(names),) * 2)


def _without_empty_columns(file: EdgeFile) -> EdgeFile:
    if any("" in row for row in file.rows.values()):
        used = sorted({j for row in file.rows.values() for j, cell in enumerate(row) if cell})
        for row in file.rows.values():
            row[:] = [row[j] for j in used if j < len(row)]
    return file


def _edges(
    body: EdgeFile, header: list[str], columns: Ends | None
) -> tuple[list[tuple[str, str]], list[float] | None]:
    if not body.rows:
        return [], None
    ends, width = columns or find_ends(body, header), max(body.width, len(header))
    is_square = width > _WIDEST_SMALL_LIST and len(body.rows) <= width + 1
    if not (columns or named_ends(header)) and is_square:
        cause = "this is a row of a matrix, or not one edge. Save an edge on each line, or pass "
        raise body.refuse(next(iter(body.rows)), f"{cause}--columns 1,2")
    spellings = {*body.column(ends[0]), *body.column(ends[1])}
    # Among numbers, NA is a missing end. Among words it may be a name.
    absent = NO_CATEGORY if all(map(is_number, spellings - NO_CATEGORY)) else {""}
    for number, row in body.rows.items():
        if len(row) <= max(ends) or row[ends[0]] in absent or row[ends[1]] in absent:
            raise body.refuse(number, "an edge needs the names of two nodes")
        has_words = body.separator == " " and not all(map(is_number, row[max(ends) + 1 :]))
        if not columns and (len(row) > width or (has_words and len(header) < width)):
            cause = "there are too many names. Quote a name in several parts, or pass --columns"
            raise body.refuse(number, cause)
    place, weights = _weights(body, header, ends)
    if width > len(ends):
        rest = "; no other is used" if weights is None else f", and {place + 1} their weights"
        say(f"Columns {ends[0] + 1} and {ends[1] + 1} are the edges{rest}.")
    if tags := sum(row[0][:1] in ("#", "%") for row in body.rows.values()):
        say(f"Read {counted(tags, 'line')} that start with # or % as edges, and not as comments.")

    names = {name: unicodedata.normalize("NFC", whole_number(name)) for name in spellings}
    if any(is_number(name) and not name.lstrip("-").isdigit() for name in names.values()):
        names = {name: unicodedata.normalize("NFC", name) for name in names}  # 1.0 beside 1.1
    for name, plain in names.items():
        if name != plain and plain.isdigit() and len(plain) > _EXACT_DIGITS:
            number = next(n for n, row in body.rows.items() if name in row)
            raise body.refuse(number, "as a float, this name has lost digits. Save names as text")
    edges = [(names[row[ends[0]]], names[row[ends[1]]]) for row in body.rows.values()]
    return edges, weights


def _weights(body: EdgeFile, header: list[str], ends: Ends) -> tuple[int, list[float] | None]:
    """The place and values of the column that a header names so, or else that follows the edges."""
    named = [place for place, title in enumerate(header) if title.lower() in _WEIGHTS]
    for place, mark in itertools.product(named if header else [max(ends) + 1], MARKS):
        cells = (row[place] if place < len(row) else "" for row in body.rows.values())
        if place not in ends and np.isfinite(found := [as_number(c, mark) for c in cells]).all():
            return place, found
    return 0, None


def _spans(numbers: list[int]) -> str:
    """Such as "4 lines: 1-3, 7"."""
    groups = itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])
    runs = [[number for _, number in run] for _, run in groups]
    spans = listed([f"{run[0]}" + f"-{run[-1]}" * (len(run) > 1) for run in runs])
    return f"{counted(len(numbers), 'line')}: {spans}" if numbers else "no line"


def _mention_two_kinds(header: list[str], edges: list[tuple[str, str]]) -> None:
    """Columns such as "user" and "film" may each count from 1."""
    if len(header) > 1 and all(map(str.isidentifier, header[:2])) and not named_ends(header):
        others = {other for _, other in edges}
        if shared := next((one for one, _ in edges if one.isdigit() and one in others), None):
            say(f"Took {shown(shared)} for one node in both columns. If not, pass --bipartite.")


def _mention_odd_names(names: list[str]) -> None:
    """They stay as they are, since names such as "Co" and "CO" may differ on purpose."""
    words = [name for name in names if not name.isdigit()]
    if 0 < len(words) < (1 - _MOSTLY) * len(names):
        say(f"Most names are numbers, but '{shown(words[0])}' is a node too.")
    first_spelling: dict[str, str] = {}
    for name in names:
        plain = unicodedata.normalize("NFKC", name).casefold().rstrip(".")
        if (other := first_spelling.setdefault(plain, name)) != name:
            pair = f"'{shown(other)}' and '{shown(name)}'"
            say(f"{pair} are two nodes. If they are one, spell it one way.")
            return

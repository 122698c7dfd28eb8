"""The lines of an edge list as rows of cells, without its comments and Python's punctuation."""

import dataclasses
import re
import statistics
from pathlib import Path

from train._tables.cell_text import is_number, shown
from train._tables.text_rows import checked_rows, find_separator

_ENDS = ("source target", "from to", "src dst", "fromnodeid tonodeid", "node1 node2", "v1 v2")
_COMMENT = re.compile(r"\s*[#%]+( |$)|sep=.$")
_ATTRIBUTES = re.compile(r",?[\s,;|]\{([^:]*:.*)?\}$")  # as NetworkX writes them after an edge
_NUMPY_SCALAR = re.compile(r"\bnp\.\w+\(([^()]*)\)")
_TUPLE = re.compile(r"(\((?:[^()]|\([^()]*\))*\)|\[[^\[\]]*\])")  # or a list
_WEIGHTED_PAIR = re.compile(r"\s*\([^()]*,[^()]*\)[\s:,]+[-+\d.eE]+")  # as in (0, 1): 0.5
_SINGLY_QUOTED = re.compile(r"(^|, ?)'([^']*)'(?=,|$)")
# A name such as (0, 1) passes the splitting with these in place of its commas and spaces. Unicode
# keeps them for a program's own use.
_HIDDEN, _SHOWN = str.maketrans(", ", "\ufdd0\ufdd1"), str.maketrans("\ufdd0\ufdd1", ", ")
# If every line is like this, spaces part its cells, and the other mark lies within them.
_SPACED = re.compile(
    r"[^\s,]+ +[^\s,]+ +-?\d+(,\d+)?"  # Ann Bo 0,5
    r"|[^\s|]+\|[^\s|]+ +[^\s|]+\|[^\s|]+( [^|]*)?"  # gi|12 gi|34
)


@dataclasses.dataclass(frozen=True)
class EdgeFile:
    path: Path
    lines: list[str]
    rows: dict[int, list[str]]  # by the numbers of their lines
    separator: str

    def refuse(self, number: int, cause: str) -> ValueError:
        line = shown(self.lines[number - 1].strip())
        return ValueError(f"{self.path}, line {number}, '{line}': {cause}.")

    def only(self, numbers: list[int]) -> "EdgeFile":
        return dataclasses.replace(self, rows={number: self.rows[number] for number in numbers})

    def column(self, j: int) -> list[str]:
        return [row[j] for row in self.rows.values() if j < len(row)]

    @property
    def width(self) -> int:
        return statistics.mode(map(len, reversed(self.rows.values()))) if self.rows else 0


def split_lines(path: Path, lines: list[str], comments: bool | None) -> EdgeFile:
    """`comments` says whether "#word" starts a comment or an edge. By default the file decides."""
    texts = ["" if _COMMENT.match(line) else line.rstrip() for line in lines]
    if all(map(_WEIGHTED_PAIR.fullmatch, filter(None, texts))):
        texts = [text[: text.find(")") + 1] for text in texts]
    texts = list(map(_without_python, texts))
    unmarked = [text for text in texts if text and text[0] not in "#%"] or texts
    separator = find_separator(unmarked)
    below = list(filter(None, unmarked[1:]))
    if separator in ",|" and below and all(map(_SPACED.fullmatch, below)):
        separator = " "
    if separator.isspace():  # tabs and spaces are often mixed
        texts = [_with_tabs(text, separator) for text in texts]
    found = checked_rows(path, texts, "\t" if separator.isspace() else separator)
    rows = {row.lines.start + 1: row.cells for row in found if any(row.cells)}
    for cells in rows.values():
        if not "".join(cells).isascii():
            cells[:] = [cell.translate(_SHOWN) for cell in cells]
    continued = {index for row in found for index in row.lines[1:]}  # by a cell of several lines
    own_lines = ["" if index in continued else line for index, line in enumerate(lines)]
    file = EdgeFile(path, own_lines, rows, separator)
    for mark in "#%":
        marked = [n for n in file.rows if lines[n - 1].lstrip().startswith(mark)]
        if marked:
            file = _without_comments(file, marked, mark, comments)
    return file


def one_edge_a_line(lines: list[str]) -> list[str]:
    """Break up a printed list of edges, such as [(0, 1), (0, 2)]. Other lines stay as they are."""
    text = " ".join(lines).strip() if lines[0].startswith(("[(", "[[")) else ""
    parts = _TUPLE.split(_NUMPY_SCALAR.sub(r"\1", text[1:-1]))
    return parts[1::2] if text.endswith("]") and not "".join(parts[::2]).strip(", ") else lines


def _without_python(text: str) -> str:
    if "(" in text or "[" in text:
        text = _NUMPY_SCALAR.sub(r"\1", text)
        if _TUPLE.fullmatch(printed := text.strip(" ,")):
            text = _SINGLY_QUOTED.sub(r'\1"\2"', printed[1:-1])
        text = re.sub(r"\([^()]*\)", lambda name: name[0].translate(_HIDDEN), text)
    return _ATTRIBUTES.sub("", text) if text.endswith("}") else text


def _with_tabs(text: str, separator: str) -> str:
    if separator == "\t" and "\t" in text:
        return text
    return "\t".join(re.findall(r'(?:"[^"]*")+|[^ \t]+', re.sub(r"\s#\s.*", "", text)))


def _without_comments(
    file: EdgeFile, marked: list[int], mark: str, comments: bool | None
) -> EdgeFile:
    """A line such as "#cats Ann" may be a comment, an edge that was struck out, or a hashtag's."""
    plain = file.only(sorted(file.rows.keys() - set(marked)))
    width = max((plain if len(plain.rows) > 1 else file).width, 2)
    edges = [
        n for n in marked if len(row := file.rows[n]) == width and not named_ends(row) and row[1]
    ]
    if comments is None and edges:
        names, own = {*plain.column(0), *plain.column(1)}, file.only(edges)
        is_struck_out = {name.lstrip(mark) for name in own.column(0)} <= names
        is_foreign = names.isdisjoint(own.column(1)) or all(map(is_number, plain.column(0)[1:]))
        if len(plain.rows) <= 1 < len(edges) or any(c.startswith(mark) for c in file.column(1)):
            comments = False
        elif is_struck_out or (is_foreign and len(set(own.column(0))) == len(edges)):  # tags recur
            comments = True
        else:
            cause = "this may be an edge or a comment. Pass --comments or --no-comments"
            raise file.refuse(edges[0], cause)
    return plain if comments else file.only(sorted([*plain.rows, *edges]))


def named_ends(row: list[str]) -> tuple[int, int] | None:
    """The two columns that this row, as a header, names as the ends of an edge."""
    keys = [re.sub(r"[\W_]", "", cell.lower()) for cell in row]
    for one, other in map(str.split, _ENDS):
        if one in keys and other in keys:
            return keys.index(one), keys.index(other)
    return None

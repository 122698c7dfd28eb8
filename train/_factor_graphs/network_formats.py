"""GML, GraphML, Pajek and Matrix Market, which NetworkX and SciPy read."""

import io
import math
import re
import shlex
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import networkx as nx
import scipy.io
import scipy.sparse

from train._tables.cell_text import as_number, say, shown

MOST_NODES = 10**8  # that a file may declare


class Network(NamedTuple):
    edges: list[tuple[str, str]]
    nodes: list[str]  # it may leave out those that have an edge
    weights: list[float] | None = None  # of the edges


def two_sided(edges: list[tuple[str, str]], weights: list[float] | None) -> Network:
    """Each side of a bipartite network often counts from 1, so a name alone is not a node."""
    say("The network is bipartite, so each name starts with its side, left or right.")
    return Network([(f"left {one}", f"right {other}") for one, other in edges], [], weights)


def read_format(path: Path, lines: list[str]) -> Network | None:
    """None unless the file's suffix, or the way that it starts, names one of the formats."""
    start, suffixes = "\n".join(lines[:_OPENING_LINES]), [s.lower() for s in path.suffixes[-2:]]
    for name, (suffix, opening, read) in _FORMATS.items():
        if suffix in suffixes or re.search(f"(?im){opening}", start):
            try:
                with warnings.catch_warnings(action="ignore"):  # of attributes, which are not used
                    return read("\n".join(lines).strip())
            except MemoryError:
                raise
            except Exception as error:  # these parsers raise all kinds on a damaged file
                raise ValueError(f"Cannot read {path} as {name}: {shown(error, 200)}") from None
    return None


def _gml(text: str) -> Network:
    # Published files repeat edges without saying so.
    text = re.sub(r"(?m)(^\s*graph\s*\[)", r"\1 multigraph 1 ", text, count=1)
    return _named(nx.parse_gml(text, label="id"))


def _pajek(text: str) -> Network:
    """NetworkX needs every vertex listed, merges equal labels, and misreads other sections."""
    text = re.sub(r"(?m)^\s*%.*", "", text)
    _, *sections = (part.strip().split("\n") for part in re.split(r"(?m)^\s*\*", text))
    (title, *listed), *links = (s for s in sections if not s[0].lower().startswith("network"))
    labels = {words[0]: words[1] for words in map(shlex.split, listed) if len(words) > 1}
    count = _declared(int(title.split()[1]))
    nodes = list(labels) if len(labels) == count else list(map(str, range(1, count + 1)))
    graph = nx.MultiGraph()
    graph.add_nodes_from((node, {"label": labels.get(node, node)}) for node in nodes)
    for title, *rows in links:
        if (kind := title.split()[0].lower()) in ("edgeslist", "arcslist"):
            lists = filter(None, map(str.split, rows))
            kind, rows = "edges", [f"{one} {other}" for one, *rest in lists for other in rest]
        if kind in ("edges", "arcs", "matrix"):
            vertices = [f"*vertices {count}", *(f"{node} {node}" for node in nodes)]
            graph.add_edges_from(nx.parse_pajek([*vertices, f"*{kind}", *rows]).edges(data=True))
    return _named(graph)


def _matrix_market(text: str) -> Network:
    text = "%%" + text.lstrip("%") + "\n"  # the Network Repository writes a single %
    matrix = scipy.sparse.coo_array(scipy.io.mmread(io.BytesIO(text.encode())))
    is_edge = matrix.data != 0
    if scipy.io.mminfo(io.BytesIO(text.encode()))[-1] != "general":  # both halves were filled in
        is_edge &= matrix.row >= matrix.col
    rows, columns = (places[is_edge] + 1 for places in matrix.coords)
    weights = abs(matrix.data[is_edge]).tolist()
    edges = list(zip(map(str, rows.tolist()), map(str, columns.tolist()), strict=True))
    if matrix.shape[0] != matrix.shape[1]:
        return two_sided(edges, weights)
    return Network(edges, list(map(str, range(1, _declared(matrix.shape[0]) + 1))), weights)


def _declared(count: int) -> int:
    if count > MOST_NODES:
        raise ValueError(f"it declares {count:,} nodes, and the limit is {MOST_NODES:,}.")
    return count


def _named(graph: Any) -> Network:
    """Where the ids only number the nodes, their labels are the names, if all differ."""
    names = {node: str(node) for node in graph}
    if all(re.fullmatch(r"n?\d+", name) for name in names.values()):
        for key in "name", "label":
            labels = {
                node: str(label) for node, label in nx.get_node_attributes(graph, key).items()
            }
            names = labels if len(set(labels.values())) == len(graph) else names
    given = (data.get("weight", data.get("value", 1)) for *_, data in graph.edges(data=True))
    found = [as_number(str(weight), ".") for weight in given]
    weights = found if all(map(math.isfinite, found)) else None
    edges = [(names[one], names[other]) for one, other in graph.edges()]
    return Network(edges, [*names.values()], weights)


_OPENING_LINES = 100
# Plain edge lists are also saved as .net and .mtx, so those two suffixes prove nothing.
_FORMATS: dict[str, tuple[str | None, str, Callable[[str], Network]]] = {
    "GML": (".gml", r"^\s*graph\s*\[", _gml),
    "GraphML": (".graphml", r"<graphml\b", lambda text: _named(nx.parse_graphml(text))),
    "Pajek": (None, r"^\s*\*vertices\s+\d", _pajek),
    "Matrix Market": (None, r"\A\s*%+MatrixMarket", _matrix_market),
}

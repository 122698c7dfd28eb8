"""Networks as people have them, and `torchamp communities`."""

import bz2
import contextlib
import csv
import gzip
import io
import re
import tempfile
from pathlib import Path

import networkx as nx
import numpy as np
import pandas as pd
import pytest
import scipy.io
from hypothesis import example, given, settings
from hypothesis import strategies as st

from train._factor_graphs.edge_list import read_edge_list

EDGES = "Ann,Bo\nBo,Zoë\nZoë,NA\n"
CLUB = nx.karate_club_graph()
FROM_0, WEIGHTED = list(CLUB.edges), list(CLUB.edges(data="weight"))
FROM_1 = [(i + 1, j + 1) for i, j in FROM_0]
WORDS = [(f"n{i}", f"n{j}") for i, j in FROM_0]
TAGGED = [tuple(f"#tag{i}" if i % 3 else f"user{i}" for i in edge) for edge in FROM_0]
GRID = nx.grid_2d_graph(3, 4)
PATH = [(i, i + 1) for i in range(9)]


def read(content, name="edges.txt", **options):
    """The nodes, and the edges as sets of two names."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, name)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        names, adjacency = read_edge_list(path, **options)
    return set(names), {frozenset(names[i] for i in e) for e in zip(*adjacency.coords, strict=True)}


def network(edges):
    pairs = {frozenset(map(str, edge[:2])) for edge in edges}
    return set().union(*pairs), {pair for pair in pairs if len(pair) == 2}


def lines(form, edges):
    """`form` may use the edge's cells, and its place k from 0 or its place n from 1."""
    return "".join(form.format(*edge, k=k, n=k + 1) + "\n" for k, edge in enumerate(edges))


def written(write, *arguments, **options):
    write(*arguments[:1], file := io.BytesIO(), *arguments[1:], **options)
    return file.getvalue()


@pytest.mark.parametrize(
    "text",
    [
        EDGES,
        EDGES.encode("utf-16"),
        EDGES.encode("cp1252"),
        gzip.compress(EDGES.encode(), mtime=0),
        "# Directed graph\n# FromNodeId\tToNodeId\nAnn\tBo\nBo Zoë\n\nZoë\tNA\n",
        "Our friends\r\nWeight;Target;Source\r\n1,5;Ann;Bo\r\n2;Zoë;Bo\r\n;;\r\n1;NA;Zoë\r\n",
        ',from,to\n0,"Ann","Bo"\n1,Bo,Zoë\n2,Zoë, NA\n',
        "Ann Bo {}\nBo Zoë {'weight': 4, 'day': 2}\nZoë NA {}\n",
        "% konect\nZoë  NA 1 1700\nAnn Bo 1 1800\nBo Zoë 2 1900\n",
        "#,from,to,\n,Ann,Bo,\n,Bo,Zoë,\n,Zoë,NA,\n",
        "who,whom,weight\nAnn,Bo,1\nBo,Zoë,2\nZoë,NA,3\n",
    ],
)
def test_an_edge_list(text):
    assert read(text) == network([("Ann", "Bo"), ("Bo", "Zoë"), ("Zoë", "NA")])


SAVED = {
    "hashtags": ("source,target,weight\n" + lines("{},{},1", TAGGED), TAGGED),
    "hashtags and comments": ("# tags\n%sym unweighted\n" + lines("{} {}", TAGGED), TAGGED),
    "hashtags first": (lines("#{}\t{}", WORDS), [(f"#{a}", b) for a, b in WORDS]),
    "escaped titles": (lines("%C3{}\t%C3{}", FROM_0), [(f"%C3{a}", f"%C3{b}") for a, b in FROM_0]),
    "struck out": ("#n0 n99\n" + lines("{} {}", WORDS) + "#the very end\n", WORDS),
    "tight comments": ("#nodes 34\n" + lines("{} {} # met", FROM_0), FROM_0),
    "pandas' header": (pd.DataFrame(WORDS).to_csv(index=False), WORDS),
    "pandas' header, tabs": (pd.DataFrame(WORDS).to_csv(index=False, sep="\t"), WORDS),
    "pandas' header, spaces": (pd.DataFrame(WORDS).to_csv(index=False, sep=" "), WORDS),
    "pandas' header, numbers": (pd.DataFrame(FROM_0).to_csv(index=False), FROM_0),
    "pandas' header, weights": (
        pd.DataFrame(FROM_1).assign(**{"2": 0.5}).to_csv(index=False),
        FROM_1,
    ),
    "pandas' header and index": (pd.DataFrame(FROM_1).to_csv(), FROM_1),
    "pandas' index": (pd.DataFrame(WORDS).to_csv(header=False), WORDS),
    "counts": ("34 78\n" + lines("{} {}", FROM_0), FROM_0),
    "counts, from 1": ("34,78\n" + lines("{},{}", FROM_1), FROM_1),
    "counts, above words": ("34 78\n" + lines("{} {}", WORDS), WORDS),
    "counts, above weights": ("34 78\n" + lines("{} {} {}", WEIGHTED), FROM_0),
    "counts, from 1, above weights": ("34 78\n" + lines("{} {} 1", FROM_1), FROM_1),
    "counts, edges first": ("78 34\n" + lines("{} {}", FROM_0), FROM_0),
    "counts, on two lines": ("34\n78\n" + lines("{} {}", FROM_1), FROM_1),
    "counts, of a matrix": ("34 34 78\n" + lines("{} {}", FROM_1), FROM_1),
    "counts, edges both ways": ("34 78\n" + lines("{0} {1}\n{1} {0}", FROM_0), FROM_0),
    "counts, below a title": ("The karate club\n34 78\n" + lines("{} {}", FROM_1), FROM_1),
    "titles": ("A club of 34\nWho met whom\nu v\n" + lines("{} {}", FROM_1), FROM_1),
    "a repeated header": (2 * ("u,v\n" + lines("{},{}", FROM_1)), FROM_1),
    "a column of floats": ("source,target\n" + lines("{},{}.0", FROM_0), FROM_0),
    "floats, weights": (lines("{}.0;{};{}", WEIGHTED), FROM_0),
    "savetxt": (lines("{:.18e} {:.18e}", FROM_0), FROM_0),
    "R's powers": ("1 1e+05\n2 100000\n1 2", [(1, 100000), (2, 100000), (1, 2)]),
    "versions": ("1.0 1.1\n1.1 2.0\n1 1.0", [(1.0, 1.1), (1.1, 2.0), (1, "1.0")]),
    "tuples": (lines("({}, {})", FROM_0), FROM_0),
    "tuples of words": (lines("({!r}, {!r}),", WORDS), WORDS),
    "tuples with data": ("\n".join(map(str, CLUB.edges(data=True))), FROM_0),
    "tuples from NumPy": ("\n".join(str(tuple(edge)) for edge in np.array(FROM_0)), FROM_0),
    "rows from NumPy": (str(np.array(FROM_0)), FROM_0),
    "tuples with weights": (lines("({}, {}): {}", WEIGHTED), FROM_0),
    "tuples along a path": (lines("({}, {})", PATH), PATH),
    "pandas' header, a named weight": ("0,1,w\n" + lines("{},{},3", FROM_1), FROM_1),
    "lists": (lines("[{}, {}]", FROM_0), FROM_0),
    "one list": (str(CLUB.edges), FROM_0),
    "one list of tuples' edges": (str(GRID.edges), GRID.edges),
    "tuples of tuples": (lines("({}, {})", GRID.edges), GRID.edges),
    "tuples as names": (written(nx.write_edgelist, GRID), GRID.edges),
    "tuples as names, commas": (written(nx.write_edgelist, GRID, delimiter=","), GRID.edges),
    "tuples as names, quoted": (lines('"{}","{}"', GRID.edges), GRID.edges),
    "attributes after commas": (written(nx.write_edgelist, CLUB, delimiter=","), FROM_0),
    "write.table": ('"from" "to"\n' + lines('"{n}" {} {}', FROM_1), FROM_1),
    "write.table, plain": ("a\tb\n" + lines("{n}\t{}\t{}", FROM_1), FROM_1),
    "write.table, some rows": ('"V1" "V2"\n' + lines('"{n}0" "{}" "{}"', WORDS), WORDS),
    "write.table, no header": (lines('"{n}" {} {}', FROM_1), FROM_1),
    "write.table, no labels": ('"V1" "V2"\n' + lines('"{}" "{}"', WORDS), WORDS),
    "write.table, named rows": ("from\tto\n" + lines("e{n}\t{}\t{}", WORDS), WORDS),
    "write.csv": ('"","a","b"\n' + lines('"{n}",{},{}', FROM_1), FROM_1),
    "a header short of weights": ("from to\n" + lines("{} {} 0.5", PATH), PATH),
    "a weighted path": (lines("{} {} 1", PATH), PATH),
    "arrows": (lines("{} -> {}", FROM_0), FROM_0),
    "Cytoscape": (lines("{}\tpp\t{}", WORDS), WORDS),
    "decimal commas": (lines("{} {} 0,{}", WEIGHTED), FROM_0),
    "surnames first": (lines("{}, A;{}, A", WORDS), [(f"{a}, A", f"{b}, A") for a, b in WORDS]),
    "bars in names": (lines("g|{},g|{}", FROM_0), [(f"g|{a}", f"g|{b}") for a, b in FROM_0]),
    "bars in spaced names": (lines("g|{} g|{}", PATH), [(f"g|{a}", f"g|{b}") for a, b in PATH]),
    "bars and decimal commas": (lines("{}|{}|0,{}", WEIGHTED), FROM_0),
    "nodes named like columns": ("v1 v2\nv2 v3\n", [("v1", "v2"), ("v2", "v3")]),
    "words": ("go to\nfrom to\nto be\n", [("go", "to"), ("from", "to"), ("to", "be")]),
}


@pytest.mark.parametrize("way", SAVED)
def test_a_network_reads_the_same_however_it_was_saved(way):
    text, edges = SAVED[way]
    assert read(text) == network(edges)


@pytest.mark.parametrize(
    ("text", "words", "option", "edges"),
    [
        (EDGES + "#tag,Bo\n", "line 4.*--no-comments", {"comments": False}, 4),
        (EDGES + "#tag,Bo\n", "line 4.*--comments", {"comments": True}, 3),
        ("#a 7\n#a 8\n1 2\n2 3\n", "line 1.*--no-comments", {"comments": False}, 4),
        ("person,friend\n" + EDGES, "line 1.*--header", {"header": True}, 3),
        ("person,friend\n" + EDGES, "line 1.*--no-header", {"header": False}, 4),
        ("0,1\n" + lines("{},{}", FROM_1), "pandas.*--header", {"header": True}, 78),
        ("10 9\n" + lines("{} {}", PATH), "may count.*--header", {"header": True}, 9),
        ("34 99\n" + lines("{} {}", FROM_0), "may count.*--header", {"header": True}, 78),
        (lines("{k},{},{}", FROM_0), "--columns 2,3", {"columns": (1, 2)}, 78),
        (lines("99{n} {} {}", FROM_0), "--columns 2,3", {"columns": (1, 2)}, 78),
        (lines("{} {} friend", WORDS), "too many names.*--columns", {"columns": (0, 1)}, 78),
    ],
    ids=range(11),
)
def test_an_option_settles_an_ambiguous_file(text, words, option, edges):
    with pytest.raises(ValueError, match=words):
        read(text)
    assert len(read(text, **option)[1]) == edges


def test_the_sides_of_a_bipartite_network_stay_apart():
    edges, text = [("left 1", "right 1"), ("left 1", "right 2")], "1 1\n1 2\n"
    assert read("% bip unweighted\n% 2 1 2\n" + text) == network(edges)
    assert read(text, bipartite=True) == network(edges)
    assert read("%%MatrixMarket matrix coordinate pattern general\n1 2 2\n" + text) == network(
        edges
    )
    assert read("% bip unweighted\n" + text, bipartite=False) == network([(1, 2)])


def test_it_says_what_it_read_and_what_it_skipped(capsys):
    read("# one\n# two\nfrom,to\n1,2\n\n2,1\n#2,3\n3,1\n3,3\n")
    said = "Read 3 nodes and 2 edges, beside 2 that repeat or are loops. Skipped 4 lines: 1-3, 7.\n"
    assert capsys.readouterr().err == said
    read(lines("{} {}", FROM_0))
    assert capsys.readouterr().err == "Read 34 nodes and 78 edges. Skipped no line.\n"


@pytest.mark.parametrize(
    ("text", "notice"),
    [
        (f"{EDGES}ANN,Bo\n", "are two nodes"),
        (f"{EDGES}Ann.,Bo\n", "are two nodes"),
        (f"{EDGES}\N{FULLWIDTH LATIN CAPITAL LETTER A}nn,Bo\n", "are two nodes"),
        (lines("{},{}", FROM_1) + "Total,78\n", "'Total' is a node too"),
        (lines("{},{}", FROM_0), "If it is pandas' header"),
        ("user,film\n1,1\n1,2\n", "--bipartite"),
    ],
    ids=range(6),
)
def test_what_may_be_a_mistake_is_read_as_it_stands_with_a_notice(capsys, text, notice):
    assert read(text) == network(csv.reader(text.removeprefix("user,film\n").splitlines()))
    assert notice in capsys.readouterr().err


def test_numbers_are_names_and_words_above_them_a_header(tmp_path):
    (path := tmp_path / "edges").write_text("u v\n10 2\n2 02\n")
    assert read_edge_list(path)[0] == ["2", "02", "10"]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (EDGES + "Ann\n", "line 4, 'Ann': an edge needs"),
        (EDGES + "Ann,\n", "line 4, 'Ann,': an edge needs"),
        ("1,2\n2,NaN\n", "line 2.*an edge needs"),
        (EDGES + "Ann,Bo,Zoë\n", "line 4.*too many names"),
        (EDGES + '"Ann,Bo\n', "row 4.*quote is never closed"),
        ('"Ann,Bo\n' + EDGES + 'Al",Bo\n', "quote joins lines 1 to 5"),
        ("New York Boston\nNew York Albany\n", "line 1.*too many names"),
        ("1,1.2345678901234568e+17\n1,2\n", "line 1.*lost digits"),
        (nx.to_pandas_adjacency(CLUB).to_csv(), "matrix"),
        (nx.to_pandas_adjacency(CLUB).to_csv(header=False, index=False), "matrix"),
        ("# nothing\n", "no edges"),
        ("from,to\n", "no edges"),
        ("name\nAnn Lee\nBo Lee\n", "line 1.*an edge needs"),
        ("graph [ node [ id", "Cannot read .* as GML"),
        ("<graphml><graph>", "Cannot read .* as GraphML"),
        ("*Vertices 99999999999\n*Edges\n1 2\n", "Pajek: it declares"),
        ("%%MatrixMarket matrix coordinate real general\n3 3 2\n1 2 1\n", "as Matrix Market"),
    ],
    ids=range(17),
)
def test_a_bad_file_gets_its_cause(text, words):
    with pytest.raises(ValueError, match=words):
        read(text)


NAMED = nx.relabel_nodes(CLUB, "Zoë {}".format)
MATRIX = written(lambda matrix, file: scipy.io.mmwrite(file, matrix), -nx.adjacency_matrix(CLUB))
GML = 'Creator "me"\ngraph\n[\n' + lines('node [ id {k} label "Zoë {k}" ]', [()] * 34)
FORMATS = {
    "networkx.gml": (written(nx.write_gml, NAMED), NAMED.edges),
    "repeats.gml": (GML + 2 * lines("edge [ source {} target {} ]", FROM_0) + "]", NAMED.edges),
    "packed.GML.bz2": (bz2.compress(written(nx.write_gml, CLUB)), FROM_0),
    "networkx.graphml": (written(nx.write_graphml, NAMED), NAMED.edges),
    "networkx.net": (written(nx.write_pajek, nx.Graph(NAMED.edges)), NAMED.edges),
    "igraph.net": ("% a club\n*Vertices 34\n*Arcs\n*Edges\n" + lines("{} {}", FROM_1), FROM_1),
    "lists.net": ('*Vertices 3\n1 "a"\n2 "a"\n3 "b"\n*Edgeslist\n1 2 3\n', [(1, 2), (1, 3)]),
    "matrix.paj": ("*Network x\n*Vertices 2\n*Matrix\n0 1\n1 0\n*Partition\n1\n2", [(1, 2)]),
    "plain.net": (lines("{} {}", FROM_1), FROM_1),
    "scipy.mtx": (MATRIX, FROM_1),
    "one-percent.mtx": (MATRIX[1:], FROM_1),
}


@pytest.mark.parametrize("name", FORMATS)
def test_the_formats_of_other_programs(name):
    content, edges = FORMATS[name]
    assert read(content, name) == network(edges)


NAMES = st.text("abÅé中7 ,;|\t#%'\".-", min_size=1, max_size=5).map("n{}x".format)


@given(
    st.lists(st.tuples(NAMES, NAMES), min_size=1, max_size=8),
    st.sampled_from("\t;,| "),
    st.sampled_from(["utf-8", "utf-16"]),
)
def test_any_quoted_names_come_back(edges, separator, encoding):
    writer = csv.writer(text := io.StringIO(), delimiter=separator, quoting=csv.QUOTE_ALL)
    writer.writerows([("source", "target"), *edges])
    assert read(text.getvalue().encode(encoding)) == network(edges)


PIECES = [
    *"0123\n\n\n  ,,;\t\"'#%()[]{}a²",
    "1.0",
    "1e+99",
    "from",
    "to",
    "NA",
    "% bip",
    "9" * 5000,
]


@settings(max_examples=300)
@given(st.lists(st.sampled_from(PIECES), max_size=40).map("".join), st.none() | st.booleans())
@example(",a\n1\n2\n", None)
def test_any_text_gives_a_network_or_a_message(text, header):
    try:
        with contextlib.redirect_stderr(said := io.StringIO()):
            names, edges = read(text, header=header)
    except ValueError as error:
        said.write(str(error))
        expected = r"\S*edges.txt"
    else:
        expected = f"Read {len(names)} nodes? and {len(edges)} edge"
    assert re.search(f"(?m)^{expected}", said.getvalue())


def test_communities_do_not_depend_on_how_the_edges_are_listed(torchamp):
    club = nx.relabel_nodes(CLUB, "=member {}".format)
    Path("clean").write_text(text := lines("{},{}", club.edges))
    extra = "=member 1,=member 0\n=member 3,=member 3\n"
    Path("untidy").write_text("".join(f"7,{x}\n" for x in (text + extra).splitlines()[::-1]))
    clean, untidy = (
        pd.read_csv(io.StringIO(torchamp("communities", words)[1]), nrows=34, index_col="node")
        for words in ("clean", "untidy --columns 2,3")
    )
    pd.testing.assert_frame_equal(clean, untidy)
    is_officer = [club.nodes[name.removeprefix("'")]["club"] == "Officer" for name in clean.index]
    assert ((clean.group == 1) == is_officer).sum() in (1, 33)
    assert (clean.p_1 + clean.p_2).tolist() == pytest.approx([1] * 34)
    assert "--columns takes two" in torchamp("communities clean --columns 0,1")[1]

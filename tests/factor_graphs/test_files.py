"""Files of codes and formulas, and the commands that read them."""

import bz2
import functools
import gzip
import itertools
import lzma
import re

import numpy as np
import pandas as pd
import pytest
import scipy.stats
from typer.testing import CliRunner

import torchamp as ta
from train._claim import claimed_folder
from train._cli import app
from train._factor_graphs.family import GraphFamily
from train._factor_graphs.presets import PRESETS

ALIST = "4 2\n2 3\n1 2 1 1\n3 2\n1\n1 2\n1\n2\n1 2 3\n2 4\n"
PADDED = "# é\r\n4  2\r\n2 3\r\n1 2 1 1\r\n3 2\r\n1\t0\r\n2\t1\r\n1 0\r\n\r\n2 0\r\n1 2 3\r\n2 4 0"
CNF = "p cnf 4 3\n1 -2 3 0\n-1 4 0\n2 0\n"
MATRIX = [[1, 1, 1, 0], [0, 1, 0, 1]]
REPETITION = "2 1\n1 2\n1 1\n2\n1\n1\n1 2\n"


@pytest.fixture
def saved(tmp_path):
    def save(text, name="file.txt", encoding="utf-8"):
        (tmp_path / name).write_bytes(text.encode(encoding) if isinstance(text, str) else text)
        return tmp_path / name

    return save


def run(*words):
    return CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252", "utf-16"])
@pytest.mark.parametrize("text", [ALIST, PADDED, ALIST.replace("\n", " ")])
def test_alist(saved, text, encoding):
    matrix = ta.graphs.read_alist(saved(text, encoding=encoding))
    assert matrix.toarray().tolist() == MATRIX


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (ALIST.replace("\n2 4", "\n2 3"), "line 10: check 2 lists bit 3"),
        (ALIST.replace("\n1 2\n", "\n1 1\n"), "line 6: bit 2 lists check 1 twice"),
        (ALIST.replace("\n1 2\n", "\n1 3\n"), "line 6: a check of bit 2 must lie from 1 to 2"),
        (ALIST.replace("\n3 2\n", "\n3 3\n"), "line 4: the degrees of bits sum to 5"),
        (ALIST.replace("\n2\n", "\nx\n"), "line 8: expected a whole number, and found 'x'"),
        (ALIST + "7\n", "line 11: 7 follows"),
        (ALIST[:-4], "cut short"),
        ("", "cut short"),
        (bytes(range(256)), "is not text"),
    ],
)
def test_a_bad_alist_names_its_line(saved, text, words):
    with pytest.raises(ValueError, match=words):
        ta.graphs.read_alist(saved(text))


@pytest.mark.parametrize(
    "text",
    [
        CNF,
        CNF + "0\n",
        "c from SATLIB\np cnf 4  3 \n 1 -2 3 0\nc between\n-1 4 0\n2 0\n%\n0\n\n",
        "p cnf 4 4\r\n1 -2\r\n3 1 0 -1 4 0 3 -3 0\r\n2",
    ],
)
def test_a_formula(saved, text):
    graph = ta.graphs.read_dimacs(saved(text))
    assert graph.violations([[1, 1, 0, 1], [0, 1, 0, 0], [1, 0, 0, 0]]).tolist() == [0, 1, 2]


@pytest.mark.parametrize("count", [2, 4])
def test_a_graph_that_lists_its_edges_twice(saved, count):
    graph = ta.graphs.read_dimacs(saved(f"p edge 4 {count}\ne 1 2\ne 2 1\ne 3 2\ne 2 3\n"), 3)
    assert graph.fields.shape == (4, 3)
    assert graph.violations([[0, 0, 0, 0], [2, 1, 2, 2]]).tolist() == [2, 0]


@pytest.mark.parametrize(
    ("text", "colours", "words"),
    [
        (CNF.replace("-1 4", "-1 5"), None, "line 3: variable 5 is past"),
        (CNF.replace("-1 4", "-1 4.5"), None, "line 3: expected a whole number"),
        (CNF[:-4], None, "line 1: it declares 3 clauses, and the file has 2"),
        (CNF.replace("4 3", "4 4") + "0\n", None, "line 5: this 0 ends a clause with no literal"),
        (CNF[10:], None, "line 1: expected 'p cnf"),
        (CNF, 3, "no colours"),
        ("p edge 2 1\ne 1 2\n", None, "give a number of colours"),
        ("p edge 2 1\ne 0 1\n", 2, "line 2: nodes run from 1 to 2"),
    ],
)
def test_a_bad_dimacs_file_names_its_line(saved, text, colours, words):
    with pytest.raises(ValueError, match=words):
        ta.graphs.read_dimacs(saved(text), colours)


@pytest.mark.parametrize(
    ("read", "text"),
    [
        (ta.graphs.read_alist, "9000000000000 5\n3 6\n"),
        (ta.graphs.read_dimacs, "p cnf 9000000000000 1\n1 0\n"),
        (ta.graphs.read_dimacs, "p cnf 5 9000000000000\n1 0\n"),
    ],
)
def test_a_header_past_the_memory_is_refused(saved, read, text):
    with pytest.raises(MemoryError, match="line 1"):
        read(saved(text))


@pytest.mark.parametrize(
    ("suffix", "pack"), [("gz", gzip.compress), ("bz2", bz2.compress), ("xz", lzma.compress)]
)
def test_compressed_files(saved, suffix, pack):
    matrix = ta.graphs.read_alist(saved(pack(ALIST.encode()), f"code.alist.{suffix}"))
    assert matrix.toarray().tolist() == MATRIX
    graph = ta.graphs.read_dimacs(saved(pack(CNF.encode()), f"formula.cnf.{suffix}"))
    assert graph.violations([[1, 1, 0, 1], [1, 0, 0, 0]]).tolist() == [0, 2]


def alist_of(matrix):
    lists = [np.flatnonzero(line) + 1 for line in (*matrix.T, *matrix)]
    degrees = matrix.sum(0), matrix.sum(1)
    lines = [matrix.shape[::-1], map(max, degrees), *degrees, *lists]
    return "".join(" ".join(map(str, line)) + "\n" for line in lines)


def test_checks_first_are_noticed_where_the_file_is_no_code_otherwise(saved):
    with pytest.warns(UserWarning, match="transposed: 4 bits, 2 checks"):
        matrix = ta.graphs.read_alist(saved(alist_of(np.transpose(MATRIX))))
    assert matrix.toarray().tolist() == MATRIX


def test_a_file_that_is_a_code_either_way_needs_a_flag(saved, tmp_path):
    matrix = np.array([*MATRIX, [1, 0, 1, 1]])  # with the sum of the two checks
    file = saved(alist_of(matrix.T))
    with pytest.raises(ValueError, match="--bits-first or --checks-first"):
        run("decode", file)
    assert np.array_equal(ta.graphs.read_alist(file, checks_first=False).toarray(), matrix.T)
    words = ["--checks-first", "--noises", 1, "--max-frames", 1, "--out", tmp_path / "out"]
    assert run("decode", file, *words).stdout.startswith("4 bits, rate 0.5,")


def test_a_square_matrix_is_read_with_a_warning(saved):
    matrix = np.array([[1, 1, 0], [0, 1, 1], [1, 0, 1]])
    with pytest.warns(UserWarning, match="as many checks as bits"):
        assert np.array_equal(ta.graphs.read_alist(saved(alist_of(matrix))).toarray(), matrix)


def respaced(source, text):
    """The same words, with other spaces and line endings, and blank lines."""
    space, ending = source.choice([" ", "\t", "  "]), source.choice(["\n", "\r\n", "\r", " \n\n"])
    return text.replace(" ", space).replace("\n", ending)


def damaged(source, text):
    words = re.split(r"( |\n)", text)
    strays = [
        "",
        "0",
        "1",
        "3",
        "-1",
        "-",
        "1.5",
        "1e3",
        "²",
        "٣",
        "x",
        "%",
        "#",
        "\n",
        "\0",
        "9" * 30,
    ]
    words[source.integers(len(words))] = str(source.choice(strays))
    return "".join(words)[: None if source.random() < 0.8 else source.integers(len(text))]


@pytest.mark.filterwarnings("ignore:.*checks")
def test_a_random_alist_is_read_rightly_or_refused(saved):
    """Each one is listed twice, so no single fault can give another matrix."""
    source = np.random.default_rng(0)
    for _ in range(100):
        matrix = source.integers(2, size=(source.integers(1, 5), source.integers(5, 9)))
        matrix[0, 0] = 1
        found = ta.graphs.read_alist(saved(respaced(source, alist_of(matrix))))
        assert np.array_equal(found.toarray(), matrix)
        for text in damaged(source, alist_of(matrix)), alist_of(matrix.T):
            assert is_refused(ta.graphs.read_alist, file := saved(text)) or np.array_equal(
                ta.graphs.read_alist(file).toarray(), matrix
            )


def test_a_random_formula_is_read_rightly_and_a_damaged_one_never_crashes(saved):
    source, bits = np.random.default_rng(0), np.array(list(itertools.product(range(2), repeat=4)))
    refusals = 0
    for _ in range(100):
        sizes = source.integers(1, 5, size=source.integers(1, 6))
        clauses = [source.choice([-4, -3, -2, -1, 1, 2, 3, 4], size) for size in sizes]
        body = source.choice([" 0\n", " 0 ", "\n0\nc more\n"]).join(
            " ".join(map(str, c)) for c in clauses
        )
        text = f"p cnf 4 {len(clauses)}\n{body}" + source.choice(
            ["", " 0\n", " 0\n0\n", " 0\n%\n0\n"]
        )
        broken = sum((bits[:, abs(clause) - 1] == (clause < 0)).all(1) for clause in clauses)
        graph = ta.graphs.read_dimacs(saved(respaced(source, text)))
        assert graph.violations(bits).tolist() == broken.tolist()
        refusals += is_refused(ta.graphs.read_dimacs, saved(damaged(source, text)))
    assert refusals > 50


@pytest.mark.filterwarnings("ignore:.*joined to itself")
def test_a_damaged_graph_never_crashes(saved):
    source, text = np.random.default_rng(0), "p edge 4 3\nn 1 2\ne 1 2\ne 2 3\ne 4 3\n"
    read = functools.partial(ta.graphs.read_dimacs, colours=3)
    assert sum(is_refused(read, saved(damaged(source, text))) for _ in range(100)) > 50


def is_refused(read, file):
    """Any error but one that names the file is raised."""
    try:
        read(file)
    except ValueError as error:
        if str(error).startswith(str(file)):
            return True
        raise
    return False


def test_satisfy_prints_a_solution_or_unknown(saved):
    found = run("satisfy", saved("p cnf 2 2\n-1 0\n1 2 0\n"))
    assert (found.exit_code, found.stdout) == (0, "s SATISFIABLE\nv -1 2 0\n")
    triangle = saved("p edge 3 3\ne 1 2\ne 2 3\ne 3 1\n")
    lines = run("satisfy", triangle, "--colours", 3).stdout.splitlines()
    assert sorted(line[-1] for line in lines[1:]) == ["1", "2", "3"]
    failed = run("satisfy", triangle, "--colours", 2, "--max-steps", 20)
    assert (failed.exit_code, failed.stdout.splitlines()[-1]) == (1, "s UNKNOWN")
    assert "unsat" not in failed.stdout.lower()


def test_decode_draws_the_rates_of_a_repetition_code(saved, tmp_path):
    """Its energy for each bit of the message is that of an uncoded bit, and so is its error."""
    file = saved(REPETITION)
    words = ["decode", file, "--ebn0", "0,20", "--max-frames", 4000, "--out", tmp_path / "out"]
    run(*words)
    table = pd.read_csv(tmp_path / "out/error_rates.csv")
    assert table.ebn0.tolist() == [0, 20]
    assert table.bit_errors.tolist() == pytest.approx([0.07865, 0], abs=3 * (0.08 / 4000) ** 0.5)
    assert (tmp_path / "out/error_rates.png").stat().st_size
    with pytest.raises(ValueError, match="never overwritten"):
        run(*words)


def test_decode_keeps_out_of_a_folder_that_another_run_has_claimed(saved, tmp_path):
    with claimed_folder(tmp_path / "out", "", lambda _: "") as folder:
        with pytest.raises(ValueError, match="in use"):
            run("decode", saved(REPETITION), "--out", folder)
        assert not list(folder.glob("error_rates.*"))


def test_a_punctured_bit_is_not_sent_and_costs_no_energy(saved, tmp_path):
    """The message is in the punctured bit, and its copy is sent as an uncoded bit would be."""
    words = ["--punctured", 1, "--ebn0", 0, "--max-frames", 4000, "--out", tmp_path]
    assert "rate 1," in run("decode", saved(REPETITION), *words).stdout
    (row,) = pd.read_csv(tmp_path / "error_rates.csv").itertuples()
    assert row.noise == 0.5
    assert row.bit_errors == pytest.approx(
        scipy.stats.norm.sf(2**0.5), abs=3 * (0.08 / 4000) ** 0.5
    )


@pytest.mark.parametrize(
    ("option", "value", "words"),
    [
        *(("--punctured", bits, "bits from 1 to 2") for bits in ("0", "3", "2-1", "one", "1,")),
        ("--punctured", "1-2", "too few"),
        ("--ebn0", "-9000", "up to 1000"),
    ],
)
def test_decode_names_a_bad_option(saved, option, value, words):
    with pytest.raises(ValueError, match=words):
        run("decode", saved(REPETITION), option, value)


def test_a_curve_with_its_theory_and_its_baseline(tmp_path):
    words = ["--noises", "0.05,0.6", "--n", 2000, "--seeds", 1, "--out", tmp_path]
    assert "BP converged" in run("curve", "sparse-block-model", "--degree", 3, *words).stdout
    table = pd.read_csv(tmp_path / "results.csv").set_index(["method", "noise"]).misclassification
    for method in "amp", "bethe_hessian":
        assert table[method].tolist() == pytest.approx(table["bayes"].tolist(), abs=0.05)


@pytest.mark.parametrize("name", PRESETS)
def test_every_preset_has_a_range_that_it_can_sample(name):
    family = GraphFamily(GraphFamily.build(name, None, None, {}))
    teacher, _ = family.model.sample(600, family.usual_end(), seed=0)
    assert len(teacher) == 600


def test_thresholds_of_a_named_code():
    assert "0.383447  BP" in run("thresholds", "ldpc", "--degree", 4, "--k", 8).stdout
    with pytest.raises(ValueError, match="xorsat takes no --degree"):
        run("thresholds", "xorsat", "--degree", 4)

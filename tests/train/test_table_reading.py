"""From a file to the X and y that `torchamp fit` is given. Nothing is fitted here."""

import csv
import gzip
import io
import re
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.io
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import datasets

from train._tables import limits
from train._tables.summary_rows import refuse_unlabelled_summary
from train._tables.training_set import training_set
from train._tables.user_files import read_table
from train._tables.user_table import UserTable

SOURCE = np.random.default_rng(0)
EXACT = SOURCE.normal([1, 5, 0], [1, 3, 2], (40, 3))
VALUES = EXACT.round(3)
TABLE = pd.DataFrame(VALUES, columns=["a", "b", "y"])
KINDS = ["cat", "dog", "cat", "emu"] * 10


@pytest.fixture
def read(tmp_path):
    def training_set_of(content, target="y", header=None, encoding=None, **options):
        if isinstance(content, pd.DataFrame):
            content = content.to_csv(index=False)
        raw = content.encode() if isinstance(content, str) else content
        (path := tmp_path / "table.csv").write_bytes(raw)
        table = read_table(path, [target], header=header, encoding=encoding)
        columns = [name for name in table.cells.columns if name != table.find(target)]
        options = {"task": "auto", "categorical": [], "missing": "refuse"} | options
        return training_set(table, columns, target, **options)

    return training_set_of


def is_the_table(found):
    return np.array_equal(np.c_[found.X, found.y], VALUES)


@pytest.mark.parametrize(
    "encoding",
    ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252", "latin-1"],
)
def test_short_files_in_each_encoding(read, encoding):
    names = ["x", "é", "Größe", "°C", "m²", "año", "½", "€", "l\u2019œuf", "Δt", "温度"]
    for name in (
        name for name in names if name.encode(encoding, "ignore").decode(encoding) == name
    ):
        assert list(read(f"{name},y\n1,2\n3,4\n".encode(encoding)).codings) == [name]


def test_a_late_accent_and_an_encoding_that_is_given(read):
    late = f"a,note,y\n1,{'x' * 300_000},2\n3,é,4\n".encode("cp1252")
    assert "é" in read(late, categorical=["note"]).codings["note"].categories
    russian = "вес,y\n1,2\n3,4\n".encode("cp1251")
    assert list(read(russian, encoding="cp1251").codings) == ["вес"]
    with pytest.raises(ValueError, match="not text in utf-8"):
        read(russian, encoding="utf-8")


@pytest.mark.parametrize(
    ("table", "target"),
    [
        (TABLE, "y"),
        (TABLE, str(VALUES[0, 2])),
        (TABLE, str(VALUES[17, 2])),
        (TABLE, str(VALUES[-1, 2])),
        (TABLE.assign(kind=KINDS), "cat"),
        (TABLE.assign(kind=KINDS), "emu"),
        (TABLE.assign(kind=["rare", *KINDS[1:]]), "rare"),
        (TABLE.assign(name=[f"P{i}" for i in range(40)]), str(VALUES[0, 2])),
        (TABLE.assign(a=["?", *VALUES[1:, 0]]), str(VALUES[0, 2])),
        (TABLE - VALUES[0], "0.0"),
        (pd.DataFrame({"a": KINDS, "b": ["x", "y"] * 20, "c": ["p"] * 40}), "p"),
    ],
)
def test_a_sample_is_not_taken_for_the_header(read, table, target):
    with pytest.raises(ValueError, match=r"no header.*--no-header"):
        read(table.to_csv(index=False, header=False), target)


@pytest.mark.parametrize("names", ["0,1,2", "2019,2020,2021", "400.5,402.1,y"])
def test_numbers_may_be_names(read, names):
    assert is_the_table(read(TABLE.set_axis(names.split(","), axis=1), names.split(",")[-1]))


def test_options_say_whether_there_is_a_header(read):
    rows = TABLE.to_csv(index=False, header=False)
    assert is_the_table(read(rows, "3", header=False))
    assert is_the_table(read("0.5,4.25,1.5\n" + rows, "1.5", header=True))
    with pytest.raises(ValueError, match="row 1: there are samples above the header"):
        read(rows + "a,b,y\n" + rows)


@pytest.mark.parametrize("delimiter", ",\t")
@pytest.mark.parametrize("column", [0, 2, 3])
@pytest.mark.parametrize(
    "notes", [{9: '"', 30: '"'}, {9: '"', 10: '"'}, {9: '"big', 12: '5" nail'}, {39: '"'}]
)
def test_stray_quotes_are_refused_where_they_start(read, delimiter, column, notes):
    rows = [list(TABLE), *VALUES.astype(str).tolist()]
    for i, row in enumerate(rows):
        row.insert(column, notes.get(i - 1, "ok"))
    with pytest.raises(ValueError, match=f"row {min(notes) + 2}, column {column + 1}: a stray quo"):
        read("\n".join(map(delimiter.join, rows)))


def test_ditto_marks_side_by_side(read):
    with pytest.raises(ValueError, match="row 3, column 1: a stray quote"):
        read('p,q,x,y\na,b,1,2\n",",3,4\nc,d,5,7\n')


@pytest.mark.parametrize(
    "note",
    ['5" nail', "one, two, three\nfour, five, six\nseven, eight, nine", "x, " * 70_000],
    ids=["inches", "lines", "long"],
)
def test_a_cell_may_hold_any_text(read, note):
    table = TABLE.copy()
    table.insert(1, "note", [f"{note}{i}" if i == 3 else f"n{i}" for i in range(40)])
    assert is_the_table(read(table))


def with_row(cells, at=40):
    return pd.DataFrame(np.insert(VALUES, at, cells, axis=0), columns=TABLE.columns)


@pytest.mark.parametrize(
    ("table", "expected"),
    [
        (with_row(VALUES.sum(0)), "row 42: it holds the sums"),
        (with_row(EXACT.sum(0).round(3)), "row 42: it holds the sums"),
        (with_row(VALUES.sum(0).round()), "row 42: it holds the sums"),
        (with_row([np.nan, *VALUES.sum(0)[1:]]), "row 42: it holds the sums"),
        (with_row(VALUES.sum(0)).assign(id=range(41)), "row 42: it holds the sums"),
        (with_row(VALUES.sum(0)).assign(y=["p", "q"] * 20 + [""]), "row 42: it holds the sums"),
        (with_row(VALUES.mean(0)), "row 42: it holds the means"),
        (with_row(VALUES.mean(0).round(2)), "row 42: it holds the means"),
        (with_row([VALUES.mean(0), VALUES.std(0)]), "row 42: it holds the means"),
        (with_row(VALUES.sum(0), at=0), "row 2: it holds the sums of the rows below"),
        (with_row(VALUES[:9].sum(0), at=9), "row 11: it holds the sums"),
        (with_row(0).assign(id=[*map("P{}".format, range(40)), "Median"]), "marks a summary"),
    ],
)
def test_a_summary_is_not_a_sample(read, table, expected):
    with pytest.raises(ValueError, match=expected):
        read(table, missing="fill")


def test_samples_are_seldom_taken_for_summaries():
    """The rule allows a chance of about 2e-3 a table, so 0.4 of these; 4 would be 1e-3 likely."""
    source, refused = np.random.default_rng(1), 0
    for draw in lambda s: source.integers(0, 3, s), lambda s: source.normal(size=s).round(1):
        for _ in range(100):
            values = draw((source.integers(5, 60), source.integers(2, 6))).astype(float)
            try:
                refuse_unlabelled_summary(UserTable(Path(), pd.DataFrame(values)), values)
            except ValueError:
                refused += 1
    assert refused < 4


@pytest.mark.parametrize("load", [datasets.load_iris, datasets.load_wine, datasets.load_diabetes])
def test_real_tables_are_read_whole(read, load):
    frame = load(as_frame=True).frame
    assert np.array_equal(read(frame, "target").X, frame.iloc[:, :-1])
    with pytest.raises(ValueError, match="no header"):
        read(frame.to_csv(index=False, header=False), str(frame.target[0]))


@pytest.mark.parametrize("labels", [["None", "Severe"], ["+", "-"], ["EU", "NA"], ["1", "more"]])
def test_labels_that_look_like_something_else(read, labels):
    found = read(TABLE.assign(y=labels * 20))
    assert (found.labels, found.y.tolist()) == (labels, [-1, 1] * 20)


def test_categories_match_pandas_whatever_their_spelling(read):
    found = read(TABLE.assign(kind=["CAT ", *KINDS[1:]], same="x", empty=""))
    assert np.array_equal(found.X[:, 2:], pd.get_dummies(KINDS, drop_first=True))
    assert "In 'kind', read 'CAT' as 'cat'." in found.notes
    assert [note[:15] for note in found.notes if "Left" in note] == [
        "Left out 'empty",
        "Left out 'same'",
    ]
    genes = read(TABLE.assign(gene=["AA", "Aa", "aa", "AA"] * 10)).codings["gene"]
    assert genes.indices(["aa", "Aa", "AA"]).tolist() == [2, 1, 0]


def test_codes_and_missing_categories(read):
    table = TABLE.assign(zip=[75.0, 13, 75, np.nan] * 10)
    found = read(table, categorical=["zip"], missing="fill")
    assert found.codings["zip"].categories == ["75.0", "", "13.0"]
    assert found.codings["zip"].indices(["13", "", "14"]).tolist() == [2, 1, -1]
    assert "Filled 10 missing cells of 'zip' with a new category." in found.notes


@pytest.mark.parametrize("missing", ["refuse", "drop", "fill"])
@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ([*VALUES[:5, 0], "1.2.3", *VALUES[6:, 0]], "row 7, column 'a': '1.2.3' is not a number"),
        ([0, 1] * 19 + [1, "O"], "row 41, column 'a': 'O' is not a number"),
        ([*VALUES[:9, 0], *["n.d."] * 31], "row 11, column 'a': 'n.d.' is not a number"),
        ([f"{i} kg" for i in range(40)], "row 2, column 'a': '0 kg' is not a number"),
        ([*range(39), "5%"], "row 41, column 'a': '5%' is not a number"),
        ([*range(39), "\x1b[2J" + "x" * 999], f"'\\x1b[2J{'x' * 56}...' is not a number"),
    ],
    ids=range(6),
)
def test_a_typo_does_not_turn_numbers_into_categories(read, cells, expected, missing):
    with pytest.raises(ValueError, match=re.escape(expected)):
        read(TABLE.assign(a=cells), missing=missing)


def test_money_and_percentages(read):
    table = TABLE.assign(a=[f"${1000 * v:,.2f}" for v in TABLE.a], b=TABLE.b.map("{:.1%}".format))
    assert VALUES[:, :2] * [1000, 1] == pytest.approx(read(table).X)


def test_past_the_limits_a_table_is_refused(read, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "TEXT_BYTES", 2000)
    monkeypatch.setattr(limits, "ARRAY_BYTES", 2000)
    monkeypatch.setattr(limits, "CELLS", 200)
    long = b"x,y\n" + b"1,2\n" * 500
    for content in long, gzip.compress(long), long[:1000]:
        with pytest.raises(ValueError, match="too large"):
            read(content)
    with pytest.raises(ValueError, match="1,640 cells"):
        read(TABLE.assign(id=range(40)), categorical=["id"])
    np.savez_compressed(tmp_path / "a.npz", X=np.zeros((50, 50)), y=np.zeros(50))
    scipy.io.savemat(tmp_path / "a.mat", {"X": scipy.sparse.csc_array((50, 50)), "y": np.ones(50)})
    for name in "a.npz", "a.mat":
        with pytest.raises(ValueError, match="too large"):
            read_table(tmp_path / name, ["y"])


def read_text(text, target, header=None):
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "table.csv")).write_bytes(text.encode())
        return read_table(path, [target], header=header)


NOTES = st.text("aé中 ,;|\t#'\"\n", max_size=6).map("n{}x".format)


@given(
    st.lists(st.tuples(NOTES, st.floats(-1e9, 1e9), st.integers()), min_size=1, max_size=6),
    st.sampled_from("\t;,| "),
    st.sampled_from(["", "A study of y, by us\n\n"]),
)
def test_any_cells_that_csv_wrote_come_back(rows, separator, title):
    csv.writer(text := io.StringIO(), delimiter=separator).writerows([("a b", "y", "c"), *rows])
    cells = read_text(title + text.getvalue(), "y").cells
    assert cells.to_numpy().tolist() == [list(map(str, row)) for row in rows]


PIECES = [*'yyx0123\n\n\n\n,,,;\t| "#%.-$²', "1e999", "NA", "Total", "x,y\n", "1,2\n", "9" * 400]


@settings(max_examples=200)
@given(
    st.lists(st.sampled_from(PIECES), max_size=30).map("".join),
    st.none() | st.booleans(),
    st.sampled_from(["refuse", "drop", "fill"]),
)
def test_any_text_gives_finite_numbers_or_a_message(text, header, missing):
    try:
        table = read_text(text, name := "1" if header is False else "y", header)
        columns = [column for column in table.cells if column != table.find(name)]
        found = training_set(table, columns, name, task="auto", categorical=[], missing=missing)
    except ValueError as error:
        is_right = "table.csv" in str(error)
    else:
        is_right = np.isfinite(np.c_[found.X, found.y]).all()
    assert is_right

"""`torchamp fit` and `torchamp predict`, on tables as people save them."""

import dataclasses
import gzip
import io
import json
import pickle
import re
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.io
import scipy.sparse

from torchamp.estimators import AMPClassifier, AMPRegressor
from train._tables import commands, model_file
from train._tables.user_files import read_table

SOURCE = np.random.default_rng(0)
TABLE = pd.DataFrame(
    {"Größe": SOURCE.normal(0, 3, 30).round(2), "net income": SOURCE.normal(4e3, 2e3, 30).round(1)}
)
TABLE["y"] = (TABLE.to_numpy() @ [2, 1e-3] + SOURCE.normal(size=30)).round(2)
CLEAN, X = TABLE.to_csv(index=False, lineterminator="\n"), TABLE.iloc[:, :2].to_numpy()
GERMAN = CLEAN.replace(",", ";").replace(".", ",")
VARIANTS = {
    "semicolons and decimal commas": GERMAN.encode(),
    "thousands": re.sub(r"(\d)(\d{3},)", r"\1.\2", GERMAN).encode(),
    "quoted decimal commas": TABLE.to_csv(index=False, decimal=",").encode(),
    "tabs": CLEAN.replace(",", "\t").encode(),
    "spaces": TABLE.to_csv(index=False, sep=" ").encode(),
    "padded": CLEAN.replace(",", " , ").encode(),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "UTF-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "UTF-16 unmarked": CLEAN.encode("utf-16-be"),
    "Windows": GERMAN.replace("\n", "\r\n").encode("cp1252"),
    "old Mac lines": CLEAN.replace("\n", "\r").encode(),
    "empty rows": ("\n" + CLEAN.replace("\n", "\n,,\n\n")).encode(),
    "empty columns": "".join(f",{line},,\n" for line in CLEAN.splitlines()).encode(),
    "titles": f"sep=;\nSurvey, by y and income;;\nTarget;y\n\n{GERMAN}".encode(),
    "letter case": CLEAN.upper().replace("NET ", "NET_").encode(),
    "reordered": TABLE.iloc[:, ::-1].to_csv(index=False).encode(),
    "pandas index": TABLE.to_csv().encode(),
    "numpy header": f"# {CLEAN}# the end\n".encode(),
    "minus signs": CLEAN.replace("-", "\u2212").encode(),
    "DOS end of file": f"{CLEAN}\x1a".encode("cp1252"),
    "gzip": gzip.compress(CLEAN.encode()),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, variant):
    (path := tmp_path / "table.csv").write_bytes(VARIANTS[variant])
    for wanted in ["y"], list(TABLE)[:2]:
        table = read_table(path, wanted)
        assert table.cells.shape == TABLE.shape
        assert (table.numbers([table.find(name) for name in TABLE]) == TABLE.to_numpy()).all()


def predictions(torchamp, *arguments):
    code, printed = torchamp("predict", *arguments)
    assert code == 0, printed
    return pd.read_csv(io.StringIO(printed))


def test_regression_is_that_of_the_estimator_from_any_kind_of_file(torchamp):
    Path("train.csv").write_bytes(VARIANTS["Windows"])
    Path("new.csv").write_bytes(VARIANTS["reordered"])
    np.savez("train.npz", X=X, y=TABLE.y, seed=3)
    scipy.io.savemat("train.mat", {"X": scipy.sparse.csc_array(X), "Y": TABLE.y.to_numpy()})
    expected = np.transpose(AMPRegressor().fit(X, TABLE.y).predict(X, return_std=True))
    for old, new in (
        ("train.csv", "new.csv"),
        ("train.npz", "train.mat"),
        ("train.mat", "train.npz"),
    ):
        assert torchamp("fit", old, "--target y --out models/mine")[0] == 0
        assert predictions(torchamp, "models/mine", new).to_numpy() == pytest.approx(expected)


def test_any_two_labels_and_text_that_stays_text(torchamp):
    labels = np.where(TABLE.y > 4, "=HIGH()", "low")
    table = TABLE.assign(y=[*labels[:-1], labels[-1].swapcase()], id=["@a", "-7", "+b"] * 10)
    table.to_csv("train.csv", index=False)
    assert torchamp("fit train.csv --target Y --ignore id --out mine")[0] == 0
    found = predictions(torchamp, "mine train.csv --keep id")
    assert found.id[:3].tolist() == ["'@a", "-7", "'+b"]
    assert set(found.prediction) == {"'=HIGH()", "low"}
    expected = AMPClassifier().fit(X, labels).predict_proba(X)
    assert found[["probability_=HIGH()", "probability_low"]].to_numpy() == pytest.approx(expected)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("x,y\n1,2\n\n,3\n", "row 4, column 'x': the value is missing"),
        ("x,y\n1,2\n2,N/A\n", "row 3, column 'y': the value is missing"),
        ("x,y\n1,2\n2\n", "row 3, column 'y': the value is missing"),
        ("title\nx,y\n1,2\n12 kg,3\n", "row 4, column 'x': '12 kg' is not a number"),
        ("x,y\n1,2\n2,3\n3,4o\n", "row 4, column 'y': '4o' is not a number"),
        ("x,y\n1,2\n1e999,3\n", "row 3, column 'x': inf is too large"),
        ("x;y\n1;2\n1.234;3\n", "row 3, column 'x': '1.234' could have decimals or thousands"),
        ('x,y\n"1,234",2\n1,3\n', "row 2, column 'x': '1,234' could have"),
        ("x;y\n1,5;2,5\n2.5;3\n", "row 3, column 'x': '2.5' does not use the decimal mark"),
        ("x,y\n1,2\n1,5,3\n2,4\n", "row 3, column 3: '3' has no name"),
        ("x,x,y\n1,2,3\n", "two columns are named 'x'"),
        ("id,x,y\na,1,2\nb,2,4\nTotal,3,6\n", "row 4, column 'id': 'Total' marks a summary"),
        ("x,y\n1,a\n2,a\n3,a\n", "needs 2 to 256 labels"),
        ("1,2\n3,4\n", "there is no header"),
        ("x,why\n1,2\n", "no column 'y'. Its columns are x, why"),
        ('x,y\n1,"2\n3,4\n', "stray quote"),
        ("x,y\n", "no rows"),
        ("x,y\n1,2\n", "needs two rows"),
        ("\n", "is empty"),
        ("\x01\x02ab\0\0\0", "is not text"),
    ],
)
def test_a_bad_table_gets_its_row_and_column(torchamp, text, expected):
    Path("bad.csv").write_text(text)
    code, printed = torchamp("fit bad.csv --target y --out mine")
    assert (code, Path("mine").exists()) == (2, False)
    assert expected in printed


@pytest.mark.parametrize(("mark", "value"), [(".", 1.234), (",", 1234)])
def test_an_option_settles_an_ambiguous_number(tmp_path, mark, value):
    (path := tmp_path / "table.csv").write_text("x;y\n1.234;3\n")
    assert read_table(path, ["y"], decimal=mark).numbers(["x"]).item() == value


@pytest.mark.parametrize(
    ("arrays", "expected"),
    [
        ({"X": X.T, "y": X[:, 0]}, "Transpose it"),
        ({"X": np.where(X[4, 1] == X, np.nan, X), "y": X[:, 0]}, "row 5, column 'X[2]'"),
        ({"X": 1j * X, "y": X[:, 0]}, "complex"),
        ({"X": X.astype(object), "y": X[:, 0]}, "never loaded"),
        ({"X": X, "y": X}, "must be a vector"),
        ({"X": X}, "no array 'y'"),
    ],
)
def test_bad_arrays(torchamp, arrays, expected):
    np.savez("bad.npz", **arrays)
    code, printed = torchamp("fit bad.npz --target y --out mine")
    assert (code, expected in printed) == (2, True)


def test_the_users_own_files_are_never_replaced(torchamp):
    Path("train.csv").write_bytes(CLEAN.encode())
    assert "left alone" in torchamp("fit train.csv --target y --out train.csv")[1]
    assert Path("train.csv").read_bytes() == CLEAN.encode()


def test_an_earlier_model_is_kept_and_a_simultaneous_fit_refused(torchamp):
    Path("train.csv").write_bytes(CLEAN.encode())
    for target in "y", "Größe", "net_income":
        assert torchamp("fit train.csv --out a.model --target", target)[0] == 0
    with model_file.claimed(Path("a.model")):
        assert "in use by a fit" in torchamp("fit train.csv --target y --out a.model")[1]
    targets = {path.name: model_file.load(path).target for path in Path().glob("*a.*")}
    assert targets == {"a.1.model": "y", "a.2.model": "Größe", "a.model": "net income"}


def write_version_1(path, **changes):
    """Spelled out, since every later release must open it."""
    posterior = {"intercept": 1.0, "centre_variance": 0.5, "noise": 0.25, "density": 1.0}
    header = {
        "format": "torchamp fitted model",
        "format_version": 1,
        "features": ["a", "b"],
        "target": "y",
        "labels": None,
        "posterior": posterior | {"method": "VAMP", "steps": 3, "status": "CONVERGED"},
    }
    arrays = {"weights": [2.0, -1], "deviations": [1.0, 1], "centre": [1.0, 0], "spread": [1.0, 1]}
    np.savez(path, header=json.dumps(header | changes), known=[[0.5, 0.5]], **arrays)


def test_format_version_1_opens_and_other_files_are_refused(torchamp):
    Path("new.csv").write_text("b,a\n1,3\n")
    write_version_1("one.npz")
    assert predictions(torchamp, "one.npz new.csv").loc[0].tolist() == pytest.approx([6, 3.5**0.5])

    class Payload:
        def __reduce__(self):
            return Path.touch, (Path("ran"),)

    write_version_1("later.npz", format_version=4)
    write_version_1("short.npz", features=["a"])
    Path("cut").write_bytes(Path("one.npz").read_bytes()[:-40])
    Path("pickled").write_bytes(pickle.dumps(Payload()))
    np.savez("inside.npz", header=np.array([Payload()]))
    causes = {"later.npz": "Upgrade", "short.npz": "damaged"}
    for name in *causes, "cut", "pickled", "inside.npz":
        assert causes.get(name, "not a model") in torchamp("predict", name, "new.csv")[1]
    assert not Path("ran").exists()
    Path("gap.csv").write_text("b,a\n,3\n")
    assert "Fit it again" in torchamp("predict one.npz gap.csv --missing fill")[1]


def test_any_field_of_the_posterior_is_stored_or_takes_its_default(torchamp, monkeypatch):
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Later(model_file.LinearPosterior):
        inclusion: np.ndarray | None = None
        notes: tuple[str, ...] = ()

    write_version_1("one.npz")
    monkeypatch.setattr(model_file, "LinearPosterior", Later)
    old = model_file.load(Path("one.npz")).posterior
    assert (old.inclusion, old.notes) == (None, ())
    new = dataclasses.replace(
        old, inclusion=np.array([0.875, 0.125]), notes=("Ridge did better.",), steps=np.int64(3)
    )
    monkeypatch.setattr(model_file, "regress", lambda *_, **__: new)
    Path("train.csv").write_bytes(CLEAN.encode())
    printed = torchamp("fit train.csv --target y --out mine")[1]
    assert re.search(r"Ridge did better.*inclusion\nGröße +2 +1 +0.875", printed, re.DOTALL)
    found = model_file.load(Path("mine")).posterior
    assert (found.inclusion.tolist(), found.notes) == ([0.875, 0.125], new.notes)
    assert json.loads(str(np.load("mine")["header"]))["format_version"] == 3


TOWNS = np.array(["Oslo"] * 15 + ["None"] * 9 + ["Köln"] * 6)
INDICATORS = np.c_[TOWNS == "None", TOWNS == "Köln"]
MIXED = TABLE.assign(town=TOWNS, y=(TABLE.y + INDICATORS @ [5, -8]).round(2))


def test_categories_are_indicators_and_a_new_one_is_their_average(torchamp):
    MIXED.assign(id=[f"P{i}" for i in range(30)]).to_csv("train.csv", index=False)
    printed = torchamp("fit train.csv --target y --out mine")[1]
    assert "Left out 'id'" in printed
    assert "Encoded 'town' as 3 categories, against 'Oslo'" in printed
    estimator = AMPRegressor().fit(np.c_[X, INDICATORS], MIXED.y)
    expected = np.transpose(estimator.predict(np.c_[X, INDICATORS], return_std=True))
    MIXED.assign(town=np.char.upper(TOWNS)).to_csv("new.csv", index=False)
    assert predictions(torchamp, "mine new.csv").to_numpy() == pytest.approx(expected)

    MIXED[:1].assign(town="Rome").to_csv("new.csv", index=False)
    printed = torchamp("predict mine new.csv")[1].splitlines()
    assert "row 2, column 'town': 'Rome' was not in the training set" in printed[2]
    # The moments of the mixture over the training set's towns. The weights' own variances, which
    # are under 1 / 6 here, enter the two differently.
    means, deviations = estimator.predict(np.c_[X[[0] * 30], INDICATORS], return_std=True)
    mean, deviation = map(float, printed[1].split(","))
    assert mean == pytest.approx(means.mean())
    assert deviation**2 == pytest.approx(means.var() + np.mean(deviations**2), abs=1 / 6)


def test_missing_cells_are_dropped_or_filled_on_request(torchamp):
    gappy = TABLE.copy()
    gappy.iloc[[3, 7], 0] = gappy.iloc[9, 2] = np.nan
    gappy.to_csv("train.csv", index=False, na_rep="NA")

    printed = torchamp("fit train.csv --target y --out mine --missing drop")[1]
    assert "Dropped 3 rows (5, 9, 11) for missing cells: 2 in 'Größe', 1 in 'y'." in printed
    whole = gappy.dropna().to_numpy()
    expected = AMPRegressor().fit(whole[:, :2], whole[:, 2]).predict(X)
    expected[[3, 7]] = np.nan
    printed = torchamp("predict mine train.csv")[1]
    assert "empty for 2 rows" in printed
    found = pd.read_csv(io.StringIO(printed), nrows=30)
    assert found.prediction.to_numpy() == pytest.approx(expected, nan_ok=True)
    assert "row 5, column 'Größe'" in torchamp("predict mine train.csv --missing refuse")[1]

    printed = torchamp("fit train.csv --target y --out mine --missing fill")[1]
    assert "Dropped 1 row (11)" in printed
    assert "Filled 2 missing cells of 'Größe' from the other columns" in printed


def test_format_version_2_fills_in_the_mean_and_adds_its_spread(torchamp):
    Path("gap.csv").write_text("b,a\n,3\n")
    codings = [{"means": [1.0], "variance": 1.0}, {"means": [1.0], "variance": 4.0}]
    write_version_1("two.npz", format_version=2, codings=codings, missing="fill")
    found = pd.read_csv(io.StringIO(torchamp("predict two.npz gap.csv")[1]), nrows=1)
    assert found.loc[0].tolist() == pytest.approx([6, (3.5 + 4 * (1 + 1)) ** 0.5])


@pytest.mark.parametrize(
    ("fitted", "new", "is_read"),
    [
        ("{}%", "45", True),
        ("{}%", "0.45", True),
        ("{}", "45%", True),
        ("0.{}", "45%", True),
        ("${}", "45", True),
        ("{}%", "45000", False),
        ("{}%", "$45", False),
        ("${}", "€45", False),
    ],
)
def test_a_sign_that_comes_or_goes_keeps_its_unit(torchamp, fitted, new, is_read):
    rows = [f"{fitted.format(x)},{2 * x + x % 3}\n" for x in range(10, 95, 5)]
    Path("old.csv").write_text("rate,y\n" + "".join(rows))
    assert torchamp("fit old.csv --target y --out mine --prior gaussian")[0] == 0
    Path("new.csv").write_text(f"rate\n{new}\n", "utf-8")
    code, printed = torchamp("predict mine new.csv")
    if not is_read:
        assert (code, "another unit" in printed) == (2, True)
    else:
        assert float(re.split("[,\n]", printed)[2]) == pytest.approx(91, abs=1)
        assert ("is read as" in printed) == ("%" in fitted + new)


def test_other_changes_of_unit_or_decimal_mark_are_noticed(torchamp):
    Path("train.csv").write_bytes(VARIANTS["thousands"])
    torchamp("fit train.csv --target y --out mine")
    Path("new.csv").write_text("Größe\tnet income\n1\t4.100\n", "utf-8")
    assert "decimals or thousands" in torchamp("predict mine new.csv")[1]
    Path("new.csv").write_text("Größe\tnet income\n1000\t4100\n", "utf-8")
    assert "'Größe' are far from those that were fitted" in torchamp("predict mine new.csv")[1]


def test_a_class_called_none_and_a_classifier_that_doubts_a_filled_cell(torchamp):
    table = TABLE.assign(y=np.where(TABLE.y > 4, "Severe", "None")).rename(
        columns={"Größe": "self"}
    )
    table.to_csv("train.csv", index=False)
    printed = torchamp("fit train.csv --target y --out mine --missing fill")[1]
    assert "Severe against None in 'y' on 30 rows and 2 features" in printed
    Path("new.csv").write_text(f"self,net income\n{X[:, 0].mean()},9000\n,9000\n")
    found = pd.read_csv(io.StringIO(torchamp("predict mine new.csv")[1]), nrows=2)
    known, filled = np.abs(found.probability_None - 0.5)
    assert 0 < filled < known


def test_without_a_header_columns_go_by_their_places(torchamp):
    table = TABLE[["Größe", "y", "net income"]]
    for name, part in {"train": table, "new": TABLE.iloc[:, :2], "few": TABLE.y}.items():
        part.to_csv(name, index=False, header=False)
    assert "on 30 rows" in torchamp("fit train --no-header --target 2 --out mine")[1]
    expected = AMPRegressor().fit(X, TABLE.y).predict(X)
    for name in "train", "new":
        assert predictions(torchamp, "mine", name).prediction.to_numpy() == pytest.approx(expected)
    assert "was fitted on 3" in torchamp("predict mine few")[1]


def test_names_outside_the_outputs_code_page(tmp_path, monkeypatch):
    table = TABLE.assign(id="Ω").rename(columns={"Größe": "Δt"})
    table.to_csv(file := tmp_path / "train.csv", index=False)
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True))
    commands.fit(file, "y", tmp_path / "Δ")
    assert b"\\u0394t" in sys.stdout.buffer.getvalue()
    commands.predict(tmp_path / "Δ", file, keep=["Δt", "id"])
    assert f"Δt,id,prediction,std\n{X[0, 0]},Ω,".encode() in sys.stdout.buffer.getvalue()

"""`--missing fill`, against the model that made the table."""

import io
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from train._tables import imputation, model_file

NOISE = 0.3


def correlated(rows, seed=0):
    """y depends on a alone. Given b, a has the mean 0.8 b and the deviation 0.6."""
    a, own, noise = np.random.default_rng(seed).normal(size=(3, rows))
    return pd.DataFrame({"a": a, "b": 0.8 * a + 0.6 * own, "y": 2 * a + NOISE * noise})


def fit(torchamp, table, options="--missing fill"):
    table.to_csv("train.csv", index=False)
    code, printed = torchamp("fit train.csv --target y --out mine --prior gaussian", options)
    assert code == 0, printed
    return model_file.load(Path("mine")).posterior


def predict(torchamp, table):
    table.to_csv("new.csv", index=False)
    printed = torchamp("predict mine new.csv --missing fill")[1]
    return pd.read_csv(io.StringIO(printed), nrows=len(table))


@pytest.mark.parametrize("is_missing", [lambda t: t.index % 3 == 0, lambda t: t.b > 0.3])
def test_filling_invents_no_feature_and_no_certainty(torchamp, is_missing):
    table = correlated(1000)
    whole = fit(torchamp, table)
    found = fit(torchamp, table.assign(a=table.a.mask(is_missing(table))))
    assert (np.abs(found.weights - [2, 0]) < 3 * found.deviations).all()
    assert (whole.deviations < found.deviations).all()
    assert (found.deviations < 2 * whole.deviations).all()
    assert found.noise**0.5 == pytest.approx(NOISE, rel=3 / 1000**0.5)


def test_nor_does_a_missing_category(torchamp):
    table = correlated(1000)
    table["y"] += 2 * ((table.a > 0) - table.a)
    table["a"] = np.where(table.index % 5 < 2, "", np.where(table.a > 0, "high", "low"))
    found = fit(torchamp, table)
    names = model_file.load(Path("mine")).codings[0].categories[1:]
    assert names[0] == ""
    expected = [2 if names[1] == "high" else -2, 0]
    assert (np.abs(found.weights[1:] - expected) < 3 * found.deviations[1:]).all()
    predicted = predict(torchamp, table.assign(a=""))
    misses = (predicted.prediction - table.y) / predicted["std"]
    assert misses.std() == pytest.approx(1, abs=3 / 2000**0.5)


@pytest.mark.slow
@pytest.mark.parametrize("classes", [2, 3])
def test_nor_does_a_classifier(torchamp, classes):
    table, weights = correlated(600), np.array([-1.5, 1.5, 0])[:classes]
    fields = np.outer(table.a, weights) + np.random.default_rng(1).gumbel(size=(600, classes))
    table["y"] = np.array(list("pqr"))[fields.argmax(1)]
    found = fit(torchamp, table.assign(a=table.a.mask(table.index % 3 == 0)))
    assert (np.abs(found.weights[..., 1]) < 3 * found.deviations[..., 1]).all()
    chances = predict(torchamp, pd.DataFrame({"a": [1.6, None], "b": 2})).probability_q
    assert 0.5 < chances[1] < chances[0]


def test_predict_fills_from_the_other_columns_even_if_the_fit_had_no_gaps(torchamp):
    fit(torchamp, correlated(2000), "")
    found = predict(torchamp, pd.DataFrame({"a": "NA", "b": [1, "NA"]}))
    deviations = np.hypot([2 * 0.6, 2], NOISE)
    assert found.prediction.tolist() == pytest.approx([2 * 0.8, 0], abs=3 * 2 / 2000**0.5)
    assert found["std"].tolist() == pytest.approx(deviations, rel=3 / 4000**0.5)


def test_draws_keep_their_noise_where_no_row_is_whole():
    source = np.random.default_rng(0)
    X = source.normal(size=(100, 15))
    y, gaps = 2 * X[:, :1] + NOISE * source.normal(size=(100, 1)), source.random(X.shape) < 0.35
    X[gaps] = 0
    _, draws = imputation.impute(X, gaps, y, np.arange(15), np.zeros(15, bool))
    for draw in draws:
        X[gaps] = draw
        assert NOISE / 3 < (np.linalg.lstsq(X, y)[1] / (100 - 15)) ** 0.5 < NOISE * 3


def test_a_wide_table_is_modelled_by_the_columns_nearest_to_the_target():
    source = np.random.default_rng(0)
    X, columns = source.normal(size=(60, 300)), [slice(j, j + 1) for j in range(300)]
    gaps = np.zeros(X.shape, bool)
    places = imputation.joint_features(X, gaps, X[:, [7]] + X[:, [200]], columns)
    assert {7, 200} <= set(places)
    assert len(places) == 60 // 4 - 1


def test_conditional_moments_match_the_schur_complement():
    source = np.random.default_rng(0)
    S, x, w = np.cov(source.normal(size=(4, 9))), *source.normal(size=(2, 4))
    joint = imputation.JointModel(
        places=np.arange(4), centre=np.zeros(4), scales=np.ones(4), correlation=S
    )
    X, posterior = x[None].copy(), SimpleNamespace(weights=w, deviations=np.zeros(4))
    doubt = joint.fill(X, np.array([[True, True, False, False]]), posterior)
    slopes = S[:2, 2:] @ np.linalg.inv(S[2:, 2:])
    assert X[0] == pytest.approx([*slopes @ x[2:], *x[2:]])
    assert doubt == pytest.approx([w[:2] @ (S[:2, :2] - slopes @ S[2:, :2]) @ w[:2]])

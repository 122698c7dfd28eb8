"""Filling a table, in its own units."""

import numpy as np
import pytest
import torch
from sklearn.utils.estimator_checks import parametrize_with_checks

import torchamp as ta
from torchamp.estimators import AMPCompletion


def ratings(seed, users=200, items=300):
    """A few users and items have most of them."""
    source = np.random.default_rng(seed)
    truth = 3.5 + 0.5 * source.normal(size=(users, 3)) @ source.normal(size=(3, items))
    chance = 0.08 * np.outer(source.lognormal(0, 0.8, users), source.lognormal(0, 1, items))
    return truth + 0.6 * source.normal(size=truth.shape), source.random(truth.shape) < chance


def alternating_least_squares(Y, seen, rank, penalty):
    centre = Y[seen].mean()
    known, weights = np.where(seen, Y - centre, 0), seen.astype(float)
    V = np.linalg.svd(known, full_matrices=False)[2][:rank].T

    def ridge(known, weights, other):
        grams = np.einsum("ij,ja,jb->iab", weights, other, other, optimize=True)
        return np.linalg.solve(grams + penalty * np.eye(rank), (known @ other)[..., None])[..., 0]

    for _ in range(20):
        U = ridge(known, weights, V)
        V = ridge(known.T, weights.T, U)
    return centre + U @ V.T


def test_it_matches_least_squares_that_is_tuned_on_the_held_out_ratings():
    Y, seen = ratings(0)
    imputer = AMPCompletion()
    filled = imputer.fit_transform(np.where(seen, Y, np.nan))
    rivals = [alternating_least_squares(Y, seen, r, p) for r in (2, 3, 5) for p in (0.5, 1, 2, 4)]
    ours, *theirs = (np.square(guess - Y)[~seen] for guess in (filled, *rivals))
    excess = ours - min(theirs, key=np.mean)
    assert excess.mean() < 3 * excess.std() / len(excess) ** 0.5
    assert np.array_equal(filled[seen], Y[seen])
    assert imputer.rank_ == 3
    assert imputer.noise_ == pytest.approx(0.36, rel=0.1)


@pytest.mark.parametrize(("unit", "zero"), [(1e-9, 0), (1e9, 1e12)])
def test_units_change_nothing(unit, zero):
    Y, seen = ratings(1, 60, 80)
    table = np.where(seen, Y, np.nan)
    other = AMPCompletion().fit_transform(zero + unit * table)
    assert (other - zero) / unit == pytest.approx(AMPCompletion().fit_transform(table), abs=1e-3)


def test_new_rows_are_filled_from_the_old_columns():
    source = np.random.default_rng(0)
    table = source.normal(size=(120, 2)) @ source.normal(size=(2, 10)) * np.logspace(-3, 3, 10)
    holes = np.where(source.random(table.shape) < 0.2, np.nan, table)
    filled = AMPCompletion().fit(holes[:100]).transform(holes[100:])
    assert (abs(filled - table[100:]) < 0.05 * table.std(0)).all()


@pytest.mark.parametrize("seed", range(3))
def test_quiet_columns_are_not_taken_for_other_units(seed):
    source = np.random.default_rng(seed)
    table = source.normal(size=(80, 2)) @ source.normal(size=(2, 60)) / 2
    noisy = table + 0.2 * source.normal(size=table.shape)
    imputer = AMPCompletion().fit(np.where(source.random(table.shape) < 0.3, noisy, np.nan))
    assert imputer.rank_ == 2
    assert imputer.noise_ == pytest.approx(0.04, rel=3 * (2 / 1000) ** 0.5)


def test_a_table_with_nothing_known_is_refused():
    with pytest.raises(ValueError, match="Every entry is NaN"):
        AMPCompletion().fit(np.full((4, 3), np.nan))


@parametrize_with_checks([AMPCompletion()])
def test_scikit_learns_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("unit", [0.03, 1.0, 300.0])
def test_bigamp_completes_a_matrix_in_any_units(unit):
    model = ta.Dictionary(ta.priors.Gaussian(), ta.channels.Linear(0.01), aspect=20, observed=0.5)
    teacher, data = model.sample(3, 27.0, 0, dtype=torch.float64)
    mine = ta.Dictionary(model.prior, ta.channels.Linear(0.01 * unit**2), aspect=20, observed=0.5)
    result = ta.solve(mine, ta.DictionaryData(unit * data.Y, 3, data.observed))
    assert (mine.product(result) / unit - model.product(teacher)).square().mean() < 0.005

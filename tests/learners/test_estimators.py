"""The scikit-learn estimators."""

import itertools

import numpy as np
import pytest
import scipy.sparse
import scipy.special
import scipy.stats
import torch
from sklearn import datasets, linear_model
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import KFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import torchamp as ta
from torchamp._glm import spectrum
from torchamp._tabular import fit_ep, regression
from torchamp._tabular.baselines import lasso
from torchamp._tabular.ep import PlainEP, first_state
from torchamp._tabular.ep_remedies import EP
from torchamp._tabular.supports import Chain
from torchamp._tabular.table import prepare
from torchamp.estimators import AMPClassifier, AMPRegressor
from torchamp.operators import Standardised

FORMS = {"dense": np.asarray, "sparse": scipy.sparse.csr_array}


@parametrize_with_checks([AMPRegressor()])
def test_scikit_learns_own_checks(estimator, check):
    check(estimator)


@pytest.mark.slow
@parametrize_with_checks([AMPClassifier()])
def test_scikit_learns_own_checks_of_a_classifier(estimator, check):
    check(estimator)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "name", ["breast_cancer", pytest.param("digits", marks=pytest.mark.slow), "diabetes"]
)
def test_defaults_match_cross_validated_linear_models(name):
    X, y = getattr(datasets, f"load_{name}")(return_X_y=True)
    ours, theirs = AMPRegressor(), linear_model.RidgeCV(np.logspace(-3, 3, 13))
    if name != "diabetes":
        y, ours, theirs = (
            y % 2,
            AMPClassifier(),
            linear_model.LogisticRegressionCV(cv=3, max_iter=2000),
        )
    folds = KFold(3, shuffle=True, random_state=0)
    scores = [
        cross_val_score(e, X, y, cv=folds).mean()
        for e in (ours, make_pipeline(StandardScaler(), theirs))
    ]
    assert scores[0] > scores[1] - 0.02


def table(m, n, density=0.2, seed=0):
    """Correlated features in unlike units, and a field with an intercept."""
    source = np.random.default_rng(seed)
    plain = source.normal(size=(m, n)) + source.normal(size=(m, 1))
    weights = source.normal(size=n) * (source.random(n) < density)
    units = np.logspace(-3, 3, n)
    return (plain + 50) * units, weights / units, plain @ weights + 2, source


def test_the_gaussian_prior_is_bayesian_ridge_regression():
    X, _, field, source = table(80, 8, density=1)
    y = field + source.normal(size=80)
    ours, scaler = AMPRegressor("gaussian", tol=1e-9).fit(X, y), StandardScaler().fit(X)
    Z, state = scaler.transform(X), ours._posterior
    prior_variance = state.spread[0] * scaler.var_[0]
    covariance = np.linalg.inv(Z.T @ Z / ours.noise_ + np.eye(8) / prior_variance)
    assert ours.coef_ * scaler.scale_ == pytest.approx(covariance @ Z.T @ y / ours.noise_, rel=1e-6)
    assert ours.coef_std_ * scaler.scale_ == pytest.approx(covariance.diagonal() ** 0.5, rel=1e-6)
    # Its own evidence counts the intercept as no degree of freedom, which is 1 in 80.
    assert ours.noise_ == pytest.approx(
        1 / linear_model.BayesianRidge().fit(Z, y).alpha_, rel=2 / 80
    )


@pytest.mark.parametrize(("m", "n"), [(300, 30), (150, 200)])
def test_the_stated_uncertainty_is_the_real_one(m, n):
    X, weights, field, source = table(m + 2000, n, density=0.1)
    y = field + 0.5 * source.normal(size=len(field))
    fitted = AMPRegressor().fit(X[:m], y[:m])
    mean, deviation = fitted.predict(X[m:], return_std=True)
    assert np.std((y[m:] - mean) / deviation) == pytest.approx(1, abs=3 / m**0.5)
    assert np.mean(abs(fitted.coef_ - weights) < 4 * fitted.coef_std_) > 0.97


def test_probabilities_are_calibrated_for_any_two_labels():
    X, _, field, source = table(6000, 20)
    truth = 1 / (1 + np.exp(-field))
    y = np.where(source.random(6000) < truth, 2.5, -0.5)
    fitted = AMPClassifier().fit(X[:1000], y[:1000])
    assert fitted.classes_.tolist() == [-0.5, 2.5]
    assert (
        np.abs(fitted.predict_proba(X[1000:])[:, 1] - truth[1000:]).mean() < (20 / 1000) ** 0.5 / 4
    )


@pytest.mark.parametrize("kind", ["independent", "correlated", "sparse"])
def test_a_large_table_gets_the_method_that_suits_it(kind, monkeypatch):
    monkeypatch.setattr(spectrum, "_MOST_WORK", 1e4)
    monkeypatch.setattr("torchamp._tabular.table._DENSE_UP_TO", 10_000)
    source = np.random.default_rng(0)
    X = source.normal(size=(300, 400)) + (kind == "correlated") * source.normal(size=(300, 1))
    if kind == "sparse":
        X = scipy.sparse.csr_array(X * (X > 0.5) * (np.arange(400) != 7))
    weights = np.r_[0, 3, -2, 1, np.zeros(396)]
    fitted = AMPRegressor().fit(X, X @ weights + 5 + 0.1 * source.normal(size=300))
    assert fitted.method_.startswith("VAMP" if kind == "correlated" else "GAMP")
    assert fitted.coef_ == pytest.approx(weights, abs=0.05)
    assert fitted.intercept_ == pytest.approx(5, abs=0.05)


@pytest.mark.parametrize(
    ("X", "y", "expected"),
    [
        ([[1, 5]] * 3, [1, 2, 6], [3, 3, 3]),
        ([[0], [1], [2]], [7, 7, 7], [7, 7, 7]),
        ([[t, t, 1e9 + t] for t in range(20)], np.arange(20), np.arange(20)),
    ],
    ids=["constant features", "constant labels", "copies, no noise"],
)
def test_degenerate_tables(X, y, expected):
    assert AMPRegressor(tol=1e-7).fit(X, y).predict(X) == pytest.approx(expected, abs=1e-4)


def test_a_fit_that_stops_short_says_so():
    X, y = datasets.load_diabetes(return_X_y=True)
    with pytest.warns(ConvergenceWarning, match="MAX_STEPS. Raise max_iter"):
        short = AMPRegressor(max_iter=2).fit(X, y)
    whole = AMPRegressor().fit(X, y)
    assert (short.status_, short.n_iter_) == (ta.Status.MAX_STEPS, 2)
    assert (whole.status_, whole.doubts_) == (ta.Status.CONVERGED, ())


def test_plain_ep_is_exact_for_one_weight():
    source = np.random.default_rng(0)
    X = source.normal(size=(30, 1))
    standard = prepare(X, 0.3 * X[:, 0] + source.normal(size=30), None, is_binary=False)
    F, y = standard.dense.numpy(), standard.y.numpy()
    laws = [scipy.stats.multivariate_normal(cov=slab * F @ F.T + np.eye(30)) for slab in (0, 2)]
    chance = scipy.special.expit(np.log(0.3 / 0.7) + laws[1].logpdf(y) - laws[0].logpdf(y))
    start = first_state(standard, density=0.3, slab=2, noise=1, spread=1)
    found = PlainEP(start)(start, standard)
    assert 0.05 < chance < 0.95
    assert float(found.inclusion) == pytest.approx(chance)
    assert float(found.mean) == pytest.approx(
        chance * 2 * F[:, 0] @ np.linalg.solve(laws[1].cov, y)
    )


def test_plain_ep_nears_the_exact_posterior_of_a_logistic_regression():
    source = np.random.default_rng(0)
    X = source.normal(size=(40, 1))
    y = np.sign(X[:, 0] + 0.5 + source.logistic(size=40))
    standard = prepare(X, y, None, is_binary=True)
    w, level = np.meshgrid(*[np.linspace(-5, 5, 101)] * 2)
    fields = w[..., None] * standard.dense.numpy()[:, 0] + level[..., None]
    chances = scipy.special.softmax(scipy.special.log_expit(y * fields).sum(-1) - w**2 / 2)
    mean, square = (chances * w).sum(), (chances * w**2).sum()
    found = ta.solve(PlainEP(first_state(standard, 1, 1, 1, 1)), standard, tol=1e-6)
    assert float(found.mean) == pytest.approx(mean, rel=0.01)
    assert float(found.variance) == pytest.approx(square - mean**2, rel=0.05)


def test_ep_whose_factorisation_fails_has_diverged():
    standard = prepare(*table(20, 4)[:3:2], None, is_binary=False)
    with pytest.warns(ta.ConvergenceWarning, match="DIVERGED"):
        ta.solve(EP(first_state(standard, 0.5, 1, 1, np.inf)), standard)


def chained(source, m, n, correlation):
    """Each column has this correlation with the next."""
    X = source.normal(size=(m, n))
    for j in range(1, n):
        X[:, j] = correlation * X[:, j - 1] + (1 - correlation**2) ** 0.5 * X[:, j]
    return X


@pytest.fixture
def large(monkeypatch):
    """Small tables take the way of large ones."""
    monkeypatch.setattr(spectrum, "_MOST_WORK", 1e4)
    monkeypatch.setattr("torchamp._tabular.table._DENSE_UP_TO", 1000)


@pytest.fixture(params=["moderate", "large"])
def size(request):
    return request.getfixturevalue("large") if request.param == "large" else None


SLOW_IF_LARGE = pytest.mark.parametrize(
    "size", ["moderate", pytest.param("large", marks=pytest.mark.slow)], indirect=True
)


@SLOW_IF_LARGE
@pytest.mark.parametrize("correlation", [0, 0.9])
def test_a_wide_table_gives_up_its_few_strong_columns(correlation, size):
    source = np.random.default_rng(0)
    X, strong = chained(source, 380, 1500, correlation), [100, 700, 1300]
    field = X[:, strong] @ [2, -1, 1]
    y = field + 0.5 * source.normal(size=380)
    fitted = AMPRegressor().fit(X[:80], y[:80])
    # Least squares on the right columns errs by noise * 4 / M, times a chi-square over its mean.
    assert np.mean((fitted.predict(X[80:]) - field[80:]) ** 2) < 5 * 0.25 * 4 / 80
    assert np.flatnonzero(fitted.inclusion_ > 0.5).tolist() == strong


@SLOW_IF_LARGE
def test_a_classifier_finds_them_too(size):
    source = np.random.default_rng(0)
    X = source.normal(size=(600, 1000))
    y = X[:, 3] - X[:, 500] + 0.2 * source.normal(size=600) > 0
    fitted = AMPClassifier().fit(X[:100], y[:100])
    rival = linear_model.RidgeClassifier().fit(X[:100, [3, 500]], y[:100])
    assert fitted.score(X[100:], y[100:]) > rival.score(X[100:, [3, 500]], y[100:]) - 0.05
    assert np.argwhere(fitted.inclusion_ > 0.9).tolist() == [[0, 3], [0, 500]]


@pytest.mark.parametrize("prior", ["auto", "gaussian"])
def test_a_cubic_is_that_of_least_squares(prior):
    for seed in range(5):
        source = np.random.default_rng(seed)
        x = source.uniform(size=40)
        X, y = np.c_[x, x**2, x**3], np.sin(2 * np.pi * x) + 0.1 * source.normal(size=40)
        expected = linear_model.LinearRegression().fit(X, y).predict(X)
        assert AMPRegressor(prior).fit(X, y).predict(X) == pytest.approx(expected, abs=0.1)


@pytest.mark.parametrize("kind", [AMPRegressor, AMPClassifier])
def test_a_contrast_of_two_close_columns(kind, size):
    source = np.random.default_rng(0)
    X, contrast = source.normal(size=(400, 10)), source.normal(size=400)
    X[:, 1] = X[:, 0] + 0.02 * contrast
    y = contrast + 0.1 * source.normal(size=400)
    y = y if kind is AMPRegressor else y > 0
    assert kind().fit(X[:200], y[:200]).score(X[200:], y[200:]) > 0.9


def test_pure_noise_includes_no_column():
    source = np.random.default_rng(0)
    fitted = AMPRegressor().fit(source.normal(size=(200, 100)), source.normal(size=200))
    assert fitted.inclusion_.mean() < 0.1
    assert fitted.noise_ == pytest.approx(1, abs=3 * (2 / 200) ** 0.5)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("n", [60, 140])
def test_the_yardstick_is_the_lasso(form, n):
    source = np.random.default_rng(0)
    X, copies = chained(source, 120, n, 0.8).clip(0), source.integers(1, 4, 120)
    y = X[:, :40:8].sum(1) + source.normal(size=120)
    standard = prepare(FORMS[form](X), y, copies, is_binary=False)
    roots = standard.weights.sqrt()  # in the order of its own rows
    F, y = (roots[:, None] * standard.F.to_dense()).numpy(), (roots * standard.y).numpy()
    found = lasso(standard, most_active=200).weights.numpy()
    penalty = np.abs((y - F @ found) @ F).max() / len(y)
    expected = linear_model.LassoLars(penalty, fit_intercept=False).fit(F, y).coef_
    assert np.count_nonzero(expected) >= 5
    assert found == pytest.approx(expected, abs=0.01 * np.abs(expected).max())


def test_a_fit_that_is_worse_than_the_lasso_says_so(monkeypatch):
    starts = fit_ep._starts
    monkeypatch.setattr(fit_ep, "_starts", lambda *given: starts(*given)[:1])  # only ridge's
    X = np.random.default_rng(0).normal(size=(60, 500))
    with pytest.warns(ConvergenceWarning, match="The LASSO seems to predict better"):
        fitted = AMPRegressor().fit(X, X[:, 0] + 0.1 * X[::-1, 1])
    assert (fitted.status_, len(fitted.doubts_)) == (ta.Status.UNRELIABLE, 1)


def test_a_few_rows_are_no_ground_for_a_warning():
    found = regression.regress(np.eye(3), np.array([1.0, 0, 0]), is_binary=False, prior="auto")
    assert found.notes == ()


def test_deviations_of_clear_weights_are_those_of_least_squares(size):
    source = np.random.default_rng(0)
    X = source.normal(size=(1000, 8))
    X[:, 1] = X[:, 0] + 0.15 * X[:, 1]
    fitted = AMPRegressor(max_iter=30).fit(X, X.sum(1) + 0.5 * source.normal(size=1000))
    expected = np.diag(fitted.noise_ * np.linalg.inv(1000 * np.cov(X.T, bias=True))) ** 0.5
    assert fitted.coef_std_ == pytest.approx(expected, rel=0.05)


def test_a_classifiers_deviations_are_those_of_fishers_information():
    source = np.random.default_rng(0)
    X = chained(source, 1500, 4, 0.9)
    y = source.random(1500) < scipy.special.expit(X @ [1.5, -1.5, 1.5, -1.5] + 1)
    fitted = AMPClassifier().fit(X, y)
    Z, information = np.c_[X, np.ones(1500)], fitted.predict_proba(X).prod(1)
    expected = np.diag(np.linalg.inv(Z.T * information @ Z))[:4] ** 0.5
    assert fitted.coef_std_[0] == pytest.approx(expected, rel=0.05)


def test_the_average_over_supports_is_that_of_enumeration(monkeypatch):
    monkeypatch.setattr("torchamp._tabular.supports._JUMPS", jumps := 10_000)
    source = np.random.default_rng(0)
    F = chained(source, 20, 7, 0.95)
    y = F[:, 1] - F[:, 5] + 0.5 * source.normal(size=20)
    supports = np.array(list(itertools.product([0, 1], repeat=7)))
    logs, means, squares = [], [], []
    for support in supports:
        labels = scipy.stats.multivariate_normal(cov=F * support @ F.T + 0.25 * np.eye(20))
        logs.append(labels.logpdf(y) + support.sum() * np.log(0.3 / 0.7))
        gain = (F * support).T @ np.linalg.inv(labels.cov)
        means.append(gain @ y)
        squares.append(np.diag(support) - gain @ (F * support) + np.outer(gain @ y, gain @ y))
    chances = scipy.special.softmax(logs)
    mean = chances @ means
    covariance = np.tensordot(chances, squares, 1) - np.outer(mean, mean)

    found, error = Chain(F, y, noise=0.25, density=0.3, slab=1).average(()), 4 / jumps**0.5
    assert found.inclusion == pytest.approx(chances @ supports, abs=error)
    assert found.mean == pytest.approx(mean, abs=error)
    assert found.variance == pytest.approx(covariance.diagonal(), abs=error)
    whole = np.diag(found.spread) - found.known.T @ found.known
    assert whole == pytest.approx(covariance, abs=error)


def test_near_copies_share_the_credit():
    source = np.random.default_rng(0)
    X = source.normal(size=(100, 30))
    X[:, 1] = X[:, 0] + 1e-3 * X[:, 1]
    fitted = AMPRegressor().fit(X, 2 * X[:, 0] + 0.5 * source.normal(size=100))
    assert fitted.inclusion_[:2] == pytest.approx([0.5, 0.5], abs=0.15)
    assert fitted.coef_[:2] == pytest.approx([1, 1], abs=0.3)
    assert fitted.coef_std_[:2] == pytest.approx([1, 1], abs=0.3)


@pytest.mark.slow
@pytest.mark.parametrize(("m", "n", "correlation"), [(200, 20, 0.9), (60, 120, 0), (60, 120, 0.9)])
def test_deviations_and_inclusion_are_calibrated(m, n, correlation):
    errors, variances, chances, truths = [], [], [], []
    for seed in range(20):
        source = np.random.default_rng(seed)
        X = chained(source, m, n, correlation)
        weights = source.normal(size=n) * (source.random(n) < 8 / n)
        fitted = AMPRegressor().fit(X, X @ weights + 0.5 * source.normal(size=m))
        errors += list(fitted.coef_ - weights)
        variances += list(fitted.coef_std_**2)
        chances += list(fitted.inclusion_)
        truths += list(weights != 0)
    errors, variances, chances, truths = map(np.array, (errors, variances, chances, truths))
    # Each is checked where the fit commits itself, to within 4 standard errors.
    sure = chances > 0.9
    covered = np.mean((errors**2 < 1.96**2 * variances)[sure])
    assert covered == pytest.approx(0.95, abs=4 * (0.95 * 0.05 / sure.sum()) ** 0.5)
    for group in chances > 0.5, chances <= 0.5:
        deviation = (chances[group] @ (1 - chances[group])) ** 0.5
        assert chances[group].sum() == pytest.approx(truths[group].sum(), abs=4 * deviation)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_column_that_is_constant_up_to_rounding_is_left_out(form, dtype, size):
    source = np.random.default_rng(0)
    X = source.normal(size=(400, 3)).astype(dtype)
    X[:, 2] = np.where(X[:, 2] > 0, dtype(0.3), np.nextafter(dtype(0.3), dtype(1)))
    fitted = AMPRegressor().fit(FORMS[form](X), X[:, 0] + 0.1 * source.normal(size=400))
    assert fitted.coef_[2] == fitted.inclusion_[2] == 0
    assert Standardised(FORMS[form](X)).factors.nonzero().tolist() == [[0], [1]]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("dtype", "unit"), [(np.float32, 1e30), (np.float64, 1e250)])
def test_standardising_is_the_same_in_any_units(form, dtype, unit):
    plain = np.random.default_rng(0).integers(0, 9, (30, 4))
    F = Standardised(
        FORMS[form](((plain + np.array([0, 0, 0, 2020])) * [1, unit, 1 / unit, 1]).astype(dtype))
    )
    expected = StandardScaler().fit_transform(plain) / 2
    assert F.to_dense().numpy() == pytest.approx(expected, abs=1e-3)
    rows = torch.arange(4, dtype=F.dtype)[None]
    assert F._squared_times(rows, False)[0].numpy() == pytest.approx(expected**2 @ range(4), 1e-3)
    assert F._column_squares().numpy() == pytest.approx(30 / 4, 1e-3)


@pytest.mark.parametrize(("a", "b"), [(1e-130, 1), (1e200, 1e100), (1e-200, 1e-100)])
def test_a_fit_is_the_same_in_any_units(a, b):
    X, _, field, source = table(60, 4, density=1)
    y = field + source.normal(size=60)
    expected = np.array(AMPRegressor().fit(X, y).predict(X, return_std=True))
    found = np.array(AMPRegressor().fit(a * X, b * y).predict(a * X, return_std=True))
    assert found / b == pytest.approx(expected)


@pytest.mark.parametrize(("a", "b"), [(1e-170, 1), (1e170, 1), (1, 1e170), (1e-170, 1e-170)])
def test_units_whose_variances_leave_float64_are_refused(a, b):
    with pytest.raises(ValueError, match="other units"):
        AMPRegressor().fit(a * np.eye(3), b * np.arange(3.0))


@SLOW_IF_LARGE
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("kind", [AMPRegressor, AMPClassifier])
def test_weights_give_weighted_maximum_likelihood(kind, form, size):
    source = np.random.default_rng(0)
    X, weights = source.normal(size=(800, 4)), np.resize([1, 5], 800)
    # The heavy rows follow another rule, so that the weights matter.
    y = X.sum(1) + (weights > 1) * (X[:, 0] + 1) + 2 * source.normal(size=800)
    rival = linear_model.LinearRegression()
    if kind is AMPClassifier:
        y, rival = y > 0, linear_model.LogisticRegression(C=1e6)
    fitted = kind().fit(FORMS[form](X), y, sample_weight=weights)
    rival.fit(X, y, sample_weight=weights)
    assert fitted.coef_ == pytest.approx(rival.coef_, abs=0.05)
    assert fitted.intercept_ == pytest.approx(rival.intercept_, abs=0.05)


@pytest.mark.parametrize("kind", [AMPRegressor, AMPClassifier])
def test_a_weight_counts_as_copies_of_its_row(kind):
    X, _, field, source = table(40, 4, density=1)
    y, weights = np.sign(field - 2 + source.normal(size=40)), source.integers(0, 4, 40)
    weighted = kind().fit(X, y, sample_weight=weights)
    repeated = kind().fit(X.repeat(weights, 0), y.repeat(weights))
    for name in "coef_", "coef_std_", "inclusion_":
        assert getattr(weighted, name) == pytest.approx(getattr(repeated, name))


@pytest.mark.parametrize(("n", "weight"), [(4, 1e-9), (60, 3)], ids=["shares", "wide copies"])
def test_equal_weights_that_cannot_be_counts_change_nothing(n, weight):
    X, _, field, source = table(30, n)
    y = field + source.normal(size=30)
    found = AMPRegressor().fit(X, y, sample_weight=np.full(30, weight))
    assert found.noise_ == pytest.approx(AMPRegressor().fit(X, y).noise_)


@pytest.mark.parametrize("weights", [[1, -1, 1], [1, np.nan, 1], [0, 0, 0], [1, 1]])
def test_bad_weights_are_refused(weights):
    with pytest.raises(ValueError, match="sample_weight"):
        AMPRegressor().fit(np.eye(3), [1, 2, 4], sample_weight=weights)

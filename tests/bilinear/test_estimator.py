"""`AMPDictionaryLearning`, and the posteriors inside it."""

import itertools

import numpy as np
import pytest
import scipy.stats
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.estimator_checks import parametrize_with_checks

import torchamp as ta
from tests.support.parts import f64
from torchamp._bilinear import annealed_em, coders, tails
from torchamp._bilinear.array_layer import Samples
from torchamp.estimators import AMPDictionaryLearning


def problem(sensors, count, density, samples=1000, seed=0, snr=1e3):
    """Unit atoms as rows, the codes, the samples, and the variance of their noise."""
    rng = np.random.default_rng(seed)
    atoms = rng.normal(size=(count, sensors))
    if sensors == 2:  # where random atoms are often too close to tell apart
        angles = np.pi * (np.arange(count) + rng.random()) / count
        atoms = np.stack([np.cos(angles), np.sin(angles)], 1)
    atoms /= np.linalg.norm(atoms, axis=1, keepdims=True)
    codes = rng.normal(size=(samples, count)) * (rng.random((samples, count)) < density)
    noise = density * count / sensors / snr
    return atoms, codes, codes @ atoms + noise**0.5 * rng.normal(size=(samples, sensors)), noise


def errors(found, atoms):
    return ta.Dictionary.atom_errors(found.T, atoms.T).numpy()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:No dictionary was found")
@parametrize_with_checks([AMPDictionaryLearning(3, max_starts=2)])
def test_scikit_learns_own_checks(estimator, check):
    check(estimator)


@given(log_A=st.floats(-6, 9), r=st.floats(-30, 30), density=st.floats(1e-4, 0.99))
def test_the_denoiser_is_the_priors(log_A, r, density):
    A, B = np.float64(10**log_A), np.float64(r * 10 ** (log_A / 2))
    expected = ta.priors.GaussBernoulli(density).denoise(f64(A), f64(B))
    assert_allclose(coders.gauss_bernoulli(A, B, density)[:2], torch.stack(expected), rtol=1e-6)


def test_the_sum_over_supports_is_the_posterior():
    """Against Bayes' rule in the space of the codes, one sample and one support at a time."""
    atoms, _, Y, noise = problem(3, 4, 0.3, samples=5, snr=20)
    D, codes, activity, gram, misfit, total = atoms.T, [], [], 0, 0, 0
    for y in Y:
        rows = []
        for S in map(np.array, itertools.product([False, True], repeat=4)):
            covariance = np.linalg.inv((D * S).T @ (D * S) / noise + np.eye(4)) * np.outer(S, S)
            x = covariance @ D.T @ y / noise
            law = scipy.stats.multivariate_normal(cov=D * S @ D.T + noise * np.eye(3))
            residual = np.square(y - D @ x).sum() + np.trace(D @ covariance @ D.T)
            weight = law.pdf(y) * np.where(S, 0.3, 0.7).prod()
            rows.append((weight, x, S, covariance + np.outer(x, x), residual))
        weights, *moments = zip(*rows, strict=True)
        x, S, second, residual = (np.average(part, 0, weights) for part in moments)
        codes, activity = [*codes, x], [*activity, S]
        gram, misfit, total = gram + second, misfit + residual, total + np.log(sum(weights))
    found = coders.sum_over_supports(Samples(Y.T), coders.Parameters(D, 0.3, noise))
    expected = np.transpose(codes), np.transpose(activity), gram, misfit / Y.size, total
    for ours, theirs in zip(found, expected, strict=True):
        assert_allclose(ours, theirs, rtol=1e-9, atol=1e-12)


def test_vamp_codes_a_typical_sample_as_the_exact_sum_does(monkeypatch):
    """At this size it fails on a few samples, which double its mean error."""
    atoms, codes, Y, noise = problem(9, 10, 0.15, snr=100)
    parameters = coders.Parameters(atoms.T, 0.15, noise)
    exact = coders.encode(Y.T, parameters)
    assert_allclose(exact, coders.sum_over_supports(Samples(Y.T), parameters).codes)
    monkeypatch.setattr(coders, "MOST_SUPPORTS", 0)
    swept = coders.encode(Y.T, parameters)
    gap, error = (np.median(np.square(x - exact).sum(0)) for x in (swept, codes.T))
    assert 0 < gap < 0.1 * error


@pytest.mark.parametrize(
    "shape",
    [
        (2, 3, 0.2),
        (3, 5, 0.2),
        (12, 16, 0.15),
        (30, 10, 0.2),
        *(
            pytest.param(shape, marks=pytest.mark.slow)
            for shape in [(32, 32, 0.2), (16, 32, 0.1), (16, 32, 0.2)]
        ),
    ],
    ids=str,
)
def test_it_learns_the_atoms_the_density_and_the_noise(shape):
    atoms, codes, X, noise = problem(*shape)
    found = AMPDictionaryLearning(len(atoms), random_state=0).fit(X)
    assert (found.status_, found.doubts_, found.converged_) == (ta.Status.CONVERGED, (), True)
    assert found.confirmed_.all()
    assert errors(found.components_, atoms).max() < 1e-3
    assert_allclose(np.linalg.norm(found.components_, axis=1), 1)
    assert found.density_ == pytest.approx(shape[2], rel=5 / np.count_nonzero(codes) ** 0.5)
    # As any maximum likelihood does, it spends a residual on each entry of an atom.
    residuals = X.size - np.count_nonzero(codes)
    expected = noise * (1 - atoms.size / residuals)
    if shape == (16, 32, 0.2):  # VAMP's known bias with so many atoms in use, as in the manual
        expected *= 0.91
    assert found.noise_ == pytest.approx(expected, rel=5 * (2 / residuals) ** 0.5)


@pytest.fixture(scope="module")
def fitted():
    atoms, codes, X, noise = problem(2, 3, 0.2, samples=2000)
    return AMPDictionaryLearning(3, random_state=0).fit(X[:1000]), atoms, codes, X, noise


def test_it_separates_new_samples_better_than_any_linear_map(fitted):
    found, atoms, codes, X, noise = fitted
    X, codes, overlaps = X[1000:], codes[1000:], found.components_ @ atoms.T
    sources = found.transform(X) @ overlaps.round(1).astype(int)
    linear = X @ np.linalg.lstsq(X, codes)[0]
    assert np.square(sources - codes).mean() < np.square(linear - codes).mean() / 2
    assert np.square(found.inverse_transform(found.transform(X)) - X).mean() < noise


def test_learning_the_tails_costs_normal_codes_nothing(fitted):
    _, atoms, codes, X, noise = fitted
    truth = coders.Parameters(atoms.T, 0.2, noise)
    exact = coders.sum_over_supports(Samples(X.T), truth).codes
    learned = coders.sum_over_states(Samples(X.T), truth, *tails.learn_tails(X.T, truth)).codes
    assert np.square(learned - exact).mean() < 0.02 * np.square(exact - codes.T).mean()


def test_sources_with_heavy_tails_are_separated_better_than_by_keeping_the_loudest():
    atoms, rng = problem(2, 3, 0.2)[0], np.random.default_rng(0)
    codes = rng.normal(size=(4000, 3)) * 10 ** -rng.uniform(0, 4, (4000, 3))
    X = codes @ atoms + 0.003 * rng.normal(size=(4000, 2))
    found = AMPDictionaryLearning(3, random_state=0).fit(X)
    sources = found.transform(X) @ (found.components_ @ atoms.T).round(1).astype(int)
    along = X @ atoms.T
    loudest = along * (abs(along) == abs(along).max(1, keepdims=True))
    assert np.square(sources - codes).mean() < np.square(loudest - codes).mean()


@pytest.mark.parametrize("unit", [2.0**-400, 2.0**400])
def test_the_units_do_not_matter(fitted, unit):
    found, _, _, X, _ = fitted
    scaled = AMPDictionaryLearning(3, random_state=0).fit(unit * X[:1000])
    assert_allclose(scaled.components_, found.components_)
    assert_allclose(scaled.noise_ / unit**2, found.noise_)
    assert_allclose(scaled.transform(unit * X[:5]) / unit, found.transform(X[:5]))


def test_without_noise_the_atoms_are_exact():
    atoms, _, X, _ = problem(3, 4, 0.2, snr=np.inf)
    found = AMPDictionaryLearning(4, random_state=0).fit(X)
    assert errors(found.components_, atoms).max() < 1e-8


@pytest.mark.parametrize(
    ("X", "count"),
    [
        pytest.param(problem(2, 3, 1.0, 500)[2], 3, id="normal sources, few sensors"),
        pytest.param(problem(10, 12, 1.0, 300)[2], 12, id="normal sources"),
        pytest.param(problem(12, 24, 0.15, 30)[2], 24, id="too few samples"),
        pytest.param(problem(10, 8, 0.2, 400)[2], 12, id="too many atoms"),
        pytest.param(np.ones((20, 3)), 3, id="one sample, repeated"),
    ],
)
def test_a_fit_that_found_no_dictionary_says_so(X, count):
    with pytest.warns(ConvergenceWarning, match="No dictionary was found") as caught:
        found = AMPDictionaryLearning(count, max_starts=3, random_state=0).fit(X)
    assert not found.converged_
    ran_out = found.n_starts_ == 3 and not found.confirmed_.all()
    assert found.status_ is (ta.Status.MAX_STEPS if ran_out else ta.Status.UNRELIABLE)
    assert found.doubts_
    (warning,) = caught
    assert all(doubt in str(warning.message) for doubt in found.doubts_)
    assert np.isfinite(found.transform(X)).all()


def test_a_shortage_of_memory_is_raised(fitted, monkeypatch):
    monkeypatch.setattr(annealed_em, "sum_over_supports", lambda *_: np.empty(2**58))
    with pytest.raises(MemoryError, match="allocate"):
        AMPDictionaryLearning(3).fit(fitted[3])


@pytest.mark.filterwarnings("ignore:overflow", "ignore:invalid value")
def test_codes_that_overflow_are_refused():
    atoms, _, X, noise = problem(12, 16, 0.15, 5)
    with pytest.raises(FloatingPointError, match="extreme size"):
        coders.encode(1e300 * X.T, coders.Parameters(atoms.T, 0.15, noise))


def test_bad_input_is_refused(fitted):
    found, _, _, X, _ = fitted
    for call, message in [
        (lambda: AMPDictionaryLearning(0).fit(X), "n_components"),
        (lambda: AMPDictionaryLearning(max_starts=1).fit(X), "max_starts"),
        (lambda: AMPDictionaryLearning().fit(0 * X), "Every entry is zero"),
        (lambda: AMPDictionaryLearning().fit(np.nan * X), "NaN"),
        (lambda: found.inverse_transform(X), "each of the 3 components"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()

"""AMP on spiked matrices and tensors."""

import functools

import numpy as np
import pytest
import torch
from sklearn.cluster import KMeans
from torch.testing import assert_close

import theory
import torchamp as ta
from tests.support.events import read_scalars
from tests.support.layers import check_contract, unroll
from tests.support.parts import f64, seeded
from torchamp.channels import Custom, Door, Logistic, Sign
from torchamp.priors import Discrete, GaussBernoulli, Gaussian, Rademacher

WIGNER = ta.SpikedMatrix(Rademacher())
LAPLACE = Custom(
    lambda y, z: -(y - z).abs(),
    sampler=lambda z: torch.distributions.Laplace(z, 1.0).sample(),
    kinks=lambda y: [y],
)
# Each with a noise in its easy phase.
MODELS = {
    "Wigner": (WIGNER, 0.4),
    "rank 3": (ta.SpikedMatrix(Gaussian(), 3), 0.3),
    "binary rank 2": (ta.SpikedMatrix(Rademacher(), 2), 0.3),
    "lopsided": (ta.SpikedMatrix(Discrete([-1, 3], [0.75, 0.25])), 4.0),
    "logistic": (ta.SpikedMatrix(Rademacher(), channel=Logistic()), 0.4),
    "sparse PCA": (ta.SparsePCA(0.1), 0.004),
    "submatrix": (ta.PlantedSubmatrix(0.1), 0.01),
    "three groups": (ta.BlockModel(3), 0.05),
    "unequal groups": (ta.BlockModel([0.3, 0.7], 0.3), 0.08),
    "Wishart": (ta.SpikedWishart(Gaussian(), GaussBernoulli(0.2), 0.5), 0.05),
    "clustering": (ta.MixtureClustering(3, 0.5), 0.1),
    "tensor": (ta.SpikedTensor(Gaussian(0.7)), 0.5),
    "completion": (ta.SpikedTensor(Discrete([0, 1], [0.5, 0.5]), observed=0.3), 0.02),
}
each_model = pytest.mark.parametrize(("model", "noise"), MODELS.values(), ids=MODELS)


def assert_on_line(samples, expected, n):
    """Along the first axis are instances. The mean has a bias of order 1 / N."""
    samples = np.array(samples)
    allowed = 4 * samples.std(0, ddof=1) / len(samples) ** 0.5 + 10 / n * np.abs(expected).max()
    assert (abs(samples.mean(0) - expected) < allowed).all(), (samples.mean(0), expected)


def check_against_theory(model, noise, n):
    ends, paths, limit = [], [], theory.amp_limit(model, noise)
    names = [name for name in ("mse", "label_mse", "misclassification") if getattr(limit, name)]
    # Side information, or the prior's mean, gives a start whose overlap is known.
    units, prior, A = (
        model._units,
        model.priors[0],
        0.3 / model._units.size(model.second_moments()[0]),
    )
    rows = theory._families.landscape_of(model)._rows.side
    for seed in range(6):
        teacher, data = model.sample(n, noise, seed, dtype=torch.float32)
        result = ta.solve(ta.LowRankAMP(model), data, tol=1e-3)
        ends.append([getattr(ta.metrics.evaluate(model, result, teacher), name) for name in names])
        signal, start = model._signals(teacher, n)[0], teacher.clone()
        B = A * signal + A.sqrt() * torch.randn(signal.shape, generator=seeded(seed))
        start[: len(B)] = units.denoise(prior, units.identity(A.float()), B.float())[0]
        results = ta.iterate(ta.LowRankAMP(model, damping=0, start=start), data, max_steps=4, tol=0)
        paths.append([ta.metrics.mse(model, r.mean, teacher) for r in results])
    assert_on_line(ends, [getattr(limit, name) for name in names], n)
    overlap = rows(A.numpy()).overlap
    assert_on_line(paths, theory.state_evolution(model, noise, 4, overlap=overlap).mse, n)


@each_model
def test_amp_follows_state_evolution(model, noise):
    check_against_theory(model, noise, 120 if model.order == 3 else 600)


@pytest.mark.slow
@each_model
def test_amp_follows_state_evolution_at_large_n(model, noise):
    check_against_theory(model, noise, 300 if model.order == 3 else 4000)


@each_model
def test_amp_beats_pca_or_for_gaussian_weights_matches_it(model, noise):
    teacher, data = model.sample(80 if model.order == 3 else 800, noise, 0, batch=2)
    estimates = (
        ta.solve(ta.LowRankAMP(model), data, tol=1e-3).mean,
        ta.metrics.pca(model, data),
    )
    amp, pca = (ta.metrics.mse(model, estimate, teacher).mean() for estimate in estimates)
    assert amp < (1.05 if model is MODELS["rank 3"][0] else 1) * pca


def test_the_score_of_heavy_tailed_noise_finds_a_spike_that_the_matrix_hides():
    """Laplace noise has variance 2, but is worth Gaussian noise of variance 1."""
    model = ta.SpikedMatrix(Discrete([-1.15, 1.15], [0.5, 0.5]), channel=LAPLACE)
    teacher, data = model.sample(1500, 1.0, 0)
    result = ta.solve(ta.LowRankAMP(model), ta.SpikedData(data.Y), tol=1e-3)
    plain = ta.metrics.pca(ta.SpikedMatrix(model.prior), data)
    expected = theory.amp_limit(model, 1.0).mse
    assert ta.metrics.mse(model, result.mean, teacher).item() == pytest.approx(
        expected, abs=6 / 1500**0.5
    )
    assert ta.metrics.mse(model, plain, teacher) > 1.15**2 - 0.15


def test_the_evidence_for_centred_groups_is_that_of_their_two_values():
    """The layer compares it between B and -B, so no term in B may be left out."""
    model, (A, B) = ta.BlockModel([0.1, 0.9]), (f64(0.7), f64([-2.0, 0.3]))
    across = f64([1, -1]) / 2**0.5
    found = model.prior.denoise_coupled(A * across.outer(across), B.outer(across))[0]
    assert_close(found, Discrete([0.9 * 2**0.5, -0.1 * 2**0.5], [0.1, 0.9]).log_partition(A, B))


def test_clustering_beats_k_means():
    model = ta.MixtureClustering(3, 2)
    teacher, data = model.sample(500, 0.25, 0)
    result = ta.solve(ta.LowRankAMP(model), data, tol=1e-3)
    guess = torch.zeros_like(teacher)
    guess[range(1000), KMeans(3, n_init=5, random_state=0).fit_predict(data.Y)] = 1
    amp, k_means = (
        ta.metrics.evaluate(model, x, teacher).misclassification for x in (result, guess)
    )
    assert amp < k_means
    assert_close(model.split(result.mean)[0].sum(-1), torch.ones(1000))


def test_a_centred_tensor_at_low_noise_is_found_from_its_unfolding():
    model = ta.SpikedTensor(Rademacher())
    teacher, data = model.sample(80, 0.01, 0, batch=2)
    assert ta.metrics.mse(model, ta.solve(model, data), teacher).max() < 1e-6


def test_a_centred_tensor_in_the_hard_phase_needs_an_informed_start():
    model = ta.SpikedTensor(Rademacher(), 3)
    teacher, data = model.sample(150, 0.15, 0)
    blind, informed = (
        ta.solve(ta.LowRankAMP(model, start=s), data).mean for s in ("auto", teacher)
    )
    assert blind.abs().max() < 1e-5
    assert ta.metrics.mse(model, informed, teacher) < theory.bayes_optimal(model, 0.15).mse + 0.05


def test_the_users_matrix_may_have_any_units_diagonal_and_gaps():
    teacher, data = WIGNER.sample(600, 0.2, 0, dtype=torch.float64)
    layer = ta.LowRankAMP(WIGNER)
    expected = ta.solve(layer, data).mean
    assert_close(ta.solve(layer, ta.SpikedData(data.Y + 50 * torch.eye(600), 0.2)).mean, expected)
    for same in ta.SpikedData(data.Y.numpy()), ta.SpikedData(1e3 * data.Y, 0.2):
        assert_close(ta.solve(layer, same).mean, expected, rtol=0, atol=0.02)

    mask = (torch.rand(600, 600, generator=seeded()) < 0.5).triu()
    gaps = data.Y.masked_fill(~(mask | mask.T), torch.nan)
    result = ta.solve(layer, ta.SpikedData(gaps, 0.2, gaps.isfinite()))
    error = ta.metrics.mse(WIGNER, result.mean, teacher).item()
    assert error == pytest.approx(theory.amp_limit(WIGNER, 0.4).mse, abs=3 / 600**0.5)


@pytest.mark.parametrize("model", [WIGNER, ta.SparsePCA(0.3)], ids=["binary", "sparse"])
def test_a_mean_that_the_model_lacks_is_noticed(model):
    _, data = model.sample(500, 0.05, 0)
    with pytest.warns(ta.ConvergenceWarning, match="subtract any mean"):
        ta.solve(ta.LowRankAMP(model), ta.SpikedData(data.Y + 0.15, 0.05))


def test_the_monitor_serves_it_too(tmp_path):
    model = ta.BlockModel(3)
    (teacher, data), prediction = model.sample(300, 0.05, 0), theory.state_evolution(model, 0.05, 3)
    with ta.Monitor(tmp_path, teacher, prediction) as monitor:
        result = ta.solve(ta.LowRankAMP(model), data, max_steps=3, tol=0, monitor=monitor)
    amp, predicted = (read_scalars(tmp_path / run) for run in ("amp", "state_evolution"))
    assert set(amp) > set(predicted) > {"mse", "overlap", "variance"}
    assert amp["mse"][3] == pytest.approx(ta.metrics.mse(model, result.mean, teacher).item())


@pytest.mark.slow
@each_model
def test_contract_of_the_layer(model, noise):
    _, data = model.sample(40, 3 * noise, 0, dtype=torch.float64)
    check_contract(functools.partial(ta.LowRankAMP, model), data)
    plain, compiled = (unroll(ta.LowRankAMP(model, backend=b), data, 3) for b in ("torch", "numba"))
    assert_close(compiled.mean, plain.mean)


def run(model, Y, noise=None, **options):
    return ta.solve(ta.LowRankAMP(model, **options), ta.SpikedData(Y, noise))


def nudged(model, *index):
    Y = model.sample(30, 1.0, 0)[1].Y
    Y[index] += 0.5
    return Y


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: run(WIGNER, nudged(WIGNER, 3, 7)), r"not symmetric: look at Y\[[37]\].*Wishart"),
        (
            lambda: run(tensor := ta.SpikedTensor(Gaussian()), nudged(tensor, 1, 2, 2)),
            "not symmetric",
        ),
        (lambda: run(WIGNER, np.ones((3, 4))), "2 equal axes"),
        (lambda: run(WIGNER, [[0, np.nan], [1, 0]]), r"Y\[0, 1\] is nan.*observed="),
        (lambda: run(WIGNER, np.eye(3)), "nothing to find"),
        (lambda: run(WIGNER, np.ones(3)), "must be a matrix"),
        (lambda: run(WIGNER, np.ones((3, 3)), start=np.ones(2)), "start has shape"),
        (lambda: run(ta.MixtureClustering(2, 2), np.ones((30, 10))), "aspect=30/10"),
        (lambda: run(ta.BlockModel(), np.ones((3, 3))), "p_in - p_out"),
        (lambda: run(ta.BlockModel(), np.full((3, 3), 2), 0.1), "only 0 and 1"),
        (lambda: run(MODELS["logistic"][0], 1 - np.eye(3)[::-1]), "impossible label"),
        (lambda: ta.BlockModel(2).sample(10, 1e-3), "outside"),
        (lambda: ta.SpikedTensor(Gaussian()).sample(10**5, 1.0), "Y of shape.*needs 4 PB"),
        (lambda: ta.SpikedTensor(Gaussian(), 4).sample(10, 1.0), "only its theory"),
        (lambda: ta.SpikedMatrix(Gaussian(), channel=Sign()), "add noise"),
        (lambda: ta.SpikedMatrix(Gaussian(), channel=Door(noise=1)), "Fisher information"),
        (lambda: ta.SpikedMatrix(ta.priors.ComplexGaussian()), "one real number"),
        (lambda: ta.GAMP(WIGNER), "LowRankAMP"),
        (lambda: ta.solve(ta.LowRankAMP(WIGNER), np.eye(3)), "must be a SpikedData"),
        (
            lambda: ta.solve(ta.LowRankAMP(WIGNER), WIGNER.sample(99, 0.1, 0)[1]).predict(0),
            "no inputs",
        ),
    ],
)
def test_mistakes(attempt, message):
    with pytest.raises((MemoryError, NotImplementedError, TypeError, ValueError), match=message):
        attempt()

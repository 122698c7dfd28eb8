"""Stated variances, against exact posteriors and real errors."""

import pytest
import torch
from torch.testing import assert_close

import torchamp as ta
from torchamp import channels, priors
from torchamp._engine.loop import solve_quietly
from torchamp._glm import twins


def source():
    return torch.Generator().manual_seed(0)


@pytest.mark.parametrize("layer", [ta.VAMP, lambda model: model], ids=["VAMP", "chosen"])
@pytest.mark.parametrize(("factor", "apart"), [(1, 0), (-1, 0), (1, 0.1)])
def test_twin_columns_get_their_exact_variance(layer, factor, apart):
    model = ta.GLM(priors.Gaussian(), channels.Linear(0.01))
    teacher, data = model.sample(n=300, alpha=2, seed=0, dtype=torch.float64)
    F = data.F.clone()
    F[:, -10:] = factor * F[:, :10] + apart * F[:, -10:]
    result = ta.solve(layer(model), model._labelled(F, teacher, 0))
    exact = torch.linalg.inv(torch.eye(300) + F.T @ F / 0.01).diag()
    assert_close(result.variance[:10], exact[:10], rtol=0.1, atol=0)
    assert result.variance[10:-10].mean() == pytest.approx(exact[10:-10].mean().item(), rel=0.1)


@pytest.mark.parametrize("is_shared", [True, False])
@pytest.mark.parametrize(
    "model",
    [
        ta.GLM(priors.Gaussian(), channels.Linear()),
        ta.GLM(priors.Gaussian(), channels.Sign(0.05)),
        ta.GLM(priors.Rademacher(), channels.Linear(0.01)),
        ta.GLM(priors.Rademacher(), channels.Sign()),
        ta.GLM(priors.GaussBernoulli(0.5), channels.Linear()),
        ta.GLM(priors.Laplace(), channels.Linear(0.01)),
        ta.GLM(priors.ComplexGaussian(), channels.Linear(0.01)),
        ta.GLM(priors.Gaussian(), channels.Softmax(3, 5.0)),
    ],
    ids=lambda model: f"{model.prior}, {model.channel}",
)
def test_the_variance_of_twins_is_their_error(model, is_shared):
    teacher, data = model.sample(120, 4.0, 0, batch=24, shared_matrix=is_shared)
    F = data.F.clone()
    F[..., -4:] = F[..., :4]
    result = solve_quietly(ta.GAMP(model), model._labelled(F, teacher, 0), tol=1e-4, max_steps=100)
    error = (result.mean - teacher)[:, :4].abs().square().mean()
    claimed = model._units.diagonal(result.variance)[:, :4].mean()
    # 96 differences, whose squares vary by up to twice their mean.
    assert (error / claimed).item() == pytest.approx(1, abs=3 * 2 / 96**0.5)


@pytest.mark.parametrize("n", [400, 20_000])
def test_twins_are_found_among_many_columns(n):
    F = torch.randn(200, n, generator=source())
    F[:, 1:200:2] = -F[:, 0:200:2] + 0.15 * F[:, 1:200:2]
    found = [columns for columns, _ in twins.twin_sets(ta.GLMData(F, F[:, 0])._matrix, True)]
    assert found == [[first, first + 1] for first in range(0, 200, 2)]


def test_a_sparse_weight_is_shared_between_its_twins():
    model = ta.GLM(priors.GaussBernoulli(0.05), channels.Linear(1e-3))
    teacher, data = model.sample(n=400, alpha=1, seed=0, dtype=torch.float64)
    F = data.F.clone()
    F[:, 1], teacher[:2] = F[:, 0], torch.tensor([2.0, 0])
    result = ta.solve(model, model._labelled(F, teacher, 0))
    assert result.mean[:2].tolist() == pytest.approx([1, 1], abs=0.1)
    assert result.variance[:2].tolist() == pytest.approx([1, 1], abs=0.2)


def test_the_length_that_sign_hides_is_in_the_variance():
    model = ta.GLM(priors.GaussBernoulli(0.03), channels.Sign())
    teacher, data = model.sample(n=500, alpha=2.0, seed=0, batch=24)
    result = ta.solve(model, data, tol=1e-4)
    # Each instance gives one chi-squared number, so the ratio is good to sqrt(2 / 24).
    ratio = (ta.metrics.mse(model, result, teacher) / result.mean_variance).mean()
    assert ratio == pytest.approx(1, abs=3 * (2 / 24) ** 0.5)


def test_a_compact_matrix_counts_its_rounding():
    model = ta.GLM(priors.GaussBernoulli(0.1), channels.Linear())
    teacher, data = model.sample(n=500, alpha=0.6, seed=0)
    result = ta.solve(model, ta.GLMData(ta.operators.Compact(data.F, bits=8), data.y))
    error = ta.metrics.mse(model, result, teacher)
    assert error < 1e-5
    assert error / result.mean_variance == pytest.approx(1, abs=3 * (2 / 50) ** 0.5)


def test_noiseless_vamp_stays_exact_in_single_precision():
    model = ta.GLM(priors.Gaussian(0.127, 2.32), channels.Linear())
    teacher, data = model.sample(n=60, alpha=4.0, seed=0, batch=16)
    assert_close(ta.solve(ta.VAMP(model), data).mean, teacher, rtol=0, atol=1e-4)


def test_vamp_allows_for_the_scales_that_the_model_states():
    law = ta.inputs.PowerLaw(150, 2.0)
    assert ta.VAMP(ta.GLM(priors.Laplace(), channels.Sign(), inputs=law)).variances == "coordinate"
    assert ta.VAMP(ta.GLM(priors.Laplace(), channels.Sign())).variances == "shared"


def test_em_learns_a_noise_and_a_flip_rate_from_zero():
    truth = ta.GLM(priors.GaussBernoulli(0.1), channels.Linear(0.01))
    guess = ta.EM(ta.GAMP(ta.GLM(truth.prior, channels.Linear())))
    learned = ta.solve(guess, truth.sample(1000, 1.0, 0)[1], tol=1e-4).model
    assert learned.channel.noise == pytest.approx(0.01, rel=3 * (2 / 900) ** 0.5)

    truth = ta.GLM(priors.Gaussian(), channels.Sign(flip=0.1))
    guess = ta.EM(ta.GAMP(ta.GLM(truth.prior, channels.Sign())), ["channel.flip"])
    learned = ta.solve(guess, truth.sample(200, 10.0, 0)[1], tol=1e-4).model
    assert learned.channel.flip == pytest.approx(0.1, abs=4 * (0.09 / 2000) ** 0.5)


@pytest.mark.parametrize("channel", [channels.Argmax(3), channels.Softmax(4, 3.0)], ids=repr)
def test_predict_gives_the_likeliest_class(channel):
    model = ta.GLM(priors.Gaussian(), channel)
    result = ta.solve(model, model.sample(n=50, alpha=3.0, seed=0)[1], tol=1e-3)
    F = torch.randn(200, 50, generator=source()) / 50**0.5
    assert result.predict(F).tolist() == result.label_probabilities(F).argmax(-1).tolist()


@pytest.mark.parametrize("metric", [ta.metrics.mse, ta.metrics.overlap, ta.metrics.align])
def test_a_metric_takes_a_result(metric):
    model = ta.GLM(priors.Gaussian(), channels.Linear(0.1))
    teacher, data = model.sample(n=50, alpha=2.0, seed=0)
    result = ta.solve(model, data)
    assert_close(metric(model, result, teacher), metric(model, result.mean, teacher))

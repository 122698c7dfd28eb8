"""Parameters learned by EM, against the truth and against an exact maximum of the likelihood."""

import numpy as np
import pytest
import torch
from scipy import optimize, stats

import torchamp as ta
from torchamp.channels import Abs, Door, Linear, Logistic, ReLU, Sign
from torchamp.priors import (
    ComplexGaussBernoulli,
    Discrete,
    GaussBernoulli,
    Gaussian,
    GaussianMixture,
    Laplace,
    Rademacher,
)

SPARSE, GUESS = (ta.GLM(GaussBernoulli(d), Linear(s)) for d, s in ((0.1, 1e-3), (0.5, 0.1)))
# The truth, the first guess, alpha, and what to learn if not the default.
CASES = {
    "sparse": (SPARSE, GUESS, 0.5, None),
    "flips": (ta.GLM(Rademacher(), Sign(flip=0.05)), ta.GLM(Rademacher(), Sign(flip=0.2)), 4, None),
    "probit": (ta.GLM(Gaussian(), Sign(noise=0.2)), ta.GLM(Gaussian(), Sign(noise=1)), 4, None),
    "door": (ta.GLM(Rademacher(), Door(flip=0.03)), ta.GLM(Rademacher(), Door(flip=0.1)), 5, None),
    "logistic": (ta.GLM(Gaussian(0, 4), Logistic()), ta.GLM(Gaussian(), Logistic()), 4, None),
    "ReLU": (ta.GLM(Laplace(2), ReLU(0.1)), ta.GLM(Laplace(), ReLU(0.5)), 4, None),
    "modulus": (ta.GLM(Gaussian(), Abs(0.01)), ta.GLM(Gaussian(0, 9), Abs(1)), 4, None),
    "complex": (
        ta.GLM(ComplexGaussBernoulli(0.1), Linear(1e-3)),
        ta.GLM(ComplexGaussBernoulli(0.5), Linear(0.1)),
        0.5,
        None,
    ),
    "mixture": (
        ta.GLM(GaussianMixture([-10, 20], [10, 5], [0.7, 0.3]), Linear(1.0)),
        ta.GLM(GaussianMixture([-1, 1], [0.3, 0.3], [0.5, 0.5]), Linear(0.1)),
        1.5,
        None,
    ),
    "mean": (
        ta.GLM(GaussBernoulli(0.2, 2), Linear(0.1)),
        GUESS,
        1,
        ["prior.mean", "prior.density"],
    ),
    "probs": (
        ta.GLM(Discrete([0, 1], [0.8, 0.2]), Linear(0.02)),
        ta.GLM(Discrete([0, 1], [0.5, 0.5]), Linear(0.02)),
        1,
        "prior.probs",
    ),
}


@pytest.mark.parametrize("layer", [ta.GAMP, ta.VAMP])
@pytest.mark.parametrize("case", CASES)
def test_it_finds_the_parameters_and_does_as_well_as_knowing_them(case, layer):
    truth, guess, alpha, learn = CASES[case]
    teachers, data = truth.sample(400, alpha, 0, batch=6, shared_matrix=True)
    before, em = repr(guess), ta.EM(layer(guess), learn)
    found, known = (ta.solve(one, data, tol=1e-3) for one in (em, layer(truth)))
    for kind, _, name in (full.partition(".") for full in em.learn):
        learned, actual = (getattr(getattr(m, kind), name) for m in (found.model, truth))
        # The scarcest evidence is the 240 nonzero weights of the sparse cases.
        assert learned == pytest.approx(actual, rel=3 * (2 / 240) ** 0.5)
    errors = [ta.metrics.mse(truth, r.mean, teachers).mean() for r in (found, known)]
    assert errors[0] < 1.05 * errors[1] + 1e-6
    assert repr(guess) == before


def test_with_vamp_a_gaussian_model_gets_its_exact_maximum_likelihood():
    model = ta.GLM(Gaussian(), Linear(0.3))
    _, data = model.sample(30, 2.0, 0, dtype=torch.float64)
    F = (data.F + data.F.roll(1, 1)).numpy()

    def cost(logs):
        covariance = np.exp(logs[0]) * F @ F.T + np.exp(logs[1]) * np.eye(60)
        return -stats.multivariate_normal(cov=covariance).logpdf(data.y)

    best = optimize.minimize(cost, [0, 0], method="Nelder-Mead", options={"xatol": 1e-7}).x
    found = ta.solve(ta.EM(ta.VAMP(model)), ta.GLMData(F, data.y)).model
    assert (found.prior.variance, found.channel.noise) == pytest.approx(np.exp(best), rel=1e-5)


@pytest.mark.parametrize("unit", [1e-6, 1e5])
def test_labels_may_be_in_any_units(unit):
    _, data = SPARSE.sample(500, 0.5, 0)
    plain, scaled = (
        ta.solve(ta.EM(ta.GAMP(GUESS)), ta.GLMData(data.F, u * data.y)) for u in (1, unit)
    )
    torch.testing.assert_close(scaled.mean / unit, plain.mean, rtol=0, atol=1e-4)


def test_noiseless_data_are_recovered_exactly():
    teacher, data = ta.GLM(SPARSE.prior, Linear()).sample(1000, 0.5, 0)
    result = ta.solve(ta.EM(ta.GAMP(GUESS)), data, max_steps=150, tol=0)
    assert ta.metrics.mse(SPARSE, result.mean, teacher) < 1e-11
    assert result.model.prior.density == pytest.approx(
        (teacher != 0).double().mean().item(), abs=1e-3
    )


@pytest.mark.parametrize(
    ("model", "learn"),
    [(SPARSE, []), (SPARSE, ["density"]), (SPARSE, ["channel.flip"])],
)
def test_what_cannot_be_learned_is_refused(model, learn):
    with pytest.raises(ValueError, match="EM can learn"):
        ta.EM(ta.GAMP(model), learn)


@pytest.mark.parametrize("unit", [1e-3, 10])
def test_a_law_written_as_a_mixture_is_learned_alike(unit):
    _, data = SPARSE.sample(400, 0.6, 0, dtype=torch.float64)
    data = ta.GLMData(data.F, unit * data.y)
    plain, mixture = (
        ta.solve(ta.EM(ta.GAMP(ta.GLM(prior, Linear(0.1)))), data, tol=1e-4)
        for prior in (GaussBernoulli(0.3), GaussianMixture([0, 0], [0, 1], [0.7, 0.3]))
    )
    torch.testing.assert_close(mixture.mean / unit, plain.mean / unit)
    assert mixture.model.prior.variances == pytest.approx((0, plain.model.prior.variance))


@pytest.mark.parametrize("layer", [ta.GAMP, ta.VAMP])
@pytest.mark.parametrize(
    ("prior", "channel", "alpha"),
    [
        (Rademacher(), Linear, 0.8),
        (Rademacher(), Abs, 2),
        (GaussBernoulli(0.1), Linear, 0.6),
        (ComplexGaussBernoulli(0.1), Linear, 0.6),
    ],
    ids=["binary", "modulus", "sparse", "complex"],
)
def test_a_signal_that_is_put_down_to_noise_is_reported(prior, channel, alpha, layer):
    _, data = ta.GLM(prior, channel(1e-3)).sample(400, alpha, 0)
    em = ta.EM(layer(ta.GLM(prior, channel(0.1))), "channel.noise")
    with pytest.warns(ta.ConvergenceWarning, match="put down to noise"):
        result = ta.solve(em, ta.GLMData(data.F, 6 * data.y), tol=1e-3, max_steps=60)
    assert result.status is not ta.Status.CONVERGED


def test_labels_that_are_nearly_all_noise_raise_no_doubt():
    model = ta.GLM(GaussBernoulli(0.1, variance=0.1), Linear(1.0))
    _, data = model.sample(200, 1.0, 0, batch=100, shared_matrix=True)
    result = ta.solve(ta.EM(ta.GAMP(model), "channel.noise"), data, tol=1e-3)
    assert (result.status == ta.Status.CONVERGED).all()


@pytest.mark.parametrize("learn", [None, "channel.noise"])
@pytest.mark.parametrize("brightness", [0.02, 0.0])
def test_a_dark_member_does_not_harm_its_batch(brightness, learn):
    teachers, data = SPARSE.sample(400, 0.6, 0, batch=4, shared_matrix=True)
    y = data.y.clone()
    y[0] = brightness * data.F @ teachers[0] + bool(brightness) * (y[0] - data.F @ teachers[0])
    found = ta.solve(ta.EM(ta.GAMP(SPARSE), learn), ta.GLMData(data.F, y), tol=1e-3)
    known = ta.solve(ta.GAMP(SPARSE), data, tol=1e-3)
    errors = [ta.metrics.mse(SPARSE, r.mean, teachers)[1:].mean() for r in (found, known)]
    assert errors[0] < 1.05 * errors[1]
    assert found.model.channel.noise == pytest.approx(1e-3, rel=3 * (2 / 600) ** 0.5)


def test_one_bright_member_among_many_dark_ones_is_accepted():
    _, data = SPARSE.sample(100, 0.6, 0, batch=400, shared_matrix=True)
    data.y[1:] *= 1e-3
    assert ta.EM(ta.GAMP(SPARSE)).init(data).mean.shape == (400, 100)

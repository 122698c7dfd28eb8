"""The defaults solve problems that the theory calls easy, at a size where chance still matters."""

import pytest
import torch

import theory
import torchamp as ta
from torchamp.channels import Abs, Door, Linear, ReLU, Sign
from torchamp.priors import Discrete, GaussBernoulli, Gaussian, Rademacher

N, RUNS = 1000, 20
ONES = Discrete([0, 1], [0.98, 0.02])
SIGNS = Discrete([-1, 0, 1], [0.025, 0.95, 0.025])
SPARSE = GaussBernoulli(0.05)
# Each is recovered exactly above its algorithmic threshold.
RECOVERED = [
    *((ONES, channel) for channel in (Abs(), Sign(), Linear(), ReLU())),
    *((SIGNS, channel) for channel in (Abs(), Sign())),
    *((SPARSE, channel) for channel in (Abs(), Linear(), ReLU())),
    *((Rademacher(), channel) for channel in (Abs(), Sign(), Door())),
    (GaussBernoulli(0.05, 1.0, 0.3), Abs()),
    (Discrete([0, 1], [0.9, 0.1]), Door(0.2)),
    (Gaussian(), Abs()),
]
pytestmark = pytest.mark.filterwarnings("ignore::torchamp.ConvergenceWarning")


def recovered(model, alpha, runs, layer=ta.GAMP):
    teachers, data = model.sample(N, alpha, 0, batch=runs, shared_matrix=True)
    result = ta.solve(layer(model), data)
    is_exact = ta.metrics.mse(model, result.mean, teachers) < 1e-6 * teachers.square().mean(-1)
    return (result.status == ta.Status.CONVERGED) & is_exact.numpy()


@pytest.mark.slow
def test_95_percent_are_recovered_at_one_and_a_half_times_the_threshold():
    shares = {}
    for prior, channel in RECOVERED:
        model = ta.GLM(prior, channel)
        alpha = 1.5 * theory.thresholds(model).algorithmic
        shares[f"{prior}, {channel}"] = recovered(model, alpha, RUNS).mean()
    assert sum(shares.values()) / len(shares) >= 0.95, shares
    # A model that succeeds 95% of the time falls below this once in 400 draws.
    assert min(shares.values()) >= 0.8, shares


@pytest.mark.slow
@pytest.mark.parametrize("channel", [Sign(), Sign(1e-4, 0.02)], ids=repr)
def test_one_bit_sensing_converges_to_the_theorys_angle(channel):
    model = ta.GLM(SPARSE, channel)
    teachers, data = model.sample(N, 2.0, 0, batch=RUNS, shared_matrix=True)
    result = ta.solve(ta.GAMP(model), data)
    assert (result.status == ta.Status.CONVERGED).mean() >= 0.95
    # The labels hide the teacher's length, which 50 weights leave uncertain by a tenth.
    errors = 1 - torch.cosine_similarity(result.mean, teachers, -1).square()
    expected = theory.amp_limit(model, 2.0).mse / 0.05
    assert errors.mean().item() == pytest.approx(expected, abs=4 * errors.std().item() / RUNS**0.5)


@pytest.mark.parametrize("layer", [ta.GAMP, ta.VAMP])
def test_a_sparse_teacher_of_any_likely_norm_is_found_from_moduli(layer):
    assert recovered(ta.GLM(ONES, Abs()), 0.6, 4, layer).all()


@pytest.mark.parametrize("layer", [ta.GAMP, ta.VAMP])
def test_the_length_that_sign_hides_settles_where_the_prior_puts_it(layer):
    model = ta.GLM(Gaussian(), Sign())
    teacher, data = model.sample(50, 40.0, 0)
    result = ta.solve(layer(model, start=1.3 * teacher, start_variance=0.01), data, max_steps=250)
    assert result.status is ta.Status.CONVERGED
    # The posterior of |x|^2 is the prior's chi-squared law, whatever the labels.
    assert (result.mean.square() + result.state.variance).mean() == pytest.approx(1, abs=0.01)

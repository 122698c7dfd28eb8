"""A sampler says whether its chains have mixed."""

import pytest
import torch

import torchamp as ta
from torchamp import channels, priors


@pytest.mark.parametrize("noise", [1e-2, 1e-4, 1e-6])
def test_langevin_has_the_exact_variance_at_low_noise(noise):
    model = ta.GLM(priors.Gaussian(), channels.Linear(noise))
    _, data = model.sample(n=30, alpha=2.0, seed=0, dtype=torch.float64)
    exact = torch.linalg.inv(data.F.T @ data.F / noise + torch.eye(30)).trace().item()
    found = ta.samplers.langevin(model, data)
    assert found.status is ta.Status.CONVERGED
    # 32 samples, each with about 10 directions that matter.
    assert found.members.var(0).sum() == pytest.approx(exact, rel=4 * (2 / 320) ** 0.5)


def test_chains_that_had_no_time_to_mix_say_so():
    model = ta.GLM(priors.Gaussian(), channels.Linear(1e-4))
    found = ta.samplers.langevin(model, model.sample(100, 0.5, 0)[1], steps=64)
    assert found.status is ta.Status.MAX_STEPS


@pytest.mark.parametrize(("alpha", "status"), [(0.2, "CONVERGED"), (1.4, "MAX_STEPS")])
def test_annealing_mixes_with_few_labels_and_not_in_the_hard_phase(alpha, status):
    model = ta.GLM(priors.Rademacher(), channels.Sign())
    assert ta.samplers.anneal(model, model.sample(300, alpha, 0)[1]).status.name == status

"""Whatever is drawn, a run that ends CONVERGED has about the error that it claims."""

import numpy as np
import pytest

import torchamp as ta
from torchamp import channels, priors
from torchamp._engine.loop import solve_quietly

CASES = 6


def pick(source, *options):
    return options[source.integers(len(options))]


def spread(source, low, high):
    return float(np.exp(source.uniform(np.log(low), np.log(high))))


def prior(source):
    sparse = priors.GaussBernoulli(source.uniform(0.1, 0.8))
    return pick(source, priors.Gaussian(), priors.Rademacher(), priors.Laplace(), sparse)


def channel(source):
    noise = pick(source, 0, spread(source, 1e-3, 1))
    kinds = channels.Linear, channels.Sign, channels.ReLU
    return pick(source, *(kind(noise) for kind in kinds), channels.Logistic(3))


def glm(source):
    return ta.GLM(prior(source), channel(source)), 300, spread(source, 0.2, 4)


def correlated(source):
    law = ta.inputs.PowerLaw(120, source.uniform(0.2, 2))
    return ta.GLM(prior(source), channel(source), inputs=law), 120, spread(source, 0.3, 4)


def classes(source):
    return (
        ta.GLM(priors.Gaussian(), channels.Argmax(pick(source, 2, 3, 5))),
        60,
        spread(source, 1, 5),
    )


def layers(source):
    hidden = [(pick(source, channels.ReLU(0.01), channels.Sign()), pick(source, 2, 3))]
    return ta.MultiLayer(priors.Gaussian(), hidden, channel(source)), 240, spread(source, 0.2, 2)


def coupled(source):
    alpha = source.uniform(0.3, 1.5)
    return (
        ta.CoupledGLM(
            prior(source), channel(source), blocks=4, width=1, forward=0.2, seed_alpha=1.3 * alpha
        ),
        400,
        alpha,
    )


def spiked(source):
    model = pick(source, ta.SpikedMatrix, ta.SpikedTensor)(priors.Rademacher())
    return model, 60 if model.order > 2 else 400, spread(source, 0.005, 0.6)


def groups(source):
    count = pick(source, 2, 3, 4, 6, 10)
    return (
        ta.SparseBlockModel(count, spread(source, 8, 20)),
        100 * count,
        spread(source, 0.002, 0.1),
    )


def codes(source):
    kind, most = pick(source, ("erasure", 0.5), ("flip", 0.1), ("gaussian", 0.9))
    return ta.LDPC(3, 6, kind), 300, source.uniform(0, most)


def planted(source):
    return pick(source, ta.PlantedColouring(3), ta.PlantedSAT(3)), 300, source.uniform(0.5, 7)


FAMILIES = [glm, correlated, classes, layers, coupled, spiked, groups, codes, planted]


@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.__name__)
def test_no_wrong_answer_is_marked_good(family):
    converged = 0
    for seed in range(CASES):
        model, n, control = family(np.random.default_rng([FAMILIES.index(family), seed]))
        teacher, data = model.sample(n, control, seed=seed)
        result = solve_quietly(model, data, max_steps=300, tol=1e-4)
        assert result.mean.isfinite().all()
        if result.status is ta.Status.CONVERGED:
            converged += 1
            error = ta.metrics.mse(model, result, teacher)
            # Near a threshold, single instances of this size stray by up to a factor of 2.
            assert error <= 3 * result.mean_variance + 0.05, (model, control, seed)
    assert converged >= CASES / 2

"""Work on the CPU stays there when another device is the default. Meta stands in for CUDA."""

import contextlib
import shutil

import numpy as np
import pytest
import scipy.sparse
import torch

import theory
import torchamp as ta
import train
from tests.parts.test_own_parts import Normal
from torchamp import channels, priors
from torchamp.estimators import AMPClassifier, AMPRegressor

SENSING = ta.GLM(priors.GaussBernoulli(0.2), channels.Linear(1e-3))
BINARY = ta.GLM(priors.Rademacher(), channels.Sign())
COMMITTEE = ta.GLM(priors.Gaussian(), channels.Committee(2))
SPIKED = ta.SparsePCA(0.3)
TABLE = np.random.default_rng(0).normal(size=(40, 6))


def draw(model, value=2.0):
    return model.sample(40, value, seed=0, device="cpu")


def solved(model, layer=ta.GAMP, value=2.0):
    teacher, data = draw(model, value)
    result = ta.solve(layer(model), data, max_steps=10)
    return [ta.metrics.evaluate(model, result, teacher).mse, result.mean_variance]


def on_matrix(F):
    return ta.solve(ta.GAMP(SENSING), ta.GLMData(F, TABLE[:, 0]), max_steps=3).mean


def compared():
    # A student's parameters start on the default device, as in torch, and none can leave meta.
    found = train.compare(BINARY, n=12, alphas=[2.0], seeds=1, epochs=4, methods=["amp", "wide"])
    shutil.rmtree(found.folder)
    return found.table["misclassification"].to_numpy()


CALLS = {
    "GAMP": lambda: solved(SENSING),
    "VAMP": lambda: solved(BINARY, ta.VAMP),
    "EM": lambda: solved(SENSING, lambda model: ta.EM(ta.GAMP(model))),
    "spectral start": lambda: solved(ta.GLM(priors.Laplace(), channels.Abs(1e-3))),
    "own prior": lambda: solved(ta.GLM(Normal(1.0), channels.Logistic())),
    "committee": lambda: solved(COMMITTEE),
    "soft committee": lambda: solved(ta.GLM(priors.Gaussian(), channels.SoftCommittee(2))),
    "spiked": lambda: solved(SPIKED, ta.LowRankAMP, 0.01),
    "spiked EM": lambda: solved(SPIKED, lambda model: ta.EM(ta.LowRankAMP(model)), 0.01),
    "array": lambda: on_matrix(TABLE),
    "sparse": lambda: on_matrix(scipy.sparse.csr_array(TABLE)),
    "regressor": lambda: (
        AMPRegressor().fit(TABLE[:, 1:], TABLE[:, :3].sum(1)).predict(TABLE[:, 1:])
    ),
    "classifier": lambda: AMPClassifier().fit(TABLE[:, 1:], TABLE[:, :3].sum(1) > 0).coef_,
    "theory": lambda: theory.amp_limit(ta.GLM(Normal(1.0), channels.Sign()), 1.0).mse,
    "committee theory": lambda: theory.state_evolution(COMMITTEE, 1.0, steps=2).mse,
    "spiked theory": lambda: theory.amp_limit(SPIKED, noise=0.01).mse,
    "Gibbs": lambda: theory.gibbs(BINARY, 1.0).misclassification,
    "compare": compared,
}


@contextlib.contextmanager
def meta_by_default():
    torch.set_default_device("meta")
    try:
        yield
    finally:
        torch.set_default_device(None)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::torchamp.ConvergenceWarning")  # the runs are cut short
@pytest.mark.parametrize("name", CALLS)
def test_the_default_device_changes_nothing(name, tmp_path, monkeypatch):
    if name == "compare" and torch.__version__ < "2.13":
        pytest.skip("This torch's Adam keeps its count of steps on the default device.")
    monkeypatch.chdir(tmp_path)
    with meta_by_default():  # first, since tables are cached
        found = CALLS[name]()
    np.testing.assert_allclose(found, CALLS[name](), rtol=1e-6)

"""Matrices that the model did not draw: doubting them, and learning their noise."""

import functools
import warnings

import numpy as np
import pytest
import torch
from sklearn.cluster import KMeans
from sklearn.datasets import load_wine
from sklearn.metrics import adjusted_rand_score
from sklearn.preprocessing import scale
from torch.testing import assert_close

import theory
import torchamp as ta
from tests.low_rank.test_amp import MODELS, WIGNER
from tests.support.layers import check_contract
from tests.support.parts import seeded
from torchamp.priors import Discrete, GaussBernoulli, Gaussian, Prior, Rademacher

N = 300
TABLE = ta.SpikedWishart(Rademacher(), Gaussian())
GAUSSIAN_TABLE, GAUSSIAN = ta.SpikedWishart(Gaussian(), Gaussian()), ta.SpikedMatrix(Gaussian())
each_kind = pytest.mark.parametrize(
    "model",
    [TABLE, WIGNER, *(pytest.param(m, marks=pytest.mark.slow) for m in (GAUSSIAN_TABLE, GAUSSIAN))],
    ids=["table", "Wigner", "Gaussian table", "Gaussian"],
)


def quietly(layer, Y, max_steps=60, tol=1e-3, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ta.ConvergenceWarning)
        return ta.solve(layer, ta.SpikedData(Y, **options), tol=tol, max_steps=max_steps)


def em(model, **options):
    return ta.EM(ta.LowRankAMP(model), **options)


def scales(spread, seed):
    return (spread * torch.randn(N, generator=seeded(seed))).exp()


@functools.cache
def noises(is_symmetric):
    """Of variance 1 / 4, with no spike. One member for each way to be other than white."""
    Z, loud = torch.randn(5, N, N, generator=seeded()), torch.ones(N)
    loud[7] = 2.5
    kinds = [
        Z[0] * scales(0.5, 1),
        Z[0] * scales(0.5, 2)[:, None],
        Z[1] * loud,
        Z[2] / Z[3:].square().mean(0).sqrt(),  # Student's t with two degrees of freedom
        Z[3] + Z[3].roll(1, 0) + Z[3].roll(1, 1),
    ]
    Y = torch.stack(kinds)
    Y = Y + Y.mT if is_symmetric else Y
    return 0.5 * Y / Y.std((-2, -1), keepdim=True)


def claims_a_spike(result):
    return (result.status == ta.Status.CONVERGED) & (result.mean_variance < 0.8).numpy()


@each_kind
def test_no_spike_is_vouched_for_in_noise_that_is_not_white(model):
    Y = noises(len(model.priors) == 1)
    assert not claims_a_spike(quietly(ta.LowRankAMP(model), Y)).any()
    assert not claims_a_spike(quietly(em(model), Y)).any()


@each_kind
def test_other_units_are_doubted_and_em_learns_them(model):
    teacher, data = model.sample(N, 0.25, 0)
    Y = data.Y * torch.tensor([1e-15, 0.1, 0.6, 3, 1e15])[:, None, None]
    assert (quietly(ta.LowRankAMP(model), Y[1:-1]).status != ta.Status.CONVERGED).all()
    learned, told = quietly(em(model), Y), quietly(ta.LowRankAMP(model), data.Y, noise=0.25)
    assert (learned.status == ta.Status.CONVERGED).all()
    errors = [ta.metrics.mse(model, result.mean, teacher) for result in (learned, told)]
    assert (errors[0] < errors[1] + 0.5 / N**0.5).all()
    assert (learned.state.noise / 0.25).log().abs().max() < 8 / N**0.5


@pytest.mark.parametrize("unit", [1e-20, 1e20])
def test_units_beyond_the_precision_are_refused(unit):
    with pytest.raises(ValueError, match="Rescale"):
        quietly(ta.LowRankAMP(WIGNER), unit * WIGNER.sample(20, 0.25, 0)[1].Y, noise=0.25)


def test_em_sees_that_uneven_noise_is_only_noise():
    result = quietly(em(TABLE), noises(False)[:3])
    assert (result.status == ta.Status.CONVERGED).all()
    assert (result.mean_variance > 0.99).all()


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("factor", [0.2, pytest.param(8, marks=pytest.mark.slow)])
def test_the_models_own_samples_raise_no_alarm(name, factor):
    model, noise = MODELS[name]
    noise *= max(factor, 1) if isinstance(model, ta.BlockModel) else factor
    data = model.sample(40 if model.order == 3 else 200, noise, 0, batch=3)[1]
    result = quietly(ta.LowRankAMP(model), data.Y, 30, noise=noise, observed=data.observed)
    assert (result.status != ta.Status.UNRELIABLE).all()


def test_em_recovers_a_raw_table_as_well_as_theory_allows():
    """Each row and column has its own units, each column an offset, and some are constant."""
    teacher, data = TABLE.sample(N, 0.2, 0)
    rows, columns = scales(1, 1), scales(4, 2)
    offsets = 30 * columns * torch.randn(N, generator=seeded(3))
    Y = rows[:, None] * data.Y * columns + offsets
    Y[:, :2] = torch.tensor([0, 0.1])
    result = ta.solve(em(TABLE), ta.SpikedData(Y))
    error = ta.metrics.mse(TABLE, result.mean, teacher).item()
    assert error == pytest.approx(theory.amp_limit(TABLE, 0.2).mse, abs=1.5 / N**0.5)
    assert result.mean_variance.item() == pytest.approx(error, abs=1.5 / N**0.5)
    state = result.state
    found = (state.row_scales[:, None] * state.column_scales)[:, 2:]
    assert (found / (0.2**0.5 * rows[:, None] * columns[2:])).log().square().mean() < 2 / N
    assert ((state.offsets - offsets) / columns)[2:].abs().max() < 5 / N**0.5
    assert_close(result.variance[N : N + 2], torch.ones(2))


@pytest.mark.parametrize("model", [TABLE, WIGNER], ids=["table", "Wigner"])
def test_em_trusts_the_quiet_rows_and_columns_more(model):
    """Here only the noise is uneven. Each weight's error is as claimed, and below even noise's."""
    teacher, data = model.sample(N, 0.4, 0)
    u, v = teacher[:N], teacher[-N:]
    signal, rows = u.outer(v) / N**0.5, scales(0.5, 1)
    columns = rows if model is WIGNER else scales(0.5, 2)
    result = quietly(em(model), signal + rows[:, None] * (data.Y - signal) * columns)
    assert result.status is ta.Status.CONVERGED
    errors = (result.mean * (result.mean @ teacher).sign() - teacher).square()
    assert errors.mean() < theory.amp_limit(model, 0.4).mse
    for half in columns < 1, columns > 1:
        claimed, error = (part[-N:][half].mean().item() for part in (result.variance, errors))
        assert claimed == pytest.approx(error, abs=3 * (2 * claimed / N) ** 0.5)


def test_em_comes_to_rest_on_a_nearly_noiseless_table():
    """Only the priors fix the factors' relative scale, and the part that offsets could explain."""
    teacher, data = GAUSSIAN_TABLE.sample(200, 1e-6, 0)
    result = quietly(em(GAUSSIAN_TABLE), data.Y, 150, tol=None)
    assert result.status is ta.Status.CONVERGED
    assert ta.metrics.mse(GAUSSIAN_TABLE, result.mean, teacher) < 4 / 200


def test_em_takes_gaps_and_a_graph_with_no_noise_given():
    teacher, data = TABLE.sample(N, 0.1, 0)
    known = torch.rand(N, N, generator=seeded()) < 0.5
    result = quietly(em(TABLE), data.Y * scales(1, 1) + 5, observed=known)
    assert result.status is ta.Status.CONVERGED
    error = ta.metrics.mse(TABLE, result.mean, teacher).item()
    assert error == pytest.approx(theory.amp_limit(TABLE, 0.2).mse, abs=1.5 / N**0.5)
    graph = ta.BlockModel(3)
    learned = quietly(em(graph), graph.sample(N, 0.03, 0)[1].Y).state.noise.item()
    assert learned == pytest.approx(0.03, rel=4 / N**0.5)


def test_em_clusters_a_real_table_but_less_well_than_k_means_on_standardised_columns():
    """The wines' features are correlated within a kind, which the model forbids, and EM says so."""
    X, kinds = load_wine(return_X_y=True)
    model = ta.MixtureClustering(3, len(X) / X.shape[1])
    with pytest.warns(ta.ConvergenceWarning, match="UNRELIABLE.*not white noise"):
        result = ta.solve(em(model), ta.SpikedData(X), tol=1e-3)
    ours = adjusted_rand_score(kinds, model.split(result.mean)[0].argmax(-1))
    k_means = adjusted_rand_score(kinds, KMeans(3, n_init=10, random_state=0).fit_predict(scale(X)))
    assert 0.8 * k_means < ours < k_means  # as the manual says


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Wishart", "lopsided", "clustering"])
def test_contract_of_em(name):
    model, noise = MODELS[name]
    _, data = model.sample(30, noise / 3, 0, dtype=torch.float64)
    check_contract(lambda **options: ta.EM(ta.LowRankAMP(model, **options)), data)


def test_what_em_refuses():
    with pytest.raises(ValueError, match="'noise' and any of"):
        em(WIGNER, learn=["noise", "column_scales"])
    with pytest.raises(NotImplementedError, match="not of a tensor"):
        em(MODELS["tensor"][0])
    with pytest.raises(ValueError, match="constant along each column"):
        quietly(em(TABLE), np.ones((5, 5)) * np.arange(5))


LOPSIDED = Discrete([-0.5, 2.02], [0.8, 0.2])  # of mean 0.004


class OnlyDenoises(Prior):
    def denoise(self, A, B):
        return LOPSIDED.denoise(A, B)

    def sample(self, shape, generator=None):
        return LOPSIDED.sample(shape, generator)


@pytest.mark.parametrize(
    "model",
    [
        ta.SpikedMatrix(LOPSIDED),
        ta.SpikedMatrix(OnlyDenoises()),
        ta.SpikedMatrix(LOPSIDED, 2),
        ta.SpikedMatrix(GaussBernoulli(0.2, 1.5, 2.0)),
        ta.SpikedWishart(Gaussian(), LOPSIDED),
    ],
    ids=["symmetric", "no log_partition", "rank 2", "sparse", "rectangular"],
)
def test_a_run_leaves_the_mirror_image(model):
    """Even if it starts there. At rank 2, only the first component does."""
    teacher, data = model.sample(N, 0.05, 0)
    signs = torch.tensor([-1.0, 1.0]) if model.rank == 2 else -1
    turned, right = (
        quietly(ta.LowRankAMP(model, start=start), data.Y, noise=0.05)
        for start in (signs * teacher, teacher)
    )
    errors = [ta.metrics.mse(model, result.mean, teacher).item() for result in (turned, right)]
    assert turned.status is ta.Status.CONVERGED
    assert errors[0] == pytest.approx(errors[1], abs=0.01)


def test_a_sign_that_the_data_cannot_settle_is_doubted():
    model = ta.SpikedMatrix(Gaussian(0.01))
    with pytest.warns(ta.ConvergenceWarning, match="up to its sign"):
        ta.solve(ta.LowRankAMP(model), model.sample(N, 0.1, 0)[1], tol=1e-3)

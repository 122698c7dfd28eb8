"""Bilinear AMP: its contract, what it finds, and how it fails."""

import dataclasses
import functools
import math

import pandas as pd
import pytest
import torch
from torch.testing import assert_close

import torchamp as ta
from tests.support.events import read_scalars
from tests.support.layers import check_contract, check_on_meta, unroll
from tests.support.parts import PRIORS, SCALAR_CHANNELS, f64

SPARSE, QUIET = ta.priors.GaussBernoulli(0.15), ta.channels.Linear(1e-4)
MODEL = ta.Dictionary(SPARSE, QUIET)
SMALL_MODELS = [
    ta.Dictionary(ta.priors.GaussBernoulli(0.4), ta.channels.Linear(0.1), 0.75),
    ta.Dictionary(ta.priors.Laplace(), ta.channels.ReLU(0.1), 2, observed=0.8),
]
each_small_model = pytest.mark.parametrize("model", SMALL_MODELS, ids=["linear", "masked"])


def solved(model, data, **options):
    return ta.solve(ta.BiGAMP(model, **options), data, tol=1e-3, max_steps=800)


@each_small_model
def test_the_contract(model):
    _, data = model.sample(4, 3.0, 1, dtype=torch.float64)
    check_contract(functools.partial(ta.BiGAMP, model), data)


@each_small_model
def test_batches_and_gradients_once_the_atoms_move(model):
    """The contract's three steps end while the atoms still stand."""
    _, data = model.sample(4, 3.0, 1, batch=(2, 1), dtype=torch.float64)
    mask = None if data.observed is None else data.observed[1, 0]
    one, layer = ta.DictionaryData(data.Y[1, 0], 4, mask), ta.BiGAMP(model)
    alone = unroll(layer, one, 13).mean
    assert not torch.equal(model.split(alone)[0], model.split(layer.init(one).mean)[0])
    assert_close(unroll(layer, data, 13).mean[1, 0], alone)
    assert torch.autograd.gradcheck(
        lambda damping: unroll(ta.BiGAMP(model, damping=damping), one, 13).mean,
        f64(0.6).requires_grad_(),
        fast_mode=True,
    )


@pytest.mark.slow
@pytest.mark.parametrize("part", PRIORS + SCALAR_CHANNELS, ids=repr)
def test_every_scalar_part_runs_on_any_device(part):
    prior, channel = (part, QUIET) if isinstance(part, ta.priors.Prior) else (SPARSE, part)
    model = ta.Dictionary(prior, channel, 2, observed=0.9)
    _, data = model.sample(6, 5.0, 0)
    assert unroll(ta.BiGAMP(model), data, 15).mean.isfinite().all()
    check_on_meta(ta.BiGAMP(model), data)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_cuda_agrees_with_cpu():
    _, data = MODEL.sample(16, 8.0, 0, dtype=torch.float64)
    on_gpu, on_cpu = (unroll(ta.BiGAMP(MODEL), d, 15).mean for d in (data.to("cuda"), data))
    assert_close(on_gpu.cpu(), on_cpu, rtol=0, atol=1e-6)


def test_with_known_atoms_the_codes_are_those_of_ridge_regression():
    """A Gaussian prior makes AMP's fixed point exact."""
    model = ta.Dictionary(ta.priors.Gaussian(), ta.channels.Linear(0.1), 2)
    teacher, data = model.sample(10, 3.0, 0, dtype=torch.float64)
    D = model.split(teacher)[0]
    layer = ta.BiGAMP(model, start=D, damping=0.3)
    first = state = layer.init(data)
    for _ in range(250):
        state = layer(state, data)
        held = {name: getattr(state, name) for name in ("mean", "variance")}
        held = {name: torch.cat([getattr(first, name)[:20], x[20:]]) for name, x in held.items()}
        state = dataclasses.replace(state, **held)
    ridge = torch.linalg.solve(D.T @ D / 10 + 0.1 * torch.eye(10).double(), D.T @ data.Y / 10**0.5)
    assert_close(model.split(state.mean)[1], ridge, rtol=0, atol=1e-7)


@pytest.mark.slow
def test_it_finds_the_atoms_nearly_as_well_as_if_it_knew_the_codes():
    teacher, data = MODEL.sample(16, 24.0, 0)
    result = solved(MODEL, data)
    D, X = MODEL.split(teacher)
    oracle = MODEL.atom_errors(torch.linalg.lstsq(X.T, data.Y.T).solution.T, D).mean()
    assert result.status is ta.Status.CONVERGED
    assert MODEL.atom_errors(MODEL.split(result)[0], D).mean() < 2 * oracle


def test_a_monitor_scores_up_to_the_order_of_the_atoms(tmp_path):
    teacher, data = MODEL.sample(16, 8.0, 0)
    layer = ta.BiGAMP(MODEL, start=-MODEL.split(teacher)[0].flip(-1))
    with ta.Monitor(tmp_path, teacher) as monitor:
        ta.solve(layer, data, max_steps=30, tol=0, monitor=monitor)
    curve = read_scalars(tmp_path / "amp")["mse"]
    assert curve[max(curve)] < 0.1 * SPARSE.density


def test_it_completes_a_matrix_to_the_error_that_counting_predicts():
    """Least squares on k unknowns and m entries errs on a new entry by noise k / (m - k)."""
    model = ta.Dictionary(ta.priors.Gaussian(), QUIET, aspect=25, observed=0.4)
    teacher, data = model.sample(3, 30.0, 0)
    holed = ta.DictionaryData(data.Y.where(data.observed, math.nan), 3, data.observed)
    result = solved(model, holed, cooling=50)
    unknowns, known = 3 * (75 + 90 - 3), int(data.observed.sum())
    error = (model.product(result) - model.product(teacher))[~data.observed].square().mean()
    assert result.status is ta.Status.CONVERGED
    expected = 1e-4 * unknowns / (known - unknowns)
    assert error == pytest.approx(expected, rel=4 * (2 / unknowns) ** 0.5)


@pytest.mark.slow
@pytest.mark.parametrize("alpha", [24.0, 32.0])
def test_no_member_that_misses_an_atom_is_marked_converged(alpha):
    teacher, data = MODEL.sample(16, alpha, 0, batch=12)
    layer = ta.BiGAMP(MODEL, cooling=200)
    with pytest.warns(ta.ConvergenceWarning):
        once = ta.solve(layer, data, state=layer.init(data))
    for result in once, ta.solve(layer, data):
        errors = MODEL.atom_errors(MODEL.split(result)[0], MODEL.split(teacher)[0]).amax(-1)
        assert (errors > 0.1).any() == (result is once)
        assert (errors[result.status == ta.Status.CONVERGED] < 0.01).all()


def doubts_after(model, data, steps=100, **options):
    layer = ta.BiGAMP(model, **options)
    found = layer.doubts(unroll(layer, data, steps), data)
    return " ".join(reason for reason, applies in found.items() if applies)


@pytest.mark.slow
def test_each_way_of_going_wrong_is_named():
    teacher, data = MODEL.sample(16, 24.0, 0)
    D, X = MODEL.split(teacher)
    assert doubts_after(MODEL, data, start=D) == ""
    assert "fewer known entries" in doubts_after(MODEL, MODEL.sample(16, 0.8, 0)[1], 2)
    twins = torch.cat([D[:, :1], D[:, :-1]], 1)
    assert "all but the same" in doubts_after(MODEL, data, 2, start=twins)
    too_few = ta.DictionaryData(data.Y, 4)
    assert "residuals are larger" in doubts_after(MODEL, too_few, start=D[:, :4])
    X = X.clone()
    X[1] = X[0].ne(0) * X[0].roll(1).add(1)
    paired = ta.DictionaryData(D @ X / 4, 16)
    assert "used together" in doubts_after(MODEL, paired, start=D)
    X[1] = X[2].roll(1) * (torch.arange(384) < 90)
    assert "far less" in doubts_after(MODEL, ta.DictionaryData(D @ X / 4, 16), start=D)
    X[1] = torch.randn(384, generator=torch.Generator().manual_seed(0))
    assert "normal law" in doubts_after(MODEL, ta.DictionaryData(D @ X / 4, 16), start=D)


@pytest.mark.parametrize("unit", [1e-4, 1e4])
def test_data_in_other_units_give_the_same_atoms(unit):
    model = ta.Dictionary(MODEL.prior, ta.channels.Linear(1e-4 * unit**2))
    teacher, data = ta.Dictionary(MODEL.prior, ta.channels.Linear(1e-4)).sample(8, 48.0, 0)
    result = ta.solve(ta.BiGAMP(model), ta.DictionaryData(unit * data.Y, 8))
    assert model.atom_errors(model.split(result)[0], model.split(teacher)[0]).max() < 1e-3


def test_a_run_that_cannot_fit_says_so_and_stays_finite():
    _, data = MODEL.sample(8, 10.0, 0)
    with pytest.warns(ta.ConvergenceWarning):
        result = ta.solve(ta.BiGAMP(MODEL), ta.DictionaryData(1e12 * data.Y, 8), max_steps=50)
    assert result.mean.isfinite().all()


def test_an_untrained_net_is_amp():
    _, data = MODEL.sample(8, 5.0, 0, batch=2)
    layer = ta.BiGAMP(MODEL)
    assert_close(ta.Unrolled(layer, 12)(data), unroll(layer, data, 12).mean)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda data: ta.BiGAMP(ta.GLM(SPARSE, QUIET)), "Dictionary"),
        (lambda data: ta.BiGAMP(MODEL, start="pca"), "'random' or the atoms"),
        (lambda data: ta.BiGAMP(MODEL, damping=1), "damping"),
        (lambda data: ta.BiGAMP(MODEL, cooling=-1), "cooling"),
        (lambda data: ta.BiGAMP(MODEL).init(data.Y), "DictionaryData"),
        (lambda data: ta.BiGAMP(MODEL, start=data.Y).init(data), "model.split"),
        (lambda data: ta.BiGAMP(ta.Dictionary(SPARSE, ta.channels.Sign())).init(data), "label"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(MODEL.sample(4, 3.0, 0)[1])


def test_the_command_prints_the_counting_bound(torchamp):
    code, printed = torchamp("thresholds dictionary --density 0.25")
    assert code == 0
    assert "counting bound is alpha = 2 " in printed


@pytest.mark.slow
def test_the_command_draws_the_transition(torchamp, tmp_path):
    code, printed = torchamp(
        "curve dictionary --aspect 1 --n 16 --alphas 1,20 --seeds 2 --out here"
    )
    assert code == 0
    assert "counting bound is alpha = 1.11111" in printed
    missed = pd.read_csv("here/results.csv").groupby("alpha").misclassification.mean()
    assert missed[1] > 0.8
    assert missed[20] < 0.1
    assert (tmp_path / "here/curve.png").exists()

"""The NumPy step for one small instance, held to the general one."""

import dataclasses
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import torchamp as ta
from tests.support.parts import each_dtype, seeded
from torchamp import channels, priors
from torchamp._engine.backends import backend_for
from torchamp._engine.states import tensors_of
from torchamp._glm import small_parts
from torchamp.operators import _dense

SENSING = ta.GLM(priors.GaussBernoulli(0.2), channels.Linear(1e-3))
BINARY = ta.GLM(priors.Rademacher(), channels.Sign())
RUNS = {
    "sensing": (SENSING, 0.6),
    "exact sensing": (ta.GLM(SENSING.prior, channels.Linear()), 0.8),
    "recovered": (BINARY, 2.5),
    "stuck": (BINARY, 1.0),
    "flips": (ta.GLM(priors.Gaussian(0.3, 2.0), channels.Sign(0.1, 0.05)), 3.0),
    "parts in torch": (ta.GLM(priors.Laplace(), channels.Logistic()), 2.0),
}
pytestmark = pytest.mark.filterwarnings("ignore::torchamp.ConvergenceWarning")


@each_dtype
@given(log_A=st.floats(-8, 10), density=st.floats(1e-4, 1), mean=st.floats(-2, 2))
def test_restated_priors(dtype, log_A, density, mean):
    A, rtol = 10**log_A, 2000 * torch.finfo(dtype).eps
    B = torch.linspace(-4, 4, 41, dtype=dtype) * (1 + A) ** 0.5
    for prior in BINARY.prior, priors.Gaussian(mean, 2), priors.GaussBernoulli(density, mean, 0.5):
        with np.errstate(all="ignore"):
            found = small_parts.restated(prior)(prior, A, B.numpy())
        for part, exact in zip(found, prior.denoise(A, B.double()), strict=True):
            atol = 10 * torch.finfo(dtype).eps * float(exact.abs().max())
            assert_close(torch.from_numpy(part), exact.to(dtype), rtol=rtol, atol=atol)


@each_dtype
@given(log_V=st.floats(-12, 2), noise=st.sampled_from([0, 0.1]), flip=st.sampled_from([0, 0.01]))
def test_restated_channels(dtype, log_V, noise, flip):
    V, y = 10**log_V, torch.tensor([1, -1], dtype=dtype).repeat(20)
    omega = torch.linspace(-25, 25, 40, dtype=dtype) * (V + noise) ** 0.5
    for channel in channels.Linear(noise), channels.Sign(noise, flip):
        found = small_parts.restated(channel)(channel, y.numpy(), omega.numpy(), V)
        for part, exact in zip(found, channel.score(y.double(), omega.double(), V), strict=True):
            eps = torch.finfo(dtype).eps
            atol = eps * float(exact.abs().max())
            assert_close(torch.from_numpy(part), exact.to(dtype), rtol=max(eps, 1e-11), atol=atol)


@pytest.mark.parametrize("damping", [None, 0.3])
@pytest.mark.parametrize("name", [*RUNS, "lasso", "a wrong label"])
def test_each_step_is_the_general_one(name, damping):
    model, alpha = RUNS.get(name, RUNS["sensing" if name == "lasso" else "recovered"])
    _, data = model.sample(60, alpha, seed=0, dtype=torch.float64)
    if name == "lasso":
        model = ta.GLM(priors.L1(0.1), channels.Linear(1.0))
    if name == "a wrong label":
        data.y[0] *= -1
    small, general = (ta.GAMP(model, damping=damping, backend=b) for b in ("auto", "torch"))
    state = general.init(data)
    assert backend_for(small, state, data).name == "numpy"
    assert backend_for(general, state, data).name == "torch"
    for _ in range(25):
        found, expected = small(state, data), general(state, data)
        # Near recovery V is tiny, and it magnifies the rounding of omega.
        slack = 1e-9 + 1e-14 / float(expected.V.sqrt())
        for ours, theirs in zip(tensors_of(found), tensors_of(expected), strict=True):
            assert_close(ours, theirs, rtol=0, atol=slack * (1e-3 + float(theirs.abs().max())))
        assert_close(small.change(state, found, data), general.change(state, expected, data))
        state = expected


@each_dtype
@pytest.mark.parametrize("name", RUNS)
def test_a_run_ends_alike_watched_or_not_and_in_torch(name, dtype):
    model, alpha = RUNS[name]
    _, data = model.sample(200, alpha, seed=0, dtype=dtype)
    unwatched, (*_, watched) = ta.solve(ta.GAMP(model), data), ta.iterate(ta.GAMP(model), data)
    assert (unwatched.steps, unwatched.status) == (watched.steps, watched.status)
    assert torch.equal(unwatched.mean, watched.mean)
    general = ta.solve(ta.GAMP(model, backend="torch"), data)
    assert general.status is unwatched.status is ta.Status.CONVERGED
    assert_close(unwatched.mean, general.mean, rtol=0, atol=1e-4)


def test_hooks_subclasses_and_derivatives_still_see_every_step():
    class Halved(priors.GaussBernoulli):
        def denoise(self, A, B):
            return super().denoise(A, B / 2)

    assert small_parts.restated(Halved(0.2)) is None
    _, data = SENSING.sample(50, 0.6, seed=0, dtype=torch.float64)
    layer, seen = ta.GAMP(SENSING), []
    layer.register_forward_hook(lambda *_: seen.append(None))
    assert ta.solve(layer, data).steps == len(seen)

    def total(noise):
        model = ta.GLM(SENSING.prior, channels.Linear(noise))
        return ta.solve(ta.GAMP(model), data, max_steps=4, tol=0).mean.sum()

    noise = torch.tensor(0.01, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(total, noise)
    layer = ta.GAMP(SENSING)
    state = dataclasses.replace(layer.init(data), _origin=None)
    assert torch.autograd.gradcheck(
        lambda y: layer(state, ta.GLMData(data.F, y)).mean,
        data.y.clone().requires_grad_(),
        check_forward_ad=True,
        fast_mode=True,
    )


@pytest.mark.parametrize("is_amd", [False, True])
@given(m=st.integers(1, 40), n=st.integers(1, 9))
def test_the_products_of_arrays_on_any_processor(is_amd, m, n):
    F = torch.randn(m, n, generator=seeded())
    a, g = F[0].numpy(), F[:, 0].numpy()
    with mock.patch.multiple(_dense, _IS_AMD=is_amd, _WORTH_BLOCKS=0):
        products = _dense.OnArrays(F)
    assert bool(products.cut) == (is_amd and m >= 8)
    assert_close(products.times(a, transpose=False), F.numpy() @ a)
    assert_close(products.times(g, transpose=True), g @ F.numpy())


def test_a_product_that_overflows_is_as_quiet_as_torchs(monkeypatch):
    monkeypatch.setattr(_dense, "_IS_AMD", True)
    F = _dense.Dense(torch.full((403, 400), 1e18))
    assert F.multiply(torch.full((400,), 1e20)).isinf().all()
    assert F.multiply_transposed(torch.full((403,), 1e20)).isinf().all()


def test_autocast_leaves_the_products_of_a_small_run_alone():
    _, data = SENSING.sample(600, 0.5, seed=0)
    with torch.autocast("cpu"):
        found = ta.solve(ta.GAMP(SENSING), data)
    assert torch.equal(found.mean, ta.solve(ta.GAMP(SENSING), data).mean)


def test_a_small_problem_waits_for_no_compiler():
    script = (
        "import sys, torchamp as ta\n"
        "c = ta.channels\n"
        "for channel in c.Sign(), c.Committee(3), c.SoftCommittee(2), c.SoftCommittee(2, 'relu'):\n"
        "    model = ta.GLM(ta.priors.Gaussian(), channel)\n"
        "    ta.solve(ta.GAMP(model), model.sample(200, 3.0, 0)[1], max_steps=2)\n"
        "print(sorted({'numba', 'triton', 'torch._inductor'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-Wignore", "-c", script], text=True) == "[]\n"

"""The compiled path against plain torch."""

import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import torchamp as ta
from tests.support.parts import each_channel, each_dtype, each_scalar_channel, seeded
from torchamp._core.units import Units
from torchamp._kernels import dense as kernels
from torchamp.operators._dense import Dense
from torchamp.operators._products import Products


@each_dtype
@given(m=st.integers(1, 40), n=st.integers(1, 70), batch=st.integers(1, 9), shared=st.booleans())
def test_products(dtype, m, n, batch, shared):
    F = torch.randn(*(() if shared else (batch,)), m, n, generator=seeded(), dtype=dtype)
    a = torch.randn(batch, n, generator=seeded(1), dtype=dtype)
    g = torch.randn(batch, m, generator=seeded(2), dtype=dtype)
    for backend in ("torch", "numba"):
        operator = Products(F, Units(), backend)
        assert_close(operator.multiply(a), (F * a[:, None]).sum(-1))
        assert_close(operator.multiply_transposed(g), (F * g[..., None]).sum(-2))


@each_dtype
@given(
    n=st.integers(1, 70), batch=st.integers(1, 10), shared=st.booleans(), threads=st.integers(1, 2)
)
def test_symmetric_products(dtype, n, batch, shared, threads):
    F = torch.randn(*(() if shared else (batch,)), n, n, generator=seeded(), dtype=dtype)
    F, a = (F + F.mT) / 2, torch.randn(batch, n, generator=seeded(1), dtype=dtype)
    usual = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        found = Products(Dense(F, is_symmetric=True), Units(), "numba").multiply(a)
    finally:
        torch.set_num_threads(usual)
    assert_close(found, (F * a[:, None]).sum(-1))


def test_a_spiked_step_does_not_read_the_upper_triangle():
    model = ta.SparsePCA(0.3)
    _, data = model.sample(50, 0.01, 0)
    layer = ta.LowRankAMP(model, backend="numba")
    state = layer.init(data)
    expected = layer(state, data).mean
    data.Y.add_(torch.full_like(data.Y, torch.nan).triu(4))
    assert torch.equal(layer(state, data).mean, expected)


@each_scalar_channel
@pytest.mark.parametrize("V", [1e-5, 0.02, 1.0])
def test_sweep_matches_float64_even_for_outlying_rows(channel, V):
    teacher, data = ta.GLM(ta.priors.Gaussian(), channel).sample(67, 9.0, 0)
    F, V = data.F.clone(), torch.tensor([V])
    F[5] *= 300
    a = teacher + V.sqrt() * torch.randn(67, generator=seeded())
    offset = 0.1 * V.sqrt() * torch.randn(len(F), generator=seeded(1))
    products, arguments = Products(F, Units(), "numba"), (a, offset, channel, data.y, V)
    fused = products._one_pass(*arguments, torch.ones(()))
    _, g, dg, field = fused or products._two_passes(*arguments, None)
    expected = channel.score(data.y.double(), F.double() @ a.double() - offset, V.double())
    # Rounding omega in float32 moves the score by this much, whatever the method.
    rounding = 1e-5 / V.item() ** 0.5
    for found, exact in zip((g, dg), expected, strict=True):
        assert_close(
            found.double(),
            exact,
            rtol=rounding,
            atol=3 * rounding * exact.abs().quantile(0.99).item() + 1e-6,
        )
    assert_close(field, g @ F, rtol=1e-4, atol=1e-5 * field.abs().max().item())


@pytest.mark.xdist_group("committee kernels")
@given(m=st.integers(1, 40), n=st.integers(16, 70))
def test_a_committees_sweep_takes_any_shape(m, n):
    model = ta.GLM(ta.priors.Gaussian(), ta.channels.Committee(2))
    F, a = torch.randn(m, n, generator=seeded()) / n**0.5, torch.randn(n, 2, generator=seeded(1))
    offset, V = torch.randn(m, 2, generator=seeded(2)), torch.eye(2)[None]
    products, y = Products(F, model._units, "numba"), model.channel.sample(F @ a)
    omega, g, _, field = products._one_pass(a, offset, model.channel, y, V, V[0, 0, 0])
    assert_close(omega, F @ a - offset)
    assert_close(field, F.T @ g)


def committee_sweep(channel, along, across, bits=None):
    """The arguments of `_one_pass`, for a V with these eigenvalues along and across the sum."""
    k, model = channel.k, ta.GLM(ta.priors.Gaussian(), channel)
    teacher, data = model.sample(37, 5.5, 0, bits=bits)
    V = across * torch.eye(k) + (along - across) / k
    a = teacher + torch.randn(37, k, generator=seeded()) @ torch.linalg.cholesky(V).T
    offset = 0.1 * across**0.5 * torch.randn(len(data.y), k, generator=seeded(1))
    products = Products(data.F, model._units, "numba")
    # Some rows get fields up to 3 deviations on the wrong side.
    wrong = -torch.arange(1, 7) * V[0, 0].sqrt() / 2 * torch.where(data.y[:6] < 0, -1, 1)
    offset[:6] = products.multiply(a)[:6] - wrong[:, None]
    return products, (a, offset, channel, data.y, V[None], V[0, 0])


@pytest.mark.xdist_group("committee kernels")
@pytest.mark.parametrize(
    ("along", "across"), [(0.1, 0.8), (0.03, 0.8), (0.5, 0.5), (0.6, 0.02), (1e-3, 2e-3)]
)
@pytest.mark.parametrize(
    ("k", "bits"),
    [(2, None), *(pytest.param(*case, marks=pytest.mark.slow) for case in [(3, None), (4, 8)])],
)
def test_a_committee_in_one_pass_is_the_exact_one(k, bits, along, across):
    products, arguments = committee_sweep(ta.channels.Committee(k), along, across, bits)
    (a, offset, channel, y, V, _), F = arguments, products.F.to_dense().double()
    omega, *found, field = products._one_pass(*arguments)
    assert_close(omega, (F @ a.double()).float() - offset)
    log_z, *expected = channel._exact(y.double(), omega.double(), V.double(), True)
    assert (log_z < -4.7).any()  # which the kernel leaves out
    for ours, exact in zip((*found, field), (*expected, F.T @ expected[0]), strict=True):
        assert_close(ours.double(), exact, rtol=1e-4, atol=1e-4 * exact.square().mean().sqrt())


@pytest.mark.xdist_group("committee kernels")
def test_a_table_hides_neither_a_users_score_nor_a_nan():
    class Doubled(ta.channels.Committee):
        def score(self, y, omega, V):
            return tuple(2 * part for part in super().score(y, omega, V))

    products, arguments = committee_sweep(ta.channels.Committee(2), 0.3, 0.5)
    (a, offset, _, *rest), usual = arguments, products.sweep(*arguments)
    doubled = products.sweep(a, offset, Doubled(2), *rest)
    assert_close(doubled.Ft_g, 2 * usual.Ft_g, rtol=1e-4, atol=1e-4)
    offset[9, 1] = torch.nan
    assert products.sweep(*arguments).Ft_g.isnan().all()


@each_channel
@each_dtype
def test_runs_agree(channel, dtype):
    model = ta.GLM(ta.priors.GaussBernoulli(0.5, 0.5), channel)
    _, data = model.sample(201, 1.5, 0, dtype=dtype)
    plain, tuned = (
        ta.solve(ta.GAMP(model, backend=backend), data, max_steps=5, tol=0)
        for backend in ("torch", "numba")
    )
    assert_close(tuned.mean, plain.mean, rtol=0, atol=1e-3 if dtype == torch.float32 else 1e-9)


def test_large_problems_use_the_kernel_unless_autograd_needs_torch(monkeypatch):
    calls, sweep = [], kernels.sweep
    monkeypatch.setattr(kernels, "sweep", lambda *args: calls.append(1) or sweep(*args))
    model = ta.GLM(ta.priors.Rademacher(), ta.channels.Sign())
    _, data = model.sample(4096, 1.0, 0)
    threads = torch.get_num_threads()
    tuned = ta.solve(ta.GAMP(model), data, max_steps=3, tol=0)
    assert (len(calls), torch.get_num_threads()) == (3, threads)
    data.F.requires_grad_()
    plain = ta.solve(ta.GAMP(model), data, max_steps=3, tol=0)
    assert (len(calls), plain.mean.requires_grad) == (3, True)
    assert_close(tuned.mean, plain.mean, rtol=0, atol=2e-5)


def test_kernels_load_late_and_from_the_cache():
    script = """
import sys, torchamp as ta
model = ta.GLM(ta.priors.Gaussian(), ta.channels.Sign())
data = model.sample(100, 2.0, 0)[1]
ta.solve(ta.GAMP(model), data)
assert not {"numba", "scipy", "tensorboard", "matplotlib", "pandas"} & set(sys.modules)
ta.solve(ta.GAMP(model, backend="numba"), data)
print(len(ta._kernels.dense._sweep.stats.cache_misses))
"""
    for _ in range(2):
        done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
    assert done.stdout == "0\n"


@pytest.mark.slow
def test_a_program_may_still_choose_its_start_method_and_fork():
    script = """
import multiprocessing, torch
from torchamp._kernels import dense as kernels
F, x = torch.rand(300, 300, generator=torch.Generator().manual_seed(0)), torch.ones(1, 300)
def check(*_):
    torch.testing.assert_close(kernels.multiply(F, x)[0], F.sum(1))
    return 0
def check_with_threads():
    check()
    torch.set_num_threads(2)
    kernels.multiply(F[:8], x)
torch.set_num_threads(2)
check()
multiprocessing.set_start_method("fork")
worker = multiprocessing.Process(target=check_with_threads, daemon=True)
worker.start()
worker.join(90)
assert worker.exitcode == 0
list(torch.utils.data.DataLoader([0], num_workers=1, collate_fn=check, timeout=90))
check()
assert torch.get_num_threads() == 2
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr

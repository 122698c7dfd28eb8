"""Committees by tables and kernels, held to the exact channel and to plain quadrature."""

import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import torchamp as ta
from tests.support.parts import each_dtype, f64, seeded
from torchamp._kernels import gpu
from torchamp.channels import Committee, SoftCommittee
from torchamp.channels._integrators.activations import ACTIVATIONS
from torchamp.channels._integrators.common_factors import split_covariance

# One process compiles each kernel, and not every one.
pytestmark = pytest.mark.xdist_group("committee kernels")


def problem(channel, along, across, rows, unevenness=0.05, seed=0):
    """Labels, fields and a V with roughly these eigenvalues along and across the units' sum."""
    k, source = channel.k, seeded(seed)
    identity = torch.eye(k, dtype=torch.float64)
    tilt, omega, noise = (torch.randn(n, k, generator=source).double() for n in (k, rows, rows))
    factor = torch.linalg.cholesky(across * identity + (along - across) / k)
    factor = factor @ (identity + unevenness * tilt)
    return channel.sample(0.7 * omega + noise @ factor.T, source), 0.7 * omega, factor @ factor.T


def assert_agree(found, expected, tolerance):
    """Each of ln Z, g and dg, relative to its own size or, if that is more, to the typical one."""
    for ours, theirs in zip(found, expected, strict=True):
        atol = tolerance * max(float(theirs.square().mean().sqrt()), 1)
        assert_close(ours.double(), theirs, rtol=tolerance, atol=atol)


@pytest.mark.slow
@each_dtype
@pytest.mark.parametrize(("along", "across"), [(0.1, 0.8), (0.5, 0.5), (0.4, 0.2), (1e-3, 2e-3)])
@pytest.mark.parametrize("k", [3, 4, 7, 10])
def test_the_sign_committee_is_the_exact_one(k, along, across, dtype):
    channel = Committee(k)
    y, omega, V = (part.to(dtype) for part in problem(channel, along, across, 40))
    y[:4] = 1  # some of which are very unlikely
    expected = channel._exact(y.double(), omega.double(), V.double(), True)
    found = channel._served_by("numba").log_partition_and_score(y, omega, V)
    assert_agree(found, expected, 1e-4 if dtype == torch.float32 else 1e-7)
    in_torch, is_trusted = channel._tabulated(y, omega, V, dtype, "torch")
    assert is_trusted.sum() > 30
    trusted = ([part[is_trusted] for part in parts] for parts in (in_torch, expected))
    assert_agree(*trusted, 1e-4 if dtype == torch.float32 else 1e-7)


@pytest.mark.slow
@each_dtype
@pytest.mark.parametrize("along", [0.01, 0.004, 0.001, 3e-4])
@pytest.mark.parametrize("k", [3, 4, 5])
def test_the_table_follows_units_whose_sum_is_almost_known(k, along, dtype):
    channel = Committee(k)
    y, omega, V = (part.to(dtype) for part in problem(channel, along, 0.8, 100, unevenness=0))
    expected = channel._exact(y.double(), omega.double(), V.double(), True)
    found = channel._served_by("numba").log_partition_and_score(y, omega, V)
    assert_agree(found, expected, 1e-4 if dtype == torch.float32 else 1e-7)


@pytest.mark.slow
@pytest.mark.parametrize("channel", [Committee(3), Committee(4), SoftCommittee(2, noise=0.1)])
def test_amp_takes_the_same_steps_with_kernels(channel):
    model = ta.GLM(ta.priors.Gaussian(), channel)
    _, data = model.sample(60, 5.0, seed=0, batch=2)
    found, expected = (
        ta.solve(ta.GAMP(model, backend=backend), data, max_steps=5, tol=0).mean
        for backend in ("numba", "torch")
    )
    assert 0 < (found - expected).abs().max() < 1e-4


def by_quadrature(channel, y, omega, V, nodes):
    """ln Z, g and dg, with Gauss-Legendre on either side of each unit's zero."""
    factor, (x, w) = torch.linalg.cholesky(V), map(f64, np.polynomial.legendre.leggauss(nodes))
    t, weights = V.new_zeros(1, 0), V.new_ones(1)
    for unit in range(channel.k):
        cut = (-(omega[unit] + t @ factor[unit, :unit]) / factor[unit, unit]).clamp(-5.6, 5.6)
        edges = torch.stack([torch.full_like(cut, -5.7), cut, torch.full_like(cut, 5.7)], -1)
        half = edges.diff()[..., None] / 2
        new = edges[:, :2, None] + half * (1 + x)
        weights = (weights[:, None, None] * half * w * (-0.5 * new**2).exp()).flatten()
        t = torch.cat([t.repeat_interleave(2 * nodes, 0), new.view(-1, 1)], -1)
    weights = weights * channel.label_log_likelihood(y, omega + t @ factor.T).exp()
    z, s = weights.sum(), t @ factor.inverse()
    g = weights @ s / z
    dg = (s.T * weights) @ s / z - V.inverse() - g * g[:, None]
    return z.log() - channel.k / 2 * np.log(2 * np.pi), g, dg


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize(
    ("k", "noise", "nodes"),
    [(2, 0.01, 200), (3, 0.02, 50), (4, 0.1, 18), pytest.param(5, 0.3, 12, marks=pytest.mark.slow)],
)
def test_the_soft_committee_is_good_to_a_thousandth(k, noise, nodes, activation):
    channel = SoftCommittee(k, activation, noise, weights=[0.5, 0.4, 0.6, -0.4, 0.5][:k])
    y, omega, V = problem(channel, 0.05, 0.3, 1, unevenness=0.1)
    expected = [part[None] for part in by_quadrature(channel, y[0], omega[0], V, nodes)]
    for backend in "auto", "numba":
        for dtype in torch.float32, torch.float64:
            arguments = (part.to(dtype) for part in (y, omega, V))
            found = channel._served_by(backend).log_partition_and_score(*arguments)
            assert_agree(found, expected, 1e-3)


def test_labels_far_from_a_soft_table_are_not_taken_for_their_echoes():
    channel, omega, V = SoftCommittee(2, "relu"), f64([[0.5, -0.2]]), 0.02 * torch.eye(2).double()
    y = torch.linspace(-6, 6, 201, dtype=torch.float64)
    exact = channel._exact(y, omega, V, True).log_z
    assert_close(channel.log_partition(y, omega, V), exact, rtol=0.02, atol=0.02)
    rough = channel.log_partition_and_score(y, omega.float(), V, tails=False)[0]
    assert torch.trapezoid(rough.exp(), y) == pytest.approx(1, abs=1e-4)


@given(st.integers(2, 5), st.floats(0.01, 1.5), st.floats(0, 0.15), st.integers(0, 99))
def test_a_split_adds_up_to_its_covariance(k, along, unevenness, seed):
    V = problem(Committee(k), along, 0.5, 1, unevenness, seed)[2].numpy()
    split = split_covariance(V, 1e-6)
    window = split.gamma / (1 + split.gamma) * np.outer(split.loadings, split.loadings)
    whole = np.eye(k) - window + (split.shifts.T * split.chances) @ split.shifts
    np.testing.assert_allclose(whole * np.outer(split.deviations, split.deviations), V, atol=1e-5)
    if unevenness == 0 and along <= 0.5:
        assert len(split.chances) == 1


def test_triton_is_refused_by_name_where_it_is_missing(monkeypatch):
    monkeypatch.setitem(sys.modules, "torchamp._kernels.triton_dense", None)
    with pytest.raises(ModuleNotFoundError, match="needs the package triton"):
        gpu.run("product", torch.ones(3))

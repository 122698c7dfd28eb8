"""What every form of F must do, against the plain tensor that it stands for."""

import numpy as np
import pytest
import scipy.fft
import scipy.linalg
import scipy.sparse
import scipy.sparse.linalg
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import torchamp as ta
from tests.support.parts import OPERATORS, each_dtype, each_operator, seeded
from torchamp._core.units import units_for
from torchamp.checks._devices import stays_on_device
from torchamp.operators import Compact, Cosine, Custom, Fourier, Hadamard, Sparse, Standardised
from torchamp.operators._products import Products

REAL = ta.GLM(ta.priors.GaussBernoulli(0.3), ta.channels.Linear(0.05))
COMPLEX = ta.GLM(ta.priors.ComplexGaussBernoulli(0.3), ta.channels.Linear(0.05))


def problem(build, n, dtype, batch=()):
    """A model, and its data with the operator and with the operator's entries."""
    operator = build(REAL.sample(n, 0.75, 0)[1].F).to(dtype)
    model = COMPLEX if operator.dtype.is_complex else REAL
    teacher = model.prior.sample((*batch, n), seeded())
    y = model.channel.sample(operator.multiply(teacher), seeded(1))
    return model, ta.GLMData(operator, y), ta.GLMData(operator.to_dense(), y)


def check_products(operator, batch, k):
    F, units = operator.to_dense(), units_for(k)
    products, source = Products(operator, units), seeded(1)
    g, a = (torch.randn(*batch, size, k, generator=source, dtype=F.dtype) for size in F.shape[-2:])
    assert_close(products.multiply(units.vectors(a)), units.vectors(F @ a))
    assert_close(products.multiply_transposed(units.vectors(g)), units.vectors(F.mH @ g))
    return F.abs().square()


@each_operator
@each_dtype
@pytest.mark.parametrize(("batch", "k"), [((), 1), ((3,), 2)])
def test_products(build, dtype, batch, k):
    operator = build(torch.randn(21, 32, generator=seeded())).to(dtype)
    squares = check_products(operator, batch, k)
    assert operator.dtype.to_real() == dtype
    assert "adjoint" in ta.checks.check_operator(operator)
    if isinstance(operator, Compact | Sparse | Standardised | Fourier | Hadamard):
        assert_close(operator._row_squares(), squares.sum(-1))
        assert_close(operator._column_squares(), squares.sum(-2))
    for total in operator._row_squares().sum(), operator._column_squares().sum():
        assert total.item() == pytest.approx(squares.sum().item(), rel=3 * (2 / (16 * 21)) ** 0.5)


@pytest.mark.parametrize("name", ["8 bits", "standardised"])
def test_a_batch_of_matrices(name):
    operator = OPERATORS[name](torch.randn(2, 21, 37, generator=seeded()))
    assert_close(operator._column_squares(), check_products(operator, (3, 2), 1).sum(-2))


@each_operator
@pytest.mark.parametrize("layer", [ta.GAMP, ta.VAMP])
def test_runs_agree(build, layer):
    model, *pair = problem(build, 128, torch.float64, (2,))
    # The fixed point of the mean hardly depends on the size that is estimated for the entries.
    atol = 0.02 if isinstance(pair[0].F, Custom) and layer is ta.GAMP else 1e-6
    atol = 1e-3 if isinstance(pair[0].F, Compact) else atol  # which adds its rounding to the noise
    found, expected = (ta.solve(layer(model), data, max_steps=25, tol=0) for data in pair)
    assert_close(found.mean, expected.mean, rtol=0, atol=atol)
    assert_close(found.predict(pair[0].F), found.predict(pair[1].F))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("bits", "channel"),
    [(8, ta.channels.Sign()), (16, ta.channels.Sign()), (8, ta.channels.Committee(2))],
)
def test_the_kernels_read_integers(bits, channel):
    model = ta.GLM(ta.priors.Gaussian(), channel)
    _, data = model.sample(101, 3.0, 0)
    F = Compact(data.F, bits)
    found = ta.solve(ta.GAMP(model, backend="numba"), ta.GLMData(F, data.y), max_steps=5, tol=0)
    expected = ta.solve(ta.GAMP(model), ta.GLMData(F.to_dense(), data.y), max_steps=5, tol=0)
    assert_close(found.mean, expected.mean, rtol=0, atol=1e-3)


@each_operator
def test_gradients(build):
    model, data, _ = problem(build, 8, torch.float64)

    def estimate(y):
        return ta.solve(ta.GAMP(model), ta.GLMData(data.F, y), max_steps=3, tol=0).mean

    assert torch.autograd.gradcheck(estimate, data.y.requires_grad_(), fast_mode=True)


# Torch has no sparse products on the meta device, and a user's functions are their own.
@pytest.mark.parametrize("name", sorted(OPERATORS.keys() - {"sparse", "custom"}))
@pytest.mark.parametrize("layer", [ta.GAMP, ta.VAMP])
def test_steps_stay_on_the_device(name, layer):
    model, data, _ = problem(OPERATORS[name], 16, torch.float64)
    data, layer = data.to("meta"), layer(model)
    state = layer(layer.init(data), data)
    with stays_on_device():
        state = layer(state, data)
    assert (state.mean.is_meta, state.mean.dtype) == (True, data.F.dtype)


@given(shape=st.lists(st.integers(1, 7), min_size=1, max_size=3), seed=st.integers(0, 99))
def test_fourier_and_cosine_match_scipy(shape, seed):
    source = np.random.default_rng(seed)
    x, mask = source.normal(size=shape), source.random(shape) < 0.6
    mask.flat[-1] = True
    for kind, transform in (Fourier, scipy.fft.fftn), (Cosine, scipy.fft.dctn):
        F = kind(mask).to(torch.float64)
        assert np.allclose(F.multiply(x.ravel()), transform(x, norm="ortho")[mask], atol=1e-12)
        assert np.allclose(F.multiply(F.to_dense().conj()), np.eye(mask.sum()), atol=1e-12)


@pytest.mark.parametrize("n", [1, 2, 32, 256, 2048])
def test_hadamard_matches_scipy(n):
    x = np.random.default_rng(0).normal(size=n)
    found = Hadamard(np.ones(n, bool)).to(torch.float64).multiply(x)
    assert np.allclose(found, scipy.linalg.hadamard(n) @ x / n**0.5, atol=1e-12)


@pytest.mark.parametrize("dtype", [float, complex, bool, np.int8, np.float32])
def test_every_sparse_form_and_linear_operator_is_taken(dtype):
    F = np.array([[1, 0, 0], [0, 1, 1j if dtype is complex else 0]], dtype)
    forms = [getattr(scipy.sparse, f"{kind}_array")(F) for kind in ("csr", "csc", "coo", "lil")]
    forms += [scipy.sparse.csr_matrix(F), torch.tensor(F).to_sparse()]
    for form in [*forms, scipy.sparse.linalg.aslinearoperator(F)]:
        operator = ta.GLMData(form, [1, 2]).F
        assert np.allclose(operator.multiply([1, 2, 3]), F @ [1, 2, 3])
        assert np.allclose(operator.multiply_transposed([1, 2]), F.conj().T @ [1, 2])


def test_a_sparse_design_is_solved_with_variances_by_coordinate():
    model = ta.GLM(ta.priors.GaussBernoulli(0.1), ta.channels.Linear(1e-6))
    source = np.random.default_rng(0)
    F = scipy.sparse.random_array(
        (1200, 2000), density=0.02, rng=source, data_sampler=source.standard_normal
    )
    teacher = model.prior.sample((2000,), seeded())
    result = ta.solve(ta.GAMP(model, variances="coordinate"), ta.GLMData(F, F @ teacher.numpy()))
    assert ta.metrics.mse(model, result.mean, teacher) < 1e-6


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: Fourier([0, 3, 5]), "boolean array"),
        (lambda: Cosine(np.zeros(4, bool)), "0 nonzero"),
        (lambda: Hadamard(np.ones(6, bool)), "Pad the signal to 8"),
        (lambda: Fourier(np.ones((2, 2), bool)).multiply(np.ones((2, 2))), "Flatten"),
        (lambda: Custom(lambda x: x.cumsum(-1), lambda y: y.cumsum(-1), (9, 9)), "transpose of"),
        (lambda: Custom(lambda x: x[:3], lambda y: y, (3, 9)), "last axis"),
        (lambda: Custom(torch.fft.fft, torch.fft.ifft, (4, 4)), "set dtype="),
        (lambda: Sparse(scipy.sparse.csr_array([[0, 1], [np.nan, 0]])), r"F\[1, 0\] is nan"),
        (lambda: Sparse(np.eye(2)), "Expected a sparse"),
        (lambda: Standardised(Fourier(np.ones(2, bool))), "real matrix"),
        (lambda: ta.GLMData(np.eye(2), [1, 2]).as_real(), "for a complex F"),
    ],
)
def test_mistakes(attempt, message):
    with pytest.raises((TypeError, ValueError), match=message):
        attempt()

"""`solve(model, data)` on the matrices that people have."""

import math
import warnings

import pytest
import scipy.sparse
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.sparse.linalg import aslinearoperator
from torch.testing import assert_close

import torchamp as ta
from tests.support.parts import seeded
from torchamp import channels, priors
from torchamp._engine.backends import backend_for
from torchamp._glm.balance import squared_scales
from torchamp._glm.matrix_checks import looks_ordinary
from torchamp.operators._dense import Dense

SPARSE = ta.GLM(priors.GaussBernoulli(0.1), channels.Linear(1e-4))
PERCEPTRON = ta.GLM(priors.Gaussian(), channels.Sign())


def normal(*shape, like, seed=5):
    return torch.randn(shape, generator=seeded(seed), dtype=like.real.dtype)


def with_means(F):
    return F + (1 + normal(F.shape[-1], like=F)) / F.shape[-1] ** 0.5


def with_a_factor(F):
    return 0.7**0.5 * F + 0.3**0.5 * normal(F.shape[-2], 1, like=F, seed=6) / F.shape[-1] ** 0.5


def columns(F):
    return F * torch.logspace(-0.5, 0.5, F.shape[-1])


def rows(F):
    return F * torch.logspace(-0.7, 0.7, F.shape[-2])[:, None]


def with_zeros(F):
    F = F.clone()
    F[..., ::50], F[..., ::40, :] = 0, 0
    return F


def orthogonal(F):
    U, _, Vh = torch.linalg.svd(F, full_matrices=False)
    return U @ Vh


COORDINATE = "variances='coordinate'"
# How each is made from a Gaussian matrix, and the layer that it needs under linear labels.
MATRICES = {
    "gaussian": (lambda F: F, "GAMP()"),
    "signs": (torch.sgn, "GAMP()"),
    "means": (with_means, "GAMP(centre=True)"),
    "columns": (columns, f"GAMP({COORDINATE})"),
    "rows": (rows, f"GAMP({COORDINATE})"),
    "zeros": (with_zeros, f"GAMP({COORDINATE})"),
    "means, columns": (lambda F: with_means(columns(F)), f"GAMP({COORDINATE}, centre=True)"),
    "factor": (with_a_factor, "VAMP()"),
    "neighbours": (lambda F: F + 0.7 * F.roll(1, -1), "VAMP()"),
    "orthogonal": (orthogonal, "VAMP()"),
    "factor, columns": (lambda F: columns(with_a_factor(F)), f"VAMP({COORDINATE})"),
    "factor, zeros": (lambda F: with_zeros(with_a_factor(F)), f"VAMP({COORDINATE})"),
    "all": (lambda F: with_means(rows(columns(with_a_factor(F)))), f"VAMP({COORDINATE})"),
}


def problem(model, kind, n, alpha, batch=(), seed=0):
    options = {"batch": batch, "shared_matrix": True, "dtype": torch.float64}
    teacher, data = model.sample(n, alpha, seed, **options)
    F = MATRICES[kind][0](data.F)
    F = F * len(F) ** 0.5 / F.norm()
    fields = F @ teacher if model.unit_count > 1 else teacher.to(F.dtype) @ F.T
    return teacher, ta.GLMData(F, model.channel.sample(fields, seeded(3)))


def described(layer):
    return f"{type(layer).__name__}({layer.extra_repr()})"


@pytest.mark.parametrize("kind", MATRICES)
def test_a_sparse_signal_is_found_nearly_as_well_as_by_an_oracle(kind):
    teacher, data = problem(SPARSE, kind, 400, 0.7)
    result = ta.solve(SPARSE, data, tol=1e-6)
    assert described(result.layer) == MATRICES[kind][1]
    assert (result.status, result.model, result.doubts) == (ta.Status.CONVERGED, SPARSE, ())
    # The oracle knows which weights are not zero.
    F = data.F[:, teacher != 0]
    least = torch.linalg.inv(F.T @ F / 1e-4 + torch.eye(F.shape[1])).trace() / 400
    assert ta.metrics.mse(SPARSE, result.mean, teacher) < 4 * least


@pytest.mark.parametrize("kind", MATRICES)
def test_a_gaussian_problem_gets_its_exact_posterior(kind):
    model, n = ta.GLM(priors.Gaussian(0.3), channels.Linear(0.1)), 200
    _, data = problem(model, kind, n, 1.5)
    covariance = torch.linalg.inv(data.F.T @ data.F / 0.1 + torch.eye(n))
    result = ta.solve(model, data)
    assert_close(result.mean, covariance @ (data.F.T @ data.y / 0.1 + 0.3), rtol=0, atol=1e-6)
    # Each weight's own variance fluctuates by a few times 1 / sqrt(N).
    assert (result.variance / covariance.diag()).log().square().mean().sqrt() < 3 / n**0.5


@pytest.mark.parametrize("kind", ["means", "factor", "factor, columns", "all"])
@pytest.mark.parametrize(
    ("model", "alpha"),
    [
        (ta.GLM(priors.GaussBernoulli(0.5), channels.Logistic(3)), 3.0),
        (ta.GLM(priors.ComplexGaussBernoulli(0.2), channels.Linear(0.01)), 0.8),
        (ta.GLM(priors.GaussBernoulli(0.2), channels.Linear(0.01), ta.inputs.Complex()), 0.4),
        (ta.GLM(priors.Gaussian(), channels.Abs(0.05), ta.inputs.Complex()), 3.0),
        pytest.param(ta.GLM(priors.Gaussian(), channels.Argmax(3)), 2.0, marks=pytest.mark.slow),
    ],
    ids=["logistic", "complex", "complex F", "complex F, moduli", "three classes"],
)
def test_in_a_batch_the_variance_is_the_error(model, alpha, kind):
    teachers, data = problem(model, kind, 150, alpha, batch=12)
    result = ta.solve(model, data, tol=1e-3)
    gaps = ta.metrics.mse(model, result.mean, teachers) - result.mean_variance
    assert gaps.mean().abs() < 4 * gaps.std() / 12**0.5
    assert result.mean_variance.mean() < 0.9 * model.prior.second_moment()


def test_the_scales_of_the_rows_mean_nothing_to_signs():
    """So the balanced run must give what the plain one gives without those scales."""
    for model in PERCEPTRON, ta.GLM(priors.Gaussian(), channels.Argmax(3)):
        _, data = problem(model, "factor", 150, 2.0)
        scaled = ta.solve(model, ta.GLMData(rows(data.F), data.y), tol=1e-4)
        plain = ta.solve(model, data, tol=1e-4)
        assert [described(r.layer) for r in (scaled, plain)] == [f"VAMP({COORDINATE})", "VAMP()"]
        assert (scaled.mean - plain.mean).square().mean() < 1 / 150


def test_the_balanced_free_entropy_is_the_evidence():
    model, n = ta.GLM(priors.Gaussian(), channels.Linear(0.1)), 200
    for kind in "all", "factor, zeros":
        _, data = problem(model, kind, n, 1.5)
        covariance = data.F @ data.F.T + 0.1 * torch.eye(len(data.y))
        exact = torch.distributions.MultivariateNormal(0 * data.y, covariance).log_prob(data.y)
        assert abs(ta.solve(model, data).free_entropy(data) - exact / n) < 1 / n


@pytest.mark.parametrize("kind", ["gaussian", "means", "factor, columns", "all"])
@pytest.mark.parametrize(
    "form",
    [
        scipy.sparse.csr_array,
        lambda F: aslinearoperator(F.numpy()),
        lambda F: ta.operators.Compact(F, bits=16).to(torch.float64),
    ],
    ids=["sparse", "products", "16 bits"],
)
def test_any_form_of_a_matrix_is_solved(form, kind):
    teacher, data = problem(SPARSE, kind, 300, 0.7)
    dense, found = (ta.solve(SPARSE, d, tol=1e-6) for d in (data, ta.GLMData(form(data.F), data.y)))
    errors = [ta.metrics.mse(SPARSE, result.mean, teacher) for result in (dense, found)]
    assert found.status is ta.Status.CONVERGED
    assert errors[1] < 2 * errors[0]


def test_fast_transforms_get_vamp_and_lazy_matrices_gamp():
    teacher, lazy = SPARSE.sample(256, 0.5, 0, lazy=True)
    F = ta.operators.Cosine(torch.rand(256, generator=seeded()) < 0.5, scramble=0)
    assert described(SPARSE.layer_for(ta.GLMData(F, F.multiply(teacher)))) == "VAMP()"
    assert described(SPARSE.layer_for(lazy)) == "GAMP()"


def test_one_layer_serves_members_with_unlike_matrices():
    teachers, data = SPARSE.sample(300, 0.7, 0, batch=3, dtype=torch.float64)
    F = torch.stack([data.F[0], columns(data.F[1]), with_a_factor(data.F[2])])
    y = SPARSE.channel.sample((F @ teachers[..., None])[..., 0], seeded())
    result = ta.solve(SPARSE, ta.GLMData(F, y), tol=1e-6)
    assert described(result.layer) == f"VAMP({COORDINATE})"
    assert (ta.metrics.mse(SPARSE, result.mean, teachers) < 1e-4).all()


@settings(max_examples=25)
@given(n=st.integers(48, 300), alpha=st.floats(0.2, 4), seed=st.integers(0, 99))
def test_a_gaussian_matrix_gets_plain_gamp_on_its_tuned_path(n, alpha, seed):
    _, data = PERCEPTRON.sample(n, alpha, seed)
    layer = PERCEPTRON.layer_for(data)
    assert described(layer) == "GAMP()"
    assert backend_for(layer, layer.init(data), data).name == "numpy"


def test_the_quick_look_passes_gaussian_matrices_and_no_others():
    assert all(looks_ordinary(PERCEPTRON.sample(200, 1.0, s)[1]._matrix) for s in range(20))
    for kind in list(MATRICES)[2:]:
        assert not looks_ordinary(problem(PERCEPTRON, kind, 200, 0.7)[1]._matrix), kind


def test_what_the_quick_look_misses_is_mended_after_the_run():
    teacher, data = SPARSE.sample(300, 2.0, 0, dtype=torch.float64)
    F, unseen = data.F.clone(), torch.arange(600) % 75 >= 6
    F[unseen] += 0.3 * normal(600, 1, like=F)[unseen] * normal(300, like=F) / 300**0.5
    data = ta.GLMData(F, SPARSE.channel.sample(F @ teacher, seeded()))
    assert described(SPARSE.layer_for(data)) == "GAMP()"
    result, (*_, last) = ta.solve(SPARSE, data), ta.iterate(SPARSE, data)
    assert (described(result.layer), result.status) == ("VAMP()", ta.Status.CONVERGED)
    assert torch.equal(last.mean, result.mean)


def test_a_layer_that_is_given_is_never_replaced():
    layer, (_, data) = ta.GAMP(SPARSE), problem(SPARSE, "factor", 200, 0.7)
    with pytest.warns(ta.ConvergenceWarning, match="use VAMP") as caught:
        result = ta.solve(layer, data, max_steps=50)
    assert result.layer is layer
    assert result.doubts[0] in str(caught[0].message)
    assert caught[0].filename == __file__


def test_the_chosen_layer_serves_em_and_an_unrolled_net():
    teacher, data = problem(SPARSE, "factor, columns", 400, 0.7)
    layer = ta.GLM(priors.GaussBernoulli(0.4), channels.Linear(0.1)).layer_for(data)
    learned = ta.solve(ta.EM(layer), data, tol=1e-5).model
    assert learned.prior.density == pytest.approx((teacher != 0).double().mean().item(), abs=0.02)
    assert abs(math.log(learned.channel.noise / 1e-4)) < 4 * (2 / 240) ** 0.5
    net = ta.Unrolled(SPARSE.layer_for(data), depth=3)
    ta.metrics.mse(SPARSE, net(data), teacher).backward()
    assert net.layers[0].onsager.grad.abs() > 0


def test_scales_are_found_beneath_means_that_swamp_them():
    F = SPARSE.sample(300, 2.0, 0, dtype=torch.float64)[1].F
    found = squared_scales(Dense(rows(columns(F)) + 30 * with_means(0 * F)))
    ones = torch.ones_like(F)
    for squares, scales in zip(found, (rows(ones)[:, 0], columns(ones)[0]), strict=True):
        assert (squares / scales.square()).log().std() < 2 * (2 / 300) ** 0.5


def test_a_family_with_one_layer_refuses_other_matrices_before_the_run():
    deep = ta.MultiLayer(priors.Gaussian(), [(channels.Sign(), 2)], channels.Linear(0.1))
    data = deep.sample(200, 1.0, 0)[1]
    with pytest.raises(NotImplementedError, match=r"No layer suits.*weights\[0\]"):
        ta.solve(deep, ta.MultiLayerData(data.F, data.y, [with_means(data.weights[0])]))
    design = {"blocks": 4, "width": 1, "forward": 0.1, "seed_alpha": 0.5}
    coupled = ta.CoupledGLM(SPARSE.prior, SPARSE.channel, **design)
    with pytest.raises(NotImplementedError, match=r"No layer suits.*design"):
        ta.solve(coupled, SPARSE.sample(400, 0.4, 0)[1])


def test_a_users_model_names_its_own_layer():
    class Mine(ta.GLM):
        default_layer = ta.VAMP

    _, data = SPARSE.sample(100, 0.7, 0)
    with warnings.catch_warnings(action="ignore"):
        assert type(ta.solve(Mine(SPARSE.prior, SPARSE.channel), data).layer) is ta.VAMP
    with pytest.raises(TypeError, match="names no layer"):
        ta.solve(ta.Model(), data)

"""AMP that assumes another model than the teacher's, and its theory."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.linear_model import Lasso

import theory
import torchamp as ta
from tests.support.statistics import assert_mean, two_sizes
from torchamp.channels import Abs, Committee, Door, Linear, Logistic, ReLU, Sign
from torchamp.priors import L1, GaussBernoulli, Gaussian, Laplace, Rademacher

SPARSE = ta.GLM(GaussBernoulli(0.1), Linear(0.01))
NOISY = ta.GLM(Gaussian(), Sign(flip=0.1))
PAIRS = [
    (SPARSE, ta.GLM(GaussBernoulli(0.5), Linear(0.01)), 0.5),
    (ta.GLM(GaussBernoulli(0.2), Linear(0.01)), ta.GLM(GaussBernoulli(0.2), Linear(0.1)), 0.6),
    (NOISY, ta.GLM(Gaussian(), Sign(noise=0.25)), 3.0),
    (NOISY, ta.GLM(Laplace(), Linear(1.0)), 2.0),
    (ta.GLM(Gaussian(), ReLU(0.1)), ta.GLM(Gaussian(0.2), ReLU(0.3)), 2.0),
]
REFERENCE = [
    (0.088217, 0.010297, 0.032872),
    (0.114373, 0.058323, 0.058177),
    (0.589510, 0.403136, 0.259173),
]
FIELDS = "overlap", "mse", "variance", "label_mse", "misclassification", "free_entropy"


def lasso(penalty):
    return ta.GLM(L1(penalty), Linear(1.0))


@pytest.mark.parametrize(("pair", "expected"), list(zip(PAIRS, REFERENCE, strict=False)))
def test_reference_values(pair, expected):
    model, student, alpha = pair
    found = theory.amp_limit(model, alpha, student=student)
    assert (found.overlap, found.mse, found.variance) == pytest.approx(expected, abs=1e-6)
    assert theory.state_evolution(model, alpha, 30, student=student).mse[-1] == pytest.approx(
        found.mse, rel=1e-4
    )


@pytest.mark.parametrize(
    ("model", "alphas"),
    [
        (ta.GLM(Rademacher(), Sign()), [1.0, 1.492, 1.493]),
        (ta.GLM(GaussBernoulli(0.1), Linear()), [0.207, 0.208]),
        (ta.GLM(Rademacher(), Linear(0.05)), [0.56, 0.57]),
        pytest.param(ta.GLM(Laplace(), Logistic()), [2.0], marks=pytest.mark.slow),
        pytest.param(ta.GLM(Rademacher(), Door()), [1.0, 1.5, 1.6], marks=pytest.mark.slow),
        pytest.param(ta.GLM(Gaussian(), Abs()), [1.0], marks=pytest.mark.slow),
    ],
)
def test_the_right_model_gives_the_matched_theory_on_both_sides_of_a_jump(model, alphas):
    for predict, where in (theory.amp_limit, [alphas]), (theory.state_evolution, [alphas[-1], 4]):
        own, matched = predict(model, *where, student=model), predict(model, *where)
        for name in FIELDS[: None if predict is theory.amp_limit else -1]:
            assert getattr(own, name) == pytest.approx(getattr(matched, name), abs=2e-6)


@settings(max_examples=8)
@given(alpha=st.floats(0.2, 5), noise=st.floats(0.01, 2), assumed=st.floats(0.01, 2))
def test_a_gaussian_student_is_ridge_regression(alpha, noise, assumed):
    model, student = ta.GLM(Rademacher(), Linear(noise)), ta.GLM(Gaussian(), Linear(assumed))
    found = theory.amp_limit(model, alpha, student=student)
    assert found.mse == pytest.approx(
        theory.convex_student(model, alpha, "square", assumed).mse, rel=1e-6
    )
    assert found.mse >= theory.bayes_optimal(model, alpha).mse
    assert found.replicon < 1


@two_sizes
@pytest.mark.parametrize(("model", "student", "alpha"), PAIRS)
def test_amp_follows_the_theory(model, student, alpha, n):
    teachers, data = model.sample(n, alpha, 0, batch=12)
    results = list(ta.iterate(ta.GAMP(student, damping=0), data, max_steps=6, tol=0))
    predicted = theory.state_evolution(model, alpha, 6, student=student)
    for step in 0, 5:
        found = ta.metrics.evaluate(model, results[step], teachers, test_samples=3000)
        assert_mean(results[step].mean_variance, predicted.variance[step], n)
        for name in ["mse", "label_mse"] + ["misclassification"] * model.has_classes:
            assert_mean(getattr(found, name), getattr(predicted, name)[step], n)


@two_sizes
def test_the_lasso_is_scikit_learns(n):
    best = theory.best_penalty(SPARSE, 0.5)
    errors = [
        theory.amp_limit(SPARSE, 0.5, student=lasso(factor * best)).mse
        for factor in (0.95, 1, 1.05, 5)
    ]
    assert np.argmin(errors) == 1
    teachers, data = SPARSE.sample(n, 0.5, 0, batch=16, dtype=torch.float64)
    for penalty, predicted in (best, errors[1]), (5 * best, errors[3]):
        solver = Lasso(penalty / (n // 2), fit_intercept=False, max_iter=10_000)
        found = [solver.fit(F, y).coef_.copy() for F, y in zip(data.F, data.y, strict=True)]
        assert_mean(np.square(found - teachers.numpy()).mean(-1), predicted, n)


def test_the_noiseless_lassos_error_falls_as_the_square_of_the_penalty():
    model = ta.GLM(GaussBernoulli(0.1), Linear())
    errors = [theory.amp_limit(model, 0.6, student=lasso(p)).mse / p**2 for p in (1e-4, 1e-6, 1e-8)]
    assert errors == pytest.approx(errors[:1] * 3, rel=0.01)


def test_a_small_penalty_recovers_up_to_the_donoho_tanner_line():
    model = ta.GLM(GaussBernoulli(0.5 * theory.donoho_tanner(0.5)), Linear())
    larger, smaller = (
        theory.amp_limit(model, [0.48, 0.52], student=lasso(p)) for p in (1e-4, 1e-5)
    )
    # Below the line the error stays, and above it falls as the square of the penalty.
    assert larger.mse / smaller.mse == pytest.approx([1, 100], rel=0.05)


def test_amp_settles_only_where_replica_symmetry_is_stable():
    model, found = ta.GLM(Rademacher(), Linear(0.3)), {}
    _, data = model.sample(1000, 0.7, 0)
    for noise in 0.5, 0.02:
        student = ta.GLM(Rademacher(), Linear(noise))
        *_, before, last = ta.iterate(ta.GAMP(student, damping=0), data, max_steps=60, tol=0)
        is_moving = (last.mean - before.mean).abs().max() > 0.1
        found[noise] = theory.amp_limit(model, 0.7, student=student).replicon > 1, bool(is_moving)
    assert found == {0.5: (False, False), 0.02: (True, True)}


@two_sizes
@pytest.mark.parametrize("kind", ["parameters", "threshold"])
def test_an_unrolled_net_follows_the_theory_of_its_layers(kind, n):
    layer = ta.GAMP(PAIRS[0][1], damping=0)
    if kind == "threshold":
        net = ta.Unrolled(layer, 4, learn=(), denoiser=torch.nn.Softshrink(1.2))
    else:
        net = ta.Unrolled(layer, 4, learn=["prior.density", "channel.noise", "variance"])
        for index, parameter in enumerate(net.parameters()):
            parameter.data += (-0.8, 0.3)[index % 2]
    teachers, data = SPARSE.sample(n, 0.5, 0, batch=32)
    predicted = theory.state_evolution(SPARSE, 0.5, 4, student=net).mse[-1]
    assert_mean(ta.metrics.mse(SPARSE, net(data), teachers).detach(), predicted, n)


def moved_onsager():
    net = ta.Unrolled(ta.GAMP(SPARSE), 2)
    net.layers[1].onsager.data += 0.1
    return net


@pytest.mark.parametrize(
    ("model", "student", "message"),
    [
        (SPARSE, NOISY, "impossible for Sign"),
        (SPARSE, ta.GLM(Gaussian(), Abs()), "impossible for Abs"),
        (SPARSE, Gaussian(), "takes a GLM"),
        (NOISY, ta.GLM(Gaussian(), Committee(3)), "one hidden unit"),
        (lasso(1.0), SPARSE, "draws no teachers"),
        (ta.GLM(Gaussian(), Sign(), ta.inputs.PowerLaw(10, 1.0)), NOISY, "white, real inputs"),
        (SPARSE, moved_onsager(), "learned its onsager"),
        (
            SPARSE,
            ta.Unrolled(ta.GAMP(SPARSE), 1, denoiser=torch.nn.Softmax(-2)),
            "each entry alone",
        ),
    ],
)
def test_what_is_not_covered_is_refused(model, student, message):
    with pytest.raises((TypeError, ValueError, NotImplementedError), match=message):
        theory.amp_limit(model, 1.0, student=student)


@pytest.mark.slow
def test_curve_draws_it_in_a_folder_of_its_own(torchamp):
    words = "curve cdma --noise 0.3 --n 200 --seeds 2 --alphas 0.7,2 --max-steps 30 --out here"
    code, printed = torchamp(words, "--student-channel Linear(0.02)")
    assert code == 0
    assert "unstable at alpha = 0.7" in printed
    code, printed = torchamp(words, "--student-channel Linear(0.5)")
    assert (code, "other settings" in printed) == (2, True)

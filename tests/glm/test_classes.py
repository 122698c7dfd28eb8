"""Several classes: their channels, AMP, theory, students and tables."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch
from scipy import stats
from sklearn import datasets
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch.testing import assert_close

import theory
import torchamp as ta
import train
from tests.support.parts import f64, seeded
from tests.support.statistics import assert_mean, two_sizes
from torchamp.channels import Argmax, Committee, Logistic, Sign, SoftCommittee, Softmax
from torchamp.estimators import AMPClassifier
from torchamp.priors import GaussBernoulli, Gaussian, Rademacher

THREE = ta.GLM(Gaussian(), Argmax(3))
SKEWED = f64([[1.0, 0.3, -0.1], [0.3, 0.7, 0.2], [-0.1, 0.2, 1.3]])


@pytest.mark.parametrize(
    ("many", "one"), [(Argmax(2), Sign()), (Softmax(2, 1.5), Logistic(1.5))], ids=repr
)
@pytest.mark.parametrize("variance", [1e-4, 0.3, 20.0])
@pytest.mark.parametrize("rows", [1, 50])  # without a table, and with one
def test_two_classes_are_the_perceptron_far_into_the_tails(many, one, variance, rows):
    reach = 20 * (variance + isinstance(many, Softmax)) ** 0.5 / 2
    gap = torch.linspace(-reach, reach, rows, dtype=torch.float64)
    omega, V = torch.stack([0 * gap, gap], -1) + 3, variance * torch.eye(2, dtype=torch.float64) + 5
    log_z, g, dg = many.log_partition_and_score(f64(1), omega, V)
    expected = one.log_partition_and_score(f64(1), gap, f64(2 * variance))
    for found, right in zip((log_z, g[:, 1], dg[:, 1, 1]), expected, strict=True):
        assert_close(found, right, rtol=1e-5, atol=1e-6 * (1 + right.abs().max()))


def test_three_classes_are_exact_for_any_covariance():
    omega, differences = f64([0.4, -0.9, 0.7]), f64([[1, -1, 0], [1, 0, -1]])
    normal = stats.multivariate_normal(cov=differences @ SKEWED @ differences.T, seed=0)
    expected = normal.cdf(differences @ omega)
    assert Argmax(3).log_partition(f64(0), omega, SKEWED).exp() == pytest.approx(expected, abs=2e-5)

    nodes, weights = map(f64, np.polynomial.hermite_e.hermegauss(30))
    z = omega + torch.cartesian_prod(nodes, nodes, nodes) @ torch.linalg.cholesky(SKEWED).T
    shares = torch.cartesian_prod(*[weights / weights.sum()] * 3).prod(-1)
    assert_close(
        Softmax(3).predictive_probabilities(omega, SKEWED),
        shares @ z.softmax(-1),
        rtol=0,
        atol=1e-6,
    )


@pytest.mark.parametrize("channel", [Argmax(10), Softmax(10, 3.0)], ids=repr)
def test_one_rule_for_all_labels_agrees_with_a_rule_for_each(channel):
    omega, V = (
        torch.randn(20, 10, generator=seeded(), dtype=torch.float64),
        0.3 * torch.eye(10, dtype=torch.float64),
    )
    log_z, g, _ = channel.log_partition_and_score(f64(channel.labels), omega[:, None], V)
    probs, information = channel.fisher_information(omega, V)
    assert_close(probs, log_z.exp(), rtol=0, atol=1e-6)
    assert_close(information, (probs[..., None] * g).mT @ g, rtol=0, atol=1e-4)


# At K = 5, a misclassification of 0.3068 has been quoted. Plain sampling, below, gives 0.3053.
@pytest.mark.parametrize(
    ("k", "alpha", "q", "wrong"),
    [
        (3, 2, 0.6527, 0.2887),
        (3, 5, 0.8952, 0.1541),
        pytest.param(5, 4, 0.7717, 0.3053, marks=pytest.mark.slow),
    ],
)
def test_reference_values(k, alpha, q, wrong):
    found = theory.amp_limit(THREE if k == 3 else ta.GLM(Gaussian(), Argmax(k)), alpha)
    assert found.overlap == pytest.approx(q * (np.eye(k) - 1 / k), abs=3e-4)
    assert found.misclassification == pytest.approx(wrong, abs=3e-4)
    known, unknown = torch.randn(2, 2_000_000, k, generator=seeded())
    sampled = known.argmax(-1) != (q**0.5 * known + (1 - q) ** 0.5 * unknown).argmax(-1)
    assert sampled.double().mean() == pytest.approx(wrong, abs=1e-3)


@pytest.mark.slow
def test_the_theory_of_two_classes_is_the_perceptrons():
    for many, one in (Argmax(2), Sign()), (Softmax(2), Logistic(2**0.5)):
        found, expected = (theory.amp_limit(ta.GLM(Gaussian(), c), [0.5, 20]) for c in (many, one))
        assert 2 * found.overlap[:, 0, 0] == pytest.approx(expected.overlap, abs=1e-4)
        assert found.free_entropy == pytest.approx(expected.free_entropy, rel=3e-4)
        assert 4 * found.label_mse == pytest.approx(expected.label_mse, rel=1e-3)


@two_sizes
@pytest.mark.parametrize("layer", [ta.GAMP, ta.VAMP])
def test_amp_follows_the_theory(layer, n):
    teachers, data = THREE.sample(n, 2.0, 0, batch=6)
    result, predicted = ta.solve(layer(THREE), data, tol=1e-2), theory.amp_limit(THREE, 2.0)
    found = ta.metrics.evaluate(THREE, result, teachers, test_samples=2000)
    assert_mean(result.mean_variance, predicted.mse, n)
    for name in "mse", "label_mse", "misclassification":
        assert_mean(getattr(found, name), getattr(predicted, name), n)


@pytest.mark.slow
@pytest.mark.parametrize("n", [100, 250])
def test_ten_classes_follow_the_theory(n):
    model = ta.GLM(Gaussian(), Softmax(10, 3.0))
    teachers, data = model.sample(n, 5.0, 0, batch=3)
    found = ta.metrics.evaluate(
        model, ta.solve(ta.GAMP(model), data, tol=1e-2), teachers, test_samples=2000
    )
    assert_mean(found.misclassification, theory.amp_limit(model, 5.0).misclassification, n)


@pytest.mark.slow
def test_binary_weights_have_a_hard_phase_and_end_with_only_their_ties_unknown():
    model = ta.GLM(Rademacher(), Argmax(3))
    found = theory.thresholds(model)
    assert 2 < found.it < found.algorithmic < 3
    perfect = theory.amp_limit(model, 3.5)
    assert (perfect.mse, perfect.free_entropy) == pytest.approx(
        (1 / 4, -2.75 * np.log(2)), abs=1e-6
    )
    teacher, data = model.sample(500, 3.5, 0)
    result = ta.solve(ta.GAMP(model), data)
    assert_close(
        result.mean, teacher * (teacher.sum(-1, keepdim=True).abs() < 3), rtol=0, atol=1e-3
    )


@pytest.mark.parametrize("solver", ["svd", "cg"])
def test_vamp_takes_a_committee_on_a_matrix_that_gamp_cannot(solver):
    model = ta.GLM(Gaussian(), Committee(2))
    teacher, data = model.sample(100, 12.0, 0)
    F = data.F + 0.8 * data.F.roll(1, 1)
    result = ta.solve(
        ta.VAMP(model, solver=solver), ta.GLMData(F, model.channel.sample(F @ teacher)), tol=1e-3
    )
    error = ta.metrics.mse(model, result.mean, teacher)
    assert error < 0.2
    assert error / result.mean_variance == pytest.approx(1, abs=0.6)


@pytest.mark.slow
@pytest.mark.parametrize("layer", [ta.GAMP, ta.VAMP])
def test_em_learns_with_several_units(layer):
    _, data = ta.GLM(GaussBernoulli(0.2), Argmax(3)).sample(300, 4.0, 0)
    result = ta.solve(ta.EM(layer(ta.GLM(GaussBernoulli(0.5), Argmax(3)))), data, tol=3e-3)
    assert result.model.prior.density == pytest.approx(0.2, abs=0.06)
    _, data = ta.GLM(Gaussian(), SoftCommittee(2, noise=0.05)).sample(100, 20.0, 0)
    guess = layer(ta.GLM(Gaussian(), SoftCommittee(2, noise=0.2)))
    assert ta.solve(ta.EM(guess), data, tol=3e-3).model.channel.noise == pytest.approx(
        0.05, rel=0.15
    )


def test_the_student_is_multinomial_logistic_regression():
    teacher, data = THREE.sample(30, 4.0, 0, dtype=torch.float64)
    student = ta.Student(THREE, 30).double()
    student.fit(data, lr=0.5, weight_decay=0.5, epochs=150, batch_size=None, anneal=False)
    theirs = LogisticRegression(C=2, fit_intercept=False, tol=1e-10).fit(
        data.F.numpy(), data.y.numpy()
    )
    assert_close(student.weight.data, f64(theirs.coef_.T), rtol=0, atol=1e-5)
    assert (student(data.F).detach().numpy() == theirs.predict(data.F.numpy())).all()
    before = ta.metrics.evaluate(THREE, student, teacher, test_samples=0).mse
    student.weight.data = 3 * student.weight.data + 1  # which changes no label
    assert_close(ta.metrics.evaluate(THREE, student, teacher, test_samples=0).mse, before)


@pytest.mark.slow
def test_compare_takes_classes(tmp_path):
    table = train.compare(THREE, n=60, alphas=[4], seeds=3, epochs=40, depth=5, out=tmp_path).table
    errors = table.groupby("method").misclassification.mean()
    assert errors[["amp", "unrolled", "sgd", "ensemble", "langevin"]].to_numpy() == pytest.approx(
        errors["bayes"], abs=0.05
    )


@pytest.mark.slow
def test_digits_are_classified_as_well_as_by_tuned_logistic_regression():
    X, X_new, y, y_new = train_test_split(
        *datasets.load_digits(return_X_y=True), test_size=0.4, random_state=1
    )
    rivals = [
        make_pipeline(StandardScaler(), LogisticRegression(C=C, max_iter=1000))
        for C in (0.1, 0.3, 1, 3, 10)
    ]
    best = max(rival.fit(X, y).score(X_new, y_new) for rival in rivals)  # tuned on the test itself
    ours = AMPClassifier().fit(X, y)
    assert ours.score(X_new, y_new) > best - 0.01
    assert ours.predict_proba(X_new).max(-1).mean() == pytest.approx(
        ours.score(X_new, y_new), abs=0.03
    )


@pytest.mark.slow
def test_a_wide_table_gives_up_its_few_features():
    X = np.random.default_rng(0).normal(size=(400, 300))
    y = X[:, :3].argmax(1)
    ours = AMPClassifier().fit(scipy.sparse.csr_array(X[:100]), y[:100])
    assert np.flatnonzero(ours.inclusion_[0] > 0.5).tolist() == [0, 1, 2]
    assert ours.score(X[100:], y[100:]) > 0.85


def test_constant_features_leave_the_shares_of_the_classes():
    ours = AMPClassifier().fit(np.ones((5, 2)), list("abccd"), sample_weight=[1, 3, 2, 2, 0])
    assert ours.predict_proba([[1, 1]])[0] == pytest.approx([1 / 8, 3 / 8, 4 / 8, 0])


def test_fit_and_predict_take_any_number_of_classes(torchamp, tmp_path):
    wine = datasets.load_wine(as_frame=True).frame.iloc[::2, [0, 6, 9, 13]]
    wine["target"] = wine.target.map({0: "Barolo", 1: "Grignolino", 2: "Barbera"})
    wine.to_csv("wine.csv", index=False)
    code, printed = torchamp("fit wine.csv --target target --out wine.model")
    assert (code, "the 3 classes" in printed, "flavanoids, for Barbera" in printed) == (
        0,
        True,
        True,
    )
    (tmp_path / "found.csv").write_text(torchamp("predict wine.model wine.csv")[1])
    found = pd.read_csv("found.csv")
    assert (found.prediction == wine.target.to_numpy()).mean() > 0.9
    assert (found.iloc[:, 1:].idxmax(axis=1) == "probability_" + found.prediction).all()

    wine.assign(flavanoids="").to_csv("gaps.csv", index=False)
    code, printed = torchamp("predict wine.model gaps.csv --missing fill")
    assert (code, printed.count("Bar") > len(wine) / 3) == (0, True)
    wine.iloc[5, -1] = "Barollo"
    wine.to_csv("wine.csv", index=False)
    assert (
        "no other row has the label 'Barollo'"
        in torchamp("fit wine.csv --target target --out m")[1]
    )


def test_without_samples_a_guess_is_as_good_as_any():
    assert theory.bayes_optimal(THREE, 0.0).misclassification == pytest.approx(2 / 3, abs=3e-4)

"""The scalar theory against reference values, closed forms and independent quadrature."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, optimize, special

import theory
from tests.support.parts import continuous_custom, each_prior, each_scalar_channel, probit
from torchamp import GLM
from torchamp.channels import Abs, Custom, Door, Linear, Logistic, ReLU, Sign
from torchamp.priors import (
    ComplexGaussian,
    Discrete,
    GaussBernoulli,
    Gaussian,
    Laplace,
    Prior,
    Rademacher,
)

PERCEPTRON = GLM(Rademacher(), Sign())

# Computed by quadrature, independently of this library: it, algorithmic, instability, spinodal.
THRESHOLDS = [
    (Rademacher(), Sign(), 1.244684, 1.492632, None, ...),
    (Rademacher(), Door(0.67449), 1.000000, 1.566433, 1.360459, ...),
    (Rademacher(), Door(1.0), 1.109829, 1.295131, 0.924958, ...),
    (Rademacher(), Sign(flip=0.05), ..., 2.198451, None, ...),
    (GaussBernoulli(0.1), Linear(0), 0.1, 0.207559, None, ...),
    (GaussBernoulli(0.2), Linear(0), 0.2, 0.355411, None, ...),
    (GaussBernoulli(0.4), Linear(0), 0.4, 0.589246, None, ...),
    (GaussBernoulli(0.1), Linear(1e-4), 0.192952, 0.208828, None, 0.178085),
    (Rademacher(), Linear(0.05), 0.502720, 0.563004, None, 0.430763),
    (Rademacher(), continuous_custom(), 0.502720, 0.563004, None, 0.430763),
    (Rademacher(), Linear(0), 0.0, 0.479516, None, 0.0),
    (Gaussian(), Abs(), 1.0, 1.128471, 0.5, 1.0),
    # These follow from counting equations, or from the absence of any transition.
    (Gaussian(), Linear(0), 1.0, 1.0, None, 1.0),
    (Gaussian(), ReLU(), 2.0, 2.0, None, 2.0),
    (Gaussian(), Sign(), None, None, None, None),
    (Gaussian(), Door(), None, None, 1.360459, None),
]
# alpha, overlap, free entropy, label_mse, misclassification.
FIXED_POINTS = [
    (Rademacher(), Sign(), 1.0, 0.560715, -0.587039, 0.621053, 0.230626),
    (Rademacher(), Sign(), 1.4, 0.789699, -0.749574, 0.420473, 0.151644),
    (Gaussian(), Sign(), 2, 0.728298, -1.031038, 0.480623, 0.174534),
    (Gaussian(), Sign(), 100, 0.999808, -4.777654, 0.012491, 0.004416),
    (Gaussian(), Sign(noise=0.25), 2, 0.600831, -1.177154, 0.680791, ...),
    (Gaussian(), Sign(flip=0.1), 2, 0.521983, -1.251963, 0.776247, ...),
]


def assert_digits(found, expected):
    for value, reference in zip(found, expected, strict=True):
        if reference is not ...:
            assert value == (None if reference is None else pytest.approx(reference, abs=1e-6))


@pytest.mark.parametrize("row", THRESHOLDS, ids=lambda row: f"{row[0]}-{row[1]}")
def test_thresholds(row):
    t = theory.thresholds(GLM(*row[:2]))
    assert_digits((t.it, t.algorithmic, t.instability, t.spinodal), row[2:])


@pytest.mark.parametrize("row", FIXED_POINTS, ids=lambda row: f"{row[0]}-{row[1]}-{row[2]}")
def test_fixed_points(row):
    p = theory.amp_limit(GLM(*row[:2]), row[2])
    assert_digits((p.overlap, p.free_entropy, p.label_mse, p.misclassification), row[3:])


def test_gaussian_perceptron_at_large_alpha():
    p = theory.bayes_optimal(GLM(Gaussian(), Sign()), 1e6)
    assert 1e6 * p.misclassification == pytest.approx(0.4417, abs=1e-4)


@given(alpha=st.floats(0.01, 50), log_noise=st.floats(-10, 2), variance=st.floats(0.1, 10))
def test_ridge_regression_in_closed_form(alpha, log_noise, variance):
    noise = 10**log_noise
    b = noise + (alpha - 1) * variance
    root = math.sqrt(b * b + 4 * noise * variance)
    mse = 2 * noise * variance / (b + root) if b > 0 else (root - b) / 2
    p = theory.bayes_optimal(GLM(Gaussian(1.0, variance), Linear(noise)), alpha)
    assert (p.mse, p.label_mse) == pytest.approx((mse, mse + noise), rel=1e-5, abs=0)
    assert p.misclassification is None


@pytest.mark.parametrize(
    ("prior", "density"),
    [(Laplace(0.7), lambda x: np.exp(-abs(x) / 0.7) / 1.4), (Gaussian(0.5, 2), None)],
)
def test_first_step_against_a_grid(prior, density):
    density = density or (lambda x: np.exp(-((x - 0.5) ** 2) / 4) / math.sqrt(4 * math.pi))
    x, r = np.linspace(-20, 20, 8001), np.linspace(-24, 24, 601)[:, None]
    mh = 1.5 / (0.3 + float(prior.mean_and_variance()[1]))
    joint = density(x) * np.exp(-mh * (r - x) ** 2 / 2) * math.sqrt(mh / (2 * math.pi))
    z, first, second = (integrate.simpson(joint * x**k, x=x) for k in range(3))
    expected = np.trapezoid(second - first**2 / z, r[:, 0])
    found = theory.state_evolution(GLM(prior, Linear(0.3)), 1.5, steps=1).mse[0]
    assert found == pytest.approx(expected, rel=1e-7)


def sparse_error(mh, density):
    """Of a Gauss-Bernoulli weight, over the density: E Var(x | r), on a grid in r sqrt(mh)."""
    t, wide = np.linspace(-40, 40, 8001), 1 + mh
    odds = math.log(density / (1 - density)) - 0.5 * math.log(wide) + 0.5 * t**2 * mh / wide
    slab = np.exp(-0.5 * t**2 / wide) / math.sqrt(2 * math.pi * wide)
    return 1 / wide + np.trapezoid(slab * special.expit(-odds) * t**2, t) * mh / wide**2


@pytest.mark.parametrize("density", [1e-3, 1e-5, 1e-10])
def test_very_sparse_priors_keep_their_digits(density):
    prior = GaussBernoulli(density)
    peak = optimize.minimize_scalar(
        lambda mh: -mh * sparse_error(mh, density), bounds=(1, 500), options={"xatol": 1e-6}
    )
    found = theory.thresholds(GLM(prior, Linear(0))).algorithmic
    assert found / density == pytest.approx(-peak.fun, rel=1e-7)

    # With noise = rho, the free entropy's terms are all of the order of the density.
    alpha = 2 * density
    point = theory.amp_limit(GLM(prior, Linear(density)), alpha)
    total = density + point.mse
    mh = alpha / total
    information = integrate.quad(sparse_error, 0, mh, args=(density,))[0] * density / 2
    phi_out = -0.5 * math.log(2 * math.pi * math.e * total)
    expected = mh * point.mse / 2 - information + alpha * phi_out
    assert point.free_entropy / density == pytest.approx(expected / density, rel=1e-8)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("prior", "channel", "ratio", "instability"),
    [
        (Gaussian(), Abs(1e-9), 1 / (4 - 1), 0.5),
        (Gaussian(), ReLU(1e-9), 1 / (4 / 2 - 1), None),
        (ComplexGaussian(), Abs(1e-9), 2 / (4 / 2 - 1), 1.0),
    ],
    ids=["Abs", "ReLU", "complex"],
)
def test_at_a_small_noise_the_error_is_that_of_least_squares(prior, channel, ratio, instability):
    """It is noise / (informative equations for each real unknown - 1), for each real unknown."""
    model = GLM(prior, channel)
    assert theory.amp_limit(model, 4.0).mse / channel.noise == pytest.approx(ratio, rel=1e-3)
    expected = instability and pytest.approx(instability, rel=1e-4)
    assert theory.thresholds(model).instability == expected


def test_perfect_recovery_and_the_hard_phase():
    best, amp = theory.bayes_optimal(PERCEPTRON, 1.3), theory.amp_limit(PERCEPTRON, 1.3)
    assert (best.overlap, best.mse, best.label_mse, best.misclassification) == (1, 0, 0, 0)
    assert best.free_entropy == pytest.approx(-math.log(2), abs=1e-9)
    assert amp.mse > 0.2
    assert amp.free_entropy < best.free_entropy

    flipped = theory.bayes_optimal(GLM(Rademacher(), Sign(flip=0.05)), 3.0)
    entropy = special.entr([0.05, 0.95]).sum()
    assert flipped.free_entropy == pytest.approx(-math.log(2) - 3 * entropy, abs=1e-9)
    assert (flipped.misclassification, flipped.label_mse) == pytest.approx((0.05, 0.19))

    sparse = theory.bayes_optimal(GLM(GaussBernoulli(0.1), Linear(0)), [0.09, 0.11])
    assert sparse.mse[0] > 0.05
    assert (sparse.mse[1], sparse.free_entropy[1]) == (0, math.inf)


def test_no_data_leaves_the_prior():
    p = theory.bayes_optimal(GLM(Gaussian(1.0, 2.0), Sign()), 0)
    assert (p.overlap, p.mse, p.free_entropy) == pytest.approx((1, 2, 0), abs=1e-12)


def assert_consistent(model):
    alphas = np.linspace(0.05, 4, 40)
    best, amp = theory.bayes_optimal(model, alphas), theory.amp_limit(model, alphas)
    assert (np.diff(best.mse) <= 1e-9).all()
    assert (np.diff(best.label_mse) <= 1e-7).all()
    assert (best.mse <= amp.mse + 1e-12).all()
    assert (best.free_entropy >= amp.free_entropy).all()

    # Iterating, and solving for alpha, are separate routes to one fixed point.
    iterated = theory.state_evolution(model, 2.7, steps=400)
    assert iterated.mse[-1] == pytest.approx(theory.amp_limit(model, 2.7).mse, abs=1e-7)

    # The free entropies and their derivatives come from different integrals.
    point = theory.amp_limit(model, 0.4)
    if point.mse > 1e-3 and point.overlap > 1e-3:
        left, middle, right = theory.free_entropy(
            model, 0.4, point.overlap + np.array([-1e-4, 0, 1e-4])
        )
        assert middle == pytest.approx(point.free_entropy, abs=1e-9)
        assert abs(right - left) / 2e-4 < 1e-4


@each_prior
@pytest.mark.parametrize("channel", [Sign(), Linear(0), Door(1.0)], ids=repr)
def test_every_prior_is_consistent(prior, channel):
    assert_consistent(GLM(prior, channel))


@pytest.mark.slow
@each_scalar_channel
@pytest.mark.parametrize("prior", [Rademacher(), Gaussian(0.5, 1.0)], ids=repr)
def test_every_channel_is_consistent(prior, channel):
    assert_consistent(GLM(prior, channel))


def test_branches_are_the_stationary_points_of_the_landscape():
    model = GLM(Rademacher(), Linear(0.05))
    m = np.linspace(0, 0.9999, 20_001)
    f = theory.free_entropy(model, 0.52, m)
    turns = m[1:-1][np.diff(np.sign(np.diff(f))) != 0]
    branches = theory.fixed_points(model, 0.52)
    assert [b.stable for b in branches] == [True, False, True]
    assert [b.overlap for b in branches] == pytest.approx(turns, abs=1e-4)
    assert theory.free_entropy(model, 0.52) == pytest.approx(f.max(), abs=1e-6)

    poor, unstable, good = theory.fixed_points(model, np.linspace(0.1, 1, 10))
    assert (poor.alpha[-1], poor.mse[-1]) == pytest.approx(
        (unstable.alpha[-1], unstable.mse[-1]), abs=1e-6
    )
    assert good.alpha[0] == unstable.alpha[0] == theory.thresholds(model).spinodal


@pytest.mark.parametrize("start", [None, 0.0])
def test_state_evolution_leaves_a_symmetric_point_only_when_unstable(start):
    door = GLM(Rademacher(), Door())
    assert theory.state_evolution(door, 1.8, 200, overlap=start).mse[-1] == 0
    assert theory.state_evolution(door, 1.2, 200, overlap=start).overlap[-1] < 1e-9


def test_informed_start_stays_on_the_good_branch():
    assert theory.state_evolution(PERCEPTRON, 1.3, 30, overlap=0.9999).mse[-1] == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("custom", "built_in"),
    [
        (Custom(probit), Sign(noise=0.25)),
        (Custom(lambda y, z: torch.log((y * z > 0).double()), kinks=[0]), Sign()),
        (Custom(lambda y, z: -torch.log1p(torch.exp(-9 * y * z)), kinks=[0]), Logistic(9)),
        (
            Custom(
                lambda y, z: torch.distributions.Normal(z.abs(), 0.2).log_prob(y),
                sampler=lambda z: z.abs() + 0.2 * torch.randn_like(z),
                kinks=[0],
            ),
            Abs(0.04),
        ),
    ],
    ids=repr,
)
def test_custom_channels_reproduce_built_in_ones(custom, built_in):
    models = [GLM(Rademacher(), channel) for channel in (custom, built_in)]
    for predict in (theory.thresholds, lambda model: theory.amp_limit(model, 0.6)):
        found, expected = (vars(predict(model)) for model in models)
        assert found == pytest.approx(expected, abs=1e-7 if custom.labels else 1e-4)


def test_a_prior_of_the_users_own():
    class Ternary(Prior):
        def log_partition(self, A, B):
            return self.logits(A, B).logsumexp(0) - math.log(3)

        def logits(self, A, B):
            return torch.stack([-B - A / 2, 0 * B, B - A / 2])

        def denoise(self, A, B):
            down, zero, up = self.logits(A, B).softmax(0)
            return up - down, zero * (up + down) + 4 * up * down

        def sample(self, shape, generator=None):
            return torch.randint(-1, 2, shape, generator=generator).double()

    found, expected = (
        vars(theory.thresholds(GLM(prior, Sign())))
        for prior in (Ternary(), Discrete([-1, 0, 1], [1 / 3] * 3))
    )
    assert found == pytest.approx(expected, abs=1e-7)


@pytest.mark.parametrize("scale", [1e-4, 1e3])
def test_units_do_not_matter(scale):
    t = theory.thresholds(GLM(GaussBernoulli(0.1, variance=scale**2), Linear(1e-4 * scale**2)))
    assert_digits((t.it, t.algorithmic), (0.192952, 0.208828))


def test_theory_reads_parameters_as_written_and_leaves_the_model_alone():
    model = GLM(GaussBernoulli(torch.tensor(0.1)), Linear(np.float32(1e-4))).float()
    assert theory.thresholds(model) == theory.thresholds(GLM(GaussBernoulli(0.1), Linear(1e-4)))
    noise = torch.nn.Parameter(torch.tensor(0.25))
    model = GLM(Gaussian(), Sign(noise))
    assert theory.bayes_optimal(model, 2).overlap == pytest.approx(0.600831, abs=1e-6)
    assert model.channel.noise.dtype == torch.float32
    noise.data.zero_()  # a changed model must not get remembered answers
    assert theory.bayes_optimal(model, 2).overlap == pytest.approx(0.728298, abs=1e-6)


def test_shapes_follow_alpha():
    assert type(theory.bayes_optimal(PERCEPTRON, 1).mse) is float
    assert theory.amp_limit(PERCEPTRON, torch.ones(2, 3)).label_mse.shape == (2, 3)
    assert theory.state_evolution(PERCEPTRON, 1.3, steps=7).misclassification.shape == (7,)


def test_phase_diagram_masks_missing_thresholds():
    diagram = theory.phase_diagram(lambda noise: GLM(Rademacher(), Linear(noise)), [0.05, 0.5])
    assert diagram.it.tolist() == [pytest.approx(0.502720, abs=1e-6), None]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: theory.bayes_optimal(PERCEPTRON, -1), "alpha must lie"),
        (lambda: theory.bayes_optimal(PERCEPTRON, [1, math.nan]), "finite"),
        (lambda: theory.amp_limit(PERCEPTRON, []), "empty"),
        (lambda: theory.state_evolution(PERCEPTRON, [1, 2]), "one real number"),
        (lambda: theory.state_evolution(PERCEPTRON, 1, steps=0), "at least 1"),
        (lambda: theory.free_entropy(PERCEPTRON, 1, 1.5), "between 0 and"),
        (lambda: theory.thresholds(Sign()), "Expected a model"),
        (lambda: theory.phase_diagram(PERCEPTRON, [1]), "function from"),
        (
            lambda: theory.thresholds(GLM(Gaussian(), Custom(lambda y, z: 0 * z - math.log(2)))),
            "say nothing",
        ),
        (
            lambda: theory.thresholds(
                GLM(
                    Gaussian(),
                    Custom(
                        lambda y, z: y * z - y * y / 2, sampler=lambda z: z + torch.randn_like(z)
                    ),
                )
            ),
            "must be a density",
        ),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_a_noise_that_drowns_a_kink_leaves_the_linear_error():
    """To first order in 1 / noise, E g^2 is (E relu')^2 / noise = 1 / (4 noise) at m = 0."""
    model = GLM(Gaussian(0, 1e-8), ReLU(100.0))
    learned = 1 - theory.bayes_optimal(model, 1e7).mse / 1e-8
    assert learned == pytest.approx(1e7 * 1e-8 / 400, rel=1e-2)

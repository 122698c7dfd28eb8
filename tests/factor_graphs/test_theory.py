"""The theory of codes and of XORSAT, against reference values, closed forms and BP."""

import functools
import math

import mpmath
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import binom

import theory
import torchamp as ta
from theory._factor_graphs import density_evolution
from torchamp._engine.loop import solve_quietly

IRREGULAR = {2: 0.106257, 3: 0.486659, 11: 0.010390, 20: 0.396694}, {8: 0.5, 9: 0.5}
DECISIONS = 2e-4  # the grid blurs ties, so it costs the misclassification more than the mse
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


@functools.cache
def code(channel):
    """Shared, since a model keeps its curve."""
    return ta.LDPC(3, 6, channel)


@pytest.mark.parametrize("flip", [0.45, 0.495, 0.4999])
def test_a_code_is_never_worse_than_none(flip):
    error = theory.amp_limit(code("flip"), noise=flip).misclassification
    assert error == pytest.approx(flip, abs=2e-4)


def run_bp(model, control, n, informed=False):
    """BP's errors and its free entropy."""
    teacher, data = model.sample(n, control, seed=0)
    layer = ta.BP(model, start=teacher if informed else "auto")
    result = solve_quietly(layer, data, tol=1e-3, max_steps=300)
    errors = ta.metrics.evaluate(model, result, teacher)
    return [float(x) for x in (errors.mse, errors.misclassification, result.free_entropy(data))]


def summary(found):
    return [found.mse, found.misclassification, found.free_entropy]


def stable_branches(model, control):
    return [branch for branch in theory.fixed_points(model, control) if branch.stable]


@pytest.mark.parametrize(
    ("degrees", "bp", "best"),
    [((3, 6), 0.429440, 0.488151), ((4, 8), 0.383447, 0.497741), (IRREGULAR, 0.474106, 0.497852)],
)
def test_erasure_thresholds(degrees, bp, best):
    found = theory.thresholds(ta.LDPC(*degrees))
    assert (found.algorithmic, found.it) == pytest.approx((bp, best), abs=1e-6)
    assert (found.spinodal, found.instability, found.standard_error) == (None, None, None)


@settings(max_examples=4)
@given(st.integers(3, 12), st.integers(1, 60))
def test_erasure_thresholds_solve_their_equations(bit, extra):
    check = bit + extra
    found = theory.thresholds(ta.LDPC(bit, check))
    x = np.geomspace(1e-3, 1, 20_000)
    y = 1 - (1 - x) ** (check - 1)
    noise = x / y ** (bit - 1)
    assert found.algorithmic == pytest.approx(noise.min(), abs=1e-6)
    # Maxwell's construction: the area under the extrinsic erasures, down from 1, is the rate.
    upper = slice(noise.argmin(), None)
    extrinsic = np.interp(np.linspace(found.it, 1, 20_000), noise[upper], y[upper] ** bit)
    assert np.trapezoid(extrinsic, dx=(1 - found.it) / 19_999) == pytest.approx(extra / check, 1e-5)


def test_flip_thresholds():
    found = theory.thresholds(code("flip"))
    assert (found.algorithmic, found.it) == pytest.approx((0.08409, 0.09972), abs=2e-5)


def test_gaussian_thresholds():
    found = theory.thresholds(code("gaussian"))
    assert np.sqrt([found.algorithmic, found.it]) == pytest.approx([0.88091, 0.94868], abs=4e-5)


@pytest.mark.slow
def test_an_irregular_code_has_its_published_threshold():
    # Richardson, Shokrollahi and Urbanke's best code of rate 1/2 with degrees up to 8.
    model = ta.LDPC({2: 0.30013, 3: 0.28395, 8: 0.41592}, {6: 0.22919, 7: 0.77081}, "gaussian")
    found = theory.thresholds(model)
    assert found.algorithmic**0.5 == pytest.approx(0.9497, abs=3e-4)
    assert math.exp(-0.5 / found.spinodal) * 0.30013 * 5.77081 == pytest.approx(1)
    assert found.algorithmic < found.it <= found.spinodal < 0.9787**2  # Shannon's limit
    # Plain density evolution knows nothing of the curve.
    below, above = (
        theory.state_evolution(model, found.algorithmic * factor, 300).mse[-1]
        for factor in (0.985, 1.002)
    )
    assert below < 1e-3 < 0.1 < above


@pytest.mark.parametrize(
    ("channel", "noise"),
    [("erasure", 1 / 3), slow("flip", (1 - 8**0.5 / 3) / 2)],
)
def test_a_cycle_code_fails_where_its_codeword_turns_unstable(channel, noise):
    model = ta.LDPC(2, 4, channel)
    found = theory.thresholds(model)
    assert [found.it, found.algorithmic, found.spinodal] == pytest.approx([noise] * 3, rel=1e-8)
    below, above = theory.amp_limit(model, noise * np.array([0.999, 2])).mse
    assert below == 0
    assert above == pytest.approx(theory.state_evolution(model, 2 * noise, 100).mse[-1], 1e-3)


@pytest.mark.parametrize(
    ("channel", "noise"), [("erasure", 0.45), ("flip", 0.09), ("gaussian", 0.85)]
)
def test_a_code_in_its_hard_phase(channel, noise):
    model = code(channel)
    poor, barrier, good = branches = theory.fixed_points(model, noise)
    assert [branch.stable for branch in branches] == [True, False, True]
    assert theory.amp_limit(model, noise).mse == poor.mse
    assert theory.bayes_optimal(model, noise).mse == good.mse == 0
    assert barrier.free_entropy < poor.free_entropy < good.free_entropy

    evolved = [field[-1] for field in summary(theory.state_evolution(model, noise, 70))]
    assert evolved == pytest.approx(summary(poor), abs=1e-5)
    assert theory.state_evolution(model, noise, 30, overlap=0.95).mse[-1] < 1e-12

    for branch in poor, barrier:
        left, at, right = theory.free_entropy(model, noise, branch.overlap + np.r_[-1e-3, 0, 1e-3])
        assert at == pytest.approx(branch.free_entropy, abs=1e-10)
        assert (left < at) == (right < at) == branch.stable
    ends = theory.free_entropy(model, noise, [0, 1])
    assert ends.tolist() == [-math.inf, pytest.approx(good.free_entropy)]


def test_the_first_step_on_flips_is_a_sum_over_binomials():
    p, wrong = 0.07, np.arange(4)
    q = (1 - (1 - 2 * p) ** 5) / 2  # the chance that a check misleads
    ratios = np.add.outer(np.log([(1 - p) / p, p / (1 - p)]), (3 - 2 * wrong) * np.log((1 - q) / q))
    chances = np.outer([1 - p, p], binom.pmf(wrong, 3, q))
    found = theory.state_evolution(code("flip"), p, 1)
    assert found.mse[0] == pytest.approx(1 - (chances * np.tanh(ratios / 2)).sum(), abs=2e-5)
    assert found.misclassification[0] == pytest.approx(chances[ratios < 0].sum(), abs=DECISIONS)


def test_the_ends_of_each_channel():
    erased = theory.bayes_optimal(code("erasure"), noise=[0, 1])
    assert erased.noise.tolist() == [0, 1]
    np.testing.assert_allclose(
        summary(erased), [[0, 1], [0, 0.5], [0, -math.log(2) / 2]], atol=1e-9
    )
    p = np.array([0, 0.05, 0.09, 0.3, 0.5])
    flipped = theory.amp_limit(code("flip"), [p, 1 - p])
    assert flipped.mse[0] == pytest.approx(flipped.mse[1], abs=1e-9)
    assert flipped.mse[0, [0, 1, 4]] == pytest.approx([0, 0, 1])
    # So noisy that the checks add nothing.
    found = theory.amp_limit(code("gaussian"), [1e-9, 25, 1e12]).misclassification
    assert found == pytest.approx([0, math.erfc(0.2 / 2**0.5) / 2, 0.5], abs=DECISIONS)


@pytest.mark.parametrize(
    ("model", "control", "informed"),
    [
        *((code("erasure"), noise, False) for noise in (0.41, 0.46)),
        *((code("flip"), noise, False) for noise in (0.075, 0.11)),
        *((code("gaussian"), noise, False) for noise in (0.72, 0.9)),
        *((ta.LDPC(*IRREGULAR), noise, False) for noise in (0.45, 0.52)),
        *((ta.PlantedXORSAT(3), alpha, True) for alpha in (0.77, 0.95)),
        (ta.PlantedXORSAT(3), 0.95, False),
    ],
)
def test_bp_lies_on_the_theory(model, control, informed):
    n, branch = 10_000, stable_branches(model, control)[-1 if informed else 0]
    assert run_bp(model, control, n, informed) == pytest.approx(summary(branch), abs=3 / n**0.5)


@pytest.mark.parametrize("k", [3, 4, 7])
def test_xorsat_thresholds(k):
    def alpha(m):
        return -mpmath.log(1 - m) / (k * m ** (k - 1))

    def root(function):
        return mpmath.findroot(function, (0.6, 0.99999), solver="bisect", tol=1e-24)

    core = root(lambda m: m + (k - 1) * (1 - m) * mpmath.log(1 - m))
    square = root(lambda m: alpha(m) * m**k - m - (1 - m) * mpmath.log(1 - m))
    found = theory.thresholds(ta.PlantedXORSAT(k))
    assert (found.spinodal, found.it) == pytest.approx((alpha(core), alpha(square)), abs=1e-9)
    assert (found.algorithmic, found.instability) == (None, None)
    if k == 3:
        assert (found.spinodal, found.it) == pytest.approx((0.818469, 0.917935), abs=1e-6)


@pytest.mark.parametrize("model", [ta.PlantedXORSAT(2), ta.PlantedColouring(2)])
def test_pairs_of_bits_are_known_on_the_giant_component(model):
    alpha = np.array([0, 0.4, 0.6, 2, 30])
    outside = [-mpmath.lambertw(-c * mpmath.exp(-c)).real / c for c in 2 * alpha[1:]]
    assert theory.amp_limit(model, alpha).mse == pytest.approx([1, *outside], rel=1e-9, abs=0)
    assert theory.thresholds(model).instability == 0.5
    assert theory.state_evolution(model, 2.0, 60).mse[-1] == pytest.approx(outside[2])
    best = theory.bayes_optimal(model, 2.0)
    assert theory.free_entropy(model, 2.0, best.overlap) == pytest.approx(best.free_entropy)
    assert run_bp(model, 0.4, 1000, True)[2] == pytest.approx(
        theory.free_entropy(model, 0.4), abs=0.02
    )


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: theory.amp_limit(code("erasure"), 1.1), ValueError, r"noise must lie in \[0, 1\]"),
        (lambda: theory.amp_limit(code("gaussian"), 0), ValueError, "noise must lie in"),
        (lambda: theory.amp_limit(ta.PlantedXORSAT(3), noise=0.1), TypeError, "its alpha"),
        (lambda: theory.free_entropy(code("erasure"), 0.4, [0.5, 2]), ValueError, "overlap must"),
        (lambda: theory.state_evolution(code("flip"), 0.1, overlap=-1), ValueError, "overlap must"),
        (lambda: theory.thresholds(ta.LDPC({1: 0.1, 3: 0.9}, 8)), NotImplementedError, "one check"),
    ],
)
def test_bad_input_is_refused(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_density_evolution_says_when_it_does_not_settle(monkeypatch):
    monkeypatch.setattr(density_evolution, "_MOST_STEPS", 2)
    with pytest.raises(ArithmeticError, match="does not settle"):
        theory.thresholds(ta.LDPC(3, 6, "flip"))

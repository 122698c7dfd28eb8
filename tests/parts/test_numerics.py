"""The rules and the root finder that the theories share, held to closed forms."""

import math

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy.special import ndtr

from tests.support.parts import f64
from theory._core.curves import corrected
from torchamp._core import gaussian_rules as rules

BULK = (-8.0, -4.0, -2.0, 0.0, 2.0, 4.0, 8.0)


def test_a_hermite_grid_is_exact_up_to_its_degree():
    nodes, weights = rules.hermite_grid([3, 4])
    assert weights @ (nodes[:, 0] ** 4 * nodes[:, 1] ** 6) == pytest.approx(3 * 15)
    assert [part.shape for part in rules.hermite_grid([])] == [(1, 0), (1,)]


def test_hermite_coefficients_are_those_of_the_generating_function():
    t = torch.linspace(-10, 10, 101, dtype=torch.float64)
    expected = [0.7**n / math.sqrt(math.factorial(n)) for n in range(7)]
    assert_allclose(torch.exp(0.7 * t - 0.7**2 / 2) @ rules.hermite_projection(t, 6), expected)


def test_panels_resolve_a_jump_at_each_feature():
    cuts = f64([[-1.3], [0.4], [20.0]])
    t, weights = rules.normal_panels(cuts, BULK, 12)
    assert_allclose((weights * (t < cuts)).sum(-1), ndtr(cuts[:, 0].numpy()), atol=1e-12)


@pytest.mark.parametrize("correlation", [-0.6, 0.0, 0.3])
def test_a_pair_falls_in_a_quadrant_as_sheppard_says(correlation):
    covariance = f64([[4, 6 * correlation], [6 * correlation, 9]])
    nodes, weights = rules.pair_panels(covariance, (f64([0]), f64([0])), BULK, 12)
    expected = 1 / 4 + math.asin(correlation) / (2 * math.pi)
    assert weights[(nodes > 0).all(-1)].sum() == pytest.approx(expected, abs=1e-10)


def test_the_corrector_needs_few_calls_though_its_slopes_are_stale():
    calls = []

    def misfits(x):
        calls.append(x)
        return np.array([x @ x - 1, x[0] - 0.6]), x

    stale = np.array([[1.0, 1.8], [1.0, 0.0]])
    found = corrected(misfits, np.array([0.5, 0.9]), lambda _: stale, 1e-12, reach=1, calls=20)
    assert_allclose(found, [0.6, 0.8], atol=1e-12)
    assert len(calls) == len(np.unique(calls, axis=0)) <= 8


@pytest.mark.parametrize("floor", [1e-3, math.nan])
def test_the_corrector_accepts_no_misfit_above_the_noise(floor):
    def solved(noise):
        def misfits(x):
            return abs(x - 2) + floor, x

        return corrected(misfits, np.ones(1), lambda _: -np.eye(1), 1e-12, noise, reach=4, calls=20)

    assert solved(1e-4) is None
    assert solved(1e-2) == (None if math.isnan(floor) else pytest.approx(2, abs=1e-2))

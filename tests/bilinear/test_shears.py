"""Blends that leave the product D X as it is, and that every start may end on."""

import dataclasses

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import torchamp as ta
from tests.support.layers import unroll
from tests.support.parts import seeded
from torchamp._bilinear.shears import Entries, best_shears
from torchamp._engine.loop import solve_quietly
from torchamp.estimators import AMPDictionaryLearning

SPARSE, QUIET = ta.priors.GaussBernoulli(0.15), ta.channels.Linear(1e-4)
MODEL = ta.Dictionary(SPARSE, QUIET)


def worst(model, atoms, teacher):
    return model.atom_errors(atoms, model.split(teacher)[0]).amax(-1)


def shears_of(D, X, atom_prior=MODEL.atom_prior):
    def known(values):
        blur = torch.full_like(values, 1e-4)
        return Entries(values, blur * (values != 0), values, blur)

    return best_shears(atom_prior, known(D), SPARSE, known(X.mT))


@given(seed=st.integers(0, 1000), amount=st.floats(0.3, 2), sign=st.sampled_from([-1, 1]))
def test_a_planted_shear_is_found_and_undone(seed, amount, sign):
    teacher, _ = MODEL.sample(16, 12.0, seed, dtype=torch.float64)
    D, X = MODEL.split(teacher)
    assert not shears_of(D, X).is_ambiguous.any()
    blended, spoilt = D.clone(), X.clone()
    blended[:, 3] += sign * amount * D[:, 5]
    spoilt[5] -= sign * amount * X[3]
    shears = shears_of(blended, spoilt)
    assert shears.is_taken.nonzero().tolist() == [[3]]
    assert MODEL.atom_errors(blended @ shears.matrix(shears.is_taken), D).max() < 1e-12


def test_an_atom_with_one_sample_is_ambiguous():
    D, X = MODEL.split(MODEL.sample(8, 30.0, 0, dtype=torch.float64)[0])
    X[0] = 0
    X[:2, 7] = torch.tensor([1.0, 0.8])  # d_0 + 0.8 d_1 would do alone
    assert shears_of(D, X).is_ambiguous.nonzero().tolist() == [[0]]
    # But not if it must have entries of one size.
    signs = torch.randn(8, 8, generator=seeded(), dtype=torch.float64).sign()
    assert not shears_of(signs, X, ta.priors.Rademacher()).is_ambiguous.any()


@pytest.mark.parametrize("unit", [1.0, 1e3])
def test_a_run_doubts_a_blend_and_its_shortcut_keeps_the_product(unit):
    teacher, data = MODEL.sample(16, 8.0, 0, dtype=torch.float64)
    model = ta.Dictionary(SPARSE, ta.channels.Linear(1e-4 * unit**2))
    data = dataclasses.replace(data, Y=unit * data.Y)
    layer = ta.BiGAMP(model, start=MODEL.split(teacher)[0])
    state = unroll(layer, data, 80)
    blended = state.mean.clone()
    blended[:16, 3] += 0.7 * blended[:16, 5]
    blended[16:, 5] -= 0.7 * blended[16:, 3]
    state = dataclasses.replace(state, mean=blended, _memory=blended)
    for _ in range(30):
        state = layer(state, data)
    assert worst(model, model.split(state.mean)[0], teacher) > 0.05
    assert any(
        "part of another" in why for why, holds in layer.doubts(state, data).items() if holds
    )
    mended = layer.shortcut(state, data).mean
    assert_close(model.product(mended), model.product(state.mean))
    assert worst(model, model.split(mended)[0], teacher) < 0.01


@pytest.mark.slow
@pytest.mark.parametrize(("density", "aspect", "n", "alpha"), [(0.1, 0.5, 32, 5), (0.2, 1, 16, 5)])
def test_close_to_the_edge_a_converged_run_has_every_atom(density, aspect, n, alpha):
    model = ta.Dictionary(ta.priors.GaussBernoulli(density), QUIET, aspect)
    teacher, data = model.sample(n, alpha, seed=1, batch=10)
    result = solve_quietly(model, data, max_steps=600)
    errors = worst(model, model.split(result)[0], teacher)[result.status == ta.Status.CONVERGED]
    assert len(errors) >= 5
    # With a dozen samples, the weakest atom has a variance of up to 0.01 of its size.
    assert errors.max() < 0.04


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:No dictionary was found")
def test_close_to_the_edge_a_converged_fit_has_every_atom():
    model = ta.Dictionary(ta.priors.GaussBernoulli(0.2), QUIET)
    teacher, data = model.sample(16, 8.0, seed=1, batch=24)
    fits = [AMPDictionaryLearning(16, random_state=0).fit(Y.T) for Y in data.Y.numpy()]
    errors = worst(model, np.stack([fit.components_.T for fit in fits]), teacher)
    errors = errors[[fit.converged_ for fit in fits]]
    assert len(errors) >= 12
    assert errors.max() < 0.01

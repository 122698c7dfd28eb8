"""Further starts, and wild samples."""

import numpy as np
import pytest

import torchamp as ta
from torchamp._engine.loop import solve_quietly
from torchamp.estimators import AMPDictionaryLearning

MODEL = ta.Dictionary(ta.priors.GaussBernoulli(0.15), ta.channels.Linear(1e-4))


def worst(result, teacher):
    return MODEL.atom_errors(MODEL.split(result)[0], MODEL.split(teacher)[0]).amax(-1)


def test_a_start_that_ends_on_blends_is_not_the_last():
    teacher, data = MODEL.sample(n=16, alpha=32.0, seed=1)
    layer = ta.BiGAMP(MODEL)
    assert worst(solve_quietly(layer, data, state=layer.init(data)), teacher) > 0.1
    assert worst(ta.solve(layer, data), teacher) < 1e-3


def test_atoms_that_few_samples_use_are_confirmed_by_a_second_start():
    teacher, data = MODEL.sample(n=16, alpha=16.0, seed=0)
    result = ta.solve(MODEL, data)
    assert worst(result, teacher) < 1e-3
    assert result.steps > 2 * result.layer.cooling


def test_a_right_dictionary_for_binary_codes_is_not_in_doubt():
    model = ta.Dictionary(ta.priors.Rademacher(), ta.channels.Linear(4e-4))
    teacher, data = model.sample(4, 100.0, seed=0)
    errors = model.atom_errors(model.split(ta.solve(model, data))[0], model.split(teacher)[0])
    assert errors.max() < 1e-3


@pytest.mark.parametrize("wild", [30, -1e6])
def test_wild_cells_take_no_atom(wild):
    source = np.random.default_rng(0)
    atoms = source.normal(size=(10, 10))
    codes = source.normal(size=(800, 10)) * (source.random((800, 10)) < 0.2)
    X = codes @ atoms / 10**0.5 + 0.02 * source.normal(size=(800, 10))
    X[5, 2], X[70, 4] = wild, 25
    found = AMPDictionaryLearning(n_components=10, random_state=0).fit(X).components_
    assert ta.Dictionary.atom_errors(found.T, atoms.T).max() < 1e-3

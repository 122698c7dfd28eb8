"""Plain steps against their papers, the wrappers one by one, and the choice of back end."""

import dataclasses

import pytest
import torch
from torch.testing import assert_close

import torchamp as ta
from tests.test_support_table import FAMILIES, sample
from torchamp import channels, priors
from torchamp._core.units import Units
from torchamp._engine.backends import backend_for
from torchamp._engine.fit import Fit
from torchamp._engine.restarts import best_run
from torchamp._engine.step import Step
from torchamp._glm.gamp_step import PlainGAMP
from torchamp._remedies.damped import MOST_DAMPING, Adapted, Damped
from torchamp._remedies.floored import Floored
from torchamp._remedies.held import Held
from torchamp.operators._products import Products

MODEL = ta.GLM(priors.GaussBernoulli(0.3), channels.Logistic(4))
DATA = MODEL.sample(80, 2.0, seed=0, dtype=torch.float64)[1]


def test_the_plain_step_is_the_papers():
    layer, F = ta.GAMP(MODEL), DATA.F
    state = layer.init(DATA)
    step, a, v, g = PlainGAMP(layer, Products(F, Units())), state.mean, state.variance, 0
    for _ in range(6):
        V = v.mean()
        g, dg = MODEL.channel.score(DATA.y, F @ a - V * g, V)
        A = -2.0 * dg.mean()
        a, v = MODEL.prior.denoise(A, F.T @ g + A * a)
        state = step(state, DATA)
        assert_close((state.mean, state.variance), (a, v))


class Echo(Step):
    """Sends B = gain * mean and A, and takes B for the next mean."""

    sends = ("B",)

    def __init__(self, gain, A=1.0, misfit=1.0):
        self.gain, self.A, self.misfit = gain, A, misfit

    def messages(self, state, data):
        fit = Fit(torch.as_tensor(self.misfit), torch.full_like(state.A, 2.0))
        A = torch.full_like(state.A, self.A)
        return dataclasses.replace(state, A=A, B=self.gain * state.mean, _fit=fit)

    def estimate(self, state, data):
        return dataclasses.replace(state, mean=state.B)


def ones(batch=()):
    state = ta.GAMP(MODEL).init(MODEL.sample(4, 1.0, seed=0, batch=batch)[1])
    return dataclasses.replace(state, mean=state.mean + 1, B=state.B + 1)


def test_damping_blends_only_what_is_sent_and_member_by_member():
    new = Damped(Echo(gain=3.0, A=5.0), torch.tensor([0.0, 0.25]))(ones(2), None)
    assert new.mean[:, 0].tolist() == [3.0, 2.5]
    assert (new.A == 5).all()


@pytest.mark.parametrize(
    ("gain", "fixed", "expected"), [(-1, None, MOST_DAMPING), (2, None, 0), (-1, 0.5, 0.5)]
)
def test_damping_rises_only_in_a_run_that_oscillates(gain, fixed, expected):
    state, step = ones(), Adapted(Echo(gain), Units(), fixed)
    for _ in range(20):
        state = step(state, None)
    assert state._damping == pytest.approx(expected)


def test_the_floor_lifts_a_and_keeps_b_minus_a_times_the_mean():
    lifted, left = (Floored(Echo(1.0, A), Units()).messages(ones(), None) for A in (-1.0, 3.0))
    assert (lifted.A.item(), lifted.B[0].item()) == (0.5, 2.5)
    assert (left.A.item(), left.B[0].item()) == (3.0, 1.0)


def test_a_certain_member_is_held_unless_the_labels_object():
    step = Held(Echo(2.0, misfit=[1.0, 1.0, 100.0]), torch.tensor([True, False, True]))
    assert step(ones(3), None).mean[:, 0].tolist() == [1.0, 2.0, 2.0]


def test_the_best_run_is_kept_and_later_starts_are_not_built():
    built = []

    def layers():
        for damping in 0.99, 0.0, 0.5:
            built.append(damping)
            yield ta.GAMP(MODEL, damping=damping)

    best = best_run(layers(), DATA, score=lambda run: -run.steps, max_steps=200)
    assert (best.layer.damping, built) == (0.0, [0.99, 0.0])


def test_the_back_end_is_named_before_the_run():
    def chosen(layer, data, compile=False):
        return backend_for(layer, layer.init(data), data, compile).name

    code, batch = ta.LDPC(3, 6), MODEL.sample(20, 1.0, seed=0, batch=2)[1]
    assert chosen(ta.GAMP(MODEL), DATA) == "numpy"
    assert chosen(ta.GAMP(MODEL), batch) == chosen(ta.VAMP(MODEL), DATA) == "torch"
    assert chosen(ta.GAMP(MODEL), batch, compile=True) == "compiled"
    assert chosen(ta.GAMP(MODEL, backend="numba"), DATA) == "numba"
    assert chosen(ta.GAMP(MODEL, backend="triton"), DATA.to(torch.float32)) == "triton"
    assert [chosen(ta.BP(code), code.sample(n, 0.3, 0)[1]) for n in (60, 40_000)] == [
        "torch",
        "numba",
    ]


@pytest.mark.filterwarnings("ignore::torchamp.ConvergenceWarning")
@pytest.mark.parametrize("family", [name for name in FAMILIES if name != "Random features"])
def test_every_family_is_solved_from_its_model(family):
    model, control = FAMILIES[family]
    data = sample(model, control)
    result = ta.solve(model, data, max_steps=3)
    assert result.layer.model is model
    assert torch.equal(result.mean, ta.solve(result.layer, data, max_steps=3).mean)

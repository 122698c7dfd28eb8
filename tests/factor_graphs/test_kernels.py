"""Numba's steps, held to torch's."""

import dataclasses

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import torchamp as ta
from torchamp._factor_graphs.graph import Crowding
from torchamp.graphs import Clause, Parity, Table

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("bp kernels")]  # compiled once


def require_same_run(model, data, tolerance=2e-5, **options):
    plain, fast = (
        list(ta.iterate(ta.BP(model, backend=backend, **options), data, max_steps=5, tol=0))[-1]
        for backend in ("torch", "numba")
    )
    for name in "mean", "messages", "_field", "_moved":
        assert_close(getattr(fast.state, name), getattr(plain.state, name), rtol=0, atol=tolerance)


@pytest.mark.parametrize("batch", [(), (2, 5)])
@pytest.mark.parametrize(
    ("model", "control"),
    [
        (ta.LDPC({2: 0.3, 3: 0.4, 20: 0.3}, {8: 0.5, 9: 0.5}), 0.5),
        (ta.LDPC(3, 6, "gaussian"), 1.0),
        (ta.SparseBlockModel(2, 3), 0.1),
        (ta.PlantedSAT(4), 6.0),
    ],
    ids=repr,
)
def test_each_model(model, control, batch):
    require_same_run(model, model.sample(700, control, seed=0, batch=batch)[1], damping=0.2)


@pytest.mark.parametrize(("q", "dtype"), [(2, torch.float32), (9, torch.float64)])
def test_hubs_lopsided_tables_and_uneven_crowding(q, dtype):
    source = np.random.default_rng(0)
    pairs = [*([0, i] for i in range(2, 400)), *([i, 1] for i in range(300, 420))]
    factors = [Table(pairs, 1 + source.random((q, q)))]
    if q == 2:
        factors += [Parity([[5, 6, 7]], [1]), Clause([[7, 8], [9, 10]], [[0, 1], [1, 1]], 0.5)]
    fields = torch.tensor(source.normal(size=(2, 430, q)), dtype=dtype)
    fields[:, 3, 0] = -torch.inf
    crowding = Crowding(torch.eye(q), torch.tensor(source.random(430)))
    graph = ta.FactorGraph(fields, factors, _crowding=crowding)
    require_same_run(None, graph, 2e-5 if q == 2 else 1e-11)


@pytest.mark.parametrize("batch", [(), (12,)])
def test_frames_stop_at_the_same_step(batch):
    model = ta.LDPC(3, 6, "flip")
    teacher, data = model.sample(600, 0.04, seed=0, batch=batch)
    plain, fast = (ta.solve(ta.BP(model, backend=name), data) for name in ("torch", "numba"))
    assert np.array_equal(plain.steps, fast.steps)
    assert torch.equal(fast.mean.round(), teacher)


@pytest.mark.filterwarnings("ignore::torchamp.ConvergenceWarning")
@pytest.mark.parametrize(
    ("model", "control", "batch", "dtype"),
    [
        (ta.LDPC(3, 6, "gaussian"), 0.7, (37,), torch.float64),  # two whole packs, and a part
        (ta.LDPC(3, 6, "erasure"), 0.42, (3, 7), torch.float32),
        (ta.SparseBlockModel(2, 3), 0.1, (3,), torch.float32),
    ],
)
def test_many_steps_in_one_call_end_as_single_steps_do(model, control, batch, dtype):
    _, data = model.sample(300, control, seed=0, batch=batch, dtype=dtype)
    plain, fast = (
        ta.solve(ta.BP(model, backend=name), data, max_steps=40, tol=1e-3)
        for name in ("torch", "numba")
    )
    assert len(np.unique(plain.steps)) > 1
    assert np.array_equal(plain.steps, fast.steps)
    assert np.array_equal(plain.status, fast.status)
    for name in "mean", "messages", "_field":
        # On average, since a frame may amplify the rounding of a nearly certain message.
        assert (getattr(fast.state, name) - getattr(plain.state, name)).abs().mean() < 1e-6


def test_a_hook_sees_every_step():
    model, calls = ta.LDPC(3, 6, "flip"), []
    layer = ta.BP(model, backend="numba")
    layer.register_forward_hook(lambda *_: calls.append(None))
    ta.solve(layer, model.sample(300, 0.2, seed=0, batch=4)[1], max_steps=20, tol=0)
    assert len(calls) == 20


@pytest.mark.parametrize("batch", [(), (4,)])
def test_a_tie_that_rounding_broke_is_no_codeword(batch):
    code = ta.LDPC.from_matrix([[1, 1, 0], [0, 1, 1]], "flip")
    data = code.received(torch.tensor([1, 0, 1]).expand(*batch, 3), 0.2)
    for backend in "torch", "numba":
        assert (ta.solve(ta.BP(code, backend=backend), data).mean.argmax(-1) == 1).all()


RULES = [{}, {"rule": "min-sum"}, {"rule": "min-sum", "scale": 0.75}, {"offset": 0.3}]


@pytest.mark.parametrize("rule", RULES[1:], ids=str)
def test_the_other_rules_are_torchs(rule):
    model = ta.LDPC(3, 6, "gaussian")
    _, data = model.sample(120, 1.0, seed=0, batch=3, dtype=torch.float64)
    layers = (ta.BP(model, damping=0.2, backend=name, **rule) for name in ("numba", "torch"))
    assert_close(*(ta.solve(layer, data, max_steps=4, tol=0).mean for layer in layers))


@pytest.mark.parametrize("rule", RULES, ids=str)
def test_a_sequential_step_is_one_parallel_step_for_each_check(rule):
    model = ta.LDPC(3, 6, "gaussian")
    _, data = model.sample(24, 1.0, seed=0, batch=2)
    plain = ta.BP(model, backend="torch", **rule)
    state, checks = plain.init(data), data.factors[0].count
    for check in 2 * [*range(checks)]:
        is_own = torch.arange(6 * checks) % checks == check
        messages = plain(state, data).messages.where(is_own, state.messages)
        logs = data.fields.index_add(-2, data._ends(), messages.log().mT)
        state = dataclasses.replace(state, messages=messages, mean=logs.softmax(-1))
    found = ta.solve(ta.BP(schedule="sequential", **rule), data, max_steps=2, tol=0)
    assert_close(found.mean, state.mean, rtol=0, atol=2e-5)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"backend": "numba", "scale": torch.tensor(0.9, requires_grad=True)}, "needs torch"),
        ({"backend": "numba", "rule": "min-sum"}, "frames of one code"),
        ({"schedule": "sequential"}, "frames of one code"),
    ],
)
def test_what_numba_cannot_do_is_refused(options, words):
    with pytest.raises(ValueError, match=words):
        ta.solve(ta.BP(**options), ta.SparseBlockModel().sample(50, 0.1, seed=0)[1])

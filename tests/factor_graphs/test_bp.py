"""Belief propagation against enumeration, and its contract as a layer."""

import io
import itertools
import math

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import torchamp as ta
from tests.support.events import read_scalars
from torchamp._engine.loop import solve_quietly
from torchamp.graphs import Clause, Parity, Table

MODELS = [
    (ta.LDPC(3, 6, "gaussian"), 0.8),
    (ta.LDPC({2: 0.4, 3: 0.6}, {5: 0.5, 6: 0.5}, "flip"), 0.1),
    (ta.SparseBlockModel(3, 4), 0.2),
    (ta.PlantedColouring(3), 2.0),
    (ta.PlantedXORSAT(2), 1.0),
    (ta.PlantedSAT(3), 3.0),
]
each_model = pytest.mark.parametrize(("model", "control"), MODELS, ids=repr)


def enumerated(sizes, tables):
    """The weight of every assignment, with an axis for each variable."""
    weights = np.ones(sizes)
    for states in itertools.product(*map(range, sizes)):
        for variables, table in tables:
            weights[states] *= np.asarray(table)[tuple(states[v] for v in variables)]
    return weights


def over_the_others(weights, reduce):
    rows = [
        reduce(np.moveaxis(weights, i, 0).reshape(n, -1), 1) for i, n in enumerate(weights.shape)
    ]
    padded = [np.pad(row, (0, max(weights.shape) - len(row))) / row.sum() for row in rows]
    return torch.tensor(np.array(padded))


def tree_of_factors(source, n):
    """Each factor joins one old variable to up to two new ones."""
    rows, count = [], 1
    while count < n:
        new = min(source.integers(1, 3), n - count)
        rows.append(source.permutation([source.integers(count), *range(count, count + new)]))
        count += new
    return [row.tolist() for row in rows]


@pytest.mark.parametrize("seed", range(8))
def test_tables_on_a_tree_are_exact(seed):
    source = np.random.default_rng(seed)
    sizes = source.integers(2, 4, 6)
    tables = [(row, source.random(sizes[row])) for row in [*tree_of_factors(source, 6), [0], [3]]]
    tables[0][1].flat[0] = 0
    weights, graph = enumerated(sizes, tables), ta.FactorGraph.from_tables(tables)
    result = ta.solve(ta.BP(), graph)
    assert result.status is ta.Status.CONVERGED
    assert_close(result.mean, over_the_others(weights, np.sum), rtol=0, atol=1e-12)
    assert 6 * result.free_entropy(graph).item() == pytest.approx(
        math.log(weights.sum()), abs=1e-11
    )
    best = ta.solve(ta.BP(rule="min-sum"), graph).mean
    assert_close(best, over_the_others(weights, np.max), rtol=0, atol=1e-12)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize(("rule", "reduce"), [("sum-product", np.sum), ("min-sum", np.max)])
def test_checks_and_clauses_on_a_tree_are_exact(seed, rule, reduce):
    source = np.random.default_rng(seed)
    fields = source.normal(size=(8, 2))
    factors, tables = [], [([i], np.exp(row)) for i, row in enumerate(fields)]
    for index, row in enumerate(tree_of_factors(source, 8)):
        flags, bits = (
            source.integers(2, size=len(row)),
            np.moveaxis(np.indices([2] * len(row)), 0, -1),
        )
        true = (bits != flags).sum(-1)
        factors.append(Clause([row], flags[None], 0.7) if index % 2 else Parity([row], flags[:1]))
        tables.append((row, (true > 0) * 0.7**true if index % 2 else bits.sum(-1) % 2 == flags[0]))
    weights, graph = enumerated([2] * 8, tables), ta.FactorGraph(fields, factors)
    result = ta.solve(ta.BP(rule=rule, damping=0.2), graph, tol=1e-14)
    assert_close(result.mean, over_the_others(weights, reduce), rtol=0, atol=1e-12)
    if rule == "sum-product":
        assert 8 * result.free_entropy(graph).item() == pytest.approx(math.log(weights.sum()))
    assignments = list(itertools.product(range(2), repeat=8))
    assert (graph.violations(assignments) > 0).tolist() == (weights.ravel() == 0).tolist()


def test_a_hub_and_an_isolated_variable_in_single_precision():
    """Each of 2000 leaves multiplies the odds by 2 or 1/2, and one more goes the first way."""
    fields = torch.zeros(2003, 2)
    fields[1:1002, 1] = fields[1002:2002, 0] = -torch.inf
    star = Table([[0, leaf] for leaf in range(1, 2002)], [[2, 1], [1, 2]])
    mean = ta.solve(ta.BP(), ta.FactorGraph(fields, [star])).mean
    assert mean[[0, -1], 0].tolist() == pytest.approx([2 / 3, 1 / 2], abs=2e-3)


def test_a_contradiction_is_not_converged():
    fields = [[0, -math.inf], [-math.inf, 0]]
    with pytest.warns(ta.ConvergenceWarning, match="does not prove"):
        result = ta.solve(ta.BP(), ta.FactorGraph(fields, [Parity([[0, 1]])]))
    assert result.status is ta.Status.UNRELIABLE
    assert result.mean.isfinite().all()


@each_model
def test_the_contract_of_a_layer(model, control):
    _, data = model.sample(24, control, seed=0, dtype=torch.float64)
    assert len(ta.checks.check_layer(ta.BP(model), data)) == 7


@each_model
def test_a_seed_is_one_instance_that_the_teacher_satisfies(model, control):
    teacher, data = model.sample(60, control, seed=1, batch=(2, 3))
    again, same = model.sample(60, control, seed=1, batch=(2, 3), dtype=torch.float64)
    assert teacher.shape == data.fields.shape == (2, 3, 60, model.unit_count)
    assert torch.equal(teacher, again.float())
    assert torch.equal(data.fields, same.fields.float())
    assert not torch.equal(teacher[0], teacher[1])
    assert not same.violations(teacher.argmax(-1)).any()


@pytest.mark.parametrize(
    ("model", "control"),
    [
        (ta.LDPC(3, 6), 0.5),
        (ta.LDPC(3, 6, "gaussian"), 1.0),
        (ta.SparseBlockModel(2, 3, assortative=False), 0.05),
        (ta.PlantedColouring(3), 3.0),
        (ta.PlantedSAT(3), 5.0),
    ],
    ids=repr,
)
def test_the_error_that_bp_expects_is_the_one_it_makes(model, control):
    """Nishimori's identity. For quiet SAT, it fails in a run that ends at the mirror image."""
    n = 1500
    teacher, data = model.sample(n, control, seed=0, batch=4)
    result = solve_quietly(ta.BP(model, backend="torch"), data, tol=1e-4)
    error = ta.metrics.evaluate(model, result, teacher).mse
    assert (error < 0.6).all()
    assert_close(error, result.mean_variance, rtol=0, atol=3 / math.sqrt(n))


def test_a_batch_of_graphs_is_its_members():
    model = ta.PlantedSAT(3, quiet=False)
    _, data = model.sample(50, 3.0, seed=0, batch=3, dtype=torch.float64)
    together, group = ta.solve(ta.BP(model), data), data.factors[0]
    for b in range(3):
        alone = ta.FactorGraph(data.fields[b], [Clause(group.variables[b], group.negated[b])])
        assert_close(ta.solve(ta.BP(model), alone).mean, together.mean[b])


def test_the_gradient_of_the_free_entropy_is_the_marginals():
    fields = torch.randn(4, 3, generator=torch.Generator().manual_seed(0)).double().requires_grad_()
    graph = ta.FactorGraph(fields, [Table([[0, 1], [1, 2], [2, 0], [2, 3]], 2 - torch.eye(3))])
    result = ta.solve(ta.BP(), graph, tol=1e-13)
    assert_close(torch.autograd.grad(4 * result.free_entropy(graph), fields)[0], result.mean)


def test_a_step_traces_as_one_graph():
    model = ta.SparseBlockModel()
    layer, data = ta.BP(model), model.sample(50, 0.1, seed=0)[1]
    state = layer.init(data)
    compiled = torch.compile(layer, fullgraph=True, backend="eager")
    assert_close(compiled(state, data).mean, layer(state, data).mean)


def test_a_saved_result_goes_on():
    model = ta.LDPC.from_matrix([[1, 1, 0, 1], [0, 1, 1, 1]])
    layer, data = ta.BP(model), model.sample(None, 1.0, seed=0, batch=2)[1]
    file = io.BytesIO()
    torch.save((layer, data, ta.solve(layer, data, max_steps=1, tol=0)), file)
    layer, data, begun = torch.load(io.BytesIO(file.getvalue()))
    ended = ta.solve(layer, data, max_steps=2, tol=0, state=begun.state)
    assert_close(ended.mean, ta.solve(layer, data, max_steps=3, tol=0).mean)
    with pytest.raises(ValueError, match="other data"):
        ta.solve(layer, model.sample(None, 1.0, seed=1, batch=2)[1], state=begun.state)


def test_a_monitor_sees_each_step(tmp_path):
    model = ta.LDPC(3, 6)
    teacher, data = model.sample(500, 0.3, seed=0)
    with ta.Monitor(tmp_path, teacher) as monitor:
        result = ta.solve(ta.BP(model), data, monitor=monitor)
    errors = list(read_scalars(tmp_path / "bp")["misclassification"].values())
    assert len(errors) == result.steps
    assert errors == sorted(errors, reverse=True)
    assert errors[0] > errors[-1] == 0


@pytest.mark.parametrize(
    ("attempt", "words"),
    [
        (lambda: Table([[0, 0]], torch.eye(2)), "twice"),
        (lambda: Table([[0, 1]], [[1, -1], [1, 1]]), "not logarithms"),
        (lambda: Table([[0, 1]], [1, 1]), "equal axes"),
        (lambda: Parity([[0, 1]], [2]), "only 0 and 1"),
        (lambda: ta.FactorGraph(torch.zeros(2, 2), [Parity([[0, 2]])]), "variable 2"),
        (lambda: ta.FactorGraph(torch.zeros(2, 3), [Parity([[0, 1]])]), "3 states"),
        (lambda: ta.FactorGraph([[0, math.nan]], []), "finite log weight"),
        (lambda: ta.FactorGraph.from_tables([([1], [1, 1])]), "Variable 0 is in no table"),
        (lambda: ta.FactorGraph.from_tables([([0], [1, 1]), ([0], [1, 1, 1])]), "2 states in one"),
        (lambda: ta.LDPC(6, 3), "no bits left"),
        (lambda: ta.LDPC({2: 0.5}, 6), "sum to 1"),
        (lambda: ta.LDPC(3, 6).sample(100, 1.5), "probability of an erasure"),
        (lambda: ta.LDPC(3, 6).sample(4, 0.1), "larger n"),
        (lambda: ta.SparseBlockModel(2, 30).sample(40, 0.1), "dense"),
        (lambda: ta.PlantedSAT(2), "quiet=False"),
    ],
)
def test_bad_input_is_named(attempt, words):
    with pytest.raises(ValueError, match=words):
        attempt()


def test_a_graph_past_the_memory_is_refused_at_once():
    with pytest.raises(MemoryError, match="smaller problem"):
        ta.PlantedColouring(5).sample(10**12, 8.0)

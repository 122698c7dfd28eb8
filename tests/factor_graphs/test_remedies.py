"""Further starts, damping, and evidence beyond the reach of probabilities."""

import itertools

import networkx as nx
import numpy as np
import pytest
import torch

import torchamp as ta
from torchamp.estimators import BPCommunities

HAMMING = [[1, 1, 0, 1, 1, 0, 0], [1, 0, 1, 1, 0, 1, 0], [0, 1, 1, 1, 0, 0, 1]]


def enumerated(tables, n):
    """Each bit's chance of being 1."""
    states = np.array(list(itertools.product([0, 1], repeat=n)))
    with np.errstate(divide="ignore"):
        logs = sum(np.log(table)[tuple(states[:, where].T)] for where, table in tables)
    weights = np.exp(logs - logs.max())
    return weights @ states / weights.sum()


def accuracy(labels, truth):
    return max(agreeing := np.mean(labels == truth), 1 - agreeing)


@pytest.mark.parametrize("groups", [3, 4, 8])
def test_clear_groups_are_not_merged(groups):
    model = ta.SparseBlockModel(groups, 10)
    for seed in range(4):
        teacher, graph = model.sample(200 * groups, 0.003, seed=seed)
        assert ta.metrics.evaluate(model, ta.solve(model, graph), teacher).misclassification < 0.01


def test_bp_damps_itself_on_a_frustrated_graph():
    source, pair = np.random.default_rng(0), np.exp(-0.35 * np.array([[1.0, -1], [-1, 1]]))
    tables = [([i], np.exp(0.2 * source.normal() * np.array([-1, 1]))) for i in range(10)]
    tables += [([i, j], pair) for i in range(10) for j in range(i)]
    graph = ta.FactorGraph.from_tables(tables)
    assert ta.solve(ta.BP(), graph).mean[:, 1] == pytest.approx(enumerated(tables, 10), abs=0.08)
    with pytest.warns(ta.ConvergenceWarning):
        ta.solve(ta.BP(damping=0), graph, max_steps=200)


@pytest.mark.parametrize("seed", range(8))
def test_bp_is_exact_on_a_tree_with_zeros_and_strong_evidence(seed):
    source, n = np.random.default_rng(seed), 10
    allowed, tables = source.integers(2, size=n), []
    for i in range(n):
        for where in [[i]] + [[i, int(source.integers(i or 1))]] * (i > 0):
            shape = (2,) * len(where)
            table = np.exp(-25 * source.random(shape)) * (source.random(shape) > 0.2)
            table[tuple(allowed[where])] += 1e-12
            tables.append((where, table))
    result = ta.solve(ta.BP(), ta.FactorGraph.from_tables(tables))
    assert result.mean[:, 1] == pytest.approx(enumerated(tables, n), abs=1e-5)


def test_a_frame_is_a_success_only_if_it_is_a_codeword():
    code = ta.LDPC(3, 6, channel="gaussian")
    _, received = code.sample(n=300, noise=0.75, seed=0, batch=16)
    with pytest.warns(ta.ConvergenceWarning, match="no codeword"):
        result = ta.solve(code, received)
    is_codeword = (received.violations(result.mean.argmax(-1)) == 0).numpy()
    assert 0 < is_codeword.sum() < 16
    assert np.array_equal(result.status == ta.Status.CONVERGED, is_codeword)


@pytest.mark.parametrize("kind", [torch.int64, torch.bool, torch.uint8])
def test_bits_are_not_taken_for_voltages(kind):
    code = ta.LDPC.from_matrix(HAMMING)
    word = code.encode([1, 0, 1, 1])
    decoded = ta.solve(code, code.received(word.to(kind), noise=0.1)).mean.argmax(-1)
    assert decoded.tolist() == word.tolist()


@pytest.mark.parametrize(("size", "is_linked"), [(6, False), (12, False), (8, True)])
def test_a_stray_clique_hides_no_groups(size, is_linked):
    planted = nx.planted_partition_graph(2, 250, 0.03, 0.003, seed=0)
    network = nx.disjoint_union(planted, nx.complete_graph(size))
    network.add_edges_from([(0, 500)] * is_linked)
    labels = BPCommunities(2).fit_predict(network)
    assert accuracy(labels[:500], np.repeat([0, 1], 250)) > 0.95


def test_weights_may_be_text():
    network = nx.karate_club_graph()
    expected = BPCommunities(2).fit(network).marginals_
    for *_, edge in network.edges(data=True):
        edge["weight"] = str(edge["weight"]) if edge["weight"] > 1 else "unknown"
    assert np.array_equal(BPCommunities(2).fit(network).marginals_, expected)


@pytest.mark.parametrize(("n", "unit"), [(12, 1), (60, 1e-6), (60, 1e6)])
def test_groups_that_only_the_weights_show(n, unit):
    source, truth = np.random.default_rng(0), np.arange(n) % 2
    upper = np.triu(source.poisson(np.where(truth[:, None] == truth, 20, 4)), 1)
    network = unit * (upper + upper.T)
    assert accuracy(BPCommunities(2).fit_predict(network), truth) == 1
    with pytest.warns(Warning, match="weak"):
        BPCommunities(2, weighted=False).fit(network)

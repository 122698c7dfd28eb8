import networkx as nx
import numpy as np
import pytest
import scipy.sparse
import torch
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import adjusted_rand_score

import torchamp as ta
from torchamp.estimators import BPCommunities

KARATE = nx.karate_club_graph()
CLUBS = [club == "Officer" for _, club in KARATE.nodes(data="club")]


def accuracy(labels, truth):
    return max(agreeing := np.mean(np.equal(labels, truth)), 1 - agreeing)


def test_the_karate_club():
    for corrected in True, False:
        found = clone(BPCommunities(2, degree_corrected=corrected)).fit_predict(KARATE)
        assert accuracy(found, CLUBS) == pytest.approx(33 / 34)
    assert accuracy(ta.graphs.bethe_hessian(KARATE, 2).argmax(-1).numpy(), CLUBS) >= 33 / 34


def test_an_untidy_network_is_the_clean_one():
    clean = BPCommunities(2, weighted=False).fit(KARATE)
    untidy = nx.MultiDiGraph()
    untidy.add_nodes_from([*KARATE, "alone"])
    untidy.add_edges_from([*KARATE.edges, *list(KARATE.edges)[:9], (1, 0), (5, 5), ("alone",) * 2])
    matrix = nx.to_scipy_sparse_array(untidy)
    for network in untidy, matrix, scipy.sparse.csc_matrix(matrix), torch.tensor(matrix.toarray()):
        found = BPCommunities(2, weighted=False).fit(network)
        assert np.array_equal(found.marginals_, [*clean.marginals_, clean.shares_])


@pytest.mark.parametrize("affinities", [[[20, 2], [2, 10]], [[1, 16], [16, 3]]])
def test_the_parameters_are_learned(affinities):
    sizes, n = [700, 300], 1000
    network = nx.stochastic_block_model(sizes, np.divide(affinities, n), seed=0)
    found = BPCommunities(2, degree_corrected=False).fit(network)
    assert found.shares_ == pytest.approx([0.7, 0.3], abs=0.015)
    # The count of edges between two groups is a Poisson variable.
    deviations = np.sqrt(2 * n * np.divide(affinities, np.outer(sizes, sizes)))
    assert (abs(found.affinities_ - affinities) < 3.5 * deviations).all()
    assert np.mean(found.labels_ == np.repeat([0, 1], sizes)) > 0.97


def test_hubs_do_not_become_a_group():
    source, n = np.random.default_rng(0), 600
    groups, weights = np.arange(n) % 3, 1 + source.pareto(1.5, n)
    rates = np.outer(weights, weights) * np.where(groups == groups[:, None], 8, 0.5) / 2 / n
    network = source.poisson(rates)
    assert adjusted_rand_score(groups, BPCommunities(3).fit_predict(network)) > 0.85


def test_a_random_network_is_said_to_have_no_groups():
    """A small one can have groups by chance, about one time in ten."""
    fits = [ta.graphs.find_communities(nx.gnm_random_graph(60, 200, s), 2) for s in range(8)]
    is_weak = ["evidence for 2 groups is weak" in " ".join(fit.notes) for fit in fits]
    assert sum(is_weak) >= 6


def test_an_unfinished_fit_says_so():
    with pytest.warns(ConvergenceWarning, match="not settled"):
        BPCommunities(2, max_iter=12).fit(KARATE)


@pytest.mark.parametrize("assortative", [True, False])
def test_the_bethe_hessian_is_close_behind_bp(assortative):
    model = ta.SparseBlockModel(2, 3, assortative)
    teacher, data = model.sample(4000, 0.1, seed=0, batch=2)
    found = ta.graphs.bethe_hessian(data), ta.solve(ta.BP(model), data)
    spectral, best = (ta.metrics.evaluate(model, one, teacher).misclassification for one in found)
    assert (best < spectral).all()
    assert (spectral < best + 0.04).all()


@pytest.mark.parametrize(
    ("network", "words"),
    [
        (np.ones((5, 2)), "square"),
        ([[0, -1], [-1, 0]], "negative"),
        ([[0, np.nan], [1, 0]], "missing"),
        (np.eye(5), "0 nodes have an edge"),
        (nx.path_graph(2), "too few"),
    ],
)
def test_a_bad_network_is_named(network, words):
    with pytest.raises(ValueError, match=words):
        BPCommunities(2).fit(network)

"""A user's network as a simple graph, and its spectral baseline."""

import itertools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchamp._core.arguments import as_count
from torchamp._factor_graphs.factors import Table
from torchamp._factor_graphs.graph import FactorGraph

_MOST_DENSE_NODES = 400  # up to here a full eigendecomposition is the quicker
_EIGENVECTOR_TOLERANCE = 1e-3  # far below the noise in any one entry
_SPECTRAL_DOUBT = 0.1  # the share of each node that a start spreads over all groups
_K_MEANS_STARTS = 10
_MOST_K_MEANS_POINTS = 20_000


def weighted_adjacency(network: Any) -> Any:
    """Symmetric, with no loops. Of an edge's repeats and its two ways, the heaviest counts."""
    import pandas as pd
    import scipy.sparse

    if hasattr(network, "adjacency"):  # a NetworkX graph, whose nodes keep their order
        places = {node: place for place, node in enumerate(network)}
        edges = [(places[a], places[b], w) for a, b, w in network.edges(data="weight")]
        table = pd.DataFrame(edges, columns=["one", "other", "weight"])
        weights = pd.to_numeric(table.pop("weight"), errors="coerce").fillna(1)
        # Only the order of weights counts, and in a graph an edge of weight 0 is still an edge.
        return adjacency_of(
            table.to_numpy(int), len(places), weights.rank(method="dense").to_numpy()
        )
    if isinstance(network, Tensor):
        network = network.detach().cpu().to_dense().numpy()
    matrix = network if scipy.sparse.issparse(network) else np.asarray(network, float)
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1]:
        raise ValueError(
            f"An adjacency matrix is square, and this has the shape {matrix.shape}. For a list of "
            "edges, pass networkx.Graph(edges)."
        )
    entries = scipy.sparse.coo_array(matrix)
    if not (np.isfinite(entries.data) & (entries.data >= 0)).all():
        raise ValueError(
            "The adjacency matrix has a negative, infinite or missing entry. Give 0 for no edge, "
            "and any positive number for an edge."
        )
    is_edge = entries.data > 0
    return adjacency_of(
        np.stack(entries.coords, -1)[is_edge], matrix.shape[0], entries.data[is_edge]
    )


def adjacency_of(pairs: np.ndarray, n: int, weights: np.ndarray | float = 1.0) -> Any:
    import scipy.sparse

    weights = np.broadcast_to(weights, len(pairs)).astype(float)
    order = np.argsort(-weights, kind="stable")
    order = order[pairs[order, 0] != pairs[order, 1]]
    low, high = np.sort(pairs[order].astype(np.int64)).T
    first = np.unique(low * n + high, return_index=True)[1]
    upper = scipy.sparse.csr_array((weights[order][first], (low[first], high[first])), shape=(n, n))
    return upper + upper.T


def bethe_hessian(network: Any, groups: int | None = None, *, seed: int = 0) -> Tensor:
    """Spectral clustering that works down to BP's threshold.

    H(r) = (r^2 - 1) I - r A + D is the curvature of the Bethe free energy at the uniform point,
    where r^2 is the mean degree. H(r) and H(-r) are scaled to a unit diagonal, and k-means runs on
    the q lowest of their eigenvectors.

    Args:
        network: the data of a block model or a colouring; or as in `find_communities`.
        groups: how many to find. The data of a model bring their own number.
        seed: of the search for eigenvectors, and of k-means.

    Returns:
        Each node's group, one-hot, (*batch, N, q).

    References:
        Saade, Krzakala and Zdeborová, arXiv:1406.1880.

    >>> import torchamp as ta
    >>> model = ta.SparseBlockModel(groups=2, degree=8)
    >>> teacher, data = model.sample(n=1000, noise=0.1, seed=0)
    >>> bool(ta.metrics.evaluate(model, bethe_hessian(data), teacher).misclassification < 0.02)
    True
    """
    source = np.random.default_rng(as_count("seed", seed, 0))
    if not isinstance(network, FactorGraph):
        groups = as_count("groups", groups, 2)
        labels = spectral_groups(weighted_adjacency(network).sign(), groups, source)
        return torch.nn.functional.one_hot(torch.from_numpy(labels), groups).float()
    if [(type(group), group.arity) for group in network.factors] != [(Table, 2)]:
        raise TypeError("The Bethe Hessian is for a graph of pairs, as from SparseBlockModel.")
    *batch, n, q = network.fields.shape
    q, pairs = as_count("groups", groups or q, 2), network.factors[0].variables.cpu()
    members = pairs.expand(*batch, -1, -1).reshape(-1, *pairs.shape[-2:]).numpy()
    found = np.stack([spectral_groups(adjacency_of(one, n), q, source) for one in members])
    return torch.nn.functional.one_hot(torch.from_numpy(found).view(*batch, n), q).to(
        network.fields
    )


def softened(groups: Tensor) -> Tensor:
    """From one-hot groups to marginals for BP to start from."""
    return (1 - _SPECTRAL_DOUBT) * groups + _SPECTRAL_DOUBT / groups.shape[-1]


def merged(adjacency: Any, labels: np.ndarray, groups: int) -> np.ndarray:
    """Fewer groups, by joining in turn the two that cost a block model the least likelihood."""
    import scipy.sparse
    from scipy.special import xlogy

    def likelihood(join: np.ndarray) -> float:
        edges, nodes = join.T @ ends @ join, sizes @ join
        degrees = edges.sum(1)
        return (
            xlogy(edges, edges).sum() / 2
            - xlogy(degrees, degrees).sum()
            + xlogy(nodes, nodes).sum()
        )

    while (count := labels.max() + 1) > groups:
        member = scipy.sparse.csr_array((np.ones(len(labels)), (range(len(labels)), labels)))
        ends, sizes = (member.T @ adjacency @ member).toarray(), member.sum(0)
        targets = [
            np.insert(np.arange(count - 1), gone, kept)
            for kept, gone in itertools.combinations(range(count), 2)
        ]
        labels = max(targets, key=lambda target: likelihood(np.eye(count - 1)[target]))[labels]
    return labels


def spectral_groups(adjacency: Any, groups: int, source: np.random.Generator) -> np.ndarray:
    import scipy.linalg
    import scipy.sparse
    from scipy.sparse.linalg import eigsh

    degrees = adjacency.sum(1)
    if np.count_nonzero(degrees) <= groups:
        raise ValueError(
            f"{np.count_nonzero(degrees)} nodes have an edge, which is too few for {groups} groups."
        )
    r = np.sqrt(degrees[degrees > 0].mean())
    # Scaled by its diagonal, H keeps its signs, and hubs no longer slow the search for vectors.
    scale = scipy.sparse.diags_array((r**2 - 1 + degrees) ** -0.5)
    scaled = scale @ adjacency @ scale
    if len(degrees) <= max(_MOST_DENSE_NODES, 2 * groups):
        values, vectors = scipy.linalg.eigh(scaled.toarray())
        vectors = vectors[:, np.argsort(-abs(values))[:groups]]
    else:
        start = source.standard_normal(len(degrees))
        vectors = eigsh(scaled, groups, which="LM", v0=start, tol=_EIGENVECTOR_TOLERANCE)[1]
    # A node's direction gives its group, and its length only its degree.
    lengths = np.linalg.norm(vectors, axis=1, keepdims=True)
    return _k_means(vectors / np.maximum(lengths, np.finfo(float).tiny), degrees > 0, source)


def _k_means(points: np.ndarray, is_linked: np.ndarray, source: np.random.Generator) -> np.ndarray:
    """As many clusters as there are coordinates."""
    from scipy.cluster.vq import ClusterError, kmeans2

    some = source.permutation(points[is_linked])[:_MOST_K_MEANS_POINTS]
    best, least = some[: points.shape[1]], np.inf
    for _ in range(_K_MEANS_STARTS):
        try:
            centres, labels = kmeans2(some, len(best), minit="++", missing="raise", rng=source)
        except ClusterError:  # a cluster lost all its points
            continue
        if (spread := np.square(some - centres[labels]).sum()) < least:
            best, least = centres, spread
    return (points @ best.T - np.square(best).sum(1) / 2).argmax(1)

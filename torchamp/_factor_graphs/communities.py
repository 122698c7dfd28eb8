"""The groups of a user's network: belief propagation, with EM for the block model's parameters."""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import one_hot

from torchamp._core.arguments import as_count, as_number
from torchamp._engine.layer import Layer
from torchamp._engine.restarts import best_run
from torchamp._engine.result import Status
from torchamp._engine.states import SHARED
from torchamp._factor_graphs import messages
from torchamp._factor_graphs.factors import Table
from torchamp._factor_graphs.graph import Crowding, FactorGraph, require_room_to_run
from torchamp._factor_graphs.layer import BP
from torchamp._factor_graphs.networks import merged, softened, spectral_groups, weighted_adjacency
from torchamp._factor_graphs.step import BPState
from torchamp._remedies.damped import MOST_DAMPING
from torchamp._storage.record import HasUpgrades

MAX_STEPS = 2000
TOLERANCE = 1e-4
_STEPS_IN_A_ROUND = 10  # of BP, for each update of the parameters
_DAMPING = 0.5
# Further starts, with so many groups to spare, are tried while a group has less than this share of
# an even size.
_SPARE_GROUPS, _SMALL_GROUP = (2, 6), 0.4
_MOST_KINDS, _EDGES_IN_A_KIND = 4, 50
_PRIOR_EDGES = 1e-3  # added between each two groups, so that no affinity sticks at zero
_LEAST_NODES = 0.5  # a group with a smaller total of probabilities is empty
_UNSETTLED = "The fit had not settled at its last step. Allow more, or try fewer groups."


@dataclasses.dataclass(frozen=True, kw_only=True)
class Communities(HasUpgrades):
    """Groups are numbered from the largest.

    Attributes:
        marginals: (N, q). A node with no edge gets the shares.
        shares: of the nodes in each group.
        affinities: nodes i and j are joined with probability w_i w_j affinities[a, b] / N. With
            degree correction w is the degree over its mean, and otherwise 1.
        evidence: ln of how much likelier the network is with these groups than with none.
        steps: of BP.
        status: MAX_STEPS if the fit had not settled, and UNRELIABLE if it had but is in doubt.
        doubts: reasons not to trust the result.
    """

    marginals: np.ndarray
    shares: np.ndarray
    affinities: np.ndarray
    evidence: float
    steps: int
    status: Status
    doubts: tuple[str, ...]

    @property
    def has_converged(self) -> bool:
        """Whether the fit settled, in doubt or not."""
        return self.status in (Status.CONVERGED, Status.UNRELIABLE)

    @property
    def notes(self) -> tuple[str, ...]:
        """The same as `doubts`."""
        return self.doubts


def find_communities(
    network: Any,
    groups: int,
    *,
    degree_corrected: bool = True,
    weighted: bool = True,
    max_steps: int = MAX_STEPS,
    tol: float = TOLERANCE,
    seed: int = 0,
) -> Communities:
    """Fit a block model to a network, by rounds of belief propagation and EM.

    Args:
        network: an adjacency matrix, sparse or dense, or a NetworkX graph.
        groups: how many to look for.
        degree_corrected, weighted, max_steps, tol, seed: as in `estimators.BPCommunities`.

    Returns:
        Each node's groups, and the model's parameters. It gives no warning: read `status`.

    References:
        Decelle, Krzakala, Moore and Zdeborová, Phys. Rev. E 84, 066106 (2011).
    """
    q, tol = as_count("The number of groups", groups, 2), as_number("tol", tol, "(0, inf)")
    whole = weighted_adjacency(network)
    is_linked = whole.sum(1) > 0
    adjacency = (whole if weighted else whole.sign())[is_linked][:, is_linked]
    n, source = adjacency.shape[0], np.random.default_rng(as_count("seed", seed, 0))
    require_room_to_run(n, adjacency.nnz, q, torch.float64, torch.device("cpu"), "This network")
    steps, starts = as_count("max_steps", max_steps), _starts(adjacency, q, source)
    # With weights, the edges and the weights may each suggest other groups, so both get a start.
    first, tried = next(starts), itertools.count(1)
    least = 1 + (len(np.unique(adjacency.data)) > 1)
    result = best_run(
        (_BlockModelEM(start, steps) for start in itertools.chain([first], starts)),
        _network(adjacency, degree_corrected),
        score=lambda run: run.state.evidence,
        is_enough=lambda run: next(tried) >= least and q * run.state.shares.min() > _SMALL_GROUP,
        max_steps=math.ceil(steps / _STEPS_IN_A_ROUND),
        tol=tol,
    )

    fit = result.state
    order = fit.shares.argsort(descending=True, stable=True).numpy()
    marginals = np.tile(fit.shares.numpy()[order], (len(is_linked), 1))
    marginals[is_linked] = fit.mean.numpy()[:, order]
    return Communities(
        marginals=marginals,
        shares=fit.shares.numpy()[order],
        affinities=fit.affinities.sum(0).numpy()[order][:, order],
        evidence=fit.evidence,
        steps=fit.steps,
        status=result.status,
        doubts=(_UNSETTLED,) * (result.status is Status.MAX_STEPS) + result.doubts,
    )


def _starts(adjacency: Any, q: int, source: np.random.Generator) -> Iterator[Tensor]:
    """Spectral ones, since from a random start EM stays at the point with no groups."""

    def marginals(labels: np.ndarray) -> Tensor:
        return softened(one_hot(torch.from_numpy(labels), q).double())

    graphs = [adjacency.sign()]
    if (is_heavy := _ranked(adjacency.data, 2) == 1).any() and not is_heavy.all():
        heavy = (adjacency >= adjacency.data[is_heavy].min()).astype(float)
        if np.count_nonzero(heavy.sum(1)) > q:
            graphs.append(heavy)
    yield from (marginals(spectral_groups(graph, q, source)) for graph in graphs)
    # A stray clique takes an eigenvector for itself. With some to spare, it can join a group.
    for spare, graph in itertools.product(_SPARE_GROUPS, graphs):
        if np.count_nonzero(graph.sum(1)) > 2 * (q + spare):
            yield marginals(merged(graph, spectral_groups(graph, q + spare, source), q))


class _Network(NamedTuple):
    pairs: list[Tensor]  # for each kind of edge, (edges, 2)
    degrees: Tensor  # the mean number of each kind at a node, (kinds, 1, 1)
    weights: Tensor  # w


def _network(adjacency: Any, degree_corrected: bool) -> _Network:
    """Edges are ranked by weight into kinds, each with its own affinities, whatever the units."""
    import scipy.sparse

    upper = scipy.sparse.triu(adjacency)
    count = min(_MOST_KINDS, max(upper.nnz // _EDGES_IN_A_KIND, 2))
    kinds = _ranked(upper.data, count)
    ends = torch.from_numpy(np.stack(upper.coords, -1)).long()
    pairs = [ends[kinds == kind] for kind in np.unique(kinds)]
    degrees = torch.from_numpy(adjacency.sign().sum(1))
    weights = degrees / degrees.mean() if degree_corrected else torch.ones_like(degrees)
    means = degrees.new_tensor([2 * len(one) / len(degrees) for one in pairs])
    return _Network(pairs, means[:, None, None], weights)


def _ranked(weights: np.ndarray, count: int) -> np.ndarray:
    """One of `count` ranks for each weight. Equal ones share that of their middle."""
    from scipy.stats import rankdata

    return ((rankdata(weights) - 0.5) * count // len(weights)).astype(int)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Fit:
    """The parameters, the graph that they make, and BP's state on it."""

    shares: Tensor
    affinities: Tensor  # for each kind of edge, (kinds, q, q)
    graph: FactorGraph = dataclasses.field(metadata=SHARED)
    bp: BPState
    damping: float = _DAMPING
    steps: int = 0

    @property
    def mean(self) -> Tensor:
        return self.bp.mean

    @property
    def evidence(self) -> float:
        return len(self.mean) * self.bp._free_entropy(None, self.graph).item()


class _BlockModelEM(Layer[_Fit]):
    """One round: the parameters from the last round's messages, and then some steps of BP."""

    def __init__(self, start: Tensor, most_steps: int) -> None:
        super().__init__()
        self.start, self.most_steps = start, most_steps

    def init(self, data: _Network) -> _Fit:
        edges = [self.start[pairs[:, 0]].T @ self.start[pairs[:, 1]] for pairs in data.pairs]
        learned = _learned(self.start, torch.stack(edges), data)
        return _Fit(**learned, bp=BP(start=self.start).init(learned["graph"]))

    def forward(self, state: _Fit, data: _Network) -> _Fit:
        if state.steps:
            state = dataclasses.replace(state, **_learned(state.mean, _expected_edges(state), data))
        layer, bp = BP(damping=state.damping), dataclasses.replace(state.bp, _origin=None)
        count = min(_STEPS_IN_A_ROUND, self.most_steps - state.steps)
        for _ in range(count):
            before, bp = bp, layer(bp, state.graph)
        # If one step goes about as far as a whole round, and no less than before, they oscillate.
        swings = 2 * _distance(bp, before) > _distance(bp, state.bp)
        damping = state.damping
        if swings and state.steps and bp._moved > state.bp._moved / 2:
            damping = min((1 + damping) / 2, MOST_DAMPING)
        return dataclasses.replace(state, bp=bp, damping=damping, steps=state.steps + count)

    def change(self, old: _Fit, new: _Fit, data: _Network) -> Tensor:
        return torch.maximum(_distance(new.bp, old.bp), new.bp._moved)

    def doubts(self, state: _Fit, data: _Network) -> dict[str, Tensor]:
        n, q = state.mean.shape
        empty = (n * state.shares < _LEAST_NODES).sum()
        # Each share and affinity that a single group does not need gains about 1/2 by chance.
        by_chance = (q - 1 + len(data.pairs) * (q * (q + 1) / 2 - 1)) / 2
        return {
            f"The evidence for {q} groups is weak: a random network could fit them as well. Try "
            "fewer groups.": empty.new_tensor(state.evidence < by_chance, dtype=torch.bool),
            f"{int(empty)} of the {q} groups are empty. Try fewer groups.": empty > 0,
        }


def _expected_edges(fit: _Fit) -> Tensor:
    """Between each two groups: the sum over edges of the joint law of their two ends."""
    cavities, found = messages.cavities(fit.mean, fit.bp.messages, fit.graph), []
    parts = cavities.split([2 * kind.count for kind in fit.graph.factors], -1)
    for affinities, part in zip(fit.affinities, parts, strict=True):
        one, other = part.chunk(2, -1)
        found.append(affinities * ((one / (one * (affinities @ other)).sum(0)) @ other.T))
    return torch.stack(found)


def _learned(marginals: Tensor, edges: Tensor, network: _Network) -> dict[str, Any]:
    """affinities[a, b] = N * (ends of edges from a to b) / (weight of a * weight of b)."""
    n, q = marginals.shape
    shares = marginals.mean(0).clamp(min=torch.finfo(marginals.dtype).eps)
    sizes = (network.weights @ marginals).clamp(min=_LEAST_NODES)
    affinities = n * (edges + edges.mT + _PRIOR_EDGES) / torch.outer(sizes, sizes)
    graph = FactorGraph(
        shares.log().expand(n, q),
        [Table(*kind) for kind in zip(network.pairs, affinities / network.degrees, strict=True)],
        _crowding=Crowding((affinities - network.degrees).sum(0), network.weights),
    )
    return {"shares": shares, "affinities": affinities, "graph": graph}


def _distance(one: BPState, other: BPState) -> Tensor:
    return (one.mean - other.mean).square().mean().sqrt()

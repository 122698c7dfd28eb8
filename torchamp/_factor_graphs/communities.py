"""The groups of a user's network: belief propagation, with EM for the block model's parameters."""

import dataclasses
import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchamp._core.arguments import as_count, as_number
from torchamp._engine.layer import Layer
from torchamp._engine.loop import solve_quietly
from torchamp._engine.result import Status
from torchamp._engine.states import SHARED
from torchamp._factor_graphs import messages
from torchamp._factor_graphs.factors import Table
from torchamp._factor_graphs.graph import Crowding, FactorGraph, require_room_to_run
from torchamp._factor_graphs.layer import BP
from torchamp._factor_graphs.networks import simple_adjacency, spectral_groups
from torchamp._factor_graphs.step import BPState
from torchamp._remedies.damped import MOST_DAMPING
from torchamp._storage.record import HasUpgrades

MAX_STEPS = 2000
TOLERANCE = 1e-4
_STEPS_IN_A_ROUND = 10  # of BP, for each update of the parameters
_DAMPING = 0.5
_SPECTRAL_DOUBT = 0.1  # the share of each node that the start spreads over all groups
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
    max_steps: int = MAX_STEPS,
    tol: float = TOLERANCE,
    seed: int = 0,
) -> Communities:
    """Fit a block model to a network, by rounds of belief propagation and EM.

    Args:
        network: an adjacency matrix, sparse or dense, or a NetworkX graph.
        groups: how many to look for.
        degree_corrected, max_steps, tol, seed: as in `estimators.BPCommunities`.

    Returns:
        Each node's groups, and the model's parameters. It gives no warning: read `status`.

    References:
        Decelle, Krzakala, Moore and Zdeborová, Phys. Rev. E 84, 066106 (2011).
    """
    q, tol = as_count("The number of groups", groups, 2), as_number("tol", tol, "(0, inf)")
    whole = simple_adjacency(network)
    is_linked = whole.sum(1) > 0
    adjacency, n = whole[is_linked][:, is_linked], int(is_linked.sum())
    require_room_to_run(n, adjacency.nnz, q, torch.float64, torch.device("cpu"), "This network")
    # From a random start, EM stays at the point with no groups.
    labels = spectral_groups(adjacency, q, np.random.default_rng(as_count("seed", seed, 0)))
    start = torch.nn.functional.one_hot(torch.from_numpy(labels), q).double()
    start = (1 - _SPECTRAL_DOUBT) * start + _SPECTRAL_DOUBT / q
    layer = _BlockModelEM(start, as_count("max_steps", max_steps))
    rounds = math.ceil(max_steps / _STEPS_IN_A_ROUND)
    result = solve_quietly(layer, _network(adjacency, degree_corrected), max_steps=rounds, tol=tol)

    fit = result.state
    order = fit.shares.argsort(descending=True, stable=True).numpy()
    marginals = np.tile(fit.shares.numpy()[order], (len(is_linked), 1))
    marginals[is_linked] = fit.mean.numpy()[:, order]
    return Communities(
        marginals=marginals,
        shares=fit.shares.numpy()[order],
        affinities=fit.affinities.numpy()[order][:, order],
        evidence=fit.evidence,
        steps=fit.steps,
        status=result.status,
        doubts=(_UNSETTLED,) * (result.status is Status.MAX_STEPS) + result.doubts,
    )


class _Network(NamedTuple):
    pairs: Tensor  # (edges, 2)
    degree: Tensor  # the mean one
    weights: Tensor  # w


def _network(adjacency: Any, degree_corrected: bool) -> _Network:
    import scipy.sparse

    pairs = torch.from_numpy(np.stack(scipy.sparse.triu(adjacency).coords, -1)).long()
    degrees = torch.from_numpy(adjacency.sum(1))
    weights = degrees / degrees.mean() if degree_corrected else torch.ones_like(degrees)
    return _Network(pairs, degrees.mean(), weights)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Fit:
    """The parameters, the graph that they make, and BP's state on it."""

    shares: Tensor
    affinities: Tensor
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
        one, other = self.start[data.pairs.T]
        learned = _learned(self.start, one.T @ other, data)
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
        by_chance = (q + q * (q + 1) / 2 - 2) / 2
        return {
            f"The evidence for {q} groups is weak: a random network could fit them as well. Try "
            "fewer groups.": empty.new_tensor(state.evidence < by_chance, dtype=torch.bool),
            f"{int(empty)} of the {q} groups are empty. Try fewer groups.": empty > 0,
        }


def _expected_edges(fit: _Fit) -> Tensor:
    """Between each two groups: the sum over edges of the joint law of their two ends."""
    one, other = messages.cavities(fit.mean, fit.bp.messages, fit.graph).chunk(2, -1)
    totals = (one * (fit.affinities @ other)).sum(0)
    return fit.affinities * ((one / totals) @ other.T)


def _learned(marginals: Tensor, edges: Tensor, network: _Network) -> dict[str, Any]:
    """affinities[a, b] = N * (ends of edges from a to b) / (weight of a * weight of b)."""
    n, q = marginals.shape
    shares = marginals.mean(0).clamp(min=torch.finfo(marginals.dtype).eps)
    sizes = (network.weights @ marginals).clamp(min=_LEAST_NODES)
    affinities = n * (edges + edges.T + _PRIOR_EDGES) / torch.outer(sizes, sizes)
    graph = FactorGraph(
        shares.log().expand(n, q),
        [Table(network.pairs, affinities / network.degree)],
        _crowding=Crowding(affinities - network.degree, network.weights),
    )
    return {"shares": shares, "affinities": affinities, "graph": graph}


def _distance(one: BPState, other: BPState) -> Tensor:
    return (one.mean - other.mean).square().mean().sqrt()

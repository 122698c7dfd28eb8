"""Finding an assignment that no factor forbids."""

import dataclasses
import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from torchamp._core.arguments import as_count
from torchamp._core.random import Stream, generator
from torchamp._engine.result import Status
from torchamp._factor_graphs import binary_algebra
from torchamp._factor_graphs.codes import incidence
from torchamp._factor_graphs.factors import Parity
from torchamp._factor_graphs.graph import FactorGraph, as_graph
from torchamp._factor_graphs.layer import BP
from torchamp._factor_graphs.messages import from_factors

MAX_STEPS = 20_000
_FIRST_STEPS = 100  # of reinforcement, and then of local search
_DAMPING = 0.5
_NUDGE = 0.1  # the deviation of the random fields that make attempts differ
_STRONGEST_FIELD = 30.0  # a log ratio that float32 still resolves, so that no choice is final
_MEMORY = 0.99  # the share of a factor's gained weight that outlasts a step of local search
_MOVING_SHARE = 0.5
# A step on a small graph costs about as much as one on this many edges, so attempts go together.
_FREE_EDGES = 30_000
_MOST_AT_ONCE = 32


@dataclasses.dataclass(frozen=True, kw_only=True)
class Search:
    """The best assignment that was found. If it is no solution, there may still be one.

    Attributes:
        assignment: the state of each variable, (N,).
        violations: how many constraints it breaks, counted on the graph itself.
        steps: over all attempts.
    """

    assignment: Tensor
    violations: int
    steps: int

    @property
    def is_solution(self) -> bool:
        return self.violations == 0

    @property
    def status(self) -> Status:
        """CONVERGED for a solution, and otherwise MAX_STEPS."""
        return Status.CONVERGED if self.is_solution else Status.MAX_STEPS


@torch.no_grad()
def satisfy(graph: FactorGraph, *, max_steps: int = MAX_STEPS, seed: int = 0) -> Search:
    """Search by reinforced BP, or if there are only parity checks, by elimination.

    Each variable feels a field towards its own last marginal, which grows until all have chosen.
    Local search then repairs what is left. Each attempt takes twice as long as the one before.

    Args:
        graph: one graph, with hard constraints.
        max_steps: over all attempts.
        seed: of the fields that make attempts differ.

    Returns:
        The best assignment that was found, and whether it is a solution.

    >>> import torchamp as ta
    >>> _, graph = ta.PlantedColouring(3).sample(n=300, alpha=2.0, seed=0)
    >>> satisfy(graph).is_solution
    True
    """
    if as_graph(graph).batch_shape:
        raise ValueError("satisfy takes one graph; sample it without a batch.")
    max_steps, seed = as_count("max_steps", max_steps), as_count("seed", seed, 0)
    best = _best_of(graph, _by_elimination(graph))
    source = generator(seed, Stream.START)
    attempts = (_attempt(graph, _FIRST_STEPS << i, source) for i in itertools.count())
    candidates, steps = itertools.chain.from_iterable(attempts), 0
    while not best.is_solution and steps < max_steps:
        found, steps = next(candidates), steps + 1
        best = min(best, _best_of(graph, found), key=lambda search: search.violations)
    return dataclasses.replace(best, steps=steps)


def _attempt(graph: FactorGraph, length: int, source: torch.Generator) -> Iterator[Tensor]:
    """The candidates after each step, (copies, N)."""
    copies = min(_MOST_AT_ONCE, 1 + _FREE_EDGES // (graph._edge_count + len(graph.fields)))
    nudges = torch.randn(copies, *graph.fields.shape, generator=source, device="cpu")
    nudged = dataclasses.replace(graph, fields=graph.fields + _NUDGE * nudges.to(graph.fields))
    for states in _reinforced(nudged, length):
        yield states
    yield from itertools.islice(_repaired(nudged, states, source), length)


def _reinforced(graph: FactorGraph, length: int) -> Iterator[Tensor]:
    layer = BP(damping=_DAMPING)
    state = dataclasses.replace(layer.init(graph), _logs=None)  # with a floor, no choice is final
    for step in range(1, length + 1):
        logs = state.mean.mT.contiguous().log()
        pull = (logs - logs.amax(-2, keepdim=True)).clamp(min=-_STRONGEST_FIELD)
        state = layer(state, graph)
        # The next step divides the messages out of the marginal, and so keeps the pull as a field.
        mean = (step / length * pull + state.mean.mT.log()).softmax(-2).mT
        state = dataclasses.replace(state, mean=mean)
        yield mean.argmax(-1)


def _repaired(graph: FactorGraph, states: Tensor, source: torch.Generator) -> Iterator[Tensor]:
    """Local search. A factor gains weight while it is violated, so no local minimum lasts."""
    barred = graph.fields.mT.where(graph.fields.mT.isneginf(), 0).neg().contiguous()
    ends = graph._ends().expand(len(states), barred.shape[-2], -1)
    weights = barred.new_ones(len(states), 1, graph._edge_count)
    while True:
        chosen = torch.zeros_like(barred).scatter_(-2, states.unsqueeze(-2), 1)
        seen = chosen.gather(-1, ends)
        would_violate = from_factors(seen, graph) == 0
        weights = 1 + _MEMORY * (weights - 1) + (seen * would_violate).sum(-2, keepdim=True)
        costs = barred.scatter_add(-1, ends, weights * would_violate)
        ties = torch.rand(costs.shape, generator=source, device="cpu").to(costs)
        # Only some move, or two neighbours would make the same repair and undo it.
        states = torch.where(ties[:, 0] < _MOVING_SHARE, (costs + ties.flip(-1)).argmin(-2), states)
        yield states


def _best_of(graph: FactorGraph, candidates: Tensor) -> Search:
    violations, index = graph.violations(candidates).min(0)
    return Search(assignment=candidates[index], violations=int(violations), steps=0)


def _by_elimination(graph: FactorGraph) -> Tensor:
    """One candidate. Where elimination does not apply, it is what the fields alone prefer."""
    import scipy.sparse

    n, checks = len(graph.fields), [g for g in graph.factors if isinstance(g, Parity)]
    guess = graph.fields.argmax(-1)
    fixed = graph.fields.isneginf().any(-1).nonzero()
    rows = [*(group.variables for group in checks), fixed]
    if not checks or not binary_algebra.is_affordable(sum(map(len, rows)), n):
        return guess[None]
    sums = torch.cat([*(group.odd for group in checks), guess[fixed[:, 0]] == 1]).cpu().numpy()
    # The sums become the coefficients of one more bit, which must be 1.
    solved = binary_algebra.solutions(scipy.sparse.hstack([sums[:, None], incidence(rows, n)]))
    if 0 not in solved.free:
        return guess[None]
    return torch.from_numpy(solved.completed(solved.free[None] == 0)[:, 1:]).to(guess)

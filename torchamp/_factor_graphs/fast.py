"""Which of Numba's kernels, if any, can take a step of belief propagation."""

import weakref

from torch import Tensor

from torchamp._core.tracing import is_plain_data
from torchamp._factor_graphs.factors import Parity, Table
from torchamp._factor_graphs.graph import FactorGraph
from torchamp._factor_graphs.layouts import Frames, Layout, Members, safe_degree

# With fewer edges in all, a run in torch ends before Numba has loaded.
_LEAST_EDGES = 100_000
# With fewer in each member of a batch, calling a kernel for each costs more than it saves.
_LEAST_EDGES_IN_A_CALL = 5000
_MOST_EDGES = 2**32 - 1  # indices are unsigned, which spares a test for negative ones
_LEAST_FRAMES = 4  # with fewer, too much of a pack of frames is empty

_BUILT = weakref.WeakKeyDictionary[FactorGraph, dict[tuple[bool, bool], Layout]]()
_SUITS_FRAMES = weakref.WeakKeyDictionary[FactorGraph, bool]()


def is_worthwhile(graph: FactorGraph) -> bool:
    edges = graph._edge_count
    is_large = edges * graph.batch_shape.numel() >= _LEAST_EDGES
    return is_large and (edges >= _LEAST_EDGES_IN_A_CALL or _is_one_code(graph))


def obstacle(mean: Tensor, messages: Tensor, graph: FactorGraph, needs_frames: bool) -> str | None:
    """Why the kernels cannot take this step, if they cannot.

    The sequential schedule, and any rule but plain sum-product, need the kernel for frames.
    """
    tables = [group.values for group in graph.factors if isinstance(group, Table)]
    if not is_plain_data(mean, messages, graph.fields, *tables):
        return "it runs only on the CPU, and keeps no gradients"
    if any(isinstance(g, Table) and (g.arity, g._is_shared) != (2, True) for g in graph.factors):
        return "it takes parity checks, clauses, and one table for many pairs of variables"
    *batch, n, q = graph.fields.shape
    # A kernel checks no bounds.
    if mean.shape != graph.fields.shape or messages.shape != (*batch, q, graph._edge_count):
        return "the state does not have the shapes of this graph"
    if not mean.dtype == messages.dtype == graph.fields.dtype:
        return "the state does not have the precision of this graph"
    if not graph.factors or max(n, graph._edge_count) > _MOST_EDGES:
        return f"it takes from 1 to {_MOST_EDGES} edges"
    if needs_frames and not _suits_frames(graph):
        return (
            "this schedule or rule is for the frames of one code, whose bits are in at most "
            f"{safe_degree(graph)} checks"
        )
    return None


def layout_for(graph: FactorGraph, in_turn: bool, needs_frames: bool) -> Layout:
    built, key = _BUILT.setdefault(graph, {}), (in_turn, needs_frames)
    if key not in built:
        is_short = graph._edge_count < _LEAST_EDGES_IN_A_CALL
        is_many = graph.batch_shape.numel() >= (2 if is_short else _LEAST_FRAMES)
        has_frames = needs_frames or (is_many and _suits_frames(graph))
        built[key] = Frames(graph, in_turn) if has_frames else Members(graph)
    return built[key]


def _suits_frames(graph: FactorGraph) -> bool:
    if graph not in _SUITS_FRAMES:
        is_code = _is_one_code(graph)
        _SUITS_FRAMES[graph] = is_code and bool(
            graph._ends().bincount().max() <= safe_degree(graph)
        )
    return _SUITS_FRAMES[graph]


def _is_one_code(graph: FactorGraph) -> bool:
    return all(isinstance(g, Parity) and g.variables.dim() == 2 for g in graph.factors)

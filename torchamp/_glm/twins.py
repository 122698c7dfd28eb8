"""Columns that are nearly equal. AMP treats each weight alone, and is too sure of theirs.

The labels fix the sum of two such weights, and hardly their difference. So each small set of twins
gets one joint message, exp(B . x - x . A x / 2), whose A holds the cosines between their columns.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchamp._core.random import Stream, generator
from torchamp._glm.data import GLMData
from torchamp._glm.layer import blurred
from torchamp._glm.vamp_state import LinearStepState
from torchamp.operators._base import Operator
from torchamp.operators._dense import Dense

# Columns are twins beyond this cosine, at which AMP's variance is up to four times too small.
_TWINS = 0.87
# They are sought among sketches of this many numbers, whose cosine is then above the second one.
_SKETCH, _CANDIDATE, _BLOCK = 32, 0.72, 512
# The search takes N^2 products of sketches, which is too much for a matrix that is wider than this,
_WIDEST, _MOST_COLUMNS = 50, 50_000
# and the joint posterior of a sparse prior has 2^size terms. VAMP allows for a larger set itself.
_LARGEST_SET = 8


class Twins(NamedTuple):
    """One set, and its message."""

    columns: list[int]
    A: Tensor  # (*batch, size, size)
    B: Tensor  # (*batch, size)


def twins_of(model: Any, state: Any, data: GLMData) -> Iterator[Twins]:
    """For one real F, (M, N), and a final state of one unit."""
    for columns, entries in _sets(data._matrix, is_plain=state.A.shape[-1] == 1):
        A, B, a = (
            t.expand_as(state.B)[..., columns].double() for t in (state.A, state.B, state.mean)
        )
        if isinstance(state, LinearStepState):  # whose A is an average, which twins pull down
            dg = model.channel.score(data.y, state.omega, blurred(state, state.V))[1]
            dg = dg if (dg <= 0).all() else dg.mean(-1, keepdim=True).clamp(max=0)
            joint = entries.T @ (-dg.double()[..., None] * entries)
        else:
            unit = torch.nn.functional.normalize(entries, dim=0)
            joint = unit.T @ unit * (A[..., :, None] * A[..., None, :]).sqrt()
        # B - A a is the pull of the labels, which stays as it is.
        yield Twins(columns, joint, B - A * a + (joint @ a[..., None])[..., 0])


def has_twins(F: Operator) -> bool:
    """GAMP takes thousands of steps to settle the difference of two columns that are not equal."""
    return len(F.shape) == 2 and not F.dtype.is_complex and any(_sets(F, is_plain=False))


def _sets(F: Operator, is_plain: bool) -> Iterator[tuple[list[int], Tensor]]:
    m, n = F.shape
    if F._is_lazy or F._local is not F or m < _SKETCH or n > min(_WIDEST * m, _MOST_COLUMNS):
        return
    if not len(pairs := _candidates(_sketches(F, is_plain))):
        return
    involved, places = pairs.unique(return_inverse=True)
    if isinstance(F, Dense):
        entries = F.values[:, involved].double()
    else:
        entries = F.multiply(torch.nn.functional.one_hot(involved, n).to(F.dtype)).T.double()
    is_close = torch.cosine_similarity(*entries[:, places].unbind(-1), 0, 0).abs() > _TWINS
    if not is_close.any():
        return
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    edges = tuple(places[is_close].T.cpu().numpy())
    graph = coo_array((np.ones(len(edges[0])), edges), (len(involved),) * 2)
    labels = connected_components(graph, directed=False)[1]
    sizes = np.bincount(labels)
    for label in np.flatnonzero((sizes > 1) & (sizes <= _LARGEST_SET)):
        members = np.flatnonzero(labels == label).tolist()
        yield involved[members].tolist(), entries[:, members]


def _sketches(F: Operator, is_plain: bool) -> Tensor:
    """Of each column, as a unit vector. Where all rows are alike, some of them will do."""
    m = F.shape[0]
    if is_plain and isinstance(F, Dense):
        rows = F.values[:: m // _SKETCH][:_SKETCH]
    else:
        mixing = torch.randn(_SKETCH, m, generator=generator(0, Stream.PROBE), device="cpu")
        rows = F.multiply_transposed(mixing - mixing.mean(-1, keepdim=True))
    return torch.nn.functional.normalize(rows, dim=0).float().T.contiguous()


def _candidates(sketches: Tensor) -> Tensor:
    """Pairs of columns, (pairs, 2)."""
    found = [sketches.new_zeros(0, 2, dtype=torch.int64)]
    for first in range(0, len(sketches), _BLOCK):
        cosines = (sketches[first : first + _BLOCK] @ sketches[first:].T).abs_()
        cosines.diagonal().zero_()
        rows = (cosines.amax(-1) > _CANDIDATE).nonzero()[:, 0]
        row, column = (cosines[rows] > _CANDIDATE).nonzero().T
        found.append(first + torch.stack([rows[row], column], -1))
        if sum(map(len, found)) > _LARGEST_SET * len(sketches):
            return found[0]  # most columns are alike, and the spectrum shows that
    return torch.cat(found)

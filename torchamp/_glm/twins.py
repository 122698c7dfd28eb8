"""Columns that are nearly equal. AMP treats each weight alone, and is too sure of theirs.

The labels fix the sum of two such weights, and hardly their difference. So each small set of twins
gets one joint message, exp(B . x - x . A x / 2), whose A holds the products of their columns.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchamp._core.random import Stream, generator
from torchamp._glm.data import GLMData
from torchamp._glm.layer import blurred
from torchamp.operators._base import Operator
from torchamp.operators._dense import Dense
from torchamp.priors import Discrete

# Columns are twins beyond this cosine, at which AMP's variance is up to four times too small.
_TWINS = 0.87
# They are sought among sketches of this many numbers, whose cosine is then above the second one.
_SKETCH, _CANDIDATE = 32, 0.72
_SHIFTS = np.arange(0, 49, 3, dtype=np.uint64)[:, None]  # where a key of 16 bits starts
_UNLIKE = 15  # the most bits in which twins differ
# More words miss fewer twins. A tall matrix can afford them, and a wide one needs them.
_ROWS_FOR_A_WORD, _COLUMNS_FOR_A_WORD, _MOST_WORDS = 2000, 5000, 4
_MOST_COLUMNS = 100_000  # beyond which too many share a key
# The joint posterior of a sparse prior has 2^size terms. VAMP allows for a larger set itself.
LARGEST_SET = 8
# With no noise A E x^2 has no bound. This is the most that rounding may then add to a pull, and the
# most that a joint posterior can take in float64.
_ROUNDED, _SHARPEST = 0.01, 1e9


class Twins(NamedTuple):
    """One set, and its message."""

    columns: list[int]
    A: Tensor  # (*batch, size, size)
    B: Tensor  # (*batch, size)


def twins_of(model: Any, state: Any, data: GLMData) -> Iterator[Twins]:
    """For a real F, and a final state of one real unit."""
    if not (sets := list(twin_sets(data._matrix, is_plain=state.A.shape[-1] == 1))):
        return
    g, dg = _scores(model, state, data)  # and not VAMP's A, an average that twins pull down
    dg = dg if (dg <= 0).all() else dg.mean(-1, keepdim=True).clamp(max=0)
    for columns, entries in sets:
        joint, a = entries.mT @ (-dg[..., None] * entries), state.mean[..., columns].double()
        sharpness = joint.diagonal(0, -2, -1).amax(-1, keepdim=True) * state._rho[..., None]
        pull = (g[..., None] * entries).sum(-2)
        pull = pull * (sharpness * torch.finfo(g.dtype).eps < _ROUNDED)
        joint = joint / (sharpness / _SHARPEST).clamp(min=1)[..., None]
        yield Twins(columns, joint, pull + (joint @ a[..., None])[..., 0])


def _scores(model: Any, state: Any, data: GLMData) -> tuple[Tensor, Tensor]:
    """A discrete estimate may freeze while omega and V lag behind.

    Its own fields then serve, with the variance that a single weight in doubt would give them.
    """
    omega, V = state.omega, state.V
    if isinstance(model.prior, Discrete):
        is_frozen = (state.variance.sum(-1) < state._rho)[..., None]
        omega = torch.where(is_frozen, data._matrix.multiply(state.mean), omega)
        V = torch.where(is_frozen, (state._scale * state._rho / data.F.shape[-1])[..., None], V)
    return model.channel.score(data.y, omega, blurred(state, V))


def has_twins(F: Operator) -> bool:
    """GAMP takes thousands of steps to settle the difference of two columns that are not equal."""
    return any(twin_sets(F, is_plain=False))


def twin_sets(F: Operator, is_plain: bool) -> Iterator[tuple[list[int], Tensor]]:
    """Each set's columns, and their entries. Of a batch of matrices, the first is searched."""
    (*batch, m, n), first = F.shape, (0,) * (len(F.shape) - 2)
    is_hidden = F._is_lazy or F._local is not F or F._has_orthonormal_rows
    if is_hidden or m < _SKETCH or not 2 <= n <= _MOST_COLUMNS:
        return
    words = min(1 + max(m // _ROWS_FOR_A_WORD, n // _COLUMNS_FOR_A_WORD), _MOST_WORDS)
    if not len(pairs := _candidates(_sketches(F, is_plain), words)):
        return
    involved, places = np.unique(pairs, return_inverse=True)
    chosen = torch.as_tensor(involved, device=F.device)
    if isinstance(F, Dense):
        entries = F.values[..., chosen]
    else:
        picks = torch.nn.functional.one_hot(chosen, n).to(F.dtype)
        entries = F.multiply(picks.view(-1, *[1] * len(batch), n).expand(-1, *batch, n)).movedim(
            0, -1
        )
    entries = entries.to(torch.promote_types(F.dtype, torch.float64))
    is_close = _cosines(entries[first].T.numpy(force=True), places) > _TWINS
    if not is_close.any():
        return
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    edges = tuple(places[is_close].T)
    graph = coo_array((np.ones(len(edges[0])), edges), (len(involved),) * 2)
    labels = connected_components(graph, directed=False)[1]
    sizes = np.bincount(labels)
    for label in np.flatnonzero((sizes > 1) & (sizes <= LARGEST_SET)):
        members = np.flatnonzero(labels == label).tolist()
        yield involved[members].tolist(), entries[..., members]


def _sketches(F: Operator, is_plain: bool) -> np.ndarray:
    """One row for each column. Where all rows are alike, some of them will do."""
    m, first = F.shape[-2], (0,) * (len(F.shape) - 2)
    if is_plain and isinstance(F, Dense):
        rows = F.values[first][:: m // _SKETCH][:_SKETCH]
    else:
        mixing = torch.randn(_SKETCH, m, generator=generator(0, Stream.PROBE), device="cpu")
        mixing = (mixing - mixing.mean(-1, keepdim=True)).view(-1, *[1] * len(first), m)
        rows = F.multiply_transposed(mixing.expand(-1, *F.shape[:-1])).movedim(0, -2)[first]
    return np.ascontiguousarray(rows.real.numpy(force=True).T, np.float32)


def _candidates(sketches: np.ndarray, words: int) -> np.ndarray:
    """Pairs of columns, (pairs, 2), in a time that grows as N (Charikar, STOC 2002).

    Each column gets words of 64 bits: its side of so many planes. Twins agree in a long run of
    them, up to a sign, and so are neighbours once the columns are sorted by that run.
    """
    n, source, found = len(sketches), generator(0, Stream.PROBE), []
    for planes in torch.randn(words, _SKETCH, 64, generator=source, device="cpu").float():
        codes = np.packbits((torch.from_numpy(sketches) @ planes).numpy() > 0).view(np.uint64)
        keys = (codes >> _SHIFTS).astype(np.int16)
        order = (keys ^ (keys >> 15)).argsort(kind="stable")  # flipped, if the first bit is set
        order = order.ravel()
        ranked = codes.take(order)
        for gap in 1, 2:
            unlike = np.bitwise_count(ranked[gap:] ^ ranked[:-gap])
            near = np.flatnonzero(np.minimum(unlike, 64 - unlike) <= _UNLIKE)
            pairs = order[near[:, None] + (0, gap)]
            found.append(pairs[_cosines(sketches, pairs) > _CANDIDATE])
    one, other = np.sort(np.concatenate(found)).T
    pairs = np.stack(np.divmod(np.unique((one * n + other)[one < other]), n), -1)
    # If most columns are alike, the spectrum shows that.
    return pairs[: len(pairs) * (len(pairs) <= LARGEST_SET * n)]


def _cosines(vectors: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """Their moduli, for pairs of rows. A row of zeros gives NaN, which passes no test."""
    one, other = vectors.take(pairs.T, 0)
    with np.errstate(all="ignore"):
        lengths = np.sqrt(np.vecdot(one, one).real) * np.sqrt(np.vecdot(other, other).real)
        return np.abs(np.vecdot(one, other)) / lengths

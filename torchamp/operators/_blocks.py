"""An F that is zero outside a few rectangles."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from torchamp._core.arguments import as_count, as_shape
from torchamp.operators._base import Operator
from torchamp.operators._intake import as_matrix, as_operator


class _Block(NamedTuple):
    row: int
    column: int
    matrix: Operator

    def span(self, of_rows: bool) -> slice:
        first = self.row if of_rows else self.column
        return slice(first, first + self.matrix.shape[-2 if of_rows else -1])


class Blocks(Operator):
    """A matrix that stores only its blocks that are not zero.

    Args:
        shape: (M, N).
        blocks: from the row and column of each one's first entry to the block, which may be
            anything that `GLMData` takes as F. They must not overlap, and have one dtype,
            device and batch shape.

    >>> F = Blocks((2, 3), {(0, 0): [[1.0, 2.0]], (1, 2): [[3.0]]})
    >>> F.to_dense().tolist(), F.stored_share
    ([[1.0, 2.0, 0.0], [0.0, 0.0, 3.0]], 0.5)
    """

    def __init__(self, shape: Sequence[int], blocks: Mapping[tuple[int, int], Any]) -> None:
        size = as_shape("shape", shape)
        if len(size) != 2:
            raise ValueError(f"shape must be (M, N), with no batch axes; got {size}.")
        if not isinstance(blocks, Mapping) or not blocks:
            raise TypeError("blocks must be a dict of at least one, as in {(row, column): block}.")
        self._blocks = [_as_block(corner, block, size) for corner, block in blocks.items()]
        _require_apart(self._blocks)
        kinds = {(b.matrix.dtype, b.matrix.device, b.matrix.shape[:-2]) for b in self._blocks}
        if len(kinds) > 1:
            raise ValueError(
                f"The blocks must have one dtype, device and batch shape, and have {kinds}."
            )
        ((self.dtype, self.device, batch),) = kinds
        self.shape = torch.Size((*batch, *size))
        self._is_lazy = any(block.matrix._is_lazy for block in self._blocks)

    @property
    def stored_share(self) -> float:
        """The share of the entries that lie in a block."""
        return sum(b.matrix.shape[-2:].numel() for b in self._blocks) / self.shape[-2:].numel()

    def _place(self, device: torch.device, precision: torch.dtype) -> Self:
        self._blocks = [b._replace(matrix=b.matrix.to(device, precision)) for b in self._blocks]
        self.dtype, self.device = self._blocks[0].matrix.dtype, device
        return self

    def _times(self, rows: Tensor, transpose: bool, backend: str) -> Tensor:
        return self._assembled(rows, transpose, lambda F, own: F._times(own, transpose, backend))

    def _squared_times(self, rows: Tensor, transpose: bool) -> Tensor:
        return self._assembled(rows, transpose, lambda F, own: F._squared_times(own, transpose))

    def _backend_for(self, backend: str) -> str:
        largest = max((block.matrix for block in self._blocks), key=lambda F: F.shape.numel())
        return largest._backend_for(backend)

    @property
    def _is_traceable(self) -> bool:  # type: ignore[override]
        return all(block.matrix._is_traceable for block in self._blocks)

    def _assembled(
        self, rows: Tensor, transpose: bool, product: Callable[[Operator, Tensor], Tensor]
    ) -> Tensor:
        total = rows.new_zeros(*rows.shape[:-1], self.shape[-1 if transpose else -2])
        for block in self._blocks:
            own = rows[..., block.span(of_rows=transpose)].contiguous()
            total[..., block.span(of_rows=not transpose)] += product(block.matrix, own)
        return total


def _as_block(corner: Any, value: Any, size: tuple[int, ...]) -> _Block:
    if not isinstance(corner, tuple) or len(corner) != 2:
        raise TypeError(f"Each key of blocks must be a pair (row, column), got {corner!r}.")
    row, column = (as_count("A block's row or column", place, 0) for place in corner)
    block = _Block(row, column, as_operator(as_matrix(value)))
    if block.matrix._local is not block.matrix:
        raise TypeError("A block cannot be sharded. Shard the whole, as Sharded(Blocks(...)).")
    if block.span(True).stop > size[0] or block.span(False).stop > size[1]:
        raise ValueError(
            f"The block at {corner} has shape {tuple(block.matrix.shape[-2:])}, and so reaches "
            f"beyond a matrix of shape {size}."
        )
    return block


def _require_apart(blocks: Sequence[_Block]) -> None:
    for one, other in itertools.combinations(blocks, 2):
        spans = ((one.span(of_rows), other.span(of_rows)) for of_rows in (True, False))
        if all(a.start < b.stop and b.start < a.stop for a, b in spans):
            raise ValueError(
                f"The blocks at {one[:2]} and {other[:2]} overlap. Each key is the row and the "
                "column of a block's first entry, counted in entries."
            )

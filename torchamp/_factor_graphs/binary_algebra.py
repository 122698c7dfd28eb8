"""Sparse linear equations modulo 2.

Eliminating them all would take a time that grows as the cube of their number. So they are first
peeled: an equation with one unknown left gives that unknown, and when there is no such equation,
the first unknown is guessed. Only the equations that gave nothing need elimination. In a random
(3, 6) code, that is one in twelve.
"""

from typing import Any, NamedTuple

import numpy as np

# If nothing peels, elimination takes about rows^2 * columns / 16 operations on bytes. This many
# take half a minute.
MOST_WORK = 2e12


class Solutions(NamedTuple):
    """All x with matrix @ x = 0. A bit is free unless the bits before it determine it.

    Attributes:
        free: the bits that may take any values. Standard codes put their message there.
        pivots, coefficients: x[pivots] = (coefficients @ x[free]) mod 2.
        peeled: the other bits in turn, each with the known ones whose sum it is.
    """

    free: np.ndarray
    pivots: np.ndarray
    coefficients: np.ndarray  # in float32, whose sums are exact, and use BLAS
    peeled: list[tuple[int, list[int]]]

    def completed(self, values: np.ndarray) -> np.ndarray:
        """The solutions, (count, N), whose free bits have these values, (count, free)."""
        n = len(self.free) + len(self.pivots) + len(self.peeled)
        bits = np.zeros((n, len(values)), np.uint8)
        bits[self.free] = values.T
        bits[self.pivots] = (self.coefficients @ values.T.astype(np.float32)).astype(np.int32) & 1
        # One integer holds a bit of every solution, so that each sum is taken once for all.
        packed = np.packbits(bits, axis=1)
        raw, size = packed.tobytes(), packed.shape[1]
        words = [int.from_bytes(raw[size * bit : size * (bit + 1)]) for bit in range(n)]
        for bit, terms in self.peeled:
            for term in terms:
                words[bit] ^= words[term]
        packed = np.frombuffer(b"".join([word.to_bytes(size) for word in words]), np.uint8)
        return np.unpackbits(packed.reshape(n, size), axis=1, count=len(values)).T


def is_affordable(rows: int, columns: int) -> bool:
    return rows * min(rows, columns) * columns <= MOST_WORK


def solutions(matrix: Any) -> Solutions:
    """Solve matrix @ x = 0, for a sparse matrix of zeros and ones."""
    rows = matrix.tocsr()
    guessed, peeled, is_left = _peel(rows)
    # Substitute the peeled bits in the equations that are left, from the last to the first.
    columns = np.packbits(rows[is_left].T.toarray(), axis=1)
    for bit, terms in reversed(peeled):
        columns[terms] ^= columns[bit]
    on_guesses = np.unpackbits(columns[guessed], axis=1, count=is_left.sum()).T
    pivots, reduced = _eliminate(on_guesses)
    free = np.setdiff1d(np.arange(len(guessed)), pivots)
    return Solutions(guessed[free], guessed[pivots], reduced[:, free].astype(np.float32), peeled)


def _peel(rows: Any) -> tuple[np.ndarray, list[tuple[int, list[int]]], np.ndarray]:
    """The guessed bits, the peeled ones with their terms, and a mask of the unused equations."""
    bits_of, equations_of = rows.tolil().rows, rows.T.tolil().rows
    unknowns, is_known = list(map(len, bits_of)), [False] * len(equations_of)
    ripe = [equation for equation, count in enumerate(unknowns) if count == 1]
    guessed, peeled, is_left = [], [], np.ones(len(bits_of), bool)

    def settle(bit: int) -> None:
        is_known[bit] = True
        for equation in equations_of[bit]:
            unknowns[equation] -= 1
            if unknowns[equation] == 1:
                ripe.append(equation)

    for first in range(len(is_known)):
        while ripe:
            if unknowns[equation := ripe.pop()]:  # or another has given its last bit meanwhile
                (bit,) = (bit for bit in bits_of[equation] if not is_known[bit])
                peeled.append((bit, [term for term in bits_of[equation] if term != bit]))
                is_left[equation] = False
                settle(bit)
        if not is_known[first]:
            guessed.append(first)
            settle(first)
    return np.array(guessed, np.int64), peeled, is_left


def _eliminate(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Gauss-Jordan elimination from the last column. It gives the pivots, and the row of each."""
    count, n = matrix.shape
    packed = np.ascontiguousarray(np.packbits(matrix, axis=1, bitorder="little"))
    is_unused, pivots = np.ones(count, bool), {}
    for column in reversed(range(n)):
        byte, bit = divmod(column, 8)
        holders = np.flatnonzero(packed[:, byte] & (1 << bit))
        if len(candidates := holders[is_unused[holders]]):
            pivots[column] = row = candidates[0]
            is_unused[row] = False
            # An unused row is already zero in the later columns.
            packed[holders[holders != row], : byte + 1] ^= packed[row, : byte + 1]
    rows = np.unpackbits(packed[list(pivots.values())], axis=1, count=n, bitorder="little")
    return np.array(list(pivots), np.int64), rows

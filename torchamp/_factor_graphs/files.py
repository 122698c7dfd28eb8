"""The field's file formats: alist for codes, and DIMACS for formulas and colourings."""

import collections
import itertools
import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from torchamp._core.arguments import as_count
from torchamp._core.files import read_lines
from torchamp._factor_graphs import binary_algebra
from torchamp._factor_graphs.factors import Clause, Table
from torchamp._factor_graphs.graph import FactorGraph, require_room_to_run

_MOST_DIGITS = 18  # what an int64 always holds
_SHOWN = 30  # characters of a stray word


class _Line(NamedTuple):
    place: str  # the file and the line's number, for a message
    words: list[str]

    def numbers(self, first: int = 0) -> list[int]:
        for word in self.words[first:]:
            digits = word[word[0] in "+-" :]
            if not (digits.isdecimal() and len(digits) <= _MOST_DIGITS):
                raise self.error(f"expected a whole number, and found {word[:_SHOWN]!r}")
        return list(map(int, self.words[first:]))

    def error(self, fault: str) -> ValueError:
        return ValueError(f"{self.place}: {fault}.")

    def require_room(self, variables: int, edges: int, states: int = 2) -> None:
        name = f"{self.place}: a graph of this size"
        require_room_to_run(variables, edges, states, torch.float32, torch.device("cpu"), name)


def _lines(path: Path, comments: tuple[str, ...]) -> Iterator[_Line]:
    for number, text in enumerate(read_lines(path), 1):
        words = text.partition("#")[0].split()
        if words and not words[0].startswith(comments):
            yield _Line(f"{path}, line {number}", words)


def read_alist(path: str | os.PathLike[str], *, checks_first: bool | None = None) -> Any:
    """Read a parity-check matrix in MacKay's alist format, plain or compressed.

    The file holds the numbers of bits and checks, the largest degree of each, the degrees, each
    bit's checks, and each check's bits. Lists count from 1, and may be padded with zeros.

    Args:
        checks_first: whether bits and checks trade places, as some programs write them. By
            default they do, with a warning, if the file is no code otherwise. A file with the
            smaller count first is refused if it is a code either way.

    Returns:
        A SciPy sparse array with a row for each check, for `LDPC.from_matrix`.
    """
    path = Path(path).expanduser()
    matrix = _as_listed(path)
    if checks_first is None:
        checks_first = _has_checks_first(path, matrix)
    return matrix.T.tocsr() if checks_first else matrix


def _has_checks_first(path: Path, matrix: Any) -> bool:
    second, first = matrix.shape
    if first > second:
        return False
    choice = "Pass --bits-first or --checks-first; in Python, checks_first=False or True."
    if first == second:
        if (matrix != matrix.T).nnz:
            message = f"{path} has as many checks as bits, and is read with its bits first."
            warnings.warn(f"{message} {choice}", stacklevel=3)
        return False
    # More checks than bits leave a code only if many are redundant, which only short codes use.
    is_short = binary_algebra.is_affordable(first, second)
    if is_short and second - len(binary_algebra.solutions(matrix.T).free) < first:
        raise ValueError(
            f"{path} may hold a code of {first} bits and {second} checks, or, with its checks "
            f"first, one of {second} bits and {first} checks. {choice}"
        )
    message = f"{path} has its checks first, and is read transposed: {second} bits, {first} checks."
    warnings.warn(message, stacklevel=3)
    return True


def _as_listed(path: Path) -> Any:
    """The matrix with a column for each of the first lists, which are called bits here."""
    import scipy.sparse

    stream = ((value, line) for line in _lines(path, ("%",)) for value in line.numbers())

    def take(what: str, least: int, most: float, is_padded: bool = False) -> tuple[int, _Line]:
        for value, line in stream:
            if least <= value <= most:
                return value, line
            if value or not is_padded:
                raise line.error(f"{what} must lie from {least} to {most}, and is {value}")
        raise ValueError(f"{path} ends before {what}. Is it cut short?")

    n, (m, header) = take("the number of bits", 1, np.inf)[0], take("that of checks", 1, np.inf)
    header.require_room(n, m)
    tops = [take("a largest degree", 1, most)[0] for most in (m, n)]
    of_bits = [take("the degree of a bit", 0, tops[0])[0] for _ in range(n)]
    degrees = [take("the degree of a check", 0, tops[1]) for _ in range(m)]
    if (edges := sum(of_bits)) != (other := sum(degree for degree, _ in degrees)):
        raise degrees[-1][1].error(f"the degrees of bits sum to {edges}, and of checks to {other}")
    header.require_room(n, edges)
    ones: set[tuple[int, int]] = set()
    for bit, degree in enumerate(of_bits, 1):
        for _ in range(degree):
            check, line = take(f"a check of bit {bit}", 1, m, is_padded=True)
            if (check, bit) in ones:
                raise line.error(f"bit {bit} lists check {check} twice")
            ones.add((check, bit))
    rows, columns = np.array(sorted(ones), np.int64).reshape(-1, 2).T - 1
    for check, (degree, _) in enumerate(degrees, 1):
        for _ in range(degree):
            bit, line = take(f"a bit of check {check}", 1, n, is_padded=True)
            if (check, bit) not in ones:
                raise line.error(
                    f"check {check} lists bit {bit} twice, or is not in that bit's list"
                )
            ones.remove((check, bit))
    for value, line in stream:
        if value:
            raise line.error(f"{value} follows the last check")
    return scipy.sparse.csr_array((np.ones(edges, np.uint8), (rows, columns)), shape=(m, n))


def read_dimacs(path: str | os.PathLike[str], colours: int | None = None) -> FactorGraph:
    """Read a formula ("p cnf") or a graph ("p edge") in DIMACS format, plain or compressed.

    Args:
        colours: for a graph, how many colours its nodes may take.

    Returns:
        The constraints. Variable 1 of the file is variable 0 here, and state 1 means true.
    """
    path = Path(path).expanduser()
    # SATLIB's files end at a %.
    lines = itertools.takewhile(lambda line: line.words[0][0] != "%", _lines(path, ("c", "C")))
    header = next(lines, _Line(str(path), []))
    kind = [word.lower() for word in header.words[:2]]
    if len(header.words) != 4 or kind[0] != "p" or kind[1] not in ("cnf", "edge", "edges", "col"):
        raise header.error("expected 'p cnf VARIABLES CLAUSES' or 'p edge NODES EDGES'")
    n, count = header.numbers(2)
    if n < 1 or count < 0:
        raise header.error("there must be at least one variable, and no negative count")
    is_formula = kind[1] == "cnf"
    if is_formula != (colours is None):
        raise header.error(
            "a formula has no colours"
            if is_formula
            else "this is a graph; give a number of colours"
        )
    q = 2 if colours is None else as_count("colours", colours, 2)
    header.require_room(n + q, 2 * count, q)
    if is_formula:
        factors, counts = _clauses(lines, n, count)
    else:
        factors, counts = _edges(lines, n, q)
    if count not in counts:
        raise header.error(
            f"it declares {count} {'clauses' if is_formula else 'edges'}, and the file has "
            f"{counts[0]}. Correct the header, unless the file is cut short"
        )
    return FactorGraph(torch.zeros(n, q, device="cpu"), factors)


def _clauses(lines: Iterator[_Line], n: int, count: int) -> tuple[list[Any], list[int]]:
    clauses: list[set[int]] = [set()]
    for line in lines:
        for literal in line.numbers():
            if abs(literal) > n:
                raise line.error(f"variable {abs(literal)} is past the {n} in the header")
            if literal:
                clauses[-1].add(literal)
            elif clauses[-1]:
                clauses.append(set())
            elif len(clauses) <= count:  # after the declared ones, it only closes the file
                raise line.error(
                    "this 0 ends a clause with no literal in it, which nothing satisfies"
                )
    clauses = [clause for clause in clauses if clause]  # the last 0 is optional
    by_size = collections.defaultdict(list)
    for clause in clauses:
        if not any(-literal in clause for literal in clause):  # which would always hold
            by_size[len(clause)].append(sorted(clause, key=abs))
    rows = map(np.array, by_size.values())
    return [Clause(abs(part) - 1, part < 0) for part in rows], [len(clauses)]


def _edges(lines: Iterator[_Line], n: int, colours: int) -> tuple[list[Any], list[int]]:
    listed = []
    for line in lines:
        if line.words[0].lower() == "n":  # the weight of a node
            continue
        if line.words[0].lower() != "e" or len(line.words) != 3:
            raise line.error("expected an edge, as in 'e 1 2'")
        low, high = sorted(line.numbers(1))
        if low < 1 or high > n:
            raise line.error(f"nodes run from 1 to {n}")
        if low == high:
            message = f"{line.place}: node {low} is joined to itself, and that edge is left out."
            warnings.warn(message, stacklevel=3)
        listed.append((low - 1, high - 1))
    pairs = np.unique(np.array(listed, np.int64).reshape(-1, 2), axis=0)
    unlike = Table(pairs[pairs[:, 0] != pairs[:, 1]], 1 - np.eye(colours))
    # Files list an edge once or in both directions, and their headers count either.
    return [unlike], [len(listed), len(pairs), 2 * len(pairs)]

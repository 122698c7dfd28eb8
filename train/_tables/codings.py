"""How a column becomes features: a number as it is, and a category as indicators."""

import collections
import dataclasses
import itertools
import re
from collections.abc import Iterable, Sequence

import numpy as np

from train._tables.cell_text import NO_CATEGORY, name_key, shown

MISSING = ""  # as a category
UNKNOWN = -1  # as the index of a category


@dataclasses.dataclass(frozen=True, kw_only=True)
class Coding:
    """The first of the `categories` is the baseline, and each of the others has an indicator."""

    categories: list[str] | None = None
    means: list[float] | None = None  # of its features in training. Format 1 does not have them
    variance: float = 0.0  # of a number in training
    symbol: str | None = None  # on all its numbers in training, such as "%" or "". From format 3 on

    @property
    def width(self) -> int:
        return 1 if self.categories is None else len(self.categories) - 1

    def feature_names(self, name: str) -> list[str]:
        if self.categories is None:
            return [shown(name)]
        return [f"{shown(name)} = {label(category)}" for category in self.categories[1:]]

    def indices(self, cells: Sequence[str]) -> np.ndarray:
        """Of each cell's category, or UNKNOWN."""
        exact = {category: k for k, category in enumerate(self.categories or [])}
        loose = {_key(category): k for category, k in reversed(exact.items())}
        found = {c: exact.get(c, loose.get(_key(c), UNKNOWN)) for c in set(cells)}
        return np.array([found[cell] for cell in cells])

    def features(self, column: np.ndarray) -> np.ndarray:
        """From numbers or indices. What is NaN or UNKNOWN becomes the mean in training."""
        if self.categories is None:
            block, is_unknown = column[:, None].copy(), np.isnan(column)
        else:
            block = (column[:, None] == np.arange(1, len(self.categories))).astype(float)
            is_unknown = column == UNKNOWN
        if is_unknown.any():
            block[is_unknown] = np.asarray(self.means)
        return block

    def gaps(self, column: np.ndarray, is_missing: np.ndarray) -> np.ndarray:
        """Which of `features` are unknown in a missing cell: all but its own indicator."""
        return is_missing[:, None] & (column[:, None] != np.arange(1, self.width + 1))

    def effect_variance(self, weights: np.ndarray, deviations: np.ndarray) -> float:
        """Of weights . features, over the training set: what is lost by not knowing a cell."""
        squares = weights**2 + deviations**2
        if self.categories is None:
            return float(self.variance * squares[0])
        shares = np.asarray(self.means)
        return float(shares @ squares - (shares @ weights) ** 2)


def spans(codings: Iterable[Coding]) -> list[slice]:
    """Where each column's features lie among all."""
    ends = itertools.accumulate((coding.width for coding in codings), initial=0)
    return list(itertools.starmap(slice, itertools.pairwise(ends)))


def code_numbers(values: np.ndarray, symbol: str) -> Coding:
    mean, variance = float(np.nanmean(values)), float(np.nanvar(values))
    return Coding(means=[mean], variance=variance, symbol=symbol)


def code_categories(cells: Sequence[str]) -> Coding:
    """The commonest true category is the baseline. Each takes its commonest spelling."""
    ranked = sorted(collections.Counter(cells).items(), key=lambda pair: (-pair[1], pair[0]))
    spellings: dict[str, str] = {}
    totals: collections.Counter[str] = collections.Counter()
    for cell, count in ranked:
        totals[spellings.setdefault(_key(cell), cell)] += count
    if len(totals.keys() - {MISSING}) == 1:  # letter case is all that varies, as in AA, Aa and aa
        totals = collections.Counter(dict(ranked))
    categories = sorted(totals, key=lambda category: (-totals[category], _key(category), category))
    if categories[0] == MISSING:
        categories[:2] = categories[1::-1]
    return Coding(categories=categories, means=[totals[c] / len(cells) for c in categories[1:]])


def as_categories(cells: Sequence[str]) -> list[str]:
    """With one spelling for all that is missing."""
    return [MISSING if cell in NO_CATEGORY else cell for cell in cells]


def label(category: str) -> str:
    return shown(category) or "(missing)"


def _key(category: str) -> str:
    """Codes gain a ".0" on their way through pandas or an array."""
    return name_key(re.sub(r"^(-?\d+)\.0+$", r"\1", category)) or category

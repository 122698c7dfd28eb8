"""F as AMP sees it: two products, and one sweep that may fuse them."""

from torchamp._operators._dense import BACKENDS, Dense
from torchamp._operators._score_table import ScoreTable, tabulate

__all__ = ["BACKENDS", "Dense", "ScoreTable", "tabulate"]

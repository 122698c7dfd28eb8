"""All that the table commands need of the learners."""

from torchamp._tabular.classes import ClassPosterior, classify
from torchamp._tabular.regression import LinearPosterior, regress

__all__ = ["ClassPosterior", "LinearPosterior", "classify", "regress"]

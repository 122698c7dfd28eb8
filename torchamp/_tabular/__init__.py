"""Bayesian regression and classification on users' tables."""

from torchamp._tabular.classes import classify
from torchamp._tabular.posteriors import ClassPosterior, LinearPosterior
from torchamp._tabular.regression import regress

__all__ = ["ClassPosterior", "LinearPosterior", "classify", "regress"]

"""Linear and logistic regression on a real table, with every remedy chosen automatically."""

import dataclasses
import math
from typing import Any

import numpy as np
import torch

from torchamp._core.arguments import as_choice, as_count
from torchamp._tabular import fit_amp, fit_ep
from torchamp._tabular.baselines import lasso

# Old pickles may name these here.
from torchamp._tabular.parts import _Dense, _Sparse, _Steadied, _WithIntercept  # noqa: F401
from torchamp._tabular.posteriors import NO_RUN, LinearPosterior
from torchamp._tabular.table import Table, prepare

PRIORS = ("auto", "sparse", "gaussian")
MAX_STEPS = 1000

_FEWEST_ROWS = 20  # with fewer, estimates of the error are too rough to warn by


@torch.no_grad()
def regress(
    X: Any,
    y: np.ndarray,
    *,
    is_binary: bool,
    prior: str,
    max_steps: int = MAX_STEPS,
    tol: float | None = None,
    sample_weight: Any = None,
) -> LinearPosterior:
    """X is an array or a SciPy sparse matrix, and binary labels are -1 and 1. Both are finite."""
    prior, max_steps = as_choice("prior", prior, PRIORS), as_count("max_steps", max_steps)
    if tol is None:  # the scale of a classifier drifts long after its predictions have settled
        tol = 1e-3 if is_binary else 1e-4
    table = prepare(X, y, sample_weight, is_binary)
    if not table.varies.any() or not table.unit:
        return _in_table_units(table, _only_the_mean(table))

    method = fit_ep if fit_ep.suits(table) else fit_amp
    baseline = None if prior == "gaussian" else lasso(table, method.MOST_ACTIVE)
    found, error, ridge_error = method.fit(table, prior, baseline, max_steps, tol)
    rivals = {
        "The LASSO": (baseline.error if baseline else math.inf, "Compare the two on other rows."),
        "Ridge regression": (ridge_error, "Leave the prior to the fit."),
    }
    doubts = tuple(
        f"{name} seems to predict better than this fit: on new rows it should leave {theirs:.0%} "
        f"of the labels' variance unexplained, against {error:.0%}. {remedy}"
        for name, (theirs, remedy) in rivals.items()
        if len(table.y) >= _FEWEST_ROWS and table.is_clearly_less(theirs, error)
    )
    return _in_table_units(table, dataclasses.replace(found, notes=found.notes + doubts))


def _only_the_mean(table: Table) -> LinearPosterior:
    zeros = np.zeros(table.F.shape[1])
    return LinearPosterior(
        weights=zeros,
        deviations=zeros,
        inclusion=zeros,
        centre=zeros,
        spread=zeros,
        known=np.zeros((0, len(zeros))),
        intercept=table.log_odds,
        centre_variance=1 / (table.count * table.information),
        noise=0.0 if table.is_binary else 1.0,
        **NO_RUN,
    )


def _in_table_units(table: Table, found: Any) -> LinearPosterior:
    """From a `LinearPosterior` for the standardised columns and labels."""
    means, factors = table.means.numpy(), table.factors[table.varies].numpy()
    scales = table.unit * factors
    weights = table.widened(scales * found.weights)
    return dataclasses.replace(
        found,
        weights=weights,
        deviations=table.widened(scales * found.deviations),
        inclusion=table.widened(found.inclusion),
        spread=table.widened(scales**2 * found.spread),
        known=table.widened(scales * found.known),
        centre=means + table.widened(found.centre / factors),
        intercept=float(table.level + table.unit * found.intercept - means @ weights),
        centre_variance=table.unit**2 * found.centre_variance,
        noise=table.unit**2 * found.noise,
    )

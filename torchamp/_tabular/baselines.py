"""The LASSO and ridge regression, as starts for a Bayesian fit and as yardsticks for it.

Both take the labels, binary ones too, as numbers of variance 1.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchamp._tabular.table import Table
from torchamp.operators._dense import Dense

# Each knot of the LASSO's path costs a product with F, so a large table gets few.
_MOST_KNOTS, _BRIEF_KNOTS = 200, 40
# The path ends this many knots after its best.
_PATIENCE = 25
# A column this close to the span of the active ones never joins them.
_COLLINEAR = 1e-6
# Ratios of the weights' variance to the noise that ridge regression tries, as powers of ten. The
# first grid finds the highest peak of the evidence, and each later one closes in on it.
_RATIOS, _GRID, _REFINEMENTS = (-6.0, 12.0), 129, 3
# The variance of one imagined weight, which keeps that of the weights from vanishing in pure noise.
IMAGINED_VARIANCE = 0.01


class Lasso(NamedTuple):
    weights: Tensor
    error: float

    def as_prior(self, table: Table) -> tuple[float, float]:
        """The density and slab that have its weights' second and fourth moments."""
        squares, n = self.weights.square(), len(self.weights)
        slab = float(squares @ squares / squares.sum()) if squares.any() else n / table.count
        return min(max(float(squares.sum()) / slab, 1) / n, 0.5), slab / table.information


class Ridge(NamedTuple):
    variance: float  # of the weights
    noise: float


def left_out_error(error: float, freedom: float, count: float) -> float:
    """On new rows, from that on the fitted ones, by generalised cross-validation."""
    return error / max(1 - (freedom + 1) / count, 1e-12) ** 2


def lasso(table: Table, is_brief: bool) -> Lasso:
    """The point of the path that should predict best, by least-angle regression."""
    F, (m, n), shares = table.F, table.F.shape, table.weights / table.count

    def overlaps_with(z: Tensor) -> Tensor:
        return F._times((shares * z).to(F.dtype)[None], True, "auto")[0].double()

    def column(j: int) -> Tensor:
        if isinstance(F, Dense):
            return F.values[:, j]
        return F.multiply(shares.new_zeros(n).index_fill(0, shares.new_tensor(j).long(), 1))

    pull = first_pull = overlaps_with(table.targets)
    weights, overlaps, active = shares.new_zeros(n), shares.new_zeros(0, n), list[int]()
    best, best_knot = Lasso(weights.clone(), left_out_error(1, 0, table.count)), 0
    penalty, joins, j = float(pull.abs().max()), True, int(pull.abs().argmax())
    for knot in range(_BRIEF_KNOTS if is_brief else _MOST_KNOTS):
        if joins:
            active.append(j)
            overlaps = torch.cat([overlaps, overlaps_with(column(j))[None]])
        else:
            weights[active.pop(j)] = 0
            overlaps = torch.cat([overlaps[:j], overlaps[j + 1 :]])
        root, failed = torch.linalg.cholesky_ex(overlaps[:, active])
        # With over M / 2 weights, the estimate of the error is too rough to choose by.
        if failed or not penalty or 2 * len(active) > m or knot > best_knot + _PATIENCE:
            break

        # Along this direction, every active column's pull falls as the penalty does.
        direction = torch.cholesky_solve(pull[active].sign()[:, None], root)[:, 0]
        slope = direction @ overlaps
        gaps, rates = penalty + torch.stack([-pull, pull]), 1 + torch.stack([-slope, slope])
        to_join = torch.where(rates > _COLLINEAR, gaps.clamp(min=0) / rates, math.inf).amin(0)
        to_join[active] = math.inf
        to_leave = -weights[active] / direction
        to_leave = torch.where(to_leave > 0, to_leave, math.inf)
        joins = bool(to_join.min() < to_leave.min())
        length, place = (to_join if joins else to_leave).min(0)
        step, j = min(float(length), penalty), int(place)
        weights[active] += step * direction
        pull, penalty = pull - step * slope, penalty - step

        fitted = max(1 - float(weights @ (first_pull + pull)), 0)
        if (error := left_out_error(fitted, len(active), table.count)) < best.error:
            best, best_knot = Lasso(weights.clone(), error), knot
    return best


def ridge(F: Tensor, y: Tensor, count: float) -> Ridge:
    """At the highest peak of the evidence. The rows carry the square roots of their weights."""
    is_tall = F.shape[0] > F.shape[1]
    values, basis = torch.linalg.eigh(F.T @ F if is_tall else F @ F.T)
    is_mode = values > len(values) * torch.finfo(F.dtype).eps * values[-1]
    values, basis = values[is_mode], basis[:, is_mode]
    modes = (y @ F) @ basis / values.sqrt() if is_tall else y @ basis
    outside = y - (F @ (basis @ (modes / values.sqrt())) if is_tall else basis @ modes)

    low, high = _RATIOS
    for _ in range(_REFINEMENTS):
        ratios = torch.logspace(low, high, _GRID, dtype=F.dtype, device=F.device)
        gains = 1 + ratios[:, None] * values
        # The imagined weight counts as one more sample, in place of that which the mean took.
        misfit = outside @ outside + (modes.square() / gains).sum(-1) + IMAGINED_VARIANCE / ratios
        best = int((count * misfit.log() + gains.log().sum(-1) + ratios.log()).argmin())
        low, high = (math.log10(ratios[i]) for i in (max(best - 1, 0), min(best + 1, _GRID - 1)))
    noise = float(misfit[best]) / count
    return Ridge(float(ratios[best]) * noise, noise)

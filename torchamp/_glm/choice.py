"""Which layer suits a GLM's matrix.

1. Independent entries of mean zero and one variance: plain GAMP.
2. Columns with means: centre them, and look again.
3. Correlated columns, or any spectrum but that of independent entries: VAMP.
4. Otherwise GAMP.

In 3 and 4, rows or columns of unlike scale get variances="coordinate". GAMP's two options are for
one unit, and its centring for real numbers; beyond that VAMP takes over. A batch gets one layer.
"""

import torch
from torch import Tensor

from torchamp._core.precision import full_precision
from torchamp._glm.balance import squared_scales
from torchamp._glm.data import GLMData, as_data
from torchamp._glm.gamp import GAMP
from torchamp._glm.matrix_checks import (
    WORTH_A_REMEDY,
    column_doubts,
    column_unevenness,
    departures,
    looks_ordinary,
    unevenness,
)
from torchamp._glm.model import GLM, as_amp_model
from torchamp._glm.twins import has_twins
from torchamp._glm.vamp import VAMP
from torchamp.channels import Linear
from torchamp.operators._base import Operator
from torchamp.operators._standardised import Centred, column_means

_PROBES = 8  # of the spectrum


def default_layer(model: GLM) -> type[GAMP | VAMP]:
    """For the data that the model itself draws."""
    return GAMP if model.has_white_inputs else VAMP


def choose(model: GLM, data: GLMData) -> GAMP | VAMP:
    as_amp_model(model)._check_numbers(as_data(data))
    F = data._matrix
    if F._is_lazy or data.y.is_meta:  # there are no entries to look at
        return default_layer(model)(model)
    if F._has_orthonormal_rows:
        return VAMP(model)
    with full_precision(data.y):
        if not model.has_white_inputs and not _has_column_doubts(model, F):
            return VAMP(model)
        return GAMP(model) if looks_ordinary(F) else _after_a_close_look(model, data)


def choose_again(layer: GAMP | VAMP, data: GLMData) -> GAMP | VAMP | None:
    """After a run that is in doubt, or restless: another layer, if the quick look missed why."""
    if type(layer) is not GAMP or layer._variant or data._matrix._is_lazy:
        return None
    with full_precision(data.y):
        other = _after_a_close_look(layer.model, data)
        if type(other) is not GAMP or other._variant:
            return other
        return VAMP(layer.model) if has_twins(data._matrix) else None


def _after_a_close_look(model: GLM, data: GLMData) -> GAMP | VAMP:
    def holds(members: Tensor) -> bool:
        """For some member, on some rank: all ranks must choose alike."""
        over_ranks = data._largest_over_ranks
        return bool(over_ranks(members.any().long()) if over_ranks else members.any())

    F, may_even = data._matrix, model.unit_count == 1
    may_centre = may_even and not (F.dtype.is_complex or model.complex_valued)
    found = departures(F, probes=_PROBES)
    if centre := may_centre and holds(found.off_centre > WORTH_A_REMEDY):
        found = departures(Centred(F, column_means(F)), probes=_PROBES)
    variances = "coordinate" if may_even and holds(found.uneven > WORTH_A_REMEDY) else "shared"

    is_beyond_gamp = (found.off_centre > 1) | (found.correlated > 1)
    is_beyond_gamp |= (found.uneven > 1) & (not may_even)
    is_sharded = F._local is not F
    if not holds(is_beyond_gamp) and (is_sharded or not holds(found.reshaped > 1)):
        return GAMP(model, centre=centre, variances=variances)
    if is_sharded:
        raise NotImplementedError(
            "No layer suits these data. The entries of F are too far from independent ones for "
            "GAMP, and VAMP runs on one rank. Gather F there, or whiten its columns."
        )
    return VAMP(model, variances="coordinate" if _needs_balancing(model, F) else "shared")


def _needs_balancing(model: GLM, F: Operator) -> bool:
    """Judged without the means and common factors, which may hide the scales of the rest."""
    (rows, columns), (m, n) = squared_scales(F), F.shape[-2:]
    worst = column_unevenness(columns, m)
    if not isinstance(model.channel, Linear):
        worst = torch.maximum(worst, unevenness(rows, n))
    return bool((worst > WORTH_A_REMEDY).any()) or _has_column_doubts(model, F)


def _has_column_doubts(model: GLM, F: Operator) -> bool:
    doubts = column_doubts(model, model._products(F, "auto"))
    return any(members.any() for members in doubts.values())

"""The Bethe free entropy, ln P(y | F) / N, at a fixed point of GAMP or VAMP.

With q the posteriors of the single weights, and Z_out that of each label given the others, it is

    -sum_i KL(q_i | P_X) + sum_mu (ln Z_out + g . V g / 2) + C.

For independent entries C is 0, by the law of their spectrum. VAMP has the true spectrum, and is
exact for a Gaussian model on any matrix. Everything is summed in float64.
"""

from typing import Any

import torch
from torch import Tensor

from torchamp._engine.divergence import divergence_from
from torchamp._glm.data import GLMData
from torchamp._glm.model import GLM
from torchamp._glm.spectrum import Spectrum
from torchamp.operators._intake import as_operator


def of_gamp(model: GLM, state: Any, data: GLMData) -> Tensor:
    return _without_the_spectrum(model, state, data) / data.F.shape[-1]


def of_vamp(model: GLM, state: Any, data: GLMData, spectrum: Spectrum) -> Tensor:
    """C is what the linear step's true normalisation adds to that of its two messages.

    With v the mean variance of a weight, S the prior's message, and L the channel's precision::

        2 C = N (ln det(1 + S A) - tr(A v)) + M ln det(1 + V L) - sum_modes ln det(1 + value S L)
    """
    units, total = model._units, _without_the_spectrum(model, state, data)
    A, V = spectrum.columns.shared(state.A, -2), spectrum.rows.shared(state.V, 2)
    A, V, S, L = (_as_matrix(units.k, shared) for shared in (A, V, state.S, state.L))
    identity = torch.eye(units.k, dtype=A.dtype, device=A.device)
    modes = identity + spectrum.values.double()[..., None, None] * (S @ L)
    rank = min(spectrum.m, spectrum.n)
    of_modes = rank * (spectrum.weights.double() * modes.logdet()).sum(-1)
    v = torch.linalg.solve(identity + S @ A, S)
    of_weights = (identity + S @ A).logdet() - (A * v).sum((-2, -1))
    twice = (spectrum.n * of_weights + spectrum.m * (identity + V @ L).logdet())[..., 0] - of_modes
    return (total + (1 + model.complex_valued) / 2 * twice) / data.F.shape[-1]


def _without_the_spectrum(model: GLM, state: Any, data: GLMData) -> Tensor:
    units, (y, omega, V) = model._units, map(_wide, (data.y, state.omega, state.V))
    log_z, g, _ = model.channel.log_partition_and_score(y, omega, model._off_zero(V))
    spent = units.columns((g.conj() * units.apply(V, g)).real).sum(-1)
    (labels,) = as_operator(data.F)._summed((log_z + (1 + g.is_complex()) / 2 * spent).sum(-1))
    return labels - divergence_from(model.prior, units, state.A, state.B)


def _wide(values: Tensor) -> Tensor:
    return values.to(torch.promote_types(values.dtype, torch.float64))


def _as_matrix(k: int, shared: Tensor) -> Tensor:
    return shared.double() if k > 1 else shared.double()[..., None, None]

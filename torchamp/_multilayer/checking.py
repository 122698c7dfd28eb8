"""Whether the data suit a multi-layer model, before a run, and whether its answer holds."""

import torch
from torch import Tensor

from torchamp._core.tensors import require_finite
from torchamp._engine.fit import CONTRADICTED, misfit
from torchamp._glm import diagnosis
from torchamp._glm.data import GLMData
from torchamp._glm.matrix_checks import departures
from torchamp._glm.model import GLM
from torchamp._multilayer.data import matrices_of
from torchamp._multilayer.model import MultiLayer
from torchamp._multilayer.state import MultiLayerState, seen
from torchamp.operators._dense import Dense
from torchamp.operators._products import Products
from torchamp.priors import Gaussian

# A fit is judged no more finely than this relative variance: the data may have been rounded.
_FIT_RESOLUTION = 1e-9
# An estimate that fits every label, with less than this share of E x^2 in doubt, is right.
_CERTAIN = 1e-6
# The curvature counts as at least this over E z^2, or a layer that knows nothing would misfit.
_SLACK = 0.1


def check_shapes(model: MultiLayer, data: object) -> None:
    if not isinstance(data, GLMData):
        raise TypeError(f"data must be a MultiLayerData(F, y, weights), got {type(data).__name__}.")
    *weights, _ = matrices = matrices_of(data)
    if len(weights) != len(model.hidden):
        raise ValueError(
            f"The model has {len(model.hidden)} hidden layers, and the data hold the matrices of "
            f"{len(weights)}. Pass MultiLayerData(F, y, weights), with one for each."
        )
    model.prior._check_size(matrices[0].shape[-1])


@torch.no_grad()
def check_values(
    model: MultiLayer, data: GLMData, matrices: list[Products], scales: list[Tensor]
) -> None:
    """Raise if a matrix is unusable, or if the model could not have produced y."""
    rho = model.prior.second_moment()
    for index, (layer, W, scale) in enumerate(zip(model.hidden, matrices, scales, strict=False)):
        if not ((scale > 1e-20) & (scale < 1e20)).all():
            if isinstance(W.F, Dense):
                require_finite(f"weights[{index}]", W.F.values)
            raise ValueError(
                f"weights[{index}] is zero, or its entries are extreme. Scale them to the variance "
                "1 / inputs."
            )
        mean, variance = layer.mean_and_variance(rho * float(scale.mean()))
        rho = mean.square() + variance
    # The norm of a signal varies as much as that of its narrowest layer, which may well be dark.
    is_typical = min(W.n for W in matrices) >= 100
    readout = GLM(Gaussian(variance=float(rho)), model.channel)
    diagnosis.check_data(readout, matrices[-1], data.y, scales[-1], is_typical)


def doubts(
    model: MultiLayer, state: MultiLayerState, matrices: list[Products], y: Tensor
) -> dict[str, Tensor]:
    """Each reason to distrust a final estimate, with the members that it applies to."""
    levels, contradicted = state._levels, torch.zeros_like(state._scale, dtype=torch.bool)
    is_certain = ~contradicted
    for index, (level, W) in enumerate(zip(levels, matrices, strict=True)):
        error, power = level.variance.mean(-1), level._rho * level._scale
        # With no floor, or a huge score left over from before recovery would shift omega.
        V = (level._scale * error)[..., None]
        omega = W.multiply(level.mean) - V * level.g
        V = V + _FIT_RESOLUTION * power[..., None]
        if level is state:
            g, dg = model.channel.score(y, omega, V)
        else:
            A, B = levels[index + 1].A, levels[index + 1].B
            g, dg = model.hidden[index].posterior(omega, V, A, seen(A, B))[1:3]
        squares, curvature = (t.mean(-1, keepdim=True) for t in (g.square(), -dg))
        contradicted |= misfit(model._units, squares, curvature, _SLACK / power) > CONTRADICTED
        is_certain &= error < _CERTAIN * level._rho

    is_exact = is_certain & ~contradicted
    suspected = {} if is_exact.all() else matrix_doubts(matrices)
    return {reason: members & ~is_exact for reason, members in suspected.items()} | {
        "The estimate does not fit the labels as well as the model says it should. If they may be "
        "noisy, say so in the channel. Otherwise they are too few for this instance.": contradicted
    }


def matrix_doubts(matrices: list[Products]) -> dict[str, Tensor]:
    found, names = {}, [*(f"weights[{index}]" for index in range(len(matrices) - 1)), "F"]
    for name, W in zip(names, matrices, strict=True):
        if not W.F._is_lazy:
            worst = torch.stack(departures(W.F, W.backend)[:3]).amax(0)
            found[
                f"The entries of {name} are not independent with mean zero and one variance, as "
                "multi-layer AMP assumes. Whiten it, or pass MultiLayerAMP(model) to run anyway."
            ] = worst > 1
    return found

"""The logistic channel, as a mixture of probit channels."""

import numpy as np
import torch
from torch import Tensor

from torchamp._core.arguments import Parameter, as_parameter, constant
from torchamp._core.ranges import POSITIVE
from torchamp._core.tracing import worked_out_once
from torchamp.channels._base import JointChannel
from torchamp.channels._evidence import Evidence, flat, probit, sign_of


@worked_out_once
def _scale_mixture(spacing: float) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Variances and log weights of centred Gaussians that add up to the logistic density.

    A logistic variable is a standard normal times twice a Kolmogorov variable. The trapezoid rule
    in the logarithm of that factor converges exponentially.
    """
    factor = np.exp(np.arange(-1.0, 2.4, spacing))
    k = np.arange(1, 60)[:, None]
    density = ((-1.0) ** (k + 1) * k**2 * factor * np.exp(-0.5 * (k * factor) ** 2)).sum(0)
    weights = np.maximum(density * factor, 1e-30)
    return tuple((factor**2).tolist()), tuple(np.log(weights / weights.sum()).tolist())


class Logistic(JointChannel):
    """P(y | z) = 1 / (1 + exp(-gain y z)) for y = -1 or 1.

    Args:
        gain: an inverse temperature. As it grows, the channel becomes `Sign`.

    >>> Logistic().log_partition(torch.tensor(1.0), torch.tensor(0.0), torch.tensor(2.0)).exp()
    tensor(0.5000)
    """

    labels = (-1.0, 1.0)
    kinks = (0.0,)
    parameter_ranges = {"gain": POSITIVE}

    def __init__(self, gain: Parameter = 1.0) -> None:
        super().__init__()
        self.gain = as_parameter("gain", gain, "(0, inf)")

    def label_log_likelihood(self, y: Tensor, z: Tensor) -> Tensor:
        return torch.nn.functional.logsigmoid(constant(self.gain, z) * y * z)

    def _evidence(self, y: Tensor, omega: Tensor, V: Tensor) -> Evidence:
        gain, side = constant(self.gain, omega), sign_of(omega)
        distance, V = gain * side * omega, gain.square() * V

        # First the less likely label. Its exponential tail is out of a finite mixture's reach,
        # but Z(-d) = exp(V / 2 - d) Z(d - V) brings it back.
        deep = distance > 0.5 * V
        spacing = 0.1 if omega.dtype == torch.float64 else 0.2
        variances, log_weights = (constant(part, omega) for part in _scale_mixture(spacing))
        slope = (V[..., None] + variances).rsqrt()
        centre = torch.where(deep, distance - V, -distance)[..., None]
        mixture = probit(slope * centre, slope).scaled(log_weights).total()
        unlikely = Evidence(mixture.log_z + 0.5 * V - distance, mixture.g - 1, mixture.dg).where(
            deep, Evidence(mixture.log_z, -mixture.g, mixture.dg)
        )

        likely = flat(torch.zeros_like(distance)).minus(unlikely)
        log_z, g, dg = likely.where(y * side > 0, unlikely)
        return Evidence(log_z, gain * side * g, gain.square() * dg)

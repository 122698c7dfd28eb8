"""Averages over a channel: omega ~ N(0, m) is known, z ~ N(omega, V), and y ~ P_out(. | z)."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from theory._core.arguments import float64
from theory._core.quadrature import around, integrate, normal_average
from torchamp.channels import Abs, Channel, Linear, ReLU

# Where an even channel's g vanishes, only its rounding is left, and that cannot be resolved.
_NEGLIGIBLE = 1e-20
_IMPOSSIBLE = -700.0  # ln P
ROUGH_TOLERANCE = 3e-3


def is_rough(channel: Channel) -> bool:
    """A user's continuous channel nests three integrals, and so settles for fewer digits."""
    return channel.labels is None and not isinstance(channel, Linear | Abs | ReLU)


def sums_over_labels(
    channel: Channel,
    terms: Callable[..., list[Tensor]],
    omega: Tensor,
    V: Tensor,
    edges: Callable[[Tensor, Tensor], Tensor],
    tolerance: float,
    negligible: float,
) -> tuple[Tensor, Tensor]:
    """The total of Z_out over y, and the mean of each of `terms(y, rows, ln Z_out, g, dg)`.

    omega and V are (rows, 1). Continuous labels are integrated between `edges(omega, V)`.
    """

    def weighted(y: Tensor, rows: Tensor | slice) -> Tensor:
        log_z, g, dg = channel.log_partition_and_score(y, omega[rows], V[rows])
        parts = torch.broadcast_tensors(torch.ones_like(log_z), *terms(y, rows, log_z, g, dg))
        return torch.where(log_z < _IMPOSSIBLE, 0, log_z.exp() * torch.stack(parts))

    listed = channel.labels or channel.label_atoms
    sums = weighted(float64(listed), slice(None)).sum(-1) if listed else float64(0)
    if channel.labels is None:
        sums = sums + integrate(weighted, edges(omega, V), tolerance, negligible)
    return sums[0], sums[1:] / sums[0]  # a likelihood may omit a constant factor


class LabelAverages:
    parts = 1  # real measurements in a sample, for each real number in a weight

    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self._is_even = channel.is_sign_symmetric()
        self.is_rough = is_rough(channel)
        self._tolerance = ROUGH_TOLERANCE if self.is_rough else 1e-6
        self._log_mass: float | None = None

    def over_field(
        self,
        function: Callable[[Tensor, Tensor], Tensor],
        m: Tensor,
        V: Tensor,
        negligible: float = 0,
    ) -> Tensor:
        """E function(omega, V), with one column for each pair (m, V)."""
        if isinstance(self.channel, Linear):  # only y - omega matters
            return function(torch.zeros_like(m)[:, None], V[:, None])[..., 0]
        deviation = m.clamp(min=1e-40).sqrt()
        return normal_average(
            lambda v, owner: function(deviation[owner, None] * v, V[owner, None]),
            around(self.channel.kinks, V, deviation) / deviation[:, None],
            self._tolerance,
            negligible,
            bulk=(3.5,) if self.is_rough else (2.5, 5),
            is_even=self._is_even,
        )

    def over_labels(
        self, terms: Callable[[Tensor, Tensor, Tensor], list[Tensor]], omega: Tensor, V: Tensor
    ) -> Tensor:
        """E of each of `terms(ln Z_out, g, dg)` over y given omega, along a new first axis.

        The terms should have no units, so that one size is negligible for all.
        """
        mass, means = sums_over_labels(
            self.channel,
            lambda y, rows, *evidence: terms(*evidence),
            omega.reshape(-1, 1),
            V.expand_as(omega).reshape(-1, 1),
            self._label_edges,
            self._tolerance,
            _NEGLIGIBLE,
        )
        self._check_mass(mass)
        return means.view(-1, *omega.shape)

    def fisher_and_entropy(self, m: Tensor, V: Tensor) -> tuple[Tensor, Tensor]:
        """E g^2, which is 2 Phi_out'(m), and Phi_out(m) = E ln Z_out."""
        rho = (m + V).max()

        def given_field(omega: Tensor, V: Tensor) -> Tensor:
            return self.over_labels(lambda log_z, g, _: [rho * g.abs().square(), log_z], omega, V)

        fisher, phi = self.over_field(given_field, m, V, _NEGLIGIBLE)
        return self.parts * fisher / rho, self.parts * (phi - (self._log_mass or 0.0))

    def label_errors(self, m: np.ndarray, V: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        """The squared error of the posterior-mean label, and the error rate of the likeliest."""
        channel = self.channel

        def errors(omega: Tensor, V: Tensor) -> Tensor:
            if channel.labels is None:
                return channel.predictive_moments(omega, V)[1][None]
            probs = channel.predictive_probabilities(omega, V)
            return errors_of_labels(float64(channel.labels), probs).movedim(-1, 0)

        floor = 1e-40 * (m + V)
        pairs, inverse = np.unique([m, np.maximum(V, floor)], axis=1, return_inverse=True)
        known, unknown = torch.from_numpy(pairs)
        found = self.over_field(errors, known, unknown, negligible=1e-12).numpy()
        found = found[:, inverse.ravel()]
        found[(floor >= V) & (found < 1e-15)] = 0  # what the floor alone put there
        return found[0], None if channel.labels is None else found[1]

    def _label_edges(self, omega: Tensor, V: Tensor) -> Tensor:
        return self.channel.predictive_edges(omega, V)

    def _check_mass(self, mass: Tensor) -> None:
        """A likelihood may omit a constant factor, but no more than that."""
        if not self.is_rough:
            return
        if self._log_mass is None:
            self._log_mass = float(mass.median().log())
        if not ((mass.log() - self._log_mass).abs() < 0.02).all():
            raise ValueError(
                f"The likelihood of {self.channel} integrates over y to between {mass.min():.3g} "
                f"and {mass.max():.3g}, depending on z. It must be a density in y that agrees "
                "with the sampler, with its kinks declared."
            )


def errors_of_labels(labels: Tensor, probs: Tensor) -> Tensor:
    """The label's variance, and the chance that the likeliest is wrong, along a last axis."""
    spread = (labels - (probs @ labels)[..., None]).square()
    # Summing the rest keeps a small error rate accurate, where 1 - max would not.
    others = probs.scatter(-1, probs.argmax(-1, keepdim=True), 0)
    return torch.stack([(probs * spread).sum(-1), others.sum(-1)], -1)

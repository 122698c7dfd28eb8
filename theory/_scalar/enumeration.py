"""The posterior of a small model with binary weights, summed over every configuration."""

import dataclasses
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from theory._core.arguments import as_count, as_glm, as_number, float64
from theory._core.inputs import require_white
from theory._core.results import standard_error
from torchamp import GLM
from torchamp._core.random import Stream, derived_seed, generator

_LARGEST_N = 24
_BLOCK_BITS = 12


@dataclasses.dataclass(frozen=True, kw_only=True)
class Enumeration:
    """Means over instances. <.> is the mean over each one's posterior.

    Attributes:
        free_entropy: E ln Z / N.
        overlap: E <x> . teacher / N.
        replica_overlap: E <x> . <x> / N. The Nishimori identity says that the two are equal.
        standard_error: of each.
    """

    free_entropy: Any
    overlap: Any
    replica_overlap: Any
    standard_error: "Enumeration | None" = None


@torch.no_grad()
def enumerate_posterior(
    model: GLM,
    n: int,
    alpha: float,
    *,
    instances: int = 100,
    seed: int = 0,
    t: float = 0.0,
    overlap: float = 0.0,
    conjugate: float = 0.0,
) -> Enumeration:
    """Sum the posterior of small instances exactly, at a cost of M 2^n for each.

    `t` runs along the interpolation that proves the replica formula. With m = overlap, mh =
    conjugate, v known and w hidden, the student sees::

        y ~ channel(sqrt(1 - t) F x + sqrt(t m) v + sqrt(t (rho - m)) w)
        r = sqrt(t mh) x + N(0, 1)

    At t = 0 this is the real problem. At t = 1 it is two scalar channels, whose free entropy is
    Phi_X(mh) + alpha Phi_out(m).

    Args:
        model: with one hidden unit, white inputs, and a prior with two values.
        n: the number of weights, up to 24.
        alpha: M / N.
        instances: how many to average over.
        seed: of those instances.
        t, overlap, conjugate: as above.

    Returns:
        An `Enumeration`, with the means over instances and their standard errors.

    References:
        Barbier, Krzakala, Macris, Miolane and Zdeborová, arXiv:1708.03395.

    >>> import torchamp as ta
    >>> model = GLM(ta.priors.Rademacher(), ta.channels.Sign())
    >>> round(enumerate_posterior(model, n=6, alpha=50, instances=2).free_entropy, 4)
    -0.6931
    """
    prior, channel = as_glm(model).prior, model.channel
    if not (prior.has_two_values() and channel.k == 1):
        raise NotImplementedError(f"Enumeration is for one unit with two values, not {prior}.")
    require_white(model, "Enumeration")
    n, rho = as_count("n", n), model.prior.second_moment().item()
    if n > _LARGEST_N:
        raise ValueError(f"n = {n} has 2^{n} configurations; take n up to {_LARGEST_N}.")
    t, known = as_number("t", t, "[0, 1]"), as_number("overlap", overlap, f"[0, {rho}]")
    A, V = t * as_number("conjugate", conjugate, "[0, inf)"), t * (rho - known)
    values, log_probs = float64(prior.values), float64(prior.probs).log()
    if V == 0 and channel.labels is None and not getattr(channel, "noise", 1):
        raise ValueError(
            f"Exact labels have no density, so Z is infinite; give {channel} some noise."
        )

    def one(seed: int) -> list[float]:
        teacher, data = model.sample(n, alpha, seed, device="cpu", dtype=torch.float64)
        F, source = math.sqrt(1 - t) * float64(data.F), generator(seed, Stream.LABELS)
        m = len(F)
        v, w, z = (
            torch.randn(size, generator=source, dtype=F.dtype, device="cpu") for size in (m, m, n)
        )
        offset = math.sqrt(t * known) * v
        y = channel.sample(F @ teacher + offset + math.sqrt(V) * w, source)
        B = A * teacher + math.sqrt(A) * z

        log_sums, means = [], []
        for codes in torch.arange(2**n, device="cpu").split(2**_BLOCK_BITS):
            bits = (codes[:, None] >> torch.arange(n, device="cpu")) & 1
            x = values[bits]
            omega = x @ F.T + offset
            terms = (
                channel.log_partition(y, omega, float64(V))
                if V
                else channel.label_log_likelihood(y, omega)
            )
            log_weights: Tensor = terms.sum(-1) + (log_probs[bits] + x * (B - 0.5 * A * x)).sum(-1)
            log_sums.append(log_weights.logsumexp(0))
            means.append(log_weights.softmax(0).nan_to_num(0) @ x)
        log_z = torch.stack(log_sums)
        mean = log_z.softmax(0) @ torch.stack(means)
        return [value.item() / n for value in (log_z.logsumexp(0), mean @ teacher, mean @ mean)]

    seeds = range(as_count("instances", instances, 2))
    found = np.array([one(derived_seed(as_count("seed", seed, 0), Stream.PROBE, i)) for i in seeds])
    names = "free_entropy", "overlap", "replica_overlap"
    errors = Enumeration(**dict(zip(names, standard_error(list(found)).tolist(), strict=True)))
    return Enumeration(
        **dict(zip(names, found.mean(0).tolist(), strict=True)), standard_error=errors
    )

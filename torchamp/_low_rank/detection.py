"""Is there a spike at all? Below the threshold only the whole spectrum shows it."""

import math

import torch
from torch import Tensor

from torchamp._core.tensors import require_entries
from torchamp._low_rank.data import SpikedData, as_spiked_data, require_symmetric


@torch.no_grad()
def spike_log_odds(data: SpikedData) -> Tensor:
    """ln P(Y | a Rademacher spike) / P(Y | pure noise), from the spectrum, as N grows.

    Claim a spike where it is positive: no test does better. `data.noise` must be the true variance,
    and above 1. With s = 1 / noise, and C_k the excess of tr 2 T_k(Y / (2 sqrt(N noise))) over its
    mean under pure noise, for the Chebyshev polynomial T_k, it is::

        sum over k >= 2 of  s^(k / 2) C_k / (2 k) - s^k / (4 k)

    The sum stops at 1.5 N^(1/3). Later terms would follow the largest eigenvalue's own
    fluctuations.

    Args:
        data: a symmetric matrix, with its noise.

    Returns:
        The log odds, (*batch,).

    References:
        Chung and Lee, Weak detection in the spiked Wigner model.

    >>> import torchamp as ta
    >>> _, data = ta.SpikedMatrix(ta.priors.Rademacher()).sample(100, 1.2, seed=0, batch=5)
    >>> spike_log_odds(data).shape
    torch.Size([5])
    """
    Y, noise = as_spiked_data(data).Y, data.noise
    require_entries(Y, "spike_log_odds")
    if noise is None or noise <= 1 or data.observed < 1:
        raise ValueError(
            f"This test needs every entry, and a known noise above 1; got {noise}. Below 1 the "
            "largest eigenvalue settles the question."
        )
    require_symmetric(Y, 2, "Pass (Y + Y.T) / 2.")
    n, snr = Y.shape[-1], 1 / noise
    halved = Y / (2 * math.sqrt(n * noise))
    halved.diagonal(0, -2, -1).zero_()
    x = torch.linalg.eigvalsh(halved).double()
    before, current, odds = torch.ones_like(x), x, x.new_zeros(x.shape[:-1])
    for k in range(2, math.ceil(1.5 * n ** (1 / 3)) + 1):
        before, current = current, 2 * x * current - before
        usual = -(n + 1) if k == 2 else 1 - k % 2
        odds += snr ** (k / 2) * (2 * current.sum(-1) - usual) / (2 * k) - snr**k / (4 * k)
    return odds.to(Y)

"""The spiked models that have names."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from torchamp._core.arguments import as_count, as_number
from torchamp._core.random import uniform_like
from torchamp._core.tensors import require_entries
from torchamp._low_rank.data import SpikedData
from torchamp._low_rank.groups import Groups
from torchamp._low_rank.matrices import SpikedMatrix, SpikedWishart
from torchamp.channels import Channel
from torchamp.priors import Discrete, GaussBernoulli, Gaussian


class SparsePCA(SpikedMatrix):
    """A `SpikedMatrix` with Gauss-Bernoulli weights. For a table of samples, use `SpikedWishart`.

    Args:
        density: the share of the weights that are not zero.
        rank: the number of components.

    References:
        Lesieur, Krzakala and Zdeborová, J. Stat. Mech. 073403 (2017).

    >>> SparsePCA(0.1).prior
    GaussBernoulli(density=0.1)
    """

    def __init__(self, density: float = 0.1, rank: int = 1) -> None:
        super().__init__(GaussBernoulli(density), rank)
        self.density = density


class PlantedSubmatrix(SpikedMatrix):
    """Entries are larger by 1 / sqrt(N) where row and column both lie in a hidden set.

    Args:
        density: the share of the rows that are in the set.
        channel: as in `SpikedMatrix`.

    References:
        Lesieur, Krzakala and Zdeborová, J. Stat. Mech. 073403 (2017).

    >>> PlantedSubmatrix(0.02).prior
    Discrete(values=(0.0, 1.0), probs=(0.98, 0.02))
    """

    def __init__(self, density: float = 0.02, channel: Channel | None = None) -> None:
        share = as_number("density", density, "(0, 1)", "It is the hidden set's share of the rows.")
        super().__init__(Discrete((0, 1), (1 - share, share)), 1, channel)
        self.density = share


class BlockModel(SpikedMatrix):
    """The dense stochastic block model. Y is an adjacency matrix of zeros and ones.

    With one-hot x, the groups' shares s and p = edge_probability, nodes are joined with probability
    p + gap (x_i - s) . (x_j - s), where noise = p (1 - p) / (N gap^2). All groups then have one
    mean degree, and for equal groups gap = p_in - p_out. The estimate holds each node's
    probabilities.

    Args:
        groups: their number, or their shares.

    >>> teacher, data = BlockModel(3).sample(n=100, noise=0.1, seed=0)
    >>> teacher.shape, data.Y.unique().tolist()
    (torch.Size([100, 3]), [0.0, 1.0])
    """

    _has_gaussian_entries = False

    def __init__(self, groups: int | Sequence[float] = 2, edge_probability: float = 0.5) -> None:
        prior = Groups(groups, centred=True)
        super().__init__(prior, len(prior.probs))
        self.groups = prior.probs if isinstance(groups, Sequence) else groups
        self.edge_probability = as_number("edge_probability", edge_probability, "(0, 1)")

    def _observe(self, signal: Tensor, noise: float, source: torch.Generator) -> Tensor:
        p = self.edge_probability
        probs = p + math.sqrt(p * (1 - p) / noise) * signal
        if not probs.is_meta and ((probs < 0) | (probs > 1)).any():
            raise ValueError(
                f"At noise {noise:g}, some edges would have a probability outside [0, 1]. Raise n "
                "or the noise."
            )
        return (uniform_like(probs, source) < probs).to(probs)

    def _gaussian_form(self, data: SpikedData) -> tuple[Tensor, float | None]:
        """The Fisher score of an edge is proportional to its distance from the graph's density."""
        Y, n = data.Y, data.Y.shape[-1]
        require_entries(Y, "A block model")
        if data.noise is None or data.observed < 1:
            raise ValueError(
                "A block model needs every pair of nodes, and SpikedData(Y, noise), where noise = "
                "p (1 - p) / (N (p_in - p_out)^2) for a graph of density p."
            )
        scores = Y.clone()
        scores.diagonal(0, -2, -1).zero_()
        if not Y.is_meta and ((scores != 0) & (scores != 1)).any():
            raise ValueError("Y must hold only 0 and 1. For weighted edges, use SpikedMatrix.")
        scores -= scores.sum((-2, -1), keepdim=True) / (n * (n - 1))
        scores.diagonal(0, -2, -1).zero_()
        return scores, data.noise


class MixtureClustering(SpikedWishart):
    """M = aspect N points in N dimensions, each a random centre / sqrt(N) + sqrt(noise) N(0, I).

    The signal-to-noise ratio is 1 / noise. `split` gives each point's probabilities of belonging to
    each cluster, (M, clusters), and the centres, (N, clusters).

    Args:
        clusters: their number. All are equally likely.
        aspect: M / N.

    References:
        Lesieur, Krzakala and Zdeborová, J. Stat. Mech. 073403 (2017).

    >>> MixtureClustering(3, aspect=2).sample(n=50, noise=0.1, seed=0)[1].Y.shape
    torch.Size([100, 50])
    """

    def __init__(self, clusters: int = 2, aspect: float = 2.0) -> None:
        count = as_count("clusters", clusters, 2)
        super().__init__(Groups(count, centred=False), Gaussian(), aspect, count)
        self.clusters = count

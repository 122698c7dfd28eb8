"""Random graphs with hidden groups: the block model, and colouring as its extreme."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from torchamp._core.arguments import as_count, as_number
from torchamp._factor_graphs import ensembles
from torchamp._factor_graphs.factors import Table
from torchamp._factor_graphs.graph import Crowding, FactorGraph
from torchamp._factor_graphs.model import Draw, GraphModel

_UNEQUAL = 3.0  # standard deviations


class _Groups(GraphModel):
    _is_symmetric = True
    _usual_damping = 0.3  # without it, parallel steps on five colours often never settle
    _usual_start = "random"

    def _doubts(self, marginals: Tensor) -> dict[str, Tensor]:
        """A group's size varies by sqrt(N / q) under the prior, and its posterior mean by less."""
        size = marginals.shape[-2] / self._states
        gap = (marginals.sum(-2) - size).abs().amax(-1)
        return {
            "The groups that BP found are far from equal in size, as if it had merged two. If they "
            "really are unequal, use graphs.find_communities.": gap > _UNEQUAL * math.sqrt(size)
        }

    def _planted(
        self, n: int, edges: int, affinities: np.ndarray, draw: Draw
    ) -> tuple[Tensor, FactorGraph]:
        """Groups of equal size. `affinities` has the mean 1."""
        groups = [draw.source.permutation(n) % self._states for _ in range(math.prod(draw.batch))]
        pairs = [ensembles.planted_edges(draw.source, one, affinities, edges) for one in groups]
        fields = draw.tensor(-math.log(self._states)).expand(*draw.batch, n, self._states)
        # Relative to a graph with no groups, so that the uniform point has the free entropy 0.
        crowding = Crowding(draw.tensor(2 * edges / n * (affinities - 1)), fields.new_ones(n))
        factors = [Table(draw.stacked(pairs), affinities)]
        graph = FactorGraph(fields, factors, _crowding=crowding)
        return self._one_hot(draw.stacked(groups), draw), graph


class SparseBlockModel(_Groups):
    """Equal groups, whose nodes are joined with probability c_in / N within and c_out / N between.

    Args:
        groups: how many there are.
        degree: the mean number of edges at a node.
        assortative: `noise` is c_out / c_in, or if this is False, c_in / c_out. Either way the
            groups vanish at 1, and above 1 they are of the other kind.

    References:
        Decelle, Krzakala, Moore and Zdeborová, Phys. Rev. E 84, 066106.

    >>> SparseBlockModel(groups=2, degree=3).affinities(noise=0.2).round(6).tolist()
    [[5.0, 1.0], [1.0, 5.0]]
    """

    control_name = "noise"
    control_helps = False

    def __init__(self, groups: int = 2, degree: float = 3.0, assortative: bool = True) -> None:
        super().__init__()
        self.groups = self._states = as_count("groups", groups, 2)
        self.degree = as_number("degree", degree, "(0, inf)")
        self.assortative = bool(assortative)
        self.control_label = "$c_{out} / c_{in}$" if assortative else "$c_{in} / c_{out}$"

    def affinities(self, noise: float) -> np.ndarray:
        """Compute c_in and c_out, whose mean over all pairs of groups is the degree.

        Args:
            noise: their ratio.

        Returns:
            N times the probability of an edge, for each pair of groups, (q, q).
        """
        noise = as_number("noise", noise, "[0, inf)", "It is a ratio of c_out and c_in.")
        weights = np.where(np.eye(self.groups, dtype=bool) == self.assortative, 1.0, noise)
        return self.degree * weights / weights.mean()

    def sample(
        self,
        n: int,
        noise: float,
        seed: int | None = None,
        *,
        batch: int | Sequence[int] = (),
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> tuple[Tensor, FactorGraph]:
        """Draw the groups, and a graph with exactly n * degree / 2 edges.

        Args:
            n: the number of nodes.
            noise: the ratio of c_out and c_in.
            seed, batch, device, dtype: as in `GLM.sample`.

        Returns:
            The groups, one-hot, (*batch, N, q), and the graph.
        """
        edges = round(as_count("n", n, self.groups) * self.degree / 2)
        draw = self._draw((n, 2 * edges), seed, batch, device, dtype)
        return self._planted(n, edges, self.affinities(noise) / self.degree, draw)

    def extra_repr(self) -> str:
        kind = "" if self.assortative else ", assortative=False"
        return f"groups={self.groups}, degree={self.degree:g}{kind}"


class PlantedColouring(_Groups):
    """Nodes get colours, and then alpha N edges join unlike ones. The mean degree is 2 alpha.

    Args:
        colours: how many there are.

    References:
        Krzakala and Zdeborová, arXiv:0901.2130.
    """

    def __init__(self, colours: int = 3) -> None:
        super().__init__()
        self.colours = self._states = as_count("colours", colours, 2)

    def sample(
        self,
        n: int,
        alpha: float,
        seed: int | None = None,
        *,
        batch: int | Sequence[int] = (),
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> tuple[Tensor, FactorGraph]:
        """Draw a colouring, and a graph that it fits.

        Args:
            n, alpha: the number of nodes, and of edges for each node.
            seed, batch, device, dtype: as in `GLM.sample`.

        Returns:
            The colours, one-hot, (*batch, N, q), and the graph.
        """
        edges = round(as_count("n", n, self.colours) * as_number("alpha", alpha, "[0, inf)"))
        draw, unlike = (
            self._draw((n, 2 * edges), seed, batch, device, dtype),
            1 - np.eye(self.colours),
        )
        return self._planted(n, edges, unlike / unlike.mean(), draw)

    def extra_repr(self) -> str:
        return f"colours={self.colours}"

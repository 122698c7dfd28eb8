"""All that concerns sparse graphs: models, factors, files, `BP` and what is built on it."""

from typing import TYPE_CHECKING, Any

from torchamp._factor_graphs.codes import LDPC
from torchamp._factor_graphs.communities import Communities, find_communities
from torchamp._factor_graphs.error_rates import ErrorRates, error_rates
from torchamp._factor_graphs.factors import Clause, Parity, Table
from torchamp._factor_graphs.files import read_alist, read_dimacs
from torchamp._factor_graphs.formulas import PlantedSAT, PlantedXORSAT
from torchamp._factor_graphs.graph import FactorGraph
from torchamp._factor_graphs.groups import PlantedColouring, SparseBlockModel
from torchamp._factor_graphs.layer import BP
from torchamp._factor_graphs.networks import bethe_hessian
from torchamp._factor_graphs.search import Search, satisfy

if TYPE_CHECKING:
    from torchamp.estimators import BPCommunities

__all__ = [
    "BP",
    "LDPC",
    "BPCommunities",
    "Clause",
    "Communities",
    "ErrorRates",
    "FactorGraph",
    "Parity",
    "PlantedColouring",
    "PlantedSAT",
    "PlantedXORSAT",
    "Search",
    "SparseBlockModel",
    "Table",
    "bethe_hessian",
    "error_rates",
    "find_communities",
    "read_alist",
    "read_dimacs",
    "satisfy",
]


def __getattr__(name: str) -> Any:
    """The estimator waits until it is asked for, since scikit-learn is slow to import."""
    if name != "BPCommunities":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from torchamp.estimators import BPCommunities

    return BPCommunities

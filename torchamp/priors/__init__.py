"""Laws of the teacher's weights."""

from torchamp.priors._base import Prior
from torchamp.priors._laplace import Laplace
from torchamp.priors._mixtures import (
    Discrete,
    GaussBernoulli,
    Gaussian,
    GaussianMixture,
    Rademacher,
)

__all__ = [
    "Discrete",
    "GaussBernoulli",
    "Gaussian",
    "GaussianMixture",
    "Laplace",
    "Prior",
    "Rademacher",
]

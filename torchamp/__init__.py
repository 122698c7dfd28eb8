"""Approximate message passing for teacher-student models, as PyTorch modules.

>>> import torchamp as ta
>>> model = ta.GLM(ta.priors.Rademacher(), ta.channels.Sign())
>>> teacher, data = model.sample(n=1000, alpha=2.0, seed=0)
>>> result = ta.solve(ta.GAMP(model), data)
>>> result.status.name, bool((result.mean == teacher).all())
('CONVERGED', True)
"""

from torchamp import channels, checks, metrics, operators, priors
from torchamp._data import GLMData
from torchamp._em import EM
from torchamp._gamp import GAMP
from torchamp._glm import GLM
from torchamp._low_rank._data import SpikedData
from torchamp._low_rank._detection import spike_log_odds
from torchamp._low_rank._layer import LowRankAMP
from torchamp._low_rank._matrices import SpikedMatrix, SpikedWishart
from torchamp._low_rank._named import BlockModel, MixtureClustering, PlantedSubmatrix, SparsePCA
from torchamp._low_rank._tensor import SpikedTensor
from torchamp._monitor import Monitor
from torchamp._result import Result, Status, Training
from torchamp._solver import ConvergenceWarning, iterate, solve
from torchamp._student import Student
from torchamp._tap import TAP, SherringtonKirkpatrick
from torchamp._unrolled import Unrolled
from torchamp._vamp import VAMP

__all__ = [
    "EM",
    "GAMP",
    "GLM",
    "TAP",
    "VAMP",
    "BlockModel",
    "ConvergenceWarning",
    "GLMData",
    "LowRankAMP",
    "MixtureClustering",
    "Monitor",
    "PlantedSubmatrix",
    "Result",
    "SherringtonKirkpatrick",
    "SparsePCA",
    "SpikedData",
    "SpikedMatrix",
    "SpikedTensor",
    "SpikedWishart",
    "Status",
    "Student",
    "Training",
    "Unrolled",
    "channels",
    "checks",
    "iterate",
    "metrics",
    "operators",
    "priors",
    "solve",
    "spike_log_odds",
]

"""Replica predictions for torchamp's models in the limit of large N, in float64.

>>> import theory, torchamp as ta
>>> model = ta.GLM(ta.priors.Rademacher(), ta.channels.Sign())
>>> t = theory.thresholds(model)
>>> round(t.it, 6), round(t.algorithmic, 6)
(1.244684, 1.492632)
"""

from theory._large_committee import LargeCommittee
from theory._predictions import (
    amp_limit,
    bayes_optimal,
    fixed_points,
    free_entropy,
    state_evolution,
)
from theory._results import Branch, PhaseDiagram, Prediction, Thresholds
from theory._thresholds import phase_diagram, thresholds

__all__ = [
    "Branch",
    "LargeCommittee",
    "PhaseDiagram",
    "Prediction",
    "Thresholds",
    "amp_limit",
    "bayes_optimal",
    "fixed_points",
    "free_entropy",
    "phase_diagram",
    "state_evolution",
    "thresholds",
]

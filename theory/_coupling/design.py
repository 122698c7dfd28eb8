"""Searching for a coupled design that works at a given alpha.

In a block of N / L weights, chance moves the effective alpha by a share of order sqrt(L / N). So
each design is asked what share of its rows it could lose and still get through, and the best is
that with the largest share over sqrt(L): the one that works from the smallest N.
"""

import itertools
import math
from typing import Any

import numpy as np
import torch

from theory._core.arguments import as_count, as_glm, as_number
from theory._coupling.chain import Chain
from theory._coupling.jump import RECOVERED, last_jump
from theory._families import landscape_of
from theory._predictions import bayes_optimal
from theory._thresholds import thresholds
from torchamp import GLM, CoupledGLM

_BLOCKS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)
_WIDTHS = (1, 2, 3, 4)
_FORWARDS = (0.02, 0.05, 0.1, 0.2, 0.5, 1.0)
_SEEDS = (1.0, 1.08, 1.16, 1.25, 1.35, 1.5, 1.7, 2.0)  # over the uncoupled algorithmic threshold
_HALVINGS = 7
# A longer chain must be better by this factor, or it is not worth its steps.
_BETTER = 1.02
# AMP cannot tell a field's variance from zero below the square of this many roundings.
_ROUNDINGS = 10


@torch.no_grad()
def coupled_design(
    model: GLM,
    alpha: float,
    *,
    blocks: int | None = None,
    width: int | None = None,
    forward: float | None = None,
    seed_alpha: float | None = None,
    steps: int = 1000,
    dtype: torch.dtype | None = None,
) -> CoupledGLM:
    """The model with a coupled F on which AMP reaches the good branch at this `alpha`.

    State evolution tries each design on a grid, and the one that is safest at finite N is returned.
    It has one block where coupling would not help. Raises `ValueError` if no design works.

    Args:
        model: with white inputs, and no design of its own.
        alpha: M / N, above the model's information-theoretic threshold.
        blocks, width, forward, seed_alpha: as in `CoupledGLM`. Those given are kept.
        steps: the most that state evolution may take.
        dtype: that of the run, by default torch's. In float64 a wave gets further.

    Returns:
        A `CoupledGLM`, with the model's prior and channel.

    References:
        Krzakala, Mézard, Sausset, Sun and Zdeborová, arXiv:1109.4424.

    >>> import torchamp as ta
    >>> model = ta.GLM(ta.priors.GaussBernoulli(0.4), ta.channels.Linear())
    >>> coupled_design(model, 0.39)
    Traceback (most recent call last):
    ValueError: alpha = 0.39 is not above the information-theoretic threshold, 0.4, ...
    """
    if isinstance(model, CoupledGLM) or not as_glm(model).has_white_inputs:
        raise TypeError("Give a GLM(prior, channel) with no design or inputs= of its own.")
    alpha, steps = as_number("alpha", alpha, "(0, inf)", "It is M / N."), as_count("steps", steps)
    if (dtype := dtype or torch.get_default_dtype()) not in (torch.float32, torch.float64):
        raise TypeError(f"dtype must be torch.float32 or torch.float64, got {dtype}.")
    asked = {"blocks": blocks, "width": width, "forward": forward, "seed_alpha": seed_alpha}
    given: dict[str, Any] = {name: value for name, value in asked.items() if value is not None}
    single: dict[str, Any] = {"blocks": 1, "width": 0, "forward": 0.0, "seed_alpha": alpha}
    plainest = CoupledGLM(model.prior, model.channel, **single | given)

    it = thresholds(model).it
    if it is not None and alpha <= it:
        raise ValueError(
            f"alpha = {alpha:g} is not above the information-theoretic threshold, {it:.6g}, and "
            "coupling cannot go below that. Raise alpha."
        )
    uncoupled: Any = landscape_of(model)
    if it is None or (jump := last_jump(uncoupled, uncoupled.prior.rho)) is None:
        return plainest

    resolution = max((_ROUNDINGS * torch.finfo(dtype).eps) ** 2, model.channel.smallest_variance)
    chain = Chain(uncoupled.prior, uncoupled.channel).rough.resolving(resolution)
    # With noise, the end of the chain has fewer rows, and never quite has the Bayes-optimal error.
    goal = max(math.sqrt(bayes_optimal(model, alpha).mse * jump.good_error), RECOVERED * chain.rho)
    trial, best, score = _Trial(chain, alpha, steps, goal, jump.barrier), None, 0.0
    for length in _BLOCKS if blocks is None else [blocks]:
        least, most = _BETTER * score * math.sqrt(length), 1 - it / alpha
        if least >= most:
            break
        options = _options(length, alpha, jump.algorithmic) if length > 1 else [single]
        distinct = dict.fromkeys(tuple((option | given).items()) for option in options)
        designs = [CoupledGLM(model.prior, model.channel, **dict(items)) for items in distinct]
        if found := trial.safest(designs, least, most):
            best, score = found[0], found[1] / math.sqrt(length)
    if best is None:
        remedies = ["a larger alpha", "more steps="]
        remedies += ["dtype=torch.float64"] * (dtype != torch.float64)
        remedies += [f"leaving out {' and '.join(given)}"] * bool(given)
        raise ValueError(
            f"No design of up to {blocks or _BLOCKS[-1]} blocks gets through in {steps} steps at "
            f"alpha = {alpha:g}; the threshold is {it:.6g}. Try {', or '.join(remedies)}."
        )
    return best


def _options(blocks: int, alpha: float, algorithmic: float) -> list[dict[str, Any]]:
    seeds = [float(f"{max(multiple * algorithmic, alpha):.3g}") for multiple in _SEEDS]
    return [
        {"blocks": blocks, "width": width, "forward": forward, "seed_alpha": seed}
        for width, forward, seed in itertools.product(_WIDTHS, _FORWARDS, seeds)
        if width < blocks
    ]


class _Trial:
    """A design passes if in `steps` its error falls to `goal`, and each block's to `barrier`."""

    def __init__(self, chain: Chain, alpha: float, steps: int, goal: float, barrier: float) -> None:
        self.chain, self.alpha, self.steps = chain, alpha, steps
        self.goal, self.barrier = goal, barrier

    def safest(
        self, designs: list[CoupledGLM], least: float, most: float
    ) -> tuple[CoupledGLM, float] | None:
        """The one that can lose the largest share of its rows, if that is at least `least`."""
        if not (designs := self._passing(designs, least)):
            return None
        for _ in range(_HALVINGS):
            middle = (least + most) / 2
            if passing := self._passing(designs, middle):
                designs, least = passing, middle
            else:
                most = middle
        return designs[0], least

    def _passing(self, designs: list[CoupledGLM], loss: float) -> list[CoupledGLM]:
        weights = np.array([design.block_weights() for design in designs])
        alphas = (1 - loss) * np.array([design.block_alphas(self.alpha) for design in designs])
        run = self.chain.run(self.chain.uninformed, weights, alphas, self.steps, self._is_through)
        return list(itertools.compress(designs, run.has_arrived))

    def _is_through(self, errors: np.ndarray) -> np.ndarray:
        return (errors.mean(-1) <= self.goal) & (errors.max(-1) <= self.barrier)

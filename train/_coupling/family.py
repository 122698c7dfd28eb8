"""Spatially coupled models, as the commands see them."""

import math
from typing import Any

import theory
import torchamp as ta
from train._coupling.presets import PRESETS
from train._sweeps.family import Family
from train._sweeps.part_spec import build_part, refuse_the_rest
from train._sweeps.settings import Settings

# By default, a block has at least this many weights, and this many sections of a code.
_WEIGHTS, _SECTIONS = 500, 256


class CoupledFamily(Family):
    models = (ta.CoupledGLM,)
    model: ta.CoupledGLM
    points_on_a_line = 80  # each is a whole run of state evolution

    @staticmethod
    def build(name: Any, prior: str | None, channel: str | None, given: dict[str, Any]) -> Any:
        """With the design for the middle of the hard phase."""
        plain = ta.GLM(
            build_part(ta.priors, prior or PRESETS[name][0], given),
            build_part(ta.channels, channel or PRESETS[name][1], given),
        )
        refuse_the_rest(name, given)
        found = theory.thresholds(plain)
        if found.it is None or found.algorithmic in (None, found.it):
            raise ValueError(
                f"{plain.prior} with {plain.channel} has no bounded hard phase for {name} to aim "
                "at. Leave out the model's name, to run it uncoupled."
            )
        return theory.coupled_design(plain, (found.it + (found.algorithmic or 0)) / 2)

    def title(self) -> str:
        model = self.model
        parts = f"{model.prior} weights, {model.channel} labels".replace("()", "")
        return f"{parts}, coupled\n({model.extra_repr()})"

    def effort(self) -> dict[str, Any]:
        prior = self.model.prior
        size = prior.size if isinstance(prior, ta.priors.Sections) else 1
        block = size * max(math.ceil(_WEIGHTS / size), _SECTIONS)
        return {"n": self.model.blocks * block, "seeds": 5, "max_steps": 1000, "tol": None}

    def usual_end(self) -> float:
        return 3.0

    def check(self, settings: Settings, copies: int = 1) -> None:
        if settings.bits is not None:
            raise ValueError("A coupled F is stored in floats. Leave out bits, or use --lazy.")
        n, grid = settings.n, settings.grid
        # Costs next to nothing, and refuses an n or an alpha that cannot fill the blocks.
        self.model.sample(n, grid[0], 0, device="cpu", lazy=True)
        share = (self.model.block_weights() > 0).mean()
        shape = (round(grid[-1] * n), math.ceil(share * n))
        settings.require_room("The band of F", shape, copies, "--lazy")

    def predicted_steps(self) -> int:
        return 400  # a wave takes longer than one block would


FAMILY = CoupledFamily

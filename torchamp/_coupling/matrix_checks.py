"""Whether F is what a coupled design says it is."""

import torch
from torch import Tensor

from torchamp._core.arguments import constant
from torchamp._coupling.layout import Layout, spread, sums
from torchamp.operators._products import Products

# The relative error in a block's variance that AMP can stand, on top of so many standard errors.
_UNEVEN, _CHANCE = 0.15, 6.0


def design_doubts(F: Products, layout: Layout) -> dict[str, Tensor]:
    """Compares the power of each block with the design's."""
    like, blocks = F.F._ones(F.n), len(layout.columns)
    masks = spread(torch.eye(blocks, dtype=like.dtype, device=like.device), layout.columns)
    found = sums(F.F._squared_times(like * masks, False), layout.rows).mT
    entries = constant(layout.rows, like)[:, None] * constant(layout.columns, like)
    expected = entries * layout.table(like)
    # A block that should be zero is held to the scale of the largest in its row.
    scale = torch.where(expected > 0, expected, _UNEVEN * expected.amax(-1, keepdim=True))
    slack = _UNEVEN + _CHANCE * (2 / entries.clamp(min=1)).sqrt()
    return {
        "The blocks of F do not have the variances of the model's design. Use the model that F "
        "was drawn from, or solve(model.uncoupled, data).": (
            (found - expected).abs() > slack * scale
        )
        .flatten(-2)
        .any(-1)
    }

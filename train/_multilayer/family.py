"""Multi-layer models, as the commands see them."""

import math
from typing import Any

import torchamp as ta
from train._multilayer.presets import PRESETS
from train._sweeps.family import Family
from train._sweeps.part_spec import build_part, refuse_the_rest
from train._sweeps.settings import Settings


class MultiLayerFamily(Family):
    models = (ta.MultiLayer,)
    model: ta.MultiLayer
    error_labels = {**Family.error_labels, "mse": "mean squared error per entry of the signal"}
    points_on_a_line = 80  # each takes Newton's method through every layer

    @staticmethod
    def build(
        name: Any, prior: str | None, channel: str | None, given: dict[str, Any]
    ) -> ta.MultiLayer:
        """`--density` is the latent dimension over n, as it is a sparse signal's dimension."""
        usual_prior, hidden, usual_density, usual_channel = PRESETS[name]
        density = given.pop("density", usual_density)
        if not 0 < density < math.inf:
            raise ValueError(
                f"--density is the latent dimension over n, so it must be positive; got {density}."
            )
        model = ta.MultiLayer(
            build_part(ta.priors, prior or usual_prior, {}),
            [(build_part(ta.channels, hidden, {}), 1 / density)],
            build_part(ta.channels, channel or usual_channel, given),
        )
        advice = "For other hidden layers, give a MultiLayer as module:attribute."
        refuse_the_rest(f"{name} with {model.channel}", given, advice)
        return model

    def title(self) -> str:
        hidden = [f"{layer.channel} x {layer.growth:g}" for layer in self.model.hidden]
        parts = [f"{self.model.prior} latents", *hidden, f"{self.model.channel} labels"]
        return ", ".join(parts).replace("()", "")

    def effort(self) -> dict[str, Any]:
        is_exact = all(layer.is_exact for layer in self.model.hidden)
        return {"n": 2000, "seeds": 5 if is_exact else 3, "max_steps": 500, "tol": 1e-4}

    def usual_end(self) -> float:
        """Three samples for each variable of the narrowest layer."""
        growths = [layer.growth for layer in self.model.hidden]
        return 3 / max(math.prod(growths[index:]) for index in range(len(growths) + 1))

    def check(self, settings: Settings, copies: int = 1) -> None:
        n = settings.n
        widths = (*self.model.sizes(n), settings.most_samples())
        shapes = list(zip(widths[1:], widths[:-1], strict=True))
        if settings.lazy:  # whose vectors count, and not its entries
            shape = sum(widths[1:]), sum(widths[:-1])
        else:
            shape = math.ceil(sum(map(math.prod, shapes)) / n), n
        settings.require_room("The stack of all matrices", shape, copies, "--lazy, --bits 8")

    def predicted_steps(self) -> int:
        return 50


FAMILY = MultiLayerFamily

"""Models on sparse graphs, as `curve` and `thresholds` see them."""

from typing import Any

import torchamp as ta
from train._factor_graphs.presets import PRESETS
from train._sweeps.family import Family
from train._sweeps.method import BASELINE, Method
from train._sweeps.settings import Settings

# Beyond these, more noise tells more again, or means nothing.
_MOST_NOISE = {"erasure": 1.0, "flip": 0.5}


class GraphFamily(Family):
    models = (ta.LDPC, ta.SparseBlockModel, ta.PlantedColouring, ta.PlantedXORSAT, ta.PlantedSAT)
    algorithm = "BP"
    error_labels = {
        "mse": "mean squared error of the marginals",
        "misclassification": "share of variables that are wrong",
    }
    least_control = 1e-3  # the Gaussian channel needs some noise
    may_use_log_axis = False

    @staticmethod
    def build(name: Any, prior: str | None, channel: str | None, given: dict[str, Any]) -> Any:
        kind, options, fixed = PRESETS[name]
        given = given | {k: v for k, v in (("prior", prior), ("channel", channel)) if v is not None}
        if stray := [option for option in given if option not in options]:
            accepted = ", ".join(f"--{option}" for option in options)
            raise ValueError(f"{name} takes no --{stray[0]}. Its options are {accepted}.")
        if "degree" in given and given["degree"].is_integer():
            given["degree"] = int(given["degree"])
        return getattr(ta, kind)(**fixed, **{options[key]: value for key, value in given.items()})

    @staticmethod
    def describe(name: str, given: dict[str, Any]) -> str:
        raise ValueError(f"{name} is a model, and has thresholds of its own.")

    def title(self) -> str:
        return repr(self.model)

    def effort(self) -> dict[str, Any]:
        n = getattr(self.model, "length", None) or 10_000
        return {"n": n, "seeds": 5, "max_steps": 300, "tol": 1e-4}

    def usual_end(self) -> float:
        if self.model.control_name == "noise":
            return 1.0
        # About where each variable is in as many constraints as it takes to fix it.
        return float(self.model.unit_count ** getattr(self.model, "k", 2))

    def predicted_steps(self) -> int:
        return 40  # each is a sweep of several large populations

    def grid_end(self, reach: float) -> float:
        """Short of the most noise, since a figure's lines go a little past its last point."""
        most = _MOST_NOISE.get(getattr(self.model, "channel", ""), float("inf"))
        return min(super().grid_end(reach), 0.85 * most)

    def check(self, settings: Settings, copies: int = 1) -> None:
        if settings.bits is not None or settings.lazy:
            raise ValueError("bits and lazy are for dense matrices; leave them out.")
        self.instance(settings, max(settings.grid), seed=0)  # the model refuses what cannot be

    def baselines(self) -> list[Method]:
        spectral = Method("bethe_hessian", "Bethe Hessian", BASELINE, fit=ta.graphs.bethe_hessian)
        return [spectral] * isinstance(self.model, ta.SparseBlockModel | ta.PlantedColouring)


FAMILY = GraphFamily

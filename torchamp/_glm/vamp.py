"""Vector approximate message passing."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from torchamp import inputs, priors
from torchamp._core.arguments import Parameter, as_choice, describe
from torchamp._core.tensors import require_entries
from torchamp._engine.result import Result
from torchamp._engine.step import InPasses, Pass, Step
from torchamp._glm import diagnosis
from torchamp._glm.data import GLMData
from torchamp._glm.layer import VARIANCES, GLMLayer, blurred
from torchamp._glm.matrix_checks import column_doubts, has_uneven_inputs
from torchamp._glm.model import GLM, as_amp_model
from torchamp._glm.spectrum import SOLVERS, Spectrum
from torchamp._glm.state import error_of
from torchamp._glm.vamp_state import LinearStepState, VAMPState, spectrum_for
from torchamp._glm.vamp_step import Balanced, PlainVAMP, VAMPStep
from torchamp._glm.vamp_units import UnitsState, UnitsVAMP
from torchamp._remedies.damped import Damped
from torchamp.operators import Sharded
from torchamp.operators._real_parts import stacked


class _BalancedVAMP(Balanced, PlainVAMP):
    pass


class _BalancedUnitsVAMP(Balanced, UnitsVAMP):
    pass


# By whether there are several units, and `variances`.
_VARIANTS: dict[tuple[bool, str], type[VAMPStep]] = {
    (False, "shared"): PlainVAMP,
    (False, "coordinate"): _BalancedVAMP,
    (True, "shared"): UnitsVAMP,
    (True, "coordinate"): _BalancedUnitsVAMP,
}


class VAMP(GLMLayer[LinearStepState]):
    """One step of vector AMP, for a matrix with any singular values and generic singular vectors.

    The prior and the channel each replace themselves by a Gaussian, and the linear problem between
    those two is solved exactly::

        z ~ N(omega + g / c, 1 / c - V)          # from g, dg = channel.score(...), c = -mean(dg)
        x ~ N((a - v B) / (1 - A v), v / (1 - A v))      # from a, v = prior.denoise(A, B)

    Each then gets that solution less its own message. With K hidden units, the variances are
    K x K matrices.

    Args:
        model, damping, start, start_variance, seed, backend: as in `GAMP`.
        variances: "coordinate" takes the scales of the rows and columns out of F, and gives each
            row its own V and each column its own A. It is for a matrix whose scales differ.
            The default is "shared", unless the model's own inputs have such scales.
        solver: "svd" decomposes F once. "cg" takes up to 50 pairs of products in each step, and
            estimates the spectrum. "auto" decomposes small matrices. Fast transforms need neither.

    References:
        Rangan, Schniter and Fletcher, IEEE Trans. Inf. Theory 65, 6664 (2019). For any channel,
        Schniter, Rangan and Fletcher, arXiv:1612.01186.

    >>> import torchamp as ta
    >>> model = ta.GLM(ta.priors.Rademacher(), ta.channels.Linear(noise=0.01))
    >>> teacher, data = model.sample(n=200, alpha=1.0, seed=0)
    >>> F = data.F + 0.5  # far from mean zero
    >>> result = ta.solve(VAMP(model), ta.GLMData(F, F @ teacher))
    >>> bool((result.mean.sign() == teacher).all())
    True
    """

    variances = "shared"  # for a layer that was stored before there was a choice

    def __init__(
        self,
        model: GLM,
        *,
        damping: Parameter | None = None,
        start: Any = "auto",
        start_variance: float | None = None,
        variances: str | None = None,
        solver: str = "auto",
        seed: int = 0,
        backend: str = "auto",
    ) -> None:
        super().__init__(as_amp_model(model), damping, start, start_variance, seed, backend)
        if variances is None:
            variances = "coordinate" if has_uneven_inputs(model) else "shared"
        self.variances = as_choice("variances", variances, VARIANCES)
        self.solver = as_choice("solver", solver, SOLVERS)

    def extra_repr(self) -> str:
        return describe(self, variances="shared")

    def _damped_step(self, state: LinearStepState, data: GLMData) -> Step[LinearStepState]:
        spectrum, weight = state._spectrum or self._spectrum(data), self._weight(state)
        plain = _VARIANTS[self.model.unit_count > 1, self.variances](self, spectrum)
        from_channel = Damped(Pass(plain.from_channel), weight, plain.channel_sends)
        return InPasses(plain, [from_channel, Damped(plain, weight)])

    def _spectrum(self, data: GLMData) -> Spectrum:
        is_balanced = self.variances == "coordinate"
        return spectrum_for(self.model, data, is_balanced, self.solver, self.backend)

    def _first_state(self, data: GLMData) -> LinearStepState:
        require_entries(data.F, "VAMP")
        if isinstance(data.F, Sharded):
            raise NotImplementedError("VAMP runs on one rank; use GAMP for a sharded matrix.")
        units, F = self.model._units, self.model._products(data.F, self.backend)
        start, fields = self._begin(F, data, is_plain=False)
        spectrum, V = self._spectrum(data), fields["V"]
        rows, columns = spectrum.rows, spectrum.columns
        per_row, per_column = rows.removed(fields["omega"], 1), columns.removed(fields["B"], -1)
        fields |= {
            "omega": F.multiply(start.mean) - (0 if start.score is None else V * start.score),
            "V": rows.applied(V, 2),
            "guess": columns.removed(start.mean, 1),
            "S": units.identity(start.variance),
            "_spectrum": spectrum,
            "_is_balanced": self.variances == "coordinate",
        }
        if units.k > 1:
            return UnitsState(**fields, h=per_row, L=fields["A"], hint=per_column)
        per_row = stacked(per_row) if F.parts == 2 else per_row
        return VAMPState(**fields, target=per_row, noise=V, u=per_row, pull=per_column)

    def _started_at(self, state: Any, data: GLMData) -> LinearStepState:
        spectrum, S = state._spectrum, state.variance[..., :1]
        return dataclasses.replace(
            state,
            guess=spectrum.columns.removed(state.mean, 1),
            S=S,
            omega=self.model._products(data.F, self.backend).multiply(state.mean),
            V=spectrum.rows.applied(state._scale[..., None] * S, 2),
            u=torch.zeros_like(state.u),
            pull=torch.zeros_like(state.pull),
        )

    def _diagnose(self, state: LinearStepState, data: GLMData) -> dict[str, Tensor]:
        model, F = self.model, self.model._products(data.F, self.backend)
        return diagnosis.doubts(
            model,
            F,
            data.y,
            state,
            state._scale,
            state.omega,
            blurred(state, state.V),
            error_of(state, model._units),
            lambda: {} if self.variances == "coordinate" else column_doubts(model, F),
        )

    def result(self, state: Any, steps: Any, status: Any) -> Result:
        """As `Layer.result`.

        Returns:
            For correlated inputs, one that also holds the variance of a typical field.
        """
        result, law, units = (
            super().result(state, steps, status),
            self.model.inputs,
            self.model._units,
        )
        if not isinstance(law, inputs.Gaussian):
            return result
        variance, is_gaussian = result.variance, isinstance(self.model.prior, priors.Gaussian)
        if is_gaussian and units.k == 1 and not law.is_rotated and self.variances == "shared":
            # Each label tells 1 / (V + noise) of its field. The mean over the weights stays VAMP's.
            n, V = variance.shape[-1], state.V + state.noise
            told = state.omega.shape[-1] / n / V * law._eigen(n)[0].to(V)
            shape = law._diagonal(1 / (1 / state.S + told))
            variance = variance * shape / shape.mean(-1, keepdim=True)
        field_variance = units.average(state.V).squeeze(-1 - 2 * len(units.shape))
        return dataclasses.replace(result, variance=variance, field_variance=field_variance)

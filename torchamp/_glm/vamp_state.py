"""What VAMP carries from step to step, and the matrix as its linear step sees it."""

import dataclasses

from torch import Tensor

from torchamp._engine.states import DERIVED, SHARED, dimension
from torchamp._glm import bethe
from torchamp._glm.balance import balanced
from torchamp._glm.data import GLMData
from torchamp._glm.model import GLM
from torchamp._glm.spectrum import Spectrum, is_small, spectrum_of
from torchamp._glm.state import GLMState
from torchamp.channels import Linear
from torchamp.operators._real_parts import RealParts


@dataclasses.dataclass(frozen=True, kw_only=True)
class LinearStepState(GLMState):
    """The prior tells the linear step that x ~ N(guess, S), in the units of the balanced matrix."""

    guess: Tensor = dimension(1)
    S: Tensor = dimension(2)
    _spectrum: Spectrum | None = dataclasses.field(metadata=DERIVED)
    _is_balanced: bool = dataclasses.field(default=False, metadata=SHARED)

    def _free_entropy(self, model: GLM, data: GLMData) -> Tensor:
        return bethe.of_vamp(model, self, data, spectrum_for(model, data, self._is_balanced))


@dataclasses.dataclass(frozen=True, kw_only=True)
class VAMPState(LinearStepState):
    """For one unit. The labels tell it that z ~ N(target, noise). u and pull are its answer."""

    target: Tensor = dimension(1)
    noise: Tensor = dimension(2)
    u: Tensor = dimension(-1)
    pull: Tensor = dimension(-1)

    @property
    def L(self) -> Tensor:
        return 1 / self.noise.double()


def spectrum_for(
    model: GLM, data: GLMData, is_balanced: bool, solver: str = "auto", backend: str = "auto"
) -> Spectrum:
    F, is_stacked = data._matrix, model._products(data.F, backend).parts == 2
    if not is_balanced or F._has_orthonormal_rows:
        return spectrum_of(RealParts(F) if is_stacked else F, solver, backend)
    # Linear labels enter the linear step exactly, whatever the scales of the rows.
    even = balanced(F, model._units, with_rows=not isinstance(model.channel, Linear))
    solver = "svd" if solver == "auto" and is_small(F) else solver
    spectrum = spectrum_of(RealParts(even) if is_stacked else even, solver, backend)
    spectrum.rows, spectrum.columns = even.rows, even.columns
    return spectrum

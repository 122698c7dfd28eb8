"""The Sherrington-Kirkpatrick spin glass, and its TAP equations."""

import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor

from torchamp._core.arguments import Parameter, as_choice, as_count, as_number, describe
from torchamp._core.precision import full_precision
from torchamp._engine.amp_layer import AMPLayer, AMPState
from torchamp._engine.model import Model
from torchamp._engine.states import DERIVED
from torchamp._engine.step import Step
from torchamp._low_rank.data import SpikedData, as_spiked_data
from torchamp._low_rank.matrices import SpikedMatrix
from torchamp._low_rank.observations import Observations
from torchamp._remedies.damped import Adapted, Damped
from torchamp.priors import Rademacher


class SherringtonKirkpatrick(Model):
    """Spins of -1 or 1, with the energy -sum_{i<j} J_ij s_i s_j - field sum_i s_i, J ~ N(0, 1 / N).

    There is no teacher. Its data are a `SpikedData` whose Y is J.

    Args:
        temperature: above 0. With no field, the glass sets in below 1.
        field: the same for every spin.

    References:
        Sherrington and Kirkpatrick, Phys. Rev. Lett. 35, 1792 (1975).

    >>> SherringtonKirkpatrick(temperature=1.0, field=0.5).sample(n=100, seed=0).Y.shape
    torch.Size([100, 100])
    """

    def __init__(self, temperature: float = 1.0, field: float = 0.0) -> None:
        super().__init__()
        self.temperature = as_number("temperature", temperature, "(0, inf)")
        self.field = as_number("field", field, "(-inf, inf)")

    def sample(
        self,
        n: int,
        seed: int | None = None,
        *,
        batch: int | Sequence[int] = (),
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        lazy: bool = False,
    ) -> SpikedData:
        """Draw the couplings of n spins. The other arguments are as in `GLM.sample`.

        Returns:
            The data alone, since there is no teacher.
        """
        noise = 1 / as_count("n", n, 2)
        return _Couplings(Rademacher()).sample(
            n, noise, seed, batch=batch, device=device, dtype=dtype, lazy=lazy
        )[1]

    def _hides_sign(self) -> bool:
        return self.field == 0

    def extra_repr(self) -> str:
        return describe(self)


class _Couplings(SpikedMatrix):
    """The spiked matrix without its spike."""

    def _observe(self, signal: Tensor, noise: float, source: torch.Generator) -> Tensor:
        return super()._observe(signal.zero_(), noise, source)

    def _strength(self, n: int) -> float:
        return 0.0


@dataclasses.dataclass(frozen=True, kw_only=True)
class TAPState(AMPState):
    _memory: Tensor  # the magnetisations that the field was made from
    _observations: Observations | None = dataclasses.field(metadata=DERIVED)


class _PlainTAP(Step[TAPState]):
    sends = ("B", "_memory")

    def __init__(self, layer: "TAP", J: Observations) -> None:
        self.layer, self.J = layer, J

    def messages(self, state: TAPState, data: SpikedData) -> TAPState:
        m, model = state.mean, self.layer.model
        previous = m if self.layer.time_index == "naive" else state._memory
        B = self.J.message(m, state.variance, previous, False)[1] + model.field / model.temperature
        return dataclasses.replace(state, B=B, _memory=m, _observations=self.J)

    def estimate(self, state: TAPState, data: SpikedData) -> TAPState:
        m, variance = self.layer._spins.denoise(state.A, state.B)  # tanh(B), and 1 - m^2
        return dataclasses.replace(state, mean=m, variance=variance)


class TAP(AMPLayer[TAPState]):
    """One step of the equations of Thouless, Anderson and Palmer, with b = 1 / temperature::

        m_next = tanh(b field + b J m - b^2 var(J) N mean(1 - m^2) m_previous)

    This is `LowRankAMP` for binary weights, on a matrix with no spike. It converges above the line
    of de Almeida and Thouless, and `Result.mean` then holds the magnetisations.

    Args:
        model: a `SherringtonKirkpatrick`.
        time_index: "bolthausen", as above; or "naive", which has m for m_previous and may fail.
        damping, backend: as in `GAMP`, but by default there is no damping.

    References:
        Thouless, Anderson and Palmer, Phil. Mag. 35, 593 (1977). For the time index, Bolthausen,
        Commun. Math. Phys. 325, 333 (2014).

    >>> import torchamp as ta
    >>> model = SherringtonKirkpatrick(temperature=1.0, field=0.5)
    >>> ta.solve(TAP(model), model.sample(n=500, seed=0)).status.name
    'CONVERGED'
    """

    model: SherringtonKirkpatrick

    def __init__(
        self,
        model: SherringtonKirkpatrick,
        *,
        time_index: str = "bolthausen",
        damping: Parameter | None = 0.0,
        backend: str = "auto",
    ) -> None:
        if not isinstance(model, SherringtonKirkpatrick):
            raise TypeError(f"Expected a SherringtonKirkpatrick model, got {model!r}.")
        super().__init__(model, damping, "auto", None, 0, backend)
        self.time_index = as_choice("time_index", time_index, ("bolthausen", "naive"))
        self._spins = Rademacher()

    def _couplings(self, data: SpikedData) -> Observations:
        J, beta = as_spiked_data(data).Y, 1 / self.model.temperature
        with full_precision(J):
            seen = Observations(_Couplings(self._spins), data, self.backend)
        # The temperature, and not a noise, sets the strength of the couplings.
        seen.snr, seen.gain = (
            beta**2 * seen.n * seen.power,
            torch.full_like(seen.gain, beta * seen.n**0.5),
        )
        return seen

    def init(self, data: SpikedData) -> TAPState:
        seen = self._couplings(data)
        zeros = seen.snr.new_zeros(data.Y.shape[:-1])
        return TAPState(
            mean=zeros,
            variance=1 + zeros,
            A=zeros[..., :1],
            B=zeros,
            _update=zeros,
            _damping=zeros[..., 0],
            _rho=zeros.new_ones(()),
            _memory=zeros,
            _observations=seen,
            _origin=data._sketch,
        )

    def _step(self, state: TAPState, data: SpikedData) -> Step[TAPState]:
        plain = _PlainTAP(self, state._observations or self._couplings(data))
        return Adapted(Damped(plain, state._damping), self.model._units, self.damping)

    def free_energy(self, magnetisations: Tensor, data: SpikedData) -> Tensor:
        """Compute TAP's free energy. At a solution it is -temperature ln Z / N.

        Args:
            magnetisations: (*batch, N), such as `result.mean`.
            data: the couplings.

        Returns:
            The free energy per spin, (*batch,).
        """
        m, seen, model = magnetisations, self._couplings(data), self.model
        zeros = torch.zeros_like(m)
        with full_precision(m):
            pull = seen.message(m, zeros, zeros, False)[1]
        entropy = (torch.special.entr((1 + m) / 2) + torch.special.entr((1 - m) / 2)).mean(-1)
        reaction = seen.snr * (1 - m.square()).mean(-1).square() / 4
        log_z = (m * (pull / 2 + model.field / model.temperature)).mean(-1) + entropy + reaction
        return -model.temperature * log_z

    def _diagnose(self, state: TAPState, data: SpikedData) -> dict[str, Tensor]:
        seen = state._observations or self._couplings(data)
        return {
            "This lies below the line of de Almeida and Thouless, where the equations do not "
            "describe the Gibbs measure. Raise the temperature or the field.": (
                seen.snr * state.variance.square().mean(-1) > 1
            )
        }

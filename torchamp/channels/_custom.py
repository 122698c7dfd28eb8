"""A channel from a log-likelihood alone."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from torchamp._parameters import as_floats, constant
from torchamp.channels._base import JointChannel
from torchamp.channels._evidence import Evidence
from torchamp.channels._smoothing import IMPOSSIBLE, smooth

_BLOCK_ROWS = 2048
_BINARY = (-1.0, 1.0)


class Custom(JointChannel):
    """The channel P_out(y | z) = exp(log_likelihood(y, z)), integrated numerically in float64.

    Args:
        log_likelihood: acts elementwise on two tensors of one shape. It may return -inf.
        labels: every possible label. For continuous labels give `sampler` instead.
        kinks: the values of z where the likelihood jumps, has a corner, or turns between two
            peaks. If they move with the label, give a function of y that returns them.
        sampler: draws one label for each z, using torch's global generator, which is seeded for
            it and restored afterwards.

    >>> def cauchit(y, z):
    ...     return torch.log(0.5 + torch.atan(y * z) / torch.pi)
    >>> Custom(cauchit).score(torch.tensor(1.0), torch.tensor(0.0), torch.tensor(1.0))[0]
    tensor(0.4174)
    >>> robust = Custom(
    ...     lambda y, z: torch.distributions.Laplace(z, 0.1).log_prob(y),
    ...     sampler=lambda z: torch.distributions.Laplace(z, 0.1).sample(),
    ...     kinks=lambda y: [y],
    ... )
    """

    # dg is a difference of moments divided by V, so rounding takes over below this.
    _smallest_variance = 1e-10

    def __init__(
        self,
        log_likelihood: Callable[[Tensor, Tensor], Tensor],
        labels: Sequence[float] | None = _BINARY,
        *,
        kinks: Sequence[float] | Callable[[Tensor], Sequence[Tensor | float]] = (),
        sampler: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        super().__init__()
        if not callable(log_likelihood):
            raise TypeError(f"log_likelihood must be a function of (y, z), got {log_likelihood!r}.")
        if sampler is not None and labels is _BINARY:
            labels = None
        if labels is None and not callable(sampler):
            raise ValueError("Continuous labels need sampler=, a function that draws y given z.")
        self.log_likelihood = log_likelihood
        self.sampler = sampler
        self.labels = None if labels is None else as_floats("labels", labels)
        self._kinks = kinks if callable(kinks) else as_floats("kinks", kinks)
        self._check_likelihood()

    @property
    def kinks(self) -> tuple[float, ...]:
        if not callable(self._kinks):
            return tuple(sorted(self._kinks))
        # Those that do not move with the label.
        table = self._kinks_for(self._probe_labels())
        return tuple(k for k in table[0].unique().tolist() if (table == k).any(-1).all())

    def sample(self, z: Tensor, generator: torch.Generator | None = None) -> Tensor:
        if self.sampler is None:
            return super().sample(z, generator)
        if generator is None:
            return self.sampler(z).to(z.dtype)
        seed = int(torch.randint(2**62, (), generator=generator, device=generator.device))
        with torch.random.fork_rng(devices=[z.device] if z.is_cuda else []):
            torch.default_generator.manual_seed(seed)
            if z.is_cuda:
                torch.cuda.default_generators[z.device.index].manual_seed(seed)
            return self.sampler(z.double()).to(z.dtype)

    def _kinks_for(self, y: Tensor) -> Tensor:
        """Sorted kinks, of shape (len(y), kinks)."""
        kinks = self._kinks(y) if callable(self._kinks) else self._kinks
        columns = [
            constant(k, y).expand_as(y) for k in ([kinks] if torch.is_tensor(kinks) else kinks)
        ]
        return torch.stack(columns, -1).sort(-1).values if columns else y.new_empty(len(y), 0)

    def _log_likelihood(self, y: Tensor, z: Tensor) -> Tensor:
        return self.log_likelihood(*torch.broadcast_tensors(y, z)).to(z.dtype)

    def _evidence(self, y: Tensor, omega: Tensor, V: Tensor) -> Evidence:
        y, omega, V = torch.broadcast_tensors(y, omega, V)
        blocks = zip(*(t.double().flatten().split(_BLOCK_ROWS) for t in (y, omega, V)), strict=True)
        parts = [
            smooth(self._log_likelihood, y, omega, V, self._kinks_for(y.detach()))
            for y, omega, V in blocks
        ]
        columns = zip(*parts, strict=True)
        return Evidence(*(torch.cat(c).view(omega.shape).to(omega.dtype) for c in columns))

    def _check_labels(self, y: Tensor) -> None:
        super()._check_labels(y)
        if self.labels is None:
            log_z = self.log_partition(y, constant(0.0, y), constant(1.0, y))
            self._refuse(y, log_z <= IMPOSSIBLE / 2, "Its likelihood is zero for every z")

    @torch.no_grad()
    def _check_likelihood(self) -> None:
        # Irregular points, so that none falls on a kink.
        z = torch.linspace(-3.0123, 2.9876, 24, dtype=torch.float64)
        if self.labels is None:
            y = self.sample(z, torch.Generator().manual_seed(0))
            if y.shape != z.shape:
                raise ValueError(f"sampler must return one label for each z, got {y.shape}.")
        elif len(self.labels) < 2 or len(set(self.labels)) < len(self.labels):
            raise ValueError(f"labels must be two or more different numbers, got {self.labels}.")
        else:
            y, z = torch.broadcast_tensors(constant(self.labels, z), z[:, None])

        values = self.log_likelihood(y, z)
        if not isinstance(values, Tensor) or values.shape != z.shape:
            raise ValueError(
                "log_likelihood must return a tensor with one value for each pair (y, z). "
                "Write it with elementwise torch functions."
            )
        invalid = ~(values < torch.inf) if self.labels else ~values.isfinite()
        if invalid.any():
            raise ValueError(
                f"log_likelihood returned {values[invalid][0]} at y = {y[invalid][0]:g}, "
                f"z = {z[invalid][0]:g}. It must return ln P(y | z) for every possible label."
            )
        if self.labels is not None:
            total = values.exp().sum(-1)
            worst = (total - 1).abs().argmax()
            if abs(total[worst] - 1) > 1e-5:
                raise ValueError(
                    f"The probabilities of the labels {self.labels} sum to {total[worst]:.6g} at "
                    f"z = {z[worst, 0]:g}, not to 1. List every label and normalise "
                    "log_likelihood; for continuous labels, give sampler= instead."
                )

    def extra_repr(self) -> str:
        return getattr(self.log_likelihood, "__name__", "")

"""The law of a dictionary, its codes and what is seen of their product."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchamp._bilinear.counting import least_samples_per_atom
from torchamp._bilinear.data import DictionaryData
from torchamp._core.arguments import as_count, as_number, as_shape, describe
from torchamp._core.devices import as_device, require_room
from torchamp._core.precision import full_precision
from torchamp._core.random import Stream, as_seed, generator, uniform_like
from torchamp._core.tensors import as_inputs, as_precision
from torchamp._engine.model import PROBES, Model, estimate_of
from torchamp.channels import Channel
from torchamp.priors import Gaussian, Prior

# An atom is found if the squared sine of its angle to the estimate is below this: 5.7 degrees.
FOUND = 0.01


class Dictionary(Model):
    """Y = channel(D X / sqrt(N)), where both the N atoms D and their codes X are unknown.

    There are M = aspect N sensors and P = alpha N samples. A teacher or an estimate is D stacked on
    X^T, of shape (*batch, M + P, N), and `split` parts it. It is scored up to the order, sign and
    scale of the atoms.

    Args:
        prior: of a code. With a Gaussian one, only the product D X can be found.
        channel: of an entry of Y.
        aspect: sensors for each atom. Below 1, there are more sources than sensors.
        observed: the chance that an entry of Y is seen. Below 1, this is matrix completion.
        atom_prior: of an entry of D; by default the standard normal.

    References:
        Krzakala, Mézard and Zdeborová, Phase diagram and approximate message passing for blind
        calibration and dictionary learning, arXiv:1301.5898.

    >>> import torchamp as ta
    >>> model = Dictionary(ta.priors.GaussBernoulli(0.25), ta.channels.Linear(1e-4), aspect=0.5)
    >>> teacher, data = model.sample(n=8, alpha=10.0, seed=0)
    >>> [tuple(part.shape) for part in (data.Y, *model.split(teacher, data))], model.counting_bound
    ([(4, 80), (4, 8), (8, 80)], 2.0)
    """

    control_label = r"samples for each atom, $\alpha = P / N$"

    def __init__(
        self,
        prior: Prior,
        channel: Channel,
        aspect: float = 1.0,
        *,
        observed: float = 1.0,
        atom_prior: Prior | None = None,
    ) -> None:
        super().__init__()
        atom_prior = Gaussian() if atom_prior is None else atom_prior
        for law in prior, atom_prior:
            if not isinstance(law, Prior):
                raise TypeError(
                    f"Expected a prior such as priors.GaussBernoulli(0.1), got {law!r}."
                )
            if law.complex_valued or law.is_penalty or law._whole_size(1) > 1:
                raise TypeError(f"A dictionary needs the law of one real number, not {law}.")
        if not isinstance(channel, Channel):
            raise TypeError(f"Expected a channel such as channels.Linear(1e-3), got {channel!r}.")
        if channel.k > 1 or channel._needs_complex:
            raise TypeError(f"A dictionary needs a channel of one real number, not {channel}.")
        self.prior, self.channel, self.atom_prior = prior, channel, atom_prior
        self.aspect = as_number("aspect", aspect, "(0, inf)", "It is sensors / atoms.")
        self.observed = as_number("observed", observed, "(0, 1]")

    @property
    def has_classes(self) -> bool:
        """Its `misclassification` is the share of the atoms that were not found."""
        return not self._hides_rotations()

    @property
    def counting_bound(self) -> float:
        """The alpha below which Y has fewer entries than D and X have unknown real numbers.

        For large N, exact recovery is impossible there, even without noise. The bound is
        aspect / (observed aspect - density), or infinite. Discrete values count for nothing.
        """
        codes, atoms = (_continuous_share(law) for law in (self.prior, self.atom_prior))
        bound = least_samples_per_atom(self.aspect, codes, self.observed)
        return bound if math.isinf(bound) else atoms * bound

    def data_shape(self, n: int, alpha: float) -> tuple[int, int]:
        """Find the shape of Y, for n atoms and `alpha` samples for each.

        Returns:
            M = aspect n and P = alpha n, rounded.
        """
        n, alpha = as_count("n", n), as_number("alpha", alpha, "(0, inf)")
        sensors, samples = round(self.aspect * n), round(alpha * n)
        if min(sensors, samples) < 1:
            raise ValueError(f"That gives {sensors} sensors and {samples} samples; raise n.")
        return sensors, samples

    def sample(
        self,
        n: int,
        alpha: float,
        seed: int | None = None,
        *,
        batch: int | Sequence[int] = (),
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> tuple[Tensor, DictionaryData]:
        """Draw a dictionary, its codes and their data.

        Args:
            n: the number of atoms.
            alpha: samples for each atom.
            seed: it gives the same D at every alpha.
            batch: the shape of a batch of independent instances.
            device, dtype: of the tensors.

        Returns:
            The teacher, (*batch, M + P, N), and the data.
        """
        (sensors, samples), seed = self.data_shape(n, alpha), as_seed(seed)
        shape, device = as_shape("batch", batch), as_device(device)
        dtype = as_precision(dtype or torch.get_default_dtype())
        require_room((*shape, sensors + n, samples + n), dtype, device, "fewer instances", "Y")
        with torch.no_grad():
            members = [self._drawn(n, sensors, samples, seed, i) for i in range(math.prod(shape))]
        teacher, Y, mask = (
            torch.stack(parts).view(*shape, *parts[0].shape) for parts in zip(*members, strict=True)
        )
        data = DictionaryData(Y.to(device, dtype), n, mask if self.observed < 1 else None)
        return teacher.to(device, dtype), data

    def _drawn(
        self, n: int, sensors: int, samples: int, seed: int, member: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        D = self.atom_prior._drawn((sensors, n), generator(seed, Stream.MATRIX, member))
        codes = self.prior._drawn((samples, n), generator(seed, Stream.TEACHER, member))
        source = generator(seed, Stream.LABELS, member)
        Y = self.channel.sample(D @ codes.T / math.sqrt(n), source)
        return torch.cat([D, codes]), Y, uniform_like(Y, source) < self.observed

    def split(self, stacked: Any, data: DictionaryData | None = None) -> tuple[Tensor, Tensor]:
        """Part a teacher or an estimate into its two factors.

        Args:
            stacked: D stacked on X^T, or a `Result` that holds it.
            data: they tell M. Without them, M is aspect N.

        Returns:
            D, (*batch, M, N), and X, (*batch, N, P).
        """
        stacked = estimate_of(stacked)
        if stacked.dim() < 2:
            raise ValueError(f"Expected D stacked on X^T, got shape {tuple(stacked.shape)}.")
        sensors = round(self.aspect * stacked.shape[-1]) if data is None else data.Y.shape[-2]
        if stacked.shape[-2] <= sensors:
            raise ValueError(
                f"Expected D stacked on X^T, with more than {sensors} rows; got shape "
                f"{tuple(stacked.shape)}. To score the atoms alone, use model.atom_errors."
            )
        return stacked[..., :sensors, :], stacked[..., sensors:, :].mT

    def product(self, stacked: Any, data: DictionaryData | None = None) -> Tensor:
        """Compute D X / sqrt(N), which is Y before the channel, with missing entries filled in.

        Args:
            stacked, data: as in `split`.

        Returns:
            The product, (*batch, M, P).
        """
        D, X = self.split(stacked, data)
        with full_precision(D):
            return D @ X / math.sqrt(D.shape[-1])

    @staticmethod
    @torch.no_grad()
    def atom_errors(estimate: Any, atoms: Any) -> Tensor:
        """Compare two dictionaries, under the matching of their atoms with the least total error.

        Args:
            estimate, atoms: the estimated D and the true one, each (*batch, M, N).

        Returns:
            For each true atom, the squared sine of its angle to its match, (*batch, N).
        """
        estimate, atoms = as_inputs("estimate", estimate), as_inputs("atoms", atoms)
        if estimate.dim() < 2 or estimate.shape[-2:] != atoms.shape[-2:]:
            raise ValueError(
                f"Both need a column for each atom, and one shape; got {tuple(estimate.shape)} and "
                f"{tuple(atoms.shape)}."
            )
        guess, truth = torch.broadcast_tensors(_unit(estimate.double()), _unit(atoms.double()))
        guess = guess.take_along_dim(_best_order(guess, truth), -1)
        # Not 1 - cos^2, which rounds a small error away.
        across = truth - guess * (guess * truth).sum(-2, keepdim=True)
        return across.square().sum(-2).to(estimate)

    def align(self, estimate: Tensor, teacher: Tensor) -> Tensor:
        """Give each atom the place, sign and length of its match. Its codes make up for that.

        Args:
            estimate, teacher: each is D stacked on X^T.

        Returns:
            An estimate with the same product.
        """
        estimate, teacher = torch.broadcast_tensors(estimate, teacher.to(estimate))
        truth = self.split(teacher)[0]
        order = _best_order(_unit(self.split(estimate)[0]), _unit(truth))
        D, X = self.split(estimate.take_along_dim(order, -1))
        own, true = (torch.linalg.vector_norm(part, dim=-2, keepdim=True) for part in (D, truth))
        has_scale = (own > 0) & (true > 0)
        scales = true.where(has_scale, 1) / own.where(has_scale, 1)
        scales = torch.where((D * truth).sum(-2, keepdim=True) < 0, -scales, scales)
        return torch.cat([D * scales, X.mT / scales], -2)

    def _weight_errors(self, estimate: Any, teacher: Tensor) -> dict[str, Any]:
        aligned = self._checked_align(estimate_of(estimate), teacher)
        return {
            "mse": (aligned - teacher).square().mean((-2, -1)),
            "overlap": (aligned * teacher).mean((-2, -1)),
        }

    def errors(
        self, learner: Any, teacher: Tensor, test_samples: int, seed: int
    ) -> dict[str, Tensor | None]:
        """Score a learner for `metrics.evaluate`. It needs no `test_samples`, and no `seed`.

        Returns:
            `mse` and `overlap` after `align`; `label_mse` of an entry of `product`, seen or not;
            and as `misclassification` the share of the atoms that are over 5.7 degrees off.
        """
        estimate = estimate_of(learner)
        teacher = teacher.to(estimate)
        found = self._weight_errors(estimate, teacher)
        found["label_mse"] = (
            (self.product(estimate) - self.product(teacher)).square().mean((-2, -1))
        )
        if self.has_classes:
            errors = self.atom_errors(self.split(estimate)[0], self.split(teacher)[0])
            found["misclassification"] = (errors > FOUND).to(estimate).mean(-1)
        return found

    @torch.no_grad()
    def fingerprint(self) -> list[float]:
        """Tell apart models that print alike.

        Returns:
            The priors' and the channel's values at fixed points. Folders of runs store them.
        """
        x, channel = torch.tensor(PROBES, dtype=torch.float64, device="cpu")[:, None], self.channel
        parts = (
            *self.prior.denoise(x, x.flip(0)),
            *self.atom_prior.denoise(x, x.flip(0)),
            *channel.score(channel._probe_labels(), channel._probe_fields(4)[:, None], x),
        )
        return torch.cat([part.flatten() for part in parts]).nan_to_num().tolist()

    def extra_repr(self) -> str:
        return describe(self)

    def _unknowns(self, n: int, sensors: int, samples: int) -> float:
        """The real numbers that Y must fix, less those that a symmetry leaves free."""
        codes, atoms = (_continuous_share(law) for law in (self.prior, self.atom_prior))
        free = min(n, sensors, samples) ** 2 if self._hides_rotations() else n
        return n * (atoms * sensors + codes * samples) - free

    def _hides_rotations(self) -> bool:
        """Whether D R and R^T X are as likely as D and X, so that there are no atoms to find."""
        return is_normal(self.prior) and is_normal(self.atom_prior)


def is_normal(prior: Prior) -> bool:
    return isinstance(prior, Gaussian) or getattr(prior, "density", None) == 1


def _continuous_share(prior: Prior) -> float:
    """The chance that a draw comes from the prior's density, and not from a point mass."""
    try:
        probs, _, variances = prior.gaussian_components()
    except NotImplementedError:
        _, counts = prior._drawn((100_000,), generator(0, Stream.PROBE)).unique(return_counts=True)
        return float((counts == 1).sum() / counts.sum())
    return probs[variances > 0].sum().item()


def _unit(atoms: Tensor) -> Tensor:
    return torch.nn.functional.normalize(atoms.detach(), dim=-2, eps=torch.finfo(atoms.dtype).tiny)


def _best_order(guess: Tensor, truth: Tensor) -> Tensor:
    """For each true unit atom, the index of its match, (*batch, 1, N): the least total error."""
    from scipy.optimize import linear_sum_assignment

    closeness = (truth.double().mT @ guess.double()).square().nan_to_num().cpu().numpy()
    members = closeness.reshape(-1, *closeness.shape[-2:])
    orders = np.stack([linear_sum_assignment(one, maximize=True)[1] for one in members])
    return torch.from_numpy(orders).view(*truth.shape[:-2], 1, -1).to(truth.device)

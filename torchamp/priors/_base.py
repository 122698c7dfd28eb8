"""What AMP and theory ask of a prior."""

import abc
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from torchamp._core.arguments import FLOAT64, describe
from torchamp._core.normal import log_density
from torchamp._core.random import Stream, generator
from torchamp._core.ranges import Bounds
from torchamp.priors._coupled import MOST_ASSIGNMENTS, coupled_posterior


class Prior(nn.Module, abc.ABC):
    """The law P_X of one weight.

    AMP needs only `denoise`. Drawing a teacher needs `sample`, and theory needs `log_partition`
    too. Every other member has a default that follows from those three. Run
    `torchamp.checks.check_prior` on a prior of your own.

    Attributes:
        parameter_ranges: the attributes that `EM` and `Unrolled` may learn, each with its range:
            (low, high), or "simplex" for probabilities. While they learn it, it is a tensor.
        complex_valued: whether the weights are complex.
        is_penalty: whether `denoise` gives a minimiser and its slope, rather than moments.
        largest_precision: the largest A, in units of 1 / variance, at which `log_noisy_density` is
            still accurate.
    """

    parameter_ranges: Mapping[str, Bounds] = {}
    complex_valued = False
    is_penalty = False
    largest_precision = 1e8
    _em_closed_forms: tuple[str, ...] = ()  # the parameters that `_em_terms` serves

    @abc.abstractmethod
    def denoise(self, A: Tensor, B: Tensor) -> tuple[Tensor, Tensor]:
        """The prior's half of a step of AMP: the posterior P_X(x) exp(B x - A x^2 / 2) / Z.

        Args:
            A, B: a precision A >= 0 and a field B, as from seeing B / A = x + N(0, 1 / A).

        Returns:
            The mean and the variance of x, in the shape to which A and B broadcast.

        References:
            Rangan, Generalized approximate message passing, ISIT 2011.
        """

    def log_partition(self, A: Tensor, B: Tensor) -> Tensor:
        """The normalisation of the posterior, Z = E_x exp(B x - A x^2 / 2).

        Args:
            A, B: as in `denoise`.

        Returns:
            ln Z, for each weight.
        """
        raise NotImplementedError(f"Define {type(self).__name__}.log_partition(A, B) for theory.")

    def sample(self, shape: Sequence[int], generator: torch.Generator | None = None) -> Tensor:
        """Draw weights x ~ P_X.

        Args:
            shape: of the result.
            generator: on the CPU. By default, torch's global one.

        Returns:
            The weights, in double precision on the CPU.
        """
        raise NotImplementedError(
            f"Define {type(self).__name__}.sample(shape, generator) to draw teachers."
        )

    def _drawn(self, shape: Sequence[int], source: torch.Generator) -> Tensor:
        """A user's `sample` names no device, and the default may be another than the CPU."""
        with torch.device("cpu"):
            return self.sample(shape, source)

    def mean_and_variance(self, like: Tensor = FLOAT64) -> tuple[Tensor, Tensor]:
        """The prior's own moments, which are those of `denoise` at A = B = 0.

        Args:
            like: a tensor with the precision and the device that the result should have.

        Returns:
            E x and E |x - E x|^2.
        """
        zero = like.real.new_zeros(())
        return self.denoise(zero, zero)

    def second_moment(self, like: Tensor = FLOAT64) -> Tensor:
        """The power of a weight, which is also the variance of a field z on white inputs.

        Args:
            like: a tensor with the precision and the device that the result should have.

        Returns:
            rho = E |x|^2.
        """
        mean, variance = self.mean_and_variance(like)
        return mean.real.square() + variance

    @torch.no_grad()
    def has_zero_mean(self) -> bool:
        """Test for E x = 0, up to rounding.

        Returns:
            Whether it holds, in which case AMP may be stuck at the estimate 0.
        """
        mean, variance = self.mean_and_variance()
        return bool(mean.square() <= 1e-24 * variance)

    @torch.no_grad()
    def is_sign_symmetric(self) -> bool:
        """Test `denoise` at a few fields, for P_X(x) = P_X(-x).

        Returns:
            Whether x and -x are equally likely.
        """
        _, variance = self.mean_and_variance()
        B = torch.linspace(0, 4, 9, dtype=torch.float64, device="cpu") / variance.sqrt()
        imbalance = self.denoise(1 / variance, B)[0] + self.denoise(1 / variance, -B)[0]
        return bool(imbalance.abs().max() <= 1e-9 * variance.sqrt())

    def has_two_values(self) -> bool:
        """Tell a binary prior from the rest.

        Returns:
            Whether x takes just two values. If so, the prior has them in `values`, with `probs`.
        """
        return False

    def log_noisy_density(self, A: Tensor, B: Tensor) -> Tensor:
        """The law of r = x + N(0, 1 / A), over which the theory averages.

        Args:
            A, B: as in `denoise`, with A > 0.

        Returns:
            The log density of r at B / A.
        """
        return self.log_partition(A, B) + log_density(B / A, 1 / A)

    def quadrature_landmarks(self) -> list[tuple[float, float]]:
        """The features of P_X that a quadrature must resolve, found by default by sampling.

        Returns:
            The centre and the variance of each. An atom has the variance 0.
        """
        mean, variance = self.mean_and_variance()
        draws = self._drawn((20_000,), generator(0, Stream.PROBE))
        values, counts = draws.unique(return_counts=True)
        atoms = [(atom, 0.0) for atom in values[counts > 1].tolist()]
        return atoms if (counts > 1).all() else [(float(mean), float(variance)), *atoms]

    def gaussian_components(self, like: Tensor = FLOAT64) -> tuple[Tensor, Tensor, Tensor]:
        """The prior as sum_c probs[c] N(means[c], variances[c]), which several hidden units need.

        Args:
            like: a tensor with the precision and the device that the result should have.

        Returns:
            probs, means and variances, each with an entry for each component.
        """
        raise NotImplementedError

    def denoise_coupled(self, A: Tensor, B: Tensor) -> tuple[Tensor, ...]:
        """`denoise` for the K weights of one input, under prod_l P_X(x_l) exp(B . x - x . A x / 2).

        Args:
            A: of shape (*batch, K, K).
            B: of shape (*batch, N, K).

        Returns:
            ln Z, (*batch, N); the mean, shaped like B; and the covariance, (*batch, N, K, K).

        References:
            Aubin, Maillard, Barbier, Krzakala, Macris and Zdeborová, arXiv:1806.05451.
        """
        components = self.gaussian_components(B.new_zeros((), dtype=torch.float64))
        return coupled_posterior(components, A, B)

    def extra_repr(self) -> str:
        """What `repr` shows between its brackets.

        Returns:
            A description, such as the arguments that differ from their defaults.
        """
        return describe(self)

    def _whole_size(self, n: int) -> int:
        """The least number of weights, from n up, that this prior can describe."""
        return n

    def _check_size(self, n: int) -> None:
        if self._whole_size(n) != n:
            raise ValueError(f"{self} cannot describe {n} weights; take {self._whole_size(n)}.")

    def _check_units(self, k: int) -> None:
        """Raise unless `denoise_coupled` can serve k hidden units."""
        try:
            count = len(self.gaussian_components()[0])
        except NotImplementedError:
            raise ValueError(
                f"{self} has no posterior for {k} coupled units. Use a Gaussian, discrete or "
                "Gaussian-mixture prior, which can approximate any other."
            ) from None
        if count**k > MOST_ASSIGNMENTS:
            most = max(units for units in range(k) if count**units <= MOST_ASSIGNMENTS)
            raise ValueError(
                f"{self} supports k up to {max(most, 1)}, got {k}: the posterior sums over "
                f"{count}^k terms. Gaussian weights allow any k."
            )

    def _em_terms(self, name: str, A: Tensor, B: Tensor) -> tuple[Tensor, Tensor]:
        """Terms whose two sums have the parameter's next value under EM as their ratio."""
        raise NotImplementedError

"""A signal that a random network generates, measured as in a generalised linear model."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torchamp._core.arguments import FLOAT64, as_count, as_shape
from torchamp._core.devices import as_device, require_room
from torchamp._core.random import Stream, as_seed, derived_seed
from torchamp._core.tensors import as_precision
from torchamp._engine.model import Model
from torchamp._engine.result import Result
from torchamp._glm.model import GLM
from torchamp._glm.sampling import draw_matrix, matrix_shape
from torchamp._multilayer.data import MultiLayerData
from torchamp._multilayer.hidden import Hidden, as_scalar_channel
from torchamp.channels import Channel
from torchamp.operators._base import Operator
from torchamp.operators._compact import integer_type
from torchamp.operators._lazy import LazyGaussian
from torchamp.priors import Gaussian, Prior


class MultiLayer(Model):
    """z ~ prior, then x ~ hidden_channel(W z) for each hidden layer in turn, and y ~ channel(F x).

    Each matrix has entries N(0, 1 / its inputs), and is known. The signal x is the last hidden
    layer, which is neither centred nor rescaled; `n`, `alpha` and `mse` refer to it.

    Args:
        hidden: a pair (hidden_channel, growth) for each layer, from the first to the last, where
            growth = outputs / inputs. A function such as `torch.tanh` may stand for a channel.

    References:
        Manoel, Krzakala, Mézard and Zdeborová, arXiv:1701.06981 (2017).

    >>> from torchamp import channels, priors
    >>> model = MultiLayer(priors.Gaussian(), [(channels.ReLU(), 4)], channels.Abs())
    >>> teacher, data = model.sample(n=100, alpha=0.5, seed=0)
    >>> teacher.shape, data.weights[0].shape, data.F.shape
    (torch.Size([100]), torch.Size([100, 25]), torch.Size([50, 100]))
    """

    hidden: Sequence[Hidden]

    def __init__(self, prior: Prior, hidden: Sequence[tuple[Any, float]], channel: Channel) -> None:
        super().__init__()
        is_list = isinstance(hidden, list | tuple)
        has_pairs = is_list and all(isinstance(h, list | tuple) and len(h) == 2 for h in hidden)
        if not (isinstance(prior, Prior) and has_pairs and isinstance(channel, Channel)):
            raise TypeError(
                "MultiLayer takes a prior, a list of pairs (channel, growth), and a channel, as in "
                "MultiLayer(priors.Gaussian(), [(channels.ReLU(), 4)], channels.Abs()); got "
                f"{prior!r}, {hidden!r} and {channel!r}."
            )
        if prior.complex_valued or prior.is_penalty:
            raise TypeError(f"MultiLayer needs the law of a real number, and {prior} is not one.")
        self.prior = prior
        self.hidden = nn.ModuleList(Hidden(*pair) for pair in hidden)  # type: ignore[assignment]
        self.channel = as_scalar_channel(channel)
        for layer, (mean, variance) in zip(self.hidden, self.moments()[1:], strict=True):
            if not variance > 1e-24 * mean.square():
                raise ValueError(
                    f"The hidden layer {layer.channel} is constant on the fields that it gets. "
                    "Change it, or the scale of the layer below."
                )

    @property
    def has_classes(self) -> bool:
        return self.channel.labels is not None

    def moments(self, like: Tensor = FLOAT64) -> list[tuple[Tensor, Tensor]]:
        """Pass the prior's moments through the layers, in the dtype and on the device of `like`.

        Returns:
            The mean and variance of each layer, from the latent one to the signal.
        """
        found = [self.prior.mean_and_variance(like)]
        for layer in self.hidden:
            mean, variance = found[-1]
            found.append(layer.mean_and_variance(mean.square() + variance))
        return found

    def sizes(self, n: int) -> tuple[int, ...]:
        """Work out the widths for a signal of n entries.

        Returns:
            That of each layer, from the latent one to the signal.
        """
        growths = [layer.growth for layer in self.hidden]
        exact = [as_count("n", n) / math.prod(growths[index:]) for index in range(len(growths) + 1)]
        if round(min(exact)) == 0:
            raise ValueError(
                f"n = {n} leaves a layer with no units; take at least {math.ceil(n / min(exact))}."
            )
        return self.prior._whole_size(round(exact[0])), *map(round, exact[1:])

    def sample(
        self, n: int, alpha: float, seed: int | None = None, **options: Any
    ) -> tuple[Tensor, MultiLayerData]:
        """Draw a signal and round(alpha n) samples, with the options of `sample_layers`.

        Returns:
            The signal, (*batch, n), and its data.
        """
        layers, data = self.sample_layers(n, alpha, seed, **options)
        return layers[-1], data

    def sample_layers(
        self,
        n: int,
        alpha: float,
        seed: int | None = None,
        *,
        batch: int | Sequence[int] = (),
        shared_matrix: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        bits: int | None = None,
        lazy: bool = False,
    ) -> tuple[list[Tensor], MultiLayerData]:
        """Draw the same instance as `sample` does, and keep every layer.

        The options are those of `GLM.sample`, and apply to every matrix. A larger alpha only adds
        samples, and with no hidden layer a seed gives the instance that it gives a `GLM`.

        Returns:
            The layers, from the latent one to the signal, and the data.
        """
        if lazy and bits is not None:
            raise ValueError("A lazy matrix is not stored, so leave out bits.")
        shape, seed, device = as_shape("batch", batch), as_seed(seed), as_device(device)
        dtype = as_precision(dtype or torch.get_default_dtype())
        sizes = (*self.sizes(n), matrix_shape(n, alpha)[0])
        if not self.hidden:
            self.prior._check_size(n)
        if not lazy:
            entries = sum(map(math.prod, itertools.pairwise(sizes)))
            stack = (*(() if shared_matrix else shape), math.ceil(entries / n), n)
            storage = dtype if bits is None else integer_type(bits)
            require_room(stack, storage, device, "lazy=True, bits=8", "The stack of all matrices")
        channels = [*(layer.channel for layer in self.hidden), self.channel]
        seeds = [*(derived_seed(seed, Stream.TEACHER, 0, i) for i in range(len(self.hidden))), seed]

        values = [GLM(self.prior, self.channel)._teachers(sizes[0], seed, shape).to(device, dtype)]
        matrices: list[Tensor | Operator] = []
        for index, (channel, own) in enumerate(zip(channels, seeds, strict=True)):
            size = (*(() if shared_matrix else shape), sizes[index + 1], sizes[index])
            if lazy:
                matrices.append(LazyGaussian(size, 1 / size[-1], own, dtype, device))
            else:
                matrices.append(draw_matrix(size, own, dtype, device, bits))
            values.append(GLM(self.prior, channel)._labelled(matrices[-1], values[-1], own).y)
        return values[:-1], MultiLayerData(matrices[-1], values[-1], matrices[:-1])

    def layer_mse(self, result: Any, layers: Sequence[Tensor]) -> Tensor:
        """Score each layer, up to a sign that the model hides.

        Args:
            result: that of `MultiLayerAMP`, or a list of estimates.
            layers: the true ones, from `sample_layers`.

        Returns:
            The squared error per entry, (*batch, layers).
        """
        state = getattr(result, "state", result)
        estimates = getattr(state, "means", None) or [getattr(state, "mean", None)]
        estimates = list(result) if isinstance(result, list | tuple) else estimates
        shapes = [[tuple(getattr(t, "shape", ())) for t in ts] for ts in (estimates, layers)]
        if len(layers) != len(self.hidden) + 1 or shapes[0] != shapes[1]:
            raise ValueError(
                f"This model has {len(self.hidden) + 1} layers. The estimates have the shapes "
                f"{shapes[0]}, and the true layers {shapes[1]}; take those from sample_layers."
            )
        if count := self._layers_of_hidden_sign():
            agreement = (estimates[count - 1] * layers[count - 1]).sum(-1, keepdim=True)
            estimates[:count] = [torch.where(agreement < 0, -a, a) for a in estimates[:count]]
        errors = [(a - x).square().mean(-1) for a, x in zip(estimates, layers, strict=True)]
        return torch.stack(errors, -1)

    def errors(
        self, learner: Any, teacher: Tensor, test_samples: int, seed: int
    ) -> dict[str, Tensor | None]:
        if isinstance(learner, Result) and isinstance(learner.model, MultiLayer):
            learner = dataclasses.replace(learner, model=learner.model._readout())
        return self._readout().errors(learner, teacher, test_samples, seed)

    def predict(self, mean: Tensor, variance: Tensor | None, inputs: Any) -> Tensor:
        return self._readout().predict(mean, variance, inputs)

    def label_probabilities(self, mean: Tensor, variance: Tensor | None, inputs: Any) -> Tensor:
        return self._readout().label_probabilities(mean, variance, inputs)

    @torch.no_grad()
    def fingerprint(self) -> list[float]:
        own = [number for h in self.hidden for number in (h.growth, *h._probed(1, 1).tolist())]
        return GLM(self.prior, self.channel).fingerprint() + own

    @torch.no_grad()
    def _readout(self) -> GLM:
        """The last matrix and the channel, which need only the size of x and its symmetry."""
        mean, variance = self.moments()[-1]
        prior = Gaussian(variance=float(mean.square() + variance))
        return _Readout(prior, self.channel, self._hides_sign())

    def _hides_sign(self) -> bool:
        return self._layers_of_hidden_sign() == len(self.hidden) + 1

    def _layers_of_hidden_sign(self) -> int:
        """The first layers may change sign together, if odd channels lead up to an even one."""
        if not self.prior.is_sign_symmetric():
            return 0
        for index, layer in enumerate(self.hidden):
            if not layer.is_odd():
                return (index + 1) * layer.is_even()
        return (len(self.hidden) + 1) * self.channel.is_sign_symmetric()

    @torch.no_grad()
    def _is_blind_at_zero(self) -> bool:
        """Whether some layer of mean zero feeds an even channel, so that AMP needs a push."""
        even = [*(layer.is_even() for layer in self.hidden), self.channel.is_sign_symmetric()]
        pairs = zip(even, self.moments(), strict=True)
        return any(is_even and m.square() < 1e-6 * v for is_even, (m, v) in pairs)


class _Readout(GLM):
    def __init__(self, prior: Prior, channel: Channel, hides_sign: bool) -> None:
        super().__init__(prior, channel)
        self._is_sign_hidden = hides_sign

    def _hides_sign(self) -> bool:
        return self._is_sign_hidden

"""A network of the teacher's kind, to be trained by gradient descent."""

import copy
import functools
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torchamp import priors
from torchamp._core.arguments import as_choice, as_count, as_number, as_shape, constant
from torchamp._core.random import Stream, generator
from torchamp._core.units import per_member, units_for
from torchamp._engine.result import Training
from torchamp._glm import soft_labels
from torchamp._glm.architectures import Architecture, architecture
from torchamp._glm.data import GLMData, as_data, as_new_inputs
from torchamp._glm.errors import Network, plain_network
from torchamp._glm.model import GLM, as_model
from torchamp._learners.losses import CLASS_LOSSES, LOSSES, MARGIN_LOSSES, as_loss
from torchamp._learners.sgd import per_student, train_student
from torchamp.channels._classes import Race
from torchamp.inputs import Covariates
from torchamp.operators._base import Operator
from torchamp.operators._products import Products

_GAIN = 8.0
# Real weights sharpen a hidden tanh by growing. Discrete ones cannot.
_SHARPNESS = 3.0
Loss = Callable[[Tensor, Tensor], Tensor]


class Student(nn.Module):
    """The teacher's network without its noise, and with weights of its own.

    `student(F)` gives the labels of that network, (*batch, M). Where those have no gradient, it is
    trained through a surrogate: tanh in place of hidden sign units, the field in place of the last
    sign, and real numbers in place of discrete weights. Any other channel, such as a `Custom` one,
    is trained on its likelihood, and gives its likeliest label, or the mean of a continuous one.

    Args:
        model: the teacher's, which gives the architecture and the size of the weights.
        n: the dimension of the inputs.
        k: hidden units, by default as many as the teacher has.
        batch: the shape of a batch of students. The data's own batch must be its last axes.
        gain: the logistic and hinge losses are taken as loss(gain * margin) / gain. By default it
            is 1 for one layer of real weights, whose norm does that job, and otherwise 8. An array
            gives each student of the batch its own.
        relaxation: how discrete weights train: as a "tanh" that spans their range, or as they are,
            with a "clip" to that range after each update.
        seed: for the starting weights, which are small and random.

    Attributes:
        weight: the trainable parameter, (*batch, n), or (*batch, n, k) for k > 1.
        start_scale: the size of the starting weights, relative to the teacher's.

    >>> import torchamp as ta
    >>> model = ta.GLM(ta.priors.Gaussian(), ta.channels.Sign())
    >>> _, data = model.sample(n=50, alpha=4.0, seed=0)
    >>> student = Student(model, n=50)
    >>> training = student.fit(data, lr=1.0, epochs=50)
    >>> bool((student(data.F) == data.y).float().mean() > 0.95)
    True
    """

    model: GLM
    start_scale = 0.3
    relaxation = "tanh"

    def __init__(
        self,
        model: GLM,
        n: int,
        *,
        k: int | None = None,
        batch: int | Sequence[int] = (),
        gain: Any = None,
        relaxation: str = "tanh",
        seed: int = 0,
    ) -> None:
        super().__init__()
        # Not a submodule: an optimiser must not reach the teacher's own parameters.
        vars(self)["model"] = as_model(model)
        self.n, self.batch = as_count("n", n), as_shape("batch", batch)
        self.k = model.channel.k if k is None else as_count("k", k)
        prior = model.prior
        if model.has_complex_fields:
            raise NotImplementedError("Students are real, and this model is complex; use AMP.")
        if model.inputs is not None:
            model.inputs._check_size(self.n)
        is_its_own = not isinstance(model.inputs, Covariates)
        self._levels = (
            tuple(sorted(set(prior.values)))
            if isinstance(prior, priors.Discrete) and is_its_own
            else ()
        )
        self._units = units_for(self.k)
        has_one_layer = self.k == 1 or isinstance(model.channel, Race)
        is_linear = self._network.is_scale_free and has_one_layer and not self._levels
        default_gain = 1.0 if is_linear else _GAIN
        self.relaxation = as_choice("relaxation", relaxation, ("tanh", "clip"))
        self.gain: Any = default_gain
        if isinstance(gain, numbers.Real):
            self.gain = as_number("gain", gain, "(0, inf)")
        elif gain is not None:
            del self.gain  # a buffer follows the weights to their device
            gains = per_student("gain", gain, "(0, inf)", self.batch).to(torch.get_default_device())
            self.register_buffer("gain", gains.clone(), persistent=False)

        source = generator(as_count("seed", seed, 0), Stream.STUDENT)
        shape = (*self.batch, self.n, *self._units.shape)
        start = torch.randn(shape, generator=source, dtype=torch.float32, device="cpu")
        scale = self.start_scale * (
            1.0 if self._levels else model.prior.second_moment().item() ** 0.5
        )
        start = start.to(torch.get_default_device(), torch.get_default_dtype())
        self.weight = nn.Parameter(scale * start)
        if self._levels and relaxation == "clip":
            self.weight.data = self._spanned(self.weight.data.clamp(-1, 1))

    @functools.cached_property
    def _network(self) -> Architecture:
        return architecture(self.model.channel, self.k, _SHARPNESS if self._levels else 1.0)

    def __getstate__(self) -> dict[str, Any]:
        """Without the network, whose private functions follow from the model."""
        return {name: value for name, value in super().__getstate__().items() if name != "_network"}

    @property
    def estimate(self) -> Tensor:
        """The weights behind the labels: `weight`, or the nearest that a discrete prior allows."""
        if not self._levels:
            return self.weight
        levels = constant(self._levels, self.weight)
        return levels[torch.bucketize(self._relaxed().detach(), (levels[1:] + levels[:-1]) / 2)]

    def forward(self, F: Any) -> Tensor:
        """Label each row f of F by the teacher's noiseless rule, applied to f . estimate.

        Args:
            F: inputs, (M, N) or (*batch, M, N).

        Returns:
            The labels, (*batch, M). Their gradient is that of the surrogate.
        """
        F = as_new_inputs(F, self.batch, self.n, self.weight)
        labels = self._network.labels(self._fields(F, self.estimate.detach()))
        if not torch.is_grad_enabled():
            return labels
        smooth = self._network.surrogate(self._fields(F, self._relaxed()))
        return labels.detach() + (smooth - smooth.detach())

    def loss(self, data: GLMData, kind: str | Loss | None = None) -> Tensor:
        """Compute the mean over the samples of loss(surrogate's output, y), with no penalty.

        Args:
            data: as in `fit`.
            kind: as `fit`'s `loss`.

        Returns:
            One differentiable loss for each student, (*batch,).
        """
        return self._losses(self._inputs(data), data.y, self._as_loss(kind)).mean(-1)

    def fit(
        self,
        data: GLMData,
        *,
        loss: str | Loss | None = None,
        lr: Any = 0.1,
        weight_decay: Any = 0.0,
        early_decay: Any = 0.0,
        l1: Any = 0.0,
        early_l1: Any = 0.0,
        push: Any = 0.0,
        epochs: int = 100,
        batch_size: int | None = 100,
        shuffle: bool = True,
        anneal: bool = True,
        optimizer: Callable[..., torch.optim.Optimizer] = torch.optim.SGD,
        seed: int = 0,
        monitor: Callable[[Training], object] | None = None,
    ) -> Training:
        """Train the weights w in place, by stochastic gradient descent on::

            sum_samples loss(output, y) + weight_decay |w|^2 / 2 + l1 |w|_1

        Gradients are summed over a mini-batch, not averaged, so one `lr` suits all small batches.
        A student that diverges keeps its last finite weights, and the others go on.

        Args:
            data: one instance, or a batch with which the students' batch ends.
            loss: "square", which is (y - output)^2 / 2, "logistic" or "hinge"; "likelihood", which
                is -ln P(y) / gain with each sign unit positive with probability sigmoid(gain z); or
                a function of (output, y) that gives each sample's loss. By default "logistic",
                "square" for continuous labels, and "likelihood" for a channel of your own. For
                `Argmax` and `Softmax`, "logistic" is the cross-entropy, and a function's output
                holds the field of each class.
            lr, weight_decay: numbers, or arrays that broadcast to the batch of students, as are the
                next four.
            early_decay: more weight decay, which fades out over the first 70% of the run. It keeps
                a student from fitting the noise before it has found the signal.
            l1, early_l1: the same two for |weight|_1, by soft thresholding after each update.
            push: for discrete weights, a force towards their values that grows from 0 to this,
                times the distance from the nearest point halfway between two of them.
            epochs: passes over the data. The first is in order, and later ones are shuffled.
            batch_size: None for the full batch.
            shuffle: if False, batches are runs of neighbouring rows, cut at random places and taken
                in a random order. That copies none of F, and suits rows that are in no order.
            anneal: lower the learning rate to zero along a cosine.
            optimizer: any from `torch.optim` that treats each entry alone, or a
                `functools.partial` of one.
            seed: for the order of the samples.
            monitor: called up to a hundred times with the progress, such as a `Monitor`.

        Returns:
            Each student's last loss, and its status: MAX_STEPS, or DIVERGED.
        """
        return train_student(
            self,
            self._inputs(data),
            data.y,
            loss=self._as_loss(loss),
            lr=lr,
            weight_decay=weight_decay,
            early_decay=early_decay,
            l1=l1,
            early_l1=early_l1,
            push=push,
            epochs=epochs,
            batch_size=batch_size,
            shuffle=shuffle,
            anneal=anneal,
            optimizer=optimizer,
            seed=seed,
            monitor=monitor,
        )

    def _inputs(self, data: GLMData) -> Tensor | Operator:
        """F, once the data are found to suit this student."""
        if not isinstance(F := as_data(data).F, Tensor) and not F._is_lazy:
            raise TypeError(
                f"A student trains on the rows of a plain tensor, got {F!r}. Sample without bits= "
                "and sharded=, or use F.to_dense()."
            )
        self.model._check_numbers(data)
        if data.F.dtype.is_complex:
            raise TypeError("Students are real, and F is complex. Use AMP, or data.as_real().")
        batch, n = tuple(data.y.shape[:-1]), data.F.shape[-1]
        if n != self.n or self.batch[len(self.batch) - len(batch) :] != batch:
            raise ValueError(
                f"These data have n={n} and batch={batch}, but the student has n={self.n} and "
                f"batch={self.batch}. Build it with that n, and a batch that ends in the data's."
            )
        if (data.F.dtype, data.F.device) != (self.weight.dtype, self.weight.device):
            raise ValueError(
                f"The data are {data.F.dtype} on {data.F.device}, but the student is "
                f"{self.weight.dtype} on {self.weight.device}; use student.to(data.F)."
            )
        if not data.y.is_meta:
            self.model.channel._check_labels(data.y)
        return F

    def member(self, index: int) -> "Student":
        """Take one student, or one smaller batch, from along the first batch axis.

        Args:
            index: its place on that axis.

        Returns:
            A student that shares its weights' memory with this one.
        """
        member = copy.copy(self)
        member._parameters = {"weight": nn.Parameter(self.weight.detach()[index])}
        member._buffers = {name: gains[index] for name, gains in self.named_buffers()}
        member.batch = self.batch[1:]
        return member

    def _as_network(self) -> Network:
        network = plain_network(
            self.model, self._units.columns(self.estimate), self._network.labels
        )
        return network._replace(has_free_norms=self._network.is_scale_free and not self._levels)

    def _relaxed(self) -> Tensor:
        if not self._levels or self.relaxation == "clip":
            return self.weight
        return self._spanned(self.weight.tanh())

    def _spanned(self, values: Tensor) -> Tensor:
        """From [-1, 1] to the range of the discrete weights."""
        low, high = self._levels[0], self._levels[-1]
        return (high + low) / 2 + (high - low) / 2 * values

    def _fields(self, F: Tensor | Operator, weights: Tensor) -> Tensor:
        return self._units.columns(Products(F, self._units, "torch").multiply(weights))

    def _as_loss(self, kind: str | Loss | None) -> str | Loss:
        if callable(kind):
            return kind
        channel, is_known = self.model.channel, self._network.is_known
        kind = as_choice("loss", kind, (*LOSSES, "likelihood")) if kind is not None else None
        if kind == "likelihood" or (kind is None and not is_known):
            return "likelihood"
        if not is_known and channel.labels is None:
            raise ValueError(f"The output of {channel} is not known; use loss='likelihood'.")
        return as_loss(kind, channel)

    def _losses(self, F: Tensor | Operator, y: Tensor, kind: str | Loss) -> Tensor:
        fields = self._fields(F, self._relaxed())
        gain = per_member(constant(self.gain, fields), fields[..., 0])
        if kind == "likelihood":
            return -soft_labels.log_likelihood(self.model.channel, y, fields, gain) / gain
        has_classes = isinstance(self.model.channel, Race)
        if has_classes and not callable(kind):
            hot = (y[..., None] == constant(self.model.channel.labels or (), y)).to(y)
            return CLASS_LOSSES[kind](gain[..., None] * fields, hot) / gain
        output = self._network.surrogate(fields)
        if callable(kind):
            losses = kind(fields if has_classes else output, y.expand_as(output))
            if getattr(losses, "shape", None) != output.shape:
                raise ValueError(
                    f"loss(output, y) must give one value for each sample, {tuple(output.shape)}. "
                    "For one of torch's losses, pass reduction='none'."
                )
            return losses
        if kind == "square":
            return 0.5 * (y - output).square()
        # With three labels, the output must fall on the right side of both cuts.
        margins = (gain * (y - cut).sign() * (output - cut) for cut in self._network.cuts)
        return torch.stack([MARGIN_LOSSES[kind](margin) for margin in margins]).sum(0) / gain

    def extra_repr(self) -> str:
        return (
            f"{self.model.prior}, {self.model.channel}, n={self.n}, k={self.k}, batch={self.batch}"
        )

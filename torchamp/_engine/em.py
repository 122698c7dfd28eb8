"""Learning a model's parameters by expectation-maximisation, as AMP runs."""

import functools
from collections.abc import Collection
from typing import Any

from torch import Tensor

from torchamp._engine.family import family_of
from torchamp._engine.layer import Layer
from torchamp._engine.learnable import Offer
from torchamp._engine.result import Result


class EM(Layer[Any]):
    """A step of `layer`, and then a step of EM on its model's parameters.

    For a GLM, the layer's model is the first guess, and is left alone: `Result.model` holds what
    was learned. Continuous labels may be in any units if the prior's scale is learned. The members
    of a batch learn one set of parameters together.

    For a spiked matrix it learns the noise, so Y may be a raw table. Each member learns its own,
    and `Result.state` holds it under the names of `learn`.

    Args:
        layer: `GAMP` or `VAMP`; or `LowRankAMP`, for a matrix.
        learn: for a GLM, any of the `parameter_ranges` of the prior and the channel, named as in
            "prior.density". By default, all that a part of your own declares; and of a built-in
            one, its density, variance, scale, noise and flip. A noise or a flip rate of 0 stays 0,
            unless the channel would then allow for no error at all. `Sign`, `Argmax` and sign
            committees cannot reveal the prior's scale. A `GaussianMixture` learns its probs,
            variances and nonzero means. For a spiked matrix, "noise" and any of "row_scales",
            "column_scales" and "offsets"; by default all.

    References:
        Vila and Schniter, IEEE Trans. Signal Process. 61, 4658 (2013).

    >>> import torchamp as ta
    >>> truth = ta.GLM(ta.priors.GaussBernoulli(0.1), ta.channels.Linear(noise=1e-3))
    >>> guess = ta.GLM(ta.priors.GaussBernoulli(0.5), ta.channels.Linear(noise=0.1))
    >>> result = ta.solve(EM(ta.GAMP(guess)), truth.sample(n=1000, alpha=0.6, seed=0)[1])
    >>> round(result.model.prior.density, 1), round(result.model.channel.noise, 3)
    (0.1, 0.001)
    """

    _offer = Offer(hidden=("layer",))  # EM learns all of it, and leaves an unrolled net nothing

    def __init__(self, layer: Layer[Any], learn: Collection[str] | None = None) -> None:
        super().__init__()
        self.learn = _step_of(layer, learn).learn
        self.layer = layer

    @functools.cached_property
    def _step(self) -> Layer[Any]:
        """The family's own rules. Not a submodule, so that `state_dict` names the layer once."""
        return _step_of(self.layer, self.learn)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_step"}

    def init(self, data: Any) -> Any:
        return self._step.init(data)

    def forward(self, state: Any, data: Any) -> Any:
        return self._step(state, data)

    def change(self, old: Any, new: Any, data: Any) -> Tensor:
        return self._step.change(old, new, data)

    def doubts(self, state: Any, data: Any) -> dict[str, Tensor]:
        return self._step.doubts(state, data)

    def shortcut(self, state: Any, data: Any) -> Any:
        return self._step.shortcut(state, data)

    def result(self, state: Any, steps: Any, status: Any) -> Result:
        return self._step.result(state, steps, status)

    def extra_repr(self) -> str:
        return f"learn={self.learn}"


def _step_of(layer: Layer[Any], learn: Collection[str] | None) -> Any:
    rules = family_of(type(layer)).em
    if rules is None or not isinstance(layer, Layer):
        raise TypeError(
            "Expected a layer that EM has rules for, such as GAMP(model), VAMP(model), "
            f"LowRankAMP(model) or a subclass; got {type(layer).__name__}."
        )
    return rules(layer, learn)

"""From a model to its landscape, built once for as long as the model stays the same."""

import weakref
from typing import Any

import torch

from theory._landscape import Landscape
from theory._scalar import ScalarLandscape
from torchamp import GLM
from torchamp._glm import as_model

_BUILT: weakref.WeakKeyDictionary[GLM, tuple[object, Landscape]] = weakref.WeakKeyDictionary()


def landscape_of(model: Any) -> Landscape:
    model = as_model(model)
    behaviour = _behaviour(model)
    if model not in _BUILT or _BUILT[model][0] != behaviour:
        _BUILT[model] = behaviour, ScalarLandscape(model)
    return _BUILT[model][1]


def _behaviour(model: GLM) -> object:
    """A fingerprint that changes with any parameter, even one hidden in a user's function."""
    x = torch.tensor([[1e-9], [1e-3], [0.37], [1.9]], dtype=torch.float64)
    channel = model.channel
    return (
        repr(model),
        id(model.prior),
        id(channel),
        torch.stack(model.prior.denoise(x, x.flip(0))).tolist(),
        channel.log_partition(channel._probe_labels(), x, x).nan_to_num().tolist(),
    )

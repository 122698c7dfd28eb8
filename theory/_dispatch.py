"""From a model to its landscape, built once for as long as the model stays the same."""

import weakref
from typing import Any

import torch

from theory._committee import committee_landscape
from theory._landscape import Landscape
from theory._large_committee import LargeCommittee, large_committee_landscape
from theory._scalar import ScalarLandscape
from torchamp import GLM
from torchamp._glm import as_model

_BUILT: weakref.WeakKeyDictionary[GLM, tuple[object, Landscape]] = weakref.WeakKeyDictionary()


def landscape_of(model: Any) -> Landscape:
    if isinstance(model, LargeCommittee):
        return large_committee_landscape()
    model = as_model(model)
    behaviour = (repr(model), id(model.prior), id(model.channel), fingerprint(model))
    if model not in _BUILT or _BUILT[model][0] != behaviour:
        _BUILT[model] = (
            behaviour,
            ScalarLandscape(model) if model.channel.k == 1 else committee_landscape(model),
        )
    return _BUILT[model][1]


@torch.no_grad()
def fingerprint(model: GLM) -> list[float]:
    """Numbers that change with any parameter, even one hidden in a user's function."""
    x = torch.tensor([[1e-9], [1e-3], [0.37], [1.9]], dtype=torch.float64)
    channel = model.channel
    omega, V = channel._probe_fields(4)[:, None], channel._units.identity(x[:, 0])
    parts = (
        *model.prior.denoise(x, x.flip(0).expand(-1, model.prior._whole_size(1))),
        channel.log_partition(channel._probe_labels(), omega, V),
    )
    return torch.cat([part.flatten() for part in parts]).nan_to_num().tolist()

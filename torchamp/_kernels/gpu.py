"""Starting Triton's kernels. None has run on a GPU yet, so they run only on request."""

import importlib
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

_MODULES = {"factors": "triton_factors", "product": "triton_dense", "sweep": "triton_dense"}


def run(name: str, *arguments: Any) -> Any:
    """The results of the kernel of this name, on the device of its first tensor."""
    try:
        module = importlib.import_module(f"torchamp._kernels.{_MODULES[name]}")
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            "backend='triton' needs the package triton. Install it, or leave backend out."
        ) from error
    like = next(leaf for leaf in tree_leaves(arguments) if isinstance(leaf, Tensor))
    with torch.cuda.device_of(like):
        return getattr(module, name)(*arguments)

"""Checking the arguments that every prediction takes, as torchamp checks its own."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchamp import GLM
from torchamp._core.arguments import as_count, as_float, as_floats, as_number

__all__ = ["as_count", "as_float", "as_floats", "as_number"]


def float64(values: Any) -> Tensor:
    return torch.as_tensor(values, dtype=torch.float64, device="cpu")


def as_array(name: str, values: Any) -> np.ndarray:
    array = values.detach().cpu().numpy() if torch.is_tensor(values) else np.asarray(values)
    if array.size == 0:
        raise ValueError(f"{name} is empty; give at least one value.")
    return np.array(as_floats(name, array.ravel())).reshape(array.shape)


def as_array_in(name: str, values: Any, interval: str, hint: str = "") -> np.ndarray:
    """Check that every entry lies in an interval written as in maths, such as "[0, 1)"."""
    array = as_array(name, values)
    for end in array.min(), array.max():
        as_number(name, end, interval, hint)
    return array


def as_alphas(alpha: Any, interval: str = "[0, inf)") -> np.ndarray:
    return as_array_in("alpha", alpha, interval, "It is M / N.")


def as_overlaps(overlap: Any, rho: float = 1.0) -> np.ndarray:
    """From ignorance up to certainty, where it is rho = E x^2, give or take its rounding."""
    values = as_array("overlap", overlap)
    values = np.where(values <= rho * (1 + 1e-9), np.minimum(values, rho), values)
    return as_array_in("overlap", values, f"[0, {rho}]", "That is between 0 and E x^2.")


def as_overlap(overlap: Any, rho: float = 1.0) -> float:
    return float(as_overlaps(as_float("overlap", overlap), rho))


def as_glm(model: object) -> GLM:
    if not isinstance(model, GLM):
        raise TypeError(f"Expected a model such as GLM(prior, channel), got {model!r}.")
    return model

"""Generalised linear models and committees: their model, data, layers and checks."""

from torchamp._glm.model import GLM  # where old pickles look for it

__all__ = ["GLM"]

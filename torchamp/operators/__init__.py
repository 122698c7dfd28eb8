"""Forms of F other than a plain tensor. `GLMData` takes any of them in its place."""

from torchamp.operators._compact import Compact
from torchamp.operators._sharded import Sharded

__all__ = ["Compact", "Sharded"]

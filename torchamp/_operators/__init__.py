"""F as AMP sees it: two products, and one sweep that may fuse them."""

from torchamp._operators._dense import BACKENDS, Dense

__all__ = ["BACKENDS", "Dense"]

"""Experiments, plots and the `torchamp` command.

A script named train.py hides this package, so nothing that such a script needs may live here.
"""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from train._compare import Comparison, compare

__all__ = ["Comparison", "compare"]


def __getattr__(name: str) -> Any:
    """Imported late, so that `torchamp --help` does not wait for torch."""
    if name not in __all__:
        raise AttributeError(f"module 'train' has no attribute {name!r}")
    from train import _compare

    return getattr(_compare, name)

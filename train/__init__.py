"""Experiments, plots and the `torchamp` command.

A user's own train.py hides this package, so nothing that a script needs may live here.
"""

__all__: list[str] = []

"""Starts the `torchamp` command, even where a user's own train.py would hide the package."""

import os
import sys


def main() -> None:
    sys.path.insert(0, os.path.dirname(os.path.abspath(__file__)))
    from train import _cli

    del sys.path[0]
    _cli.main()

"""The processes that share a sweep."""

import contextlib
import datetime
import os
import sys
import weakref
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from torchamp.operators._sharded import from_each_rank

# What torchrun sets, and all that torch needs to join the ranks. Clusters set some on their own.
_LAUNCH_VARIABLES = ("WORLD_SIZE", "RANK", "MASTER_ADDR", "MASTER_PORT")
# How long a rank that has done its share waits for the others. torchrun stops them if one fails.
_PATIENCE = datetime.timedelta(days=14)
# The sweeps' own group for each default group, whose backend and timeout are the user's.
_GROUPS: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


class Ranks:
    """The processes that share a sweep: those of torch.distributed, or this one alone."""

    def __init__(self) -> None:
        joined = dist.is_available() and dist.is_initialized()
        self.index, self.count = (dist.get_rank(), dist.get_world_size()) if joined else (0, 1)
        self.is_first = self.index == 0
        if self.count > 1 and dist.group.WORLD not in _GROUPS:
            # Only small tables travel, and gloo raises an error where NCCL would abort.
            _GROUPS[dist.group.WORLD] = dist.new_group(backend="gloo", timeout=_PATIENCE)

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value."""
        return from_each_rank(value, _GROUPS[dist.group.WORLD]) if self.count > 1 else [value]

    def say(self, text: str) -> None:
        if self.is_first:
            print(text, flush=True)


@contextlib.contextmanager
def launched_ranks() -> Iterator[Ranks]:
    """Join the other processes, if torchrun started any."""
    with contextlib.ExitStack() as stack:
        if _has_company() and not dist.is_initialized():
            if torch.cuda.is_available():
                local = int(os.environ.get("LOCAL_RANK", 0))
                torch.cuda.set_device(local % torch.cuda.device_count())
            dist.init_process_group("gloo")
            stack.callback(dist.destroy_process_group)
        yield Ranks()


def _has_company() -> bool:
    size = os.environ.get("WORLD_SIZE", "")
    if not size.isdecimal() or int(size) < 2:
        return False
    if missing := [name for name in _LAUNCH_VARIABLES if name not in os.environ]:
        print(
            f"WORLD_SIZE is {size}, but without {', '.join(missing)} this process works alone. "
            "To share the runs, start it with torchrun.",
            file=sys.stderr,
        )
    return not missing

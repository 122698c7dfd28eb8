"""Claiming a command's output folder, so that two runs never write in the same one."""

import contextlib
import itertools
import os
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import filelock

# The system releases the lock when its process ends, however that happens. The file may stay.
_LOCK = ".torchamp.lock"


@contextlib.contextmanager
def claimed_folder(
    requested: str | os.PathLike[str] | None, name: str, objection: Callable[[Path], str]
) -> Iterator[Path]:
    """Make a folder, and keep every other run out of it until the block ends.

    Args:
        requested: the user's --out. Without it, the folder is the first of runs/`name`,
            runs/`name`-2 and so on that is free.
        objection: says what a folder holds that rules it out, as in "holds results.csv", or
            returns "". It is asked under the lock, so its answer stays true.
    """
    for folder in _default_folders(name) if requested is None else [Path(requested)]:
        with contextlib.ExitStack() as stack:
            if not (problem := _take(folder, objection, stack)):
                yield folder
                return
    raise ValueError(f"{folder} {problem}. Choose another --out.")


def _take(folder: Path, objection: Callable[[Path], str], stack: contextlib.ExitStack) -> str:
    """Lock the folder for as long as `stack` lasts, or say why it cannot be used."""
    if problem := objection(folder):  # asked first as well, to leave such a folder untouched
        return problem
    folder.mkdir(parents=True, exist_ok=True)
    try:
        stack.enter_context(filelock.FileLock(folder / _LOCK, timeout=0))
    except filelock.Timeout:
        return "is in use by a run that has not ended"
    return objection(folder)


def _default_folders(name: str) -> Iterable[Path]:
    name = re.sub(r"[^\w-]+", "-", name).strip("-")
    return (Path("runs", f"{name}-{i}" if i > 1 else name) for i in itertools.count(1))

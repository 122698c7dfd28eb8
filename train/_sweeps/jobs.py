"""Running many jobs: shared among ranks, each saved as it ends, and none done twice."""

import sys
import threading
import warnings
from collections.abc import Callable, Mapping

from tqdm import tqdm

import torchamp as ta
from train._sweeps.output import Output
from train._sweeps.ranks import Ranks
from train._sweeps.table import Row

Job = Callable[[], list[Row]]


class _Progress(tqdm):
    # The usual lock comes from multiprocessing, and would fix the user's start method.
    _lock = threading.RLock()


def run_sweep(jobs: Mapping[str, Job], output: Output, title: str) -> list[Row]:
    """Do the jobs that the folder lacks. Every rank gets the rows of all its runs, old and new."""
    ranks, missing = Ranks(), [key for key in jobs if key not in output.runs]
    if output.caveat and missing:
        raise ValueError(
            f"{output.folder} cannot take more runs, such as {missing[0]}. {output.caveat} Choose "
            "a new folder with --out. To report this one, ask only for runs that it holds."
        )
    if output.runs:
        held = f"{len(output.runs)} runs are already in {output.folder}."
        ranks.say(f"{held} {output.caveat}" if output.caveat else held)
    mine, fresh = missing[ranks.index :: ranks.count], {}
    try:
        for key in _Progress(mine, desc=title, unit="run", disable=not (ranks.is_first and mine)):
            with warnings.catch_warnings(action="ignore", category=ta.ConvergenceWarning):
                fresh[key] = jobs[key]()  # each row reports its own status
            output.save_run(key, fresh[key])
        done = {key: rows for share in ranks.gather(fresh) for key, rows in share.items()}
    except (KeyboardInterrupt, OSError):
        print(
            f"\nStopped. Finished runs are saved in {output.folder}, and the same command resumes.",
            file=sys.stderr,
        )
        raise
    rows = output.rows + [row for key in missing for row in done[key]]
    if ranks.is_first:
        output.save_settings(rows)
    return rows

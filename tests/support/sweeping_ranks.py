"""Three ranks in a group of the user's own: python -m tests.support.sweeping_ranks FOLDER."""

import datetime
import json
import multiprocessing
import os
import sys
import time
from pathlib import Path
from unittest import mock

import torch.distributed as dist

from train._sweeps.jobs import run_sweep

COUNT, TIMEOUT = 3, 3


def sweep(*jobs):
    """Job i falls to rank i."""
    output = mock.Mock(runs={}, rows=[], caveat="")
    try:
        return run_sweep({str(i): job for i, job in enumerate(jobs)}, output, "")
    except ConnectionError as error:
        return str(error)


def taking(seconds):
    return lambda: time.sleep(seconds) or [{"rank": dist.get_rank()}]


def one_rank(folder, rank):
    timeout = datetime.timedelta(seconds=TIMEOUT)
    dist.init_process_group("gloo", f"file://{folder}/store", timeout, COUNT, rank)
    found = {
        "uneven": sweep(taking(0), taking(TIMEOUT + 1), taking(0)),
        "death": sweep(taking(0), taking(0), lambda: time.sleep(1) or os._exit(9)),
    }
    (folder / f"{rank}.json").write_text(json.dumps(found))


if __name__ == "__main__":
    context = multiprocessing.get_context("fork")
    processes = [
        context.Process(target=one_rank, args=(Path(sys.argv[1]), rank), daemon=True)
        for rank in range(COUNT)
    ]
    for process in processes:
        process.start()
    for process in processes:
        process.join(30)
    print([process.exitcode for process in processes])

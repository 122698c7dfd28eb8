"""A sweep that is cut short loses no finished run."""

import errno
import itertools
import json
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from unittest import mock

import pytest
import torch
import tqdm

import torchamp as ta
import train
from tests.support.events import read_scalars
from train._sweeps.jobs import run_sweep
from train._sweeps.ranks import launched_ranks

pytestmark = pytest.mark.xdist_group("sweeps")

MODEL = ta.GLM(ta.priors.Gaussian(), ta.channels.Sign())
OPTIONS = {"n": 100, "alphas": [1, 2], "seeds": 12, "dtype": "float64"}
RUNS = 24


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return train.curve(MODEL, out=tmp_path_factory.mktemp("unbroken"), **OPTIONS)


def check_that_it_resumes(folder, unbroken, lost=0):
    finished = len(list(folder.glob("finished/*.json"))) - lost
    assert 0 < finished < RUNS
    with mock.patch.object(ta, "solve", wraps=ta.solve) as spy:
        train.curve(MODEL, out=folder, **OPTIONS)
    assert spy.call_count == RUNS - finished
    assert (folder / "results.csv").read_text() == (unbroken.folder / "results.csv").read_text()
    assert read_scalars(folder / "tensorboard/amp") == read_scalars(
        unbroken.folder / "tensorboard/amp"
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "sent",
    [signal.SIGKILL, signal.SIGINT, pytest.param(signal.SIGTERM, marks=pytest.mark.slow)],
    ids=["kill -9", "Ctrl-C", "kill"],
)
def test_a_signal(tmp_path, unbroken, sent):
    # The command waits after its fifth run, so that the signal cannot come too late.
    script = """
import itertools, signal, time, torchamp as ta, _torchamp_command
signal.signal(signal.SIGINT, signal.default_int_handler)
solve, count = ta.solve, itertools.count()
ta.solve = lambda *a, **k: solve(*a, **k) if next(count) < 5 else time.sleep(300)
_torchamp_command.main()
"""
    arguments = "curve perceptron --n 100 --alphas 1,2 --seeds 12 --dtype float64 --device cpu"
    command = [sys.executable, "-c", script, *arguments.split(), "--out", tmp_path]
    same_threads = os.environ | {"OMP_NUM_THREADS": str(torch.get_num_threads())}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=same_threads) as process:
        while len(list(tmp_path.glob("finished/*.json"))) < 5 and process.poll() is None:
            time.sleep(0.05)
        process.send_signal(sent)
        printed = process.communicate()[1]
    if sent != signal.SIGKILL:
        assert process.returncode == 130
        assert "the same command resumes" in printed
        assert "Traceback" not in printed
    check_that_it_resumes(tmp_path, unbroken)


@pytest.mark.slow
def test_a_full_disk_and_a_damaged_file(tmp_path, unbroken):
    count, fsync = itertools.count(), os.fsync

    def until_full(descriptor):
        if next(count) > 6:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        fsync(descriptor)

    with mock.patch.object(os, "fsync", until_full), pytest.raises(OSError, match="No space"):
        train.curve(MODEL, out=tmp_path, **OPTIONS)
    files = sorted((tmp_path / "finished").iterdir())
    assert len(files) == 6
    record = json.loads(files[0].read_text())
    assert (record["format_version"], record["settings"]["n"]) == (1, 100)
    files[0].write_text(files[0].read_text()[:50])
    check_that_it_resumes(tmp_path, unbroken, lost=1)


def test_a_run_from_another_sweep_is_not_mixed_in(tmp_path, unbroken):
    other = {"n": 30, "alphas": [1], "seeds": 1, "bits": 8, "out": tmp_path}
    train.curve(MODEL, **other)
    name = "finished/alpha=1.0,seed=0.json"
    (tmp_path / name).write_text((unbroken.folder / name).read_text())
    with pytest.raises(ValueError, match="n is 100 there, and 30 here"):
        train.curve(MODEL, **other)


@pytest.mark.parametrize(
    "variables", [{"WORLD_SIZE": "4"}, {"WORLD_SIZE": "4", "RANK": "1"}, {"WORLD_SIZE": ""}]
)
def test_a_clusters_own_variables_do_not_mean_torchrun(variables, capsys):
    with mock.patch.dict(os.environ, variables, clear=True), launched_ranks() as ranks:
        assert (ranks.index, ranks.count) == (0, 1)
    assert ("MASTER_ADDR" in capsys.readouterr().err) == bool(variables["WORLD_SIZE"])


def test_a_sweep_leaves_the_start_method_open(monkeypatch):
    monkeypatch.setattr(multiprocessing.context._default_context, "_actual_context", None)
    monkeypatch.delattr(tqdm.tqdm, "_lock", raising=False)
    monkeypatch.delattr(tqdm.std.TqdmDefaultWriteLock, "mp_lock", raising=False)
    run_sweep({"job": list}, mock.Mock(runs={}, rows=[], caveat=""), "")
    assert multiprocessing.get_start_method(allow_none=True) is None

"""Two real processes against one, over gloo on the loopback interface."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from torch.testing import assert_close

import torchamp as ta
import train
from tests.support import one_rank

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("ranks")]

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
LOCALLY = {
    "cwd": Path(__file__).parents[2],
    "env": os.environ | {"GLOO_SOCKET_IFNAME": LOOPBACK, "OMP_NUM_THREADS": "1"},
    "text": True,
}


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    """The folder that the ranks wrote, and how each ended."""
    folder = tmp_path_factory.mktemp("ranks")
    processes = [
        subprocess.Popen(
            [sys.executable, "-m", "tests.support.one_rank", folder, str(rank)],
            stderr=subprocess.PIPE,
            **LOCALLY,
        )
        for rank in range(2)
    ]
    try:
        ends = [(process.communicate(timeout=300)[1], process.returncode) for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert ends[1][1] == 9, ends[1][0]
    return folder, ends


@pytest.fixture(scope="module")
def ranks(launch):
    return [torch.load(launch[0] / f"{rank}.pt", weights_only=False) for rank in range(2)]


@pytest.mark.parametrize("name", one_rank.CASES)
def test_a_seed_gives_the_same_instance_and_the_same_answer(ranks, name):
    teacher, data, result, labels = one_rank.solved(name, sharded=False)
    teachers, Fs, ys, means, statuses, predictions = zip(*(r[name] for r in ranks), strict=True)
    assert all(torch.equal(own, teacher) for own in teachers)
    assert abs(Fs[0].shape[-2] - Fs[1].shape[-2]) <= 1
    assert torch.equal(torch.cat(Fs, -2), data.F.to_dense())
    assert_close(torch.cat(ys, -1), data.y, rtol=0, atol=1e-14)
    assert torch.equal(*means)
    assert np.all(np.array([*statuses, result.status]) == ta.Status.CONVERGED)
    assert_close(means[0], result.mean, rtol=0, atol=1e-4)
    assert_close(torch.cat(predictions, -1), labels, rtol=0, atol=1e-4)


def test_a_step_is_one_all_reduce_whose_size_ignores_m(ranks):
    members, n, k = 2, 101, 2
    assert ranks[0]["traffic"] == ([members * (n * k + 2 * k * k)] * 8 + [members]) * 2


def test_the_users_own_uneven_shards_get_the_same_run_and_warning(ranks):
    mean, warning = one_rank.warned(one_rank.uneven_problem())
    assert "mean zero" in warning
    for rank in ranks:
        assert_close(rank["uneven"][0], mean)
        assert rank["uneven"][1] == warning
        assert_close(rank["remedied"], one_rank.remedied(one_rank.uneven_problem()))
        assert_close(rank["denoised"], one_rank.denoised(one_rank.uneven_problem()))


def test_ranks_agree_on_a_seed_that_they_are_not_given(ranks):
    assert torch.equal(ranks[0]["unseeded"], ranks[1]["unseeded"])


def test_every_rank_hears_of_a_mistake(ranks):
    causes = "one instance", "its own", "number of rows", "on this rank", "impossible", "no_grad"
    for rank in ranks:
        for cause, message in zip(causes, rank["refusals"], strict=True):
            assert cause in message


def test_when_a_rank_dies_the_other_stops_with_an_error(launch):
    printed, code = launch[1][0]
    assert code != 0
    assert "ConnectionError: Another rank has stopped" in printed


def test_sweeps_are_shared_out_and_give_the_same_tables(launch, ranks, tmp_path):
    assert [rank["runs"] for rank in ranks] == [5 + 1, 4 + 1]
    for name, options in ("curve", one_rank.CURVE), ("compare", one_rank.COMPARE):
        alone = getattr(train, name)(one_rank.BINARY, out=tmp_path / name, **options)
        tables = (pd.read_csv(f / "results.csv") for f in (launch[0] / name, alone.folder))
        untimed = (
            table.drop(columns=["seconds", "tuning_seconds"], errors="ignore") for table in tables
        )
        pd.testing.assert_frame_equal(*untimed, atol=1e-5)


def test_sharding_without_ranks_says_how_to_start_them():
    with pytest.raises(RuntimeError, match="torchrun"):
        one_rank.BINARY.sample(10, 1.0, 0, sharded=True)


def test_in_a_sweep_ranks_outwait_the_users_timeout_and_notice_a_death(tmp_path):
    done = subprocess.run(
        [sys.executable, "-m", "tests.support.sweeping_ranks", tmp_path],
        capture_output=True,
        **LOCALLY,
    )
    assert done.stdout.endswith("[0, 0, 9]\n"), done.stderr
    found = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)]
    for rank in found:
        assert rank["uneven"] == [{"rank": index} for index in range(3)]
        assert rank["death"].startswith("Another rank has stopped")

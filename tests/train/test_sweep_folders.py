"""A sweep's folder is bound by its finished runs, and by nothing else."""

import contextlib
import json
from unittest import mock

import pytest

import torchamp as ta
import train

MODEL = ta.GLM(ta.priors.Gaussian(), ta.channels.Linear(0.1))
SMALL = {"n": 20, "alphas": [2], "seeds": 1}


@contextlib.contextmanager
def stopped_after(count, owner=ta, name="solve"):
    """Ctrl-C comes after this many calls of the function."""
    real = getattr(owner, name)

    def call(*arguments, **options):
        if spy.call_count > count:
            raise KeyboardInterrupt
        return real(*arguments, **options)

    with mock.patch.object(owner, name, side_effect=call) as spy, pytest.raises(KeyboardInterrupt):
        yield


@pytest.mark.slow
def test_mistyped_seeds_and_alphas_do_not_stay(tmp_path):
    with stopped_after(3):
        train.curve(MODEL, out=tmp_path, **SMALL | {"seeds": 20_000, "alphas": [2, 3]})
    assert not [path for path in tmp_path.rglob("*.json") if '"seeds": 20000' in path.read_text()]
    with mock.patch.object(ta, "solve", wraps=ta.solve) as spy:
        found = train.curve(MODEL, out=tmp_path, **SMALL | {"seeds": 3})
    assert spy.call_count == 1
    runs = found.table.dropna(subset="seed")[["alpha", "seed"]]
    assert runs.to_numpy().tolist() == [[2, 0], [2, 1], [2, 2], [3, 0]]
    settings = json.loads((tmp_path / "settings.json").read_text())
    assert (settings["grid"], settings["seeds"]) == ([2, 3], 3)


def test_a_count_that_no_finished_run_used_may_change(tmp_path):
    def compare(methods, **options):
        train.compare(MODEL, methods=methods, out=tmp_path, **SMALL | options)

    with stopped_after(0):
        compare(["amp"], n=200, max_steps=10**6)
    with stopped_after(0, ta.samplers, "langevin"):
        compare(["amp", "langevin"], epochs=20_000)
    with stopped_after(1, ta.samplers, "langevin"):
        compare(["langevin"], epochs=2, alphas=[2, 3])
    assert len(list(tmp_path.glob("finished/*"))) == 2
    for used, message in ({"epochs": 3}, "epochs is 2 there"), ({"n": 30}, "n is 20 there"):
        with pytest.raises(ValueError, match=message):
            compare(["amp"], **{"epochs": 2} | used)


def test_a_table_binds_its_folder_even_without_its_runs(tmp_path):
    with stopped_after(0):
        train.curve(MODEL, out=tmp_path, **SMALL)
    (tmp_path / "results.csv").touch()
    with pytest.raises(ValueError, match=r"results\.csv, made with other settings"):
        train.curve(MODEL, out=tmp_path, **SMALL | {"n": 30})
    (tmp_path / "settings.json").unlink()
    with pytest.raises(ValueError, match="of unknown settings"):
        train.curve(MODEL, out=tmp_path, **SMALL)


@pytest.mark.parametrize("sweep", [train.curve, train.compare])
def test_a_second_sweep_is_kept_out_while_the_first_runs(sweep, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)

    def meanwhile(*arguments, **options):
        with pytest.raises(ValueError, match="in use"):
            sweep(MODEL, out="runs/mine", **SMALL | {"alphas": [3]})
        with mock.patch.object(ta, "solve", side_effect=KeyboardInterrupt):
            sweep(MODEL, name="mine", **SMALL)

    with mock.patch.object(ta, "solve", meanwhile), pytest.raises(KeyboardInterrupt):
        sweep(MODEL, name="mine", **SMALL)
    assert sorted(path.name for path in tmp_path.glob("runs/*")) == ["mine", "mine-2"]

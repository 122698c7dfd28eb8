"""Two runs never write in one folder."""

import subprocess
import sys
from pathlib import Path

import pytest

from train._claim import claimed_folder


def holds_a_table(folder):
    return "holds table.csv" if (folder / "table.csv").exists() else ""


def test_a_folder_in_use_is_refused_or_passed_over(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    with claimed_folder(None, "my.py:model", holds_a_table) as first:
        assert first == Path("runs/my-py-model")
        with claimed_folder(None, "my.py:model", holds_a_table) as second:
            assert second == Path("runs/my-py-model-2")
        with pytest.raises(ValueError, match="in use"), claimed_folder(first, "", holds_a_table):
            pass
    with claimed_folder(first, "", holds_a_table) as again:
        assert again == first


def test_a_folder_that_is_ruled_out_stays_untouched(tmp_path):
    (tmp_path / "table.csv").touch()
    refused = pytest.raises(ValueError, match=r"holds table\.csv\. Choose another --out")
    with refused, claimed_folder(tmp_path, "", holds_a_table):
        pass
    assert [path.name for path in tmp_path.iterdir()] == ["table.csv"]


def test_another_process_holds_the_folder_until_it_is_killed(tmp_path):
    script = """
import sys
from train._claim import claimed_folder
with claimed_folder(sys.argv[1], "", lambda folder: ""):
    print(flush=True)
    sys.stdin.read()
"""
    command = [sys.executable, "-c", script, tmp_path]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=Path(__file__).parents[2], **pipes) as holder:
        holder.stdout.readline()
        with pytest.raises(ValueError, match="in use"), claimed_folder(tmp_path, "", holds_a_table):
            pass
        holder.kill()
    with claimed_folder(tmp_path, "", holds_a_table) as folder:
        assert folder == tmp_path

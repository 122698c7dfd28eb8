"""The one way in which every command opens a user's text file."""

import bz2
import gzip
import io
import lzma
import os
import tempfile
import zipfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from torchamp._core import files

RAW, LINES = "a é\r\n\r\nb\rc\n".encode(), ["a é", "", "b", "c", ""]


def zipped(raw, *others):
    with zipfile.ZipFile(packed := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name in others:
            archive.writestr(name, "other")
        archive.writestr("folder/file.txt", raw)
    return packed.getvalue()


PACKERS = {"f.gz": gzip.compress, "f.BZ2": bz2.compress, "f.xz": lzma.compress, "f.zip": zipped}


@pytest.mark.parametrize(
    ("name", "raw"),
    [
        *((name, pack(RAW)) for name, pack in PACKERS.items()),
        ("mac.zip", zipped(RAW, "folder/", "__MACOSX/._file.txt")),
        ("unpacked by a browser.gz", RAW),
        ("unnamed", gzip.compress(RAW)),
        ("f[1].txt", RAW),
    ],
    ids=range(8),
)
def test_packing_does_not_matter(tmp_path, name, raw):
    (tmp_path / name).write_bytes(raw)
    assert files.read_lines(tmp_path / name) == LINES


@pytest.mark.skipif(os.name != "posix", reason="needs a colon in a name, and /dev/fd")
def test_a_name_is_never_a_url_and_may_be_a_pipe(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("memory:").mkdir()
    for name in "memory://f.txt", "zip::f.txt":
        Path(name).write_bytes(RAW)
        assert files.read_lines(Path(name)) == LINES
    reading, writing = os.pipe()
    with open(reading, "rb"):
        with open(writing, "wb") as pipe:
            pipe.write(gzip.compress(RAW))
        assert files.read_lines(Path(f"/dev/fd/{reading}")) == LINES


@pytest.mark.parametrize("name", PACKERS)
def test_the_limit_holds_after_unpacking(tmp_path, name):
    (path := tmp_path / name).write_bytes(PACKERS[name](bytes(5000)))
    assert len(files.read_bytes(path, 5000)) == 5000
    with pytest.raises(ValueError, match="too large"):
        files.read_bytes(path, 4999)


def test_an_archive_of_several_files_is_refused(tmp_path):
    (path := tmp_path / "f.zip").write_bytes(zipped(RAW, "readme.txt"))
    with pytest.raises(ValueError, match="holds 2 files"):
        files.read_lines(path)


@given(st.sampled_from(list(PACKERS)), st.integers(2, 200), st.binary(max_size=3))
def test_a_damaged_archive_is_read_right_or_refused(name, place, patch):
    packed = PACKERS[name](RAW)
    with tempfile.TemporaryDirectory() as folder:
        tail = packed[place + len(patch) :] if patch else b""
        (path := Path(folder, name)).write_bytes(packed[:place] + patch + tail)
        try:
            found = files.read_lines(path)
        except ValueError as error:
            found = str(error)
    assert found == LINES or found.startswith(str(path))

"""Opening a user's file: text, NumPy's .npz, or MATLAB's .mat."""

import io
import math
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from torchamp._core.files import check_size, decode_lines, naming_damage, read_bytes
from train._tables import limits
from train._tables.cell_text import name_key, say
from train._tables.text_files import read_text_table
from train._tables.user_table import UserTable

_ZIP = b"PK\x03\x04"


def read_table(
    path: Path,
    wanted: Sequence[str],
    decimal: str | None = None,
    encoding: str | None = None,
    header: bool | None = None,
) -> UserTable:
    """`wanted` are columns that it should have, by which the table is found within the file."""
    if decimal not in (None, ".", ","):
        raise ValueError(f"--decimal must be . or , and not '{decimal}'.")
    has_arrays = (suffix := path.suffix.lower()) in (".npz", ".mat")
    raw = read_bytes(path, limits.ARRAY_BYTES if has_arrays else limits.TEXT_BYTES)
    if raw.startswith(b"\x93NUMPY"):
        raise ValueError(f"{path} holds one array with no name. Use np.savez(file, X=X, y=y).")
    if not (has_arrays or raw.startswith(_ZIP)):
        return read_text_table(path, decode_lines(path, raw, encoding), wanted, decimal, header)
    with naming_damage(path):
        arrays = (_mat_arrays if suffix == ".mat" else _npz_arrays)(path, raw)
    return _from_arrays(path, arrays, wanted)


def _npz_arrays(path: Path, raw: bytes) -> dict[str, Any]:
    unpacked = sum(member.file_size for member in zipfile.ZipFile(io.BytesIO(raw)).infolist())
    check_size(path, unpacked, limits.ARRAY_BYTES)
    with np.lib.npyio.NpzFile(io.BytesIO(raw), allow_pickle=False) as archive:
        try:
            arrays = {name: archive[name] for name in archive.files}
        except ValueError:
            raise ValueError(
                f"{path} holds Python objects, which are never loaded. Save plain arrays, as from "
                "astype(float) or astype(str)."
            ) from None
    if not all(isinstance(array, np.ndarray) for array in arrays.values()):
        raise ValueError(f"{path} is a zip archive but not an .npz file. Pass the table itself.")
    return arrays


def _mat_arrays(path: Path, raw: bytes) -> dict[str, Any]:
    from scipy.io.matlab import MatReadError, loadmat, whosmat

    try:
        cells = sum(math.prod(map(int, shape)) for _, shape, _ in whosmat(io.BytesIO(raw)))
        found = loadmat(io.BytesIO(raw)) if cells <= limits.CELLS else {}
    except (IndexError, MatReadError, NotImplementedError, OSError, TypeError, ValueError) as error:
        raise ValueError(f"Cannot read {path} ({error}). Save it with MATLAB's -v7.") from None
    limits.check_cells(path, cells)
    arrays = {}
    for name, value in found.items():
        if not name.startswith("__"):
            array = value.toarray() if hasattr(value, "toarray") else np.asarray(value)
            if array.dtype == object:  # a cell array
                array = np.vectorize(lambda c: "".join(map(str, np.ravel(c))), [str])(array)
            arrays[name] = array
    return arrays


def _from_arrays(path: Path, arrays: dict[str, np.ndarray], wanted: Sequence[str]) -> UserTable:
    """A vector is one column, and a matrix X the columns X[1], X[2], ..."""
    by_key = {name_key(name): name for name in arrays}
    lead, bracket, _ = wanted[0].partition("[")
    if (name := lead if lead in arrays else by_key.get(name_key(lead))) is None:
        raise ValueError(f"{path} has no array '{lead}'. It holds {', '.join(arrays) or 'none'}.")
    rows = len(np.atleast_2d(arrays[name])) if bracket else arrays[name].size
    if not bracket and arrays[name].squeeze().ndim > 1:
        raise ValueError(
            f"{path}: '{name}' must be a vector, but has the shape {arrays[name].shape}."
        )

    frames = []
    for name, array in arrays.items():
        is_matrix = any(name_key(w).startswith(name_key(name) + "[") for w in wanted)
        if array.dtype.kind in "SU":
            array = np.char.strip(array.astype(str)).astype(object)
        if array.dtype.kind not in "biufcO":
            say(f"Left out '{name}', which holds {array.dtype}.")
        elif array.size == rows and array.squeeze().ndim <= 1 and not is_matrix:
            frames.append(pd.DataFrame({name: array.ravel()}))
        elif (matrix := np.atleast_2d(array)).ndim == 2 and len(matrix) == rows:
            columns = [f"{name}[{j + 1}]" for j in range(matrix.shape[1])]
            frames.append(pd.DataFrame(matrix, columns=columns))
        elif array.squeeze().ndim == 2 and array.shape[-1] == rows:
            raise ValueError(
                f"{path}: '{name}' has the shape {array.shape}, with its {rows} samples as "
                "columns. Transpose it."
            )
        elif array.size > 1:
            say(f"Left out '{name}', which does not have {rows} rows.")
    if not frames or rows == 0:
        raise ValueError(f"{path} has no rows of numbers.")
    cells = pd.concat(frames, axis=1)
    cells.index += 1
    return UserTable(path, cells.astype(dict.fromkeys(cells.select_dtypes(bool), float)))

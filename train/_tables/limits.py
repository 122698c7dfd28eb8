"""How large a table may be, since it is held in memory."""

from pathlib import Path

from torchamp._core import files

TEXT_BYTES = files.TEXT_BYTES
ARRAY_BYTES = 2**32
CELLS = 2**29  # 4 GiB of float64


def check_cells(path: Path, count: int) -> None:
    if count > CELLS:
        raise ValueError(
            f"{path} is too large: it makes {count:,} cells, and the limit is {CELLS:,}. Use fewer "
            "rows or columns, or torchamp.estimators from Python."
        )

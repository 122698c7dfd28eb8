"""A fitted model's file: an .npz of plain arrays, with a JSON header. Loading it runs no code."""

import dataclasses
import json
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from torchamp._tabular import ClassPosterior, LinearPosterior, classify, regress
from train._files import write_atomically
from train._tables.codings import Coding

__all__ = ["ClassPosterior", "Fitted", "check_destination", "classify", "load", "regress"]

FORMAT, FORMAT_VERSION = "torchamp fitted model", 2
_FOR_EACH_FEATURE = ("weights", "deviations", "centre", "spread", "known", "inclusion")
_FOR_EACH_OF_CLASSES = ("weights", "deviations", "centre", "scales", "known", "inclusion")
_UNREADABLE = (EOFError, KeyError, TypeError, ValueError, zipfile.BadZipFile, zlib.error)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Fitted:
    features: list[str]  # the columns that it reads
    codings: list[Coding]  # one for each of them
    target: str
    labels: list[Any] | None  # for -1 and for 1, for 0, 1, 2, ..., or None for regression
    missing: str = "refuse"
    headerless_columns: int | None = None  # how many the table had, if it had no header
    posterior: LinearPosterior | ClassPosterior

    def save(self, path: Path) -> None:
        """The posterior's arrays are stored as such, and all else in the header."""
        fields = _fields(self.posterior)
        arrays: dict[str, Any] = {k: v for k, v in fields.items() if isinstance(v, np.ndarray)}
        header = {"format": FORMAT, "format_version": FORMAT_VERSION} | _fields(self)
        header["codings"] = list(map(_fields, self.codings))
        header["posterior"] = {k: v for k, v in fields.items() if k not in arrays}
        arrays["header"] = np.array(json.dumps(header, default=np.generic.item))
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, lambda file: np.savez(file, **arrays))


def load(path: Path) -> Fitted:
    """A field that the file lacks takes its default."""
    header, arrays = _open(path)
    if (version := header.get("format_version")) not in range(1, FORMAT_VERSION + 1):
        raise ValueError(
            f"{path} has format version {version}, and this torchamp reads up to {FORMAT_VERSION}. "
            "Upgrade torchamp."
        )
    try:
        if version == 1:  # every column held numbers
            header["codings"] = [{}] * len(header["features"])
        pairs = zip(header["codings"], header["features"], strict=True)
        codings = [Coding(**fields) for fields, _ in pairs]
        if any(c.means is not None and len(c.means) != c.width for c in codings):
            raise ValueError("the categories do not match their shares")
        width = sum(coding.width for coding in codings)
        count = len(header["labels"] or ())
        kind, wide = (
            (ClassPosterior, _FOR_EACH_OF_CLASSES)
            if count > 2
            else (LinearPosterior, _FOR_EACH_FEATURE)
        )
        if count > 2 and len(arrays["weights"]) != count:
            raise ValueError("the weights do not match the labels")
        for name, array in arrays.items():
            is_misshapen = name in wide and array.shape[-1:] != (width,)
            if is_misshapen or not np.isfinite(array).all():
                raise ValueError("an array does not match the features")
        rest: dict[str, Any] = {
            name: tuple(value) if isinstance(value, list) else value
            for name, value in dict(header["posterior"]).items()
        }
        header |= {"codings": codings, "posterior": kind(**rest, **arrays)}
        names = [field.name for field in dataclasses.fields(Fitted)]
        return Fitted(**{name: header[name] for name in names if name in header})
    except _UNREADABLE as error:
        raise ValueError(f"{path} is damaged ({error}). Fit the model again.") from None


def check_destination(path: Path) -> None:
    """Only an earlier fitted model may be replaced."""
    if path.exists():
        try:
            _open(path)
        except (OSError, ValueError):
            raise FileExistsError(
                f"{path} exists and is not a fitted model, so it is left alone. Choose another "
                "--out."
            ) from None


def _fields(instance: Any) -> dict[str, Any]:
    return {field.name: getattr(instance, field.name) for field in dataclasses.fields(instance)}


def _open(path: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            arrays = {name: archive[name] for name in archive.files}
        header = json.loads(str(arrays.pop("header")))
        if header["format"] == FORMAT:
            return header, arrays
    except _UNREADABLE:
        pass
    raise ValueError(f"{path} is not a model from torchamp fit, or it is damaged.")

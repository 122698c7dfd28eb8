"""A fitted model's file: an .npz of plain arrays, with a JSON header. Loading it runs no code."""

import contextlib
import dataclasses
import itertools
import json
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock
import numpy as np

from torchamp._tabular import ClassPosterior, LinearPosterior, classify, regress
from train._files import write_atomically
from train._tables.codings import Coding
from train._tables.imputation import JointModel

__all__ = ["ClassPosterior", "Fitted", "claimed", "classify", "load", "regress"]

FORMAT, FORMAT_VERSION = "torchamp fitted model", 3
_FOR_EACH_FEATURE = ("weights", "deviations", "centre", "spread", "known", "inclusion")
_FOR_EACH_OF_CLASSES = ("weights", "deviations", "centre", "scales", "known", "inclusion")
_JOINT = "joint_"  # starts the names of its arrays
_UNREADABLE = (EOFError, KeyError, TypeError, ValueError, zipfile.BadZipFile, zlib.error)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Fitted:
    features: list[str]  # the columns that it reads
    codings: list[Coding]  # one for each of them
    target: str
    labels: list[Any] | None  # for -1 and for 1, for 0, 1, 2, ..., or None for regression
    missing: str = "refuse"
    headerless_columns: int | None = None  # how many the table had, if it had no header
    decimal: str = "."  # the table's mark
    posterior: LinearPosterior | ClassPosterior
    joint: JointModel | None = None  # to fill missing cells. Formats 1 and 2 do not have it
    offsets: np.ndarray | None = None  # from `imputation.pooled`

    def save(self, path: Path) -> Path | None:
        """All but the arrays goes in the header. An earlier model is kept: return its new path."""
        header = {"format": FORMAT, "format_version": FORMAT_VERSION} | _fields(self)
        fields = _fields(self.posterior) | {"offsets": header.pop("offsets")}
        fields |= {_JOINT + name: array for name, array in _fields(header.pop("joint")).items()}
        arrays: dict[str, Any] = {k: v for k, v in fields.items() if isinstance(v, np.ndarray)}
        header["codings"] = list(map(_fields, self.codings))
        header["posterior"] = {k: v for k, v in _fields(self.posterior).items() if k not in arrays}
        arrays["header"] = np.array(json.dumps(header, default=np.generic.item))
        earlier = None
        if path.exists():
            numbered = (path.with_stem(f"{path.stem}.{i}") for i in itertools.count(1))
            earlier = next(other for other in numbered if not other.exists())
            write_atomically(earlier, lambda file: file.write(path.read_bytes()))
        write_atomically(path, lambda file: np.savez(file, **arrays))
        return earlier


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
            is_misshapen |= name == "root" and array.shape[1:] != (count, width + 1)
            if is_misshapen or not np.isfinite(array).all():
                raise ValueError("an array does not match the features")
        if version not in (1, 2):
            header |= _filling(arrays, width)
        rest: dict[str, Any] = {
            name: tuple(value) if isinstance(value, list) else value
            for name, value in dict(header["posterior"]).items()
        }
        header |= {"codings": codings, "posterior": kind(**rest, **arrays)}
        names = [field.name for field in dataclasses.fields(Fitted)]
        return Fitted(**{name: header[name] for name in names if name in header})
    except _UNREADABLE as error:
        raise ValueError(f"{path} is damaged ({error}). Fit the model again.") from None


def _filling(arrays: dict[str, Any], width: int) -> dict[str, Any]:
    """Take out the arrays that are not the posterior's."""
    names = [field.name for field in dataclasses.fields(JointModel)]
    joint = JointModel(**{name: arrays.pop(_JOINT + name) for name in names})
    k, offsets = len(joint.places), arrays.pop("offsets", None)
    if (
        (joint.centre.shape, joint.scales.shape, joint.correlation.shape) != ((k,), (k,), (k, k))
        or joint.places.dtype.kind != "i"
        or not set(joint.places) <= set(range(width))
        or not (offsets is None or offsets.shape[-1:] == (width + 1,))
    ):
        raise ValueError("the arrays for missing cells do not match the features")
    return {"joint": joint, "offsets": offsets}


@contextlib.contextmanager
def claimed(path: Path) -> Iterator[None]:
    """Keep other fits away from `path`, which must be free or hold an earlier fitted model."""
    if path.exists():
        try:
            _open(path)
        except (OSError, ValueError):
            raise FileExistsError(
                f"{path} exists and is not a fitted model, so it is left alone. Choose another "
                "--out."
            ) from None
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(mark := path.with_name(f".{path.name}.lock"), timeout=0).acquire()
    except filelock.Timeout:
        raise FileExistsError(
            f"{path} is in use by a fit that has not ended. Choose another --out."
        ) from None
    with lock:
        try:
            yield
        finally:
            with contextlib.suppress(OSError):  # Windows deletes it on release instead
                mark.unlink()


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

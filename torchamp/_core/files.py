"""Reading a user's file however it was packed or encoded, and writing one whole or not at all."""

import contextlib
import io
import lzma
import os
import re
import secrets
import signal
import threading
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

TEXT_BYTES = 2**29  # unpacked. In memory, text takes many times its size on disk

# Among all encodings, a few accented letters in a table of numbers are too little to go by.
_UNICODE = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
_DETECTED = (*_UNICODE, "cp1252", "latin-1")
_END_OF_FILE = "\x1a"  # from DOS
_WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods", ".numbers")
_GZIP = b"\x1f\x8b"
_BLOCK_BYTES = 2**20
# The last is zipfile's, for a password or an unknown method.
_DAMAGE = (EOFError, OSError, lzma.LZMAError, zipfile.BadZipFile, zlib.error, RuntimeError)

# A scheduler's request to stop, and a closed terminal. By default they end Python on the spot.
_STOPS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]


def read_lines(path: Path, encoding: str | None = None) -> list[str]:
    """The lines of a user's text file, without their endings. Line n is at index n - 1."""
    return decode_lines(path, read_bytes(path, TEXT_BYTES), encoding)


def read_bytes(path: Path, limit: int) -> bytes:
    """A local file or pipe, unpacked if it is .gz, .bz2, .xz or .zip, of at most `limit` bytes."""
    from fsspec.compression import compr
    from fsspec.utils import infer_compression

    if path.suffix.lower() in _WORKBOOKS:
        raise ValueError(f"{path} is a workbook. Save its sheet as CSV, and pass that.")
    # fsspec gets the open file, since it would take a name with "://" or "::" for a URL.
    with path.open("rb") as file, naming_damage(path):
        # Browsers unpack a .gz and keep its name, and a pipe has no name.
        is_gzip = file.peek().startswith(_GZIP)
        packing = "gzip" if is_gzip else infer_compression(path.name.lower().removesuffix(".gz"))
        member = {"filename": _only_member(path)} if packing == "zip" else {}
        unpacked, raw = compr[packing](file, mode="rb", **member), io.BytesIO()
        while block := unpacked.read(_BLOCK_BYTES):
            raw.write(block)
            check_size(path, raw.tell(), limit)
    return raw.getvalue()


def check_size(path: Path, size: int, limit: int) -> None:
    if size > limit:
        raise ValueError(f"{path} is too large: the limit is {limit // 2**20} MiB, unpacked.")


@contextlib.contextmanager
def naming_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except _DAMAGE as error:
        raise ValueError(f"{path} is damaged or incomplete ({error}). Save it again.") from None


def _only_member(path: Path) -> str:
    with zipfile.ZipFile(path) as archive:
        names = [n for n in archive.namelist() if not re.search(r"/$|__MACOSX/|\.DS_Store$", n)]
    if len(names) != 1:
        raise ValueError(f"{path} holds {len(names)} files. Unpack it, and pass one of them.")
    return names[0]


def decode_lines(path: Path, raw: bytes, encoding: str | None) -> list[str]:
    """Without an `encoding`, chardet chooses among Unicode's and Western European ones."""
    import chardet

    sample = raw.rstrip(_END_OF_FILE.encode())
    name = (
        encoding
        or chardet.detect(sample, max_bytes=len(raw) + 1, include_encodings=_DETECTED)["encoding"]
    )
    try:
        if name and "\0" not in (text := raw.decode(name)):
            return re.split(r"\r+\n?|\n", text.replace("\ufeff", "").rstrip(_END_OF_FILE))
    except UnicodeError:
        pass
    except LookupError:
        raise ValueError(f"'{name}' is not an encoding; try one such as cp1251.") from None
    raise ValueError(
        f"{path} is not text in {encoding or 'a known encoding'}. Unpack it if it is an archive, "
        "or save it as plain text in UTF-8."
    )


@contextlib.contextmanager
def partial_path(path: Path) -> Iterator[Path]:
    """Write here. A crash or a full disk leaves whatever was at `path` before."""
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    with _stops_as_interrupts():
        try:
            yield partial
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def write_atomically(path: Path, write: Callable[[BinaryIO], object]) -> None:
    with partial_path(path) as partial, partial.open("xb") as file:
        write(file)
        file.flush()
        os.fsync(file.fileno())


@contextlib.contextmanager
def _stops_as_interrupts() -> Iterator[None]:
    """Treat them as Ctrl-C, unless the program has its own plan. Only the main thread can."""
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for stop in _STOPS:
                if signal.getsignal(stop) == signal.SIG_DFL:
                    stack.callback(signal.signal, stop, signal.SIG_DFL)
                    signal.signal(stop, signal.default_int_handler)
        yield

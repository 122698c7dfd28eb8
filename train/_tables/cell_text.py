"""What the text of one cell means: a number, a name, or nothing. And how to show it safely."""

import math
import re
import sys
import unicodedata

MARKS = ".,"  # for decimals

# "None" and "-" stand for no number, but are ordinary names for a class.
NO_CATEGORY = frozenset({"", "NA", "N/A", "n/a", "NaN", "nan", "NULL", "null", "?", "#N/A", "<NA>"})
_NO_NUMBER = {*map(str.casefold, NO_CATEGORY), "none", "-", "--", "\u2013", "\u2014", "."}
_TRUTH = {"true": "1", "false": "0"}
_SHOWN_CHARACTERS, _LISTED = 60, 5

_GROUPING = {mark: rf"[{other}'\u2019\s]" for mark, other in zip(MARKS, MARKS[::-1], strict=True)}
_NUMBER = {
    mark: re.compile(
        rf"[+-]?(?:(?:\d+|([1-9]\d{{0,2}}(?:{group}\d{{3}})+))(?:[{mark}]\d*)?|[{mark}]\d+)"
        r"(?:[eE][+-]?\d+)?"
    )
    for mark, group in _GROUPING.items()
}
_QUANTITY = re.compile(r"\W{0,3}\d+(?:[.,' ]\d{3})*(?:[.,]\d+)?(\D{0,12})")


def name_key(name: str) -> str:
    """Names match whatever their letter case, spacing or Unicode form."""
    return re.sub(r"[\s_]+", " ", unicodedata.normalize("NFKC", name)).strip().casefold()


def as_number(cell: str, mark: str) -> float:
    """NaN if the cell is not a number with this decimal mark."""
    cell = _TRUTH.get(cell.lower(), cell).replace("\u2212", "-")
    if not (match := _NUMBER[mark].fullmatch(cell)):
        return math.nan
    return float((re.sub(_GROUPING[mark], "", cell) if match[1] else cell).replace(mark, "."))


def is_number(cell: str) -> bool:
    return any(not math.isnan(as_number(cell, mark)) for mark in MARKS)


def lacks_number(cell: str) -> bool:
    return cell.casefold() in _NO_NUMBER


def unit_of(cell: str) -> str | None:
    """What follows the number in a cell such as "12 kg" or "<0.5". None for other text."""
    match = _QUANTITY.fullmatch(cell)
    return match[1].strip() if match else None


def shown(cell: object, length: int = _SHOWN_CHARACTERS) -> str:
    """Short, on one line, and with nothing that a terminal would obey."""
    text = str(cell)
    start = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text[:length])
    return start + "..." * (len(text) > length)


def for_spreadsheet(cell: object) -> str:
    """A spreadsheet would run text that starts like a formula."""
    text = str(cell)
    return f"'{text}" if re.match(r"\s*[=+\-@]", text) and not is_number(text) else text


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def listed(items: list[str]) -> str:
    return ", ".join(items[:_LISTED]) + ", ..." * (len(items) > _LISTED)


def say(notice: str) -> None:
    """Notices go to standard error, since standard output may be a CSV file."""
    print(notice, file=sys.stderr)

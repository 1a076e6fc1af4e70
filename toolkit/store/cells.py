"""Reads numbers, flags and times as spreadsheets write them, and refuses ambiguous ones.

A reader takes a trimmed cell that is not empty, and raises `ValueError` with cause and remedy.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

import pandas as pd

MISSING = {
    "",
    "na",
    "n/a",
    "#n/a",
    "#nv",
    "nan",
    "nat",
    "null",
    "none",
    "<na>",
    "-",
    "\u2013",
    "\u2014",
}
AS_TEXT = "import the original file, or have the spreadsheet read this column as text"

_TRUE = "true t yes y 1 1.0 wahr ja vrai oui verdadero verdadeiro vero waar sant prawda истина"
_FALSE = "false f no n 0 0.0 falsch nein faux non falso onwaar falskt fałsz ложь"
_FLAGS = dict.fromkeys(_TRUE.split(), True) | dict.fromkeys(_FALSE.split(), False)

_OTHER_MARK = {".": ",", ",": "."}
_DECIMAL = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?|[+-]?inf(inity)?", re.I)
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}([.,\s'\u2019])\d{3}(\1\d{3})*(?:(?!\1)([.,])\d+)?")
_NUMERIC_DATE = re.compile(r"(\d\d?)([./-])(\d\d?)\2(\d{4}|\d\d)(?!\d),?(.*)")
_WHOLE_DATE = re.compile(
    r"\d{4}[./-]\d\d?[./-]\d\d?.*|(?=.*[A-Za-z]{3})(.*\d{4}.*|\d\d?-\w+-\d\d.*)"
)
_SPREADSHEET_EPOCH = datetime(1899, 12, 30, tzinfo=UTC)
# The years 2000 to 2100, in days since that epoch.
_SERIAL_DAYS = (36526, 73051)
# A spreadsheet shows a longer whole number in scientific notation, with only its first digits.
_LONGEST_PLAIN_INTEGER = 11


@dataclass(frozen=True)
class Notation:
    """The conventions that a file's unambiguous cells show. They settle its ambiguous cells."""

    decimal_marks: frozenset[str]
    day_first: frozenset[bool]
    plain_points: bool
    """Some cell is like 0.25, with a decimal point and no exponent."""

    @classmethod
    def of(cls, numbers: Iterable[str], times: Iterable[str], delimiter: str) -> "Notation":
        found = {(_decimal_mark(cell), "e" in cell.lower()) for cell in numbers}
        marks = {mark for mark, _ in found if mark} or ({"."} if delimiter == "," else set())
        dates = [date for cell in times if (date := _NUMERIC_DATE.fullmatch(cell))]
        orders = {int(d[1]) > 12 for d in dates if max(int(d[1]), int(d[3])) > 12}
        return cls(frozenset(marks), frozenset(orders), (".", False) in found)

    def number(self, cell: str) -> float:
        text = cell.removeprefix("'").replace("\u2212", "-").removeprefix("=")
        if text.endswith("%"):
            return float(f"{self.number(text[:-1].rstrip()) / 100:.15g}")
        if (grouped := _GROUPED.fullmatch(text)) and self._groups_thousands(grouped):
            text = text.replace(grouped[1], "")
        if not _DECIMAL.fullmatch(text):
            raise ValueError(f"is not a number: correct it, or if it was converted, {AS_TEXT}")
        # Where points group thousands, a spreadsheet reads 1.919e-07 as 1,92E-04, and keeps 0.25.
        if self.plain_points and re.search(r",\d+E", text):
            raise ValueError(f"was probably misread, as other cells have decimal points: {AS_TEXT}")
        return float(text.replace(",", "."))

    def integer(self, cell: str) -> int:
        if re.fullmatch(r"[+-]?\d{1,19}", cell) and abs(int(cell)) < 2**63:
            return int(cell)
        if not (value := self.number(cell)).is_integer():
            raise ValueError("is not a whole number: correct it")
        if abs(value) >= 10**_LONGEST_PLAIN_INTEGER:
            raise ValueError(f"is a long number that has lost its last digits: {AS_TEXT}")
        return int(value)

    def time(self, cell: str) -> datetime:
        """Read a time. One without a zone is taken as UTC, which is what an export writes."""
        if re.fullmatch(r"\d{5}([.,]\d+)?", cell):
            days = float(cell.replace(",", "."))
            if _SERIAL_DAYS[0] <= days <= _SERIAL_DAYS[1]:
                return _SPREADSHEET_EPOCH + timedelta(seconds=round(days * 86400))
        if date := _NUMERIC_DATE.fullmatch(cell):
            day, month = (date[1], date[3]) if self._day_is_first(date) else (date[3], date[1])
            cell = f"{date[4].rjust(3, '0').rjust(4, '2')}-{month:0>2}-{day:0>2}{date[5]}"
        try:
            if not _WHOLE_DATE.fullmatch(cell):
                raise ValueError
            time = _parsed_time(cell)
            return time.astimezone(UTC) if time.tzinfo else time.replace(tzinfo=UTC)
        except (ValueError, OverflowError):
            raise ValueError(
                f"is not a date and time: write it as 2026-01-31 14:05:00, or {AS_TEXT}"
            ) from None

    def _groups_thousands(self, grouped: re.Match[str]) -> bool:
        mark, repeated, decimal = grouped.groups()
        if decimal or mark not in _OTHER_MARK or self.decimal_marks == {_OTHER_MARK[mark]}:
            return True
        if repeated:
            if mark not in self.decimal_marks:
                return True
            raise ValueError(f"is a fraction that a spreadsheet took for thousands: {AS_TEXT}")
        # Points may be left over from before a spreadsheet wrote decimal commas, never the reverse.
        if mark not in self.decimal_marks or (mark == "." and "," in self.decimal_marks):
            raise ValueError(
                "could be a fraction or thousands: use one decimal mark in the whole file, and no "
                "thousands separators"
            )
        return False

    def _day_is_first(self, date: re.Match[str]) -> bool:
        first, second = int(date[1]), int(date[3])
        if date[2] == "." or first == second or max(first, second) > 12:
            return second <= 12
        if len(self.day_first) != 1:
            raise ValueError("could start with the day or the month: write dates as 2026-01-31")
        return True in self.day_first


def flag(cell: str) -> bool:
    if cell.lower() not in _FLAGS:
        raise ValueError("is neither true nor false: correct it")
    return _FLAGS[cell.lower()]


def key(cell: str, column: str) -> str:
    """Refuse a hexadecimal id that a spreadsheet turned into a number, since it lost digits."""
    # Ids have 12 digits (runs) or 20. A number keeps 15, and no leading zeros.
    if column == "run_id":
        cut = 9 <= len(cell) < 12 or len(cell) > 15
    else:
        cut = len(cell) > 15 and (len(cell) != 20 or cell.endswith("0000"))
    scientific = re.fullmatch(r"\d+([.,]\d+)?[eE][+-]\d+|\d{9,}[.,]0+|inf|#\w+!", cell)
    if scientific or (cell.isdecimal() and cut):
        raise ValueError(f"is an id that a spreadsheet turned into a number: {AS_TEXT}")
    return cell


def _decimal_mark(cell: str) -> str:
    if grouped := _GROUPED.fullmatch(cell):
        return grouped[3] or ""
    marks = re.findall(r"[.,]", cell)
    return marks[0] if len(marks) == 1 and _DECIMAL.fullmatch(cell) else ""


def _parsed_time(cell: str) -> datetime:
    try:
        return datetime.fromisoformat(cell)
    except ValueError:
        return pd.Timestamp(cell).to_pydatetime(warn=False)

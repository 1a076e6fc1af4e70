"""Reads TOML and finds the line of each key, which `tomllib` does not keep, for error messages."""

import contextlib
import re
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from toolkit.base.errors import UsageError
from toolkit.base.texts import read_text

_COMMON_MISTAKES = {
    "[\u201c\u201d\u201e\u2018\u2019]": "use straight quotes",
    "[\u00a0\u200b\ufeff]": "it holds an invisible character, so type it again",
    r'"[^"]*\\': "write a path with / instead of \\",
    r"=\s*-?\d+,\d": "write a number with a decimal point, and a list in brackets",
    r"\b(True|False|TRUE|FALSE)\b": "write true and false in lower case",
    r"[=\[,]\s*\(": "write a shape as [2, 3, 4]",
    r"[=\[,]\s*(\d+x\d|(?!true|false)[A-Za-z][\w:=/.-]*\s*([,\]#]|$))": "put text in quotes",
}


@dataclass(frozen=True)
class Location:
    """The top level of a TOML file, or one of its tables."""

    file: Path
    lines: tuple[str, ...]
    start: int = 0
    name: str = ""

    def table(self, key: str, index: int) -> "Location":
        header = re.compile(rf"\s*\[\[?\s*{key}\s*\]")
        starts = [n for n, line in enumerate(self.lines) if header.match(line)]
        start = starts[index] if index < len(starts) else self._find(_assignment(key), 0)
        return replace(self, start=start, name=f", {key} entry {index + 1}")

    @contextlib.contextmanager
    def at(self, key: str, text: str = "") -> Iterator[None]:
        """Put the line of this key, or of this text in its value, before any error's message."""
        try:
            yield
        except UsageError as error:
            line = self._find(re.escape(text), self._find(_assignment(key), self.start))
            raise UsageError(f"{self.file}, line {line + 1}{self.name}: {error}") from None

    def _find(self, pattern: str, start: int) -> int:
        code = (line.partition("#")[0] for line in self.lines[start:])
        return next((n for n, line in enumerate(code, start) if re.search(pattern, line)), start)


def read_toml(file: Path) -> tuple[dict[str, Any], Location]:
    lines = tuple(re.split(r"\r\n?|\n", read_text(file)))
    try:
        return tomllib.loads("\n".join(lines) + "\n"), Location(file, lines)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        number = re.search(r"at line (\d+)", str(error))
        line = lines[int(number[1]) - 1] if number else ""
        remedy = "close the last bracket or quote" if not number else f"correct {line.strip()!r}"
        if "overwrite" in str(error) or "twice" in str(error):
            remedy = f"{line.strip()!r} repeats a key, so remove one, or start each with [[grid]]"
        else:
            remedy = next(
                (hint for mistake, hint in _COMMON_MISTAKES.items() if re.search(mistake, line)),
                remedy,
            )
        raise UsageError(f"{file} is not valid TOML: {error}: {remedy}.") from None


def _assignment(key: str) -> str:
    return rf"""(^|[\[{{,.])\s*["']?{re.escape(key)}["']?\s*[=.\]]"""

"""Standard output holds the result and nothing else; standard error holds the rest."""

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import TextIO

from toolkit.base.texts import visible

CHECK_FAILED, WRONG_CALL, INTERRUPTED = 1, 2, 130


def write(stream: TextIO, text: str) -> None:
    """Write in any encoding, and carry on quietly if the reader has gone, as `head` does."""
    encoding = stream.encoding or "utf-8"
    try:
        stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
        stream.flush()
    except BrokenPipeError:
        # Python flushes the stream once more as it exits, and would complain then.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def tell(sentence: str) -> None:
    write(sys.stderr, visible(sentence) + "\n")


@contextlib.contextmanager
def stdout_to_stderr() -> Iterator[None]:
    """Send what case files, plug-ins and native libraries print to standard error."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)

import errno

import pytest

from toolkit.base.errors import is_disk_full


def caused_by(cause, link="__cause__"):
    error = RuntimeError("It failed.")
    setattr(error, link, cause)
    return error


@pytest.mark.parametrize(
    "error",
    [
        OSError(errno.ENOSPC, "kein Platz"),
        caused_by(caused_by(OSError(errno.EDQUOT, "")), "__context__"),
        ExceptionGroup("several", [ValueError(), OSError(errno.ENOSPC, "")]),
        RuntimeError("C++ compile error\n\nld: final link failed: No space left on device"),
        OSError("262144 requested and 1024 written"),
        RuntimeError("database or disk is full"),
    ],
)
def test_a_full_disk_is_found_anywhere_in_the_chain(error):
    assert is_disk_full(error)


def test_other_errors_are_no_full_disk_even_in_a_cycle():
    error = OSError(errno.EACCES, "Permission denied")
    error.__cause__ = caused_by(error)
    assert not is_disk_full(error)

"""Where results and caches live: the user's own directories, or `OPGAUGE_HOME`."""

import os
from pathlib import Path

IN_WORKER = "_OPGAUGE_WORKER"
"""The environment variable that is set in a worker, and so in all that the worker starts."""


def default_store() -> Path:
    return (_moved() or _user_directory("XDG_DATA_HOME", ".local/share")) / "runs.db"


def cache_directory() -> Path:
    moved = _moved()
    return moved / "cache" if moved else _user_directory("XDG_CACHE_HOME", ".cache")


def _moved() -> Path | None:
    home = os.environ.get("OPGAUGE_HOME")
    return Path(home).expanduser().absolute() if home else None


def _user_directory(variable: str, fallback: str) -> Path:
    return Path(os.environ.get(variable) or Path.home() / fallback) / "opgauge"

"""Which results the dashboard shows."""

import argparse
from pathlib import Path

from toolkit.store import database


def store_path() -> Path:
    """The store named with `--store`, or else the user's own. It need not exist yet."""
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--store")
    return database.store_path(parser.parse_known_args()[0].store)

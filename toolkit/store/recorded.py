"""The recorded runs that come with opgauge."""

from pathlib import Path

_PACKAGE = Path(__file__).parents[1]


def recorded_files() -> list[Path]:
    """The exports in data/, by name. `tk.load` reads the Parquet ones."""
    # A wheel carries the folder inside the package; in a checkout it lies beside it.
    installed = _PACKAGE / "data"
    folder = installed if installed.is_dir() else _PACKAGE.parent / "data"
    return sorted(path for path in folder.glob("*") if path.suffix in (".parquet", ".csv"))

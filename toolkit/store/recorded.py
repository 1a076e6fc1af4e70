"""Finds the recorded runs that come with opgauge."""

from pathlib import Path

_ROOT = Path(__file__).parents[2]


def recorded_files() -> list[Path]:
    """Return the Parquet exports in data/, sorted by name."""
    installed = _ROOT / "opgauge_data"  # The folder's name in a wheel.
    folder = installed if installed.is_dir() else _ROOT / "data"
    return sorted(folder.glob("*.parquet"))

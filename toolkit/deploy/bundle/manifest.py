"""A bundle's manifest, with the checksums of its files and of itself.

Every later release must read each format. Add keys freely, but change none without a new `FORMAT`
and a fixture.
"""

import hashlib
import json
import math
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from toolkit.base.errors import UsageError

FILE = "manifest.json"
FORMAT = 1
_KIND = "opgauge bundle"

Manifest = dict[str, Any]
PathLike = str | os.PathLike[str]


class Damaged(UsageError):
    def __init__(self, file: Path, symptom: str) -> None:
        super().__init__(f"{file} {symptom}: copy the bundle again, or save it again.")


def as_folder(path: PathLike) -> Path:
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise UsageError(f"A bundle's path is that of a folder, not {path!r}.")
    return Path(path).expanduser()


def write(folder: Path, content: Mapping[str, Any]) -> None:
    """Write the manifest, once every other file is there."""
    files = {path.name: _checksum(path) for path in sorted(folder.iterdir()) if path.name != FILE}
    manifest = plain({"kind": _KIND, "format": FORMAT, **content, "checksums": files})
    manifest["checksum"] = _own_checksum(manifest)
    (folder / FILE).write_text(_layout(manifest) + "\n", encoding="utf-8")


def read(folder: Path) -> Manifest:
    manifest = parse(folder)
    if type(found := manifest.get("format")) is int and found > FORMAT:
        raise UsageError(
            f"{folder} is a bundle of format {found}, and this opgauge reads up to {FORMAT}: "
            "upgrade opgauge."
        )
    if manifest.get("checksum") != _own_checksum(manifest):
        raise Damaged(folder / FILE, "was changed after it was saved")
    return manifest


def parse(folder: Path) -> Manifest:
    """Return the manifest unchecked, if the folder is a bundle at all."""
    remedy = "name a folder that opgauge tune or tk.save_bundle wrote"
    try:
        text = (folder / FILE).read_bytes()
    except OSError as error:
        raise UsageError(f"Cannot read {folder / FILE} ({error.strerror}): {remedy}.") from error
    try:
        manifest = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise Damaged(folder / FILE, "is not valid JSON") from error
    if not isinstance(manifest, dict) or manifest.get("kind") != _KIND:
        raise UsageError(f"{folder / FILE} is another program's: {remedy}.")
    return manifest


def require_intact(folder: Path, manifest: Manifest, names: Iterable[str]) -> None:
    for name in names:
        path = folder / name
        if Path(name).name != name or path.resolve().parent != folder.resolve():
            raise Damaged(folder / FILE, f"names {name!r}, which leads out of the folder")
        if not path.is_file():
            raise Damaged(path, "is missing")
        try:
            found = _checksum(path)
        except OSError as error:
            raise Damaged(path, f"cannot be read ({error.strerror})") from error
        if found != manifest["checksums"].get(name):
            raise Damaged(path, "is damaged, since its checksum differs")


def plain(value: Any) -> Any:
    """Return it as strict JSON. What a frame leaves empty becomes None."""
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [*map(plain, value)]
    if hasattr(value, "tolist"):
        return plain(value.tolist())
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if value is None or type(value).__name__ in ("NAType", "NaTType"):
        return None
    return value if isinstance(value, bool | int | str) else str(value)


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _own_checksum(manifest: Manifest) -> str:
    """It ignores the layout, which git or a formatter may change."""
    content = {key: value for key, value in manifest.items() if key != "checksum"}
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def _layout(value: Any, indent: str = "") -> str:
    """Indent as `json.dumps` can, but keep a shape or a condition on one line."""
    inner = indent + "  "
    if isinstance(value, dict) and len(json.dumps(value)) > 80:
        lines = [f"{inner}{json.dumps(k)}: {_layout(v, inner)}" for k, v in value.items()]
        return "{\n" + ",\n".join(lines) + f"\n{indent}}}"
    if isinstance(value, list) and any(isinstance(item, dict) for item in value):
        return "[\n" + ",\n".join(inner + _layout(v, inner) for v in value) + f"\n{indent}]"
    return json.dumps(value)
